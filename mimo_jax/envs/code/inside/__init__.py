"""Programs that are copied into sandboxes. They need only the standard library, of Python 3.9 or later."""
