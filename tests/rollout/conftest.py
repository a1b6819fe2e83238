from support.polls import quick_polls  # noqa: F401
from support.sandboxes import sandboxes  # noqa: F401
