"""Detects reward hacking (report, section 4.2.6): works out what a policy did, and flags what is suspect."""
