"""The config's `judge` section. docs/judges.md describes each key."""

import dataclasses
from typing import Any

from mimo_jax.agents.client import EndpointConfig
from mimo_jax.errors import UserError, at_least

MIN_CHARACTERS = 100


@dataclasses.dataclass(frozen=True)
class JudgeConfig:
    name: str = "rules"  # Or "endpoint", "local", or file.py:name.
    model: str | None = None  # Its name at the endpoint; for a local judge, a hub id, a folder or a workdir.
    url: str | None = None
    key_variable: str | None = None  # The variable that holds the API key, since configs are stored.
    images: bool = True  # Whether to send pictures to the endpoint.
    agent: bool = False  # Whether it gets a shell, in a sandboxed copy of the candidates' files.
    max_turns: int = 20  # The most turns that an agent judge may take.
    temperature: float | None = 0.0
    max_tokens: int | None = None  # The most tokens in one reply.
    max_characters: int = 20_000  # The most that is shown of each candidate, and of the task.
    max_candidates: int = 16  # The most in one request. A larger group is judged in even slices.
    seconds: float = EndpointConfig.seconds
    retries: int = EndpointConfig.retries
    concurrency: int = EndpointConfig.concurrency
    cache: int = 4096  # The number of rulings that are kept.
    prompt_price: float = 0.0  # The price of a million tokens.
    completion_price: float = 0.0
    options: dict[str, Any] = dataclasses.field(default_factory=dict)  # For a plug-in, or a local model.

    def __post_init__(self) -> None:
        bounds = {"max_turns": 1, "max_characters": MIN_CHARACTERS, "max_candidates": 3, "cache": 0}
        for name, least in bounds.items():
            at_least(self, least, name)
        if self.name == "endpoint":
            self.endpoint(self.url or "")
        elif self.name == "local":
            if not self.model:
                raise UserError("model is missing; give a hub id, a Hugging Face folder or a workdir")
            self.endpoint("http://127.0.0.1")  # Checks the numbers.
        # A key that the judge would ignore most likely means that `name` was forgotten.
        for name in _UNUSED.get(self.name, ()):
            if getattr(self, name):
                raise UserError(f"{name} means nothing to the judge {self.name!r}; drop it, or change name")

    def endpoint(self, url: str) -> EndpointConfig:
        shared = {field.name: getattr(self, field.name) for field in dataclasses.fields(EndpointConfig)}
        shared["url"] = url
        return EndpointConfig(**shared)


_UNUSED = {
    "rules": ("model", "url", "key_variable", "agent", "options"),
    "endpoint": ("options",),
    "local": ("url", "key_variable"),
}
