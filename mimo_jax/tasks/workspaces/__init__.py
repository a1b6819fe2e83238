"""Builds tasks of the General environment with a model (report, section 4.2.2)."""
