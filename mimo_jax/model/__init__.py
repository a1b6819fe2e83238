"""Flax modules and KV caches. No I/O."""
