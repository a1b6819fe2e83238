from support.sandboxes import sandboxes  # noqa: F401
