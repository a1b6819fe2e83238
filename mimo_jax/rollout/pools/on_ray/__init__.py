"""The back end on Ray. Only `cluster` may be imported without it."""
