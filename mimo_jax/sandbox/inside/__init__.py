"""Programs that run inside a sandbox. They import only each other and the standard library.

Every sandbox pays for their imports when it starts, so they use `_socket` and `_signal` where the public
modules would bring in `enum` and more.
"""
