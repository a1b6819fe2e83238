"""What the engine is asked, and what it answers. Tokens in, tokens out."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int, UInt32

from mimo_jax.errors import at_least, require
from mimo_jax.limits import MOST, require_at_most
from mimo_jax.rl.media import Insets, shifted
from mimo_jax.rl.types import Context
from mimo_jax.sampling.slots import Alternatives


@dataclasses.dataclass(frozen=True)
class Sampling:
    """How to sample. Temperature 0 is greedy; top_k 0 and top_p 1 are off."""

    max_new_tokens: int = 256
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0

    def __post_init__(self) -> None:
        at_least(self, 1, "max_new_tokens")
        usable = self.temperature == 0 or 1e-6 <= self.temperature < math.inf
        require(self, "temperature", usable, "0 (greedy) or at least 1e-6")
        require(self, "top_p", 0 < self.top_p <= 1, "above 0 and at most 1")
        require(self, "top_k", self.top_k >= 0, "0 (off) or more")
        require_at_most(MOST["top_k"], "top_k", self.top_k)

    @property
    def filtered(self) -> bool:
        return self.top_p < 1 or self.top_k > 0


@dataclasses.dataclass(frozen=True)
class Request:
    """`n` completions of one prompt. Their randomness derives from `seed` and the member alone."""

    prompt: Sequence[int] | Int[np.ndarray, "tokens"]
    sampling: Sampling
    n: int = 1
    seed: tuple[int, ...] = (0,)
    replay: bool = True  # Whether to keep the routes and candidate sets, which only training needs.
    history: Context | None = None  # The dialogue before `prompt`. The result extends its records.
    keep: bool = False  # Whether the dialogue will go on, so that its KV is worth caching.
    alternatives: int = 0  # How many of the most likely tokens to report at each position.
    members: tuple[int, ...] | None = None  # Each completion's number for seeding; by default 0 to n - 1.
    lane: int | None = None  # Where it is to run; by default, wherever there is most room.
    media: Insets = ()  # The media within `prompt`.

    @property
    def tokens(self) -> Int[np.ndarray, "tokens"]:
        """The history's tokens, followed by the prompt's."""
        prompt = np.asarray(self.prompt, np.int64)
        return prompt if self.history is None else np.concatenate([self.history.tokens, prompt])

    @functools.cached_property
    def insets(self) -> Insets:
        """The media among `tokens`."""
        if self.history is None:
            return self.media
        return self.history.media + shifted(self.media, sum(len(s.tokens) for s in self.history.segments))

    def key(self, member: int) -> UInt32[np.ndarray, "2"]:
        member = member if self.members is None else self.members[member]
        return np.random.SeedSequence(self.seed, spawn_key=(member,)).generate_state(2)


class Update(NamedTuple):
    """What one member of a request generated in a tick."""

    ticket: int
    member: int
    tokens: Int[np.ndarray, "tokens"]
    logprobs: Float[np.ndarray, "tokens"]
    alternatives: Alternatives | None
    cached: int  # Tokens before the completion that the Context Cache held.
    context: Context | None  # The whole dialogue once the member has ended, and None until then.


class Usage(NamedTuple):
    waiting: int  # Members without a slot.
    running: int
    pages: int  # On the devices, held by requests under way.
    idle_contexts: int
    host_bytes: int  # The memory that the idle contexts take once all are offloaded.
