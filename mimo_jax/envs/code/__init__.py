"""Code tasks, graded by tests (report, section 4.2.1)."""
