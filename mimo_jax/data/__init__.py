"""Reads rows, makes tasks of them, tokenizes those, and packs finished rollouts into batches."""
