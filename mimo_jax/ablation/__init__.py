"""Runs arms × seeds of a config, and says what their difference amounts to."""
