"""The endpoint for OpenAI's and Anthropic's APIs (docs/serving.md). It needs the `serve` extra."""

PACKAGES = ("pydantic", "starlette", "uvicorn")  # Of the extra.
