"""Where code that a policy wrote runs (report, section 4.2.6)."""
