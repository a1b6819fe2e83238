from support.runs import project  # noqa: F401
