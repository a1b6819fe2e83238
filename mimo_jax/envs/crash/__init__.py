"""Crash reproduction: find the input that makes a small C program fail in one named way (report 4.2.4)."""
