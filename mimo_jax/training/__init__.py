"""The train step, the stages that use it, and the loop that runs them."""
