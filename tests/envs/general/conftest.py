from support.sandboxes import engine, sandboxes  # noqa: F401
