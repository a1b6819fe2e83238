"""Stored models: Orbax training state, and Hugging Face import and export."""
