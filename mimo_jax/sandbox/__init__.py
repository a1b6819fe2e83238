"""Sandboxes, in which code that a policy wrote can run safely (report, section 4.2.6)."""
