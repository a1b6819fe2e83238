"""What the engine is asked, and the host's record of a sequence under way. Tokens in, tokens out."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Literal

import numpy as np
from jaxtyping import Int, UInt8, UInt32

from mimo_jax.errors import UserError
from mimo_jax.model.moe import NO_ROUTE
from mimo_jax.rl.types import CandidateSets, Context, Segment


@dataclasses.dataclass(frozen=True)
class Sampling:
    """How to sample. Temperature 0 is greedy; top_k 0 and top_p 1 are off."""

    max_new_tokens: int = 256
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0

    def __post_init__(self) -> None:
        if self.max_new_tokens < 1:
            raise UserError(f"max_new_tokens must be at least 1; got {self.max_new_tokens}")
        if not (self.temperature == 0 or 1e-6 <= self.temperature < math.inf):
            raise UserError(f"temperature must be 0 (greedy) or at least 1e-6; got {self.temperature}")
        if not 0 < self.top_p <= 1:
            raise UserError(f"top_p must be above 0 and at most 1; got {self.top_p}")
        if self.top_k < 0:
            raise UserError(f"top_k must be 0 (off) or more; got {self.top_k}")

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

    def key(self, member: int) -> UInt32[np.ndarray, "2"]:
        return np.random.SeedSequence(self.seed, spawn_key=(member,)).generate_state(2)


def from_bitmaps(bitmaps: UInt8[np.ndarray, "tokens bytes"]) -> CandidateSets:
    """Only the bytes that are not zero are unpacked."""
    tokens, columns = np.nonzero(bitmaps)
    byte, bit = np.nonzero(np.unpackbits(bitmaps[tokens, columns][:, None], axis=1, bitorder="little"))
    ids = (columns[byte] * 8 + bit).astype(np.int32)
    return CandidateSets.from_sizes(ids, np.bincount(tokens[byte], minlength=len(bitmaps)))


@dataclasses.dataclass
class Running:
    """A sequence in a slot, and the records that it has gathered, one entry a tick."""

    ticket: int
    member: int
    request: Request
    pages: list[int]
    routes: list[np.ndarray]
    ticks: list[tuple[np.ndarray, ...]] = dataclasses.field(default_factory=list)
    candidates: list[CandidateSets] = dataclasses.field(default_factory=list)

    def finish(self, stop_tokens: tuple[int, ...]) -> Context:
        tokens, logprobs, entropy, versions = map(np.concatenate, zip(*self.ticks, strict=True))
        candidates = CandidateSets.join(self.candidates) if self.candidates else None
        routes = None
        if self.routes:
            routes = np.concatenate([*self.routes, np.full_like(self.routes[-1][:1], NO_ROUTE)])
        finish: Literal["stop", "length"] = "stop" if tokens[-1] in stop_tokens else "length"
        completion = Segment(tokens, True, logprobs, entropy, versions, candidates, finish)
        return Context((Segment(np.asarray(self.request.prompt, np.int32)), completion), routes)
