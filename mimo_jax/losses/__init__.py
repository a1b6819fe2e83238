"""From rollouts and transcripts to examples, and from a packed batch to log-probabilities and a loss.

The weight of each target is computed from the whole batch. A loss therefore only sums, and splitting the
batch over micro-batches or devices cannot change its gradient.
"""
