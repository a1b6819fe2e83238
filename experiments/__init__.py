"""Measurements that the docs quote. Run each as `python -m experiments.NAME` (docs/development.md)."""
