from support.servers import random_model  # noqa: F401
