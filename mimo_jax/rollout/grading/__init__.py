"""Groupwise grading: GRS and GAR (report, section 4.3)."""
