"""The slot engine, its filters and speculation."""
