"""Judges, which decide what code alone cannot check (report, sections 4.2.2 and 4.2.3)."""
