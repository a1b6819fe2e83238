"""The OpenAI-compatible endpoint (docs/serving.md). It needs the `serve` extra."""

PACKAGES = ("pydantic", "starlette", "uvicorn")  # Of the extra.
