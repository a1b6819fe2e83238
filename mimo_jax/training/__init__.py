"""The train step, and the loop that runs a config's stages with it."""
