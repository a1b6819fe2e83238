"""What a run records about itself: metrics, TensorBoard events, rollouts and the HTML report."""
