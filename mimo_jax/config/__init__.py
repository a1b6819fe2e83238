"""The root of a training config, and how it is read from a config file or from a workdir."""
