"""Trajectory types, advantages and objectives: pure functions and plain data, with no I/O."""
