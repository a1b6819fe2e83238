from support.polls import quick_polls  # noqa: F401
from support.servers import random_model  # noqa: F401
