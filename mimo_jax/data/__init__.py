"""Readers, tasks, chat formats and packing."""
