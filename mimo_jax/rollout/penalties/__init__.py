"""The Penalty Module: rules detect, and strategies act (report, section 6.1)."""
