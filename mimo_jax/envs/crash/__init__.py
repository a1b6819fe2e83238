"""Crash reproduction: find an input that crashes a C program in a named way (report, section 4.2.4)."""
