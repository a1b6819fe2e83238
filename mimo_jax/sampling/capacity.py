"""A replica's sizes, from which its programs take their shapes."""

import dataclasses
from typing import Self

import jax
import jax.numpy as jnp

from mimo_jax.errors import UserError
from mimo_jax.model.cache import page_size
from mimo_jax.sampling.state import Spec, allocate
from mimo_jax.shapes import bytes_of
from mimo_jax.sizes import ceil_div, round_up

HOST_BYTES = 1 << 30
_NARROWING = 4  # The ratio between successive batch widths. Each width is a program to compile.


@dataclasses.dataclass(frozen=True)
class Capacity:
    """Each shard of the batch is a lane, with slots, prompt rows and pages of its own."""

    lanes: int
    widths: tuple[int, ...]  # How many of each lane's slots a tick may compute, in rising order.
    prompt_rows: int  # How many prompts each lane can prefill at once.
    pages: int  # The size of each lane's pool.
    chunk: int  # Tokens of a prompt that are prefilled at a time.
    max_tokens: int  # The longest prompt plus the longest completion.
    page_size: int
    host_bytes: int  # The host memory for the idle contexts of all lanes.
    page_bytes: int
    ring_bytes: int  # The size of one sequence's rings.

    @classmethod
    def of(
        cls,
        spec: Spec,
        slots: int,
        max_prompt_tokens: int,
        max_new_tokens: int,
        *,
        group_size: int = 1,
        cache_tokens: int | None = None,
        host_bytes: int = HOST_BYTES,
        min_slots: int | None = None,
    ) -> Self:
        """Sizes for decoding at least `slots` sequences at once, with prompts and completions this long.

        Args:
          group_size: How many sequences usually share a prompt.
          cache_tokens: The size of the pool of pages. By default, it is enough that no group ever waits.
          min_slots: With few live slots, ticks compute narrower batches, down to this. By default, never.
        """
        lanes, size, tuning = spec.execution.shards("batch"), page_size(spec.execution), spec.execution.tuning
        chunk = min(round_up(max_prompt_tokens, 8), tuning.prefill_chunk)
        fewest = spec.execution.backend(jnp.dtype(spec.precision.dtype)).min_slots
        widest, narrowest = (ceil_div(max(n, fewest), lanes) for n in (slots, min_slots or slots))
        widths = [widest]
        while widths[0] > narrowest:
            widths.insert(0, max(ceil_div(widths[0], _NARROWING), narrowest))
        rows = min(ceil_div(slots, lanes), ceil_div(tuning.prefill_tokens, chunk))
        max_tokens = max_prompt_tokens + max_new_tokens

        longest = ceil_div(max_tokens, size)
        groups = 2 * ceil_div(widest, group_size) + rows  # A group's last members run beside the next's.
        shared = groups * ceil_div(max_prompt_tokens, size) + widest * (ceil_div(max_new_tokens, size) + 1)
        pages = max(min(shared, (widest + rows) * longest), longest + 1)
        if cache_tokens is not None:
            pages, least = cache_tokens // (lanes * size), (longest + 1) * lanes * size
            if cache_tokens < least:
                raise UserError(
                    f"cache_tokens={cache_tokens} cannot hold a sequence of {max_tokens} tokens"
                    f"{' in each lane' if lanes > 1 else ''}; raise it to {least}, or allow fewer tokens"
                )
        one, _ = jax.eval_shape(lambda: allocate(spec, 1, 1, 1, max_tokens))
        page_bytes, ring_bytes = (bytes_of(tree) // lanes for tree in (one.pages, one.rings))
        return cls(
            lanes, tuple(widths), rows, pages, chunk, max_tokens, size, host_bytes, page_bytes, ring_bytes
        )

    @property
    def slots(self) -> int:
        """The number of slots in each lane."""
        return self.widths[-1]

    @property
    def table_width(self) -> int:
        return self.pages_for(self.max_tokens)

    def pages_for(self, tokens: int) -> int:
        return ceil_div(tokens, self.page_size)
