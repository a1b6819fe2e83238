"""The Pallas TPU kernels of `fused_loss`.

A tile of logits is [head rows, tokens]. Tokens fill a TPU's 128 lanes, so each statistic is a row of numbers,
and a sum over the vocabulary adds whole registers. Per-token arrays likewise have tokens last.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from pallas_kernels._common import Ref, dot, precision_for

EXCLUDED = -1e30  # The logit outside a set. Finite, so that an empty set gives no NaN.
WORD = 32  # Bits of a bitmap's element.

_MIB = 2**20
_VMEM_LIMIT = 60 * _MIB  # A core of v5p or tpu7x has 64; one of v5e or v6e has 128.


def _tile(length: int, unit: int, most: int, row_bytes: int, budget: int) -> int:
    """The rows of a tile: at most `most` and `budget` bytes, in multiples of `unit`, with little padding."""
    most = max(unit, min(most, budget // row_bytes) // unit * unit)
    return pl.cdiv(length, pl.cdiv(length, most) * unit) * unit


def _logits(
    hidden: Ref, head: Ref, members: Ref | None, first_row: jax.Array, vocab_size: int, temperature: float
) -> tuple[jax.Array, jax.Array]:
    """A tile of logits, and the id of each one's row."""
    logits = dot(head[...], hidden[...], transpose_b=True) * (1 / temperature)
    rows = first_row + lax.broadcasted_iota(jnp.int32, logits.shape, 0)
    if members is not None:
        shape = (WORD, logits.shape[1])
        words = jnp.concatenate(
            [jnp.broadcast_to(members[i : i + 1], shape) for i in range(members.shape[0])]
        )
        logits = jnp.where((words >> (rows & WORD - 1)) & 1 == 1, logits, EXCLUDED)
    if vocab_size % len(logits):  # The last tile reads past the head's end.
        logits = jnp.where(rows < vocab_size, logits, EXCLUDED)
    return logits, rows


def _forward_kernel(vocab_size: int, temperature: float, inputs: list[Ref], outputs: list[Ref]) -> None:
    """An online softmax: with m the largest logit so far, it sums exp(z − m) and exp(z − m)·(z − m)."""
    hidden, head, members, ids = inputs
    chosen, maximum, total, moment = outputs

    @pl.when(pl.program_id(1) == 0)
    def _start() -> None:
        chosen[...], maximum[...] = jnp.full_like(chosen, EXCLUDED), jnp.full_like(maximum, EXCLUDED)
        total[...], moment[...] = jnp.zeros_like(total), jnp.zeros_like(moment)

    logits, rows = _logits(hidden, head, members, pl.program_id(1) * head.shape[0], vocab_size, temperature)
    new_maximum = jnp.maximum(maximum[...], logits.max(axis=0, keepdims=True))
    shifted, shift = logits - new_maximum, maximum[...] - new_maximum
    weights, decay = jnp.exp(shifted), jnp.exp(shift)
    moment[...] = decay * (moment[...] + shift * total[...]) + (weights * shifted).sum(axis=0, keepdims=True)
    total[...] = decay * total[...] + weights.sum(axis=0, keepdims=True)
    maximum[...] = new_maximum

    @pl.loop(0, ids.shape[0], unroll=ids.shape[0] == 1)
    def _choose(k: jax.Array) -> None:
        found = jnp.where(rows == ids[k], logits, EXCLUDED).max(axis=0, keepdims=True)
        chosen[k] = jnp.maximum(chosen[k], found)


def _backward_kernel(vocab_size: int, temperature: float, inputs: list[Ref], outputs: list[Any]) -> None:
    """Recomputes a tile of logits, and turns it into their gradient and a term of the head's."""
    hidden, head, members, ids, normalizer, d_chosen, d_normalizer, *d_moment = inputs
    slopes, d_head = outputs
    logits, rows = _logits(hidden, head, members, pl.program_id(0) * head.shape[0], vocab_size, temperature)

    def add_chosen(k: jax.Array, d_logits: jax.Array) -> jax.Array:
        return d_logits + jnp.where(rows == ids[k], d_chosen[k], 0)

    logprobs = logits - normalizer[...]
    factor = d_normalizer[...] + d_moment[0][...] * logprobs if d_moment else d_normalizer[...]
    d_logits = factor * jnp.exp(logprobs)
    d_logits = lax.fori_loop(0, ids.shape[0], add_chosen, d_logits, unroll=ids.shape[0] == 1)
    slopes[...] = jnp.where(logits == EXCLUDED, 0, d_logits * (1 / temperature)).astype(slopes.dtype)
    if d_head is None:
        return

    @pl.when(pl.program_id(1) == 0)
    def _start() -> None:
        d_head[...] = jnp.zeros_like(d_head)

    d_head[...] += dot(slopes[...], hidden[...])


class _Grid:
    """Tiles of tokens against tiles of the head. One side stays in VMEM while the other streams past it.

    The longer the tile that stays, the more arithmetic each streamed byte feeds. Sizes in bytes bound both.
    """

    def __init__(self, hidden: jax.Array, head: jax.Array, tokens_stay: bool) -> None:
        # A float32 product also holds the bfloat16 parts of its operands.
        row_bytes = head.shape[1] * (8 if head.dtype == jnp.float32 else 2)
        most, budget = (1024, 12 * _MIB) if tokens_stay else (512, 4 * _MIB)
        self.tokens = _tile(len(hidden), 128, most, row_bytes, budget)
        self.rows = _tile(len(head), 128, 512, row_bytes, 6 * _MIB)
        self.token_tiles, self.row_tiles = pl.cdiv(len(hidden), self.tokens), pl.cdiv(len(head), self.rows)
        self.length = self.token_tiles * self.tokens
        self._hidden, self._head, self._order = hidden, head, 1 if tokens_stay else -1

    def spec(self, shape: tuple[int | None, ...], place: Any) -> pl.BlockSpec:
        """`place(token tile, row tile)` is the index of the block."""
        return pl.BlockSpec(shape, lambda *step: place(*step[:: self._order]))

    def by_token(self, x: Any) -> pl.BlockSpec:
        return self.spec((*x.shape[:-1], self.tokens), lambda i, _: (0,) * (x.ndim - 1) + (i,))

    def by_row(self) -> pl.BlockSpec:
        return self.spec((self.rows, self._head.shape[1]), lambda _, j: (j, 0))

    def run(
        self,
        kernel: Any,
        temperature: float,
        members: jax.Array | None,
        per_token: list[jax.Array],
        outputs: Sequence[tuple[jax.ShapeDtypeStruct | None, pl.BlockSpec | None]],
        interpret: bool,
    ) -> list[jax.Array]:
        def padded(x: jax.Array) -> jax.Array:
            return jnp.pad(x, [(0, self.length - len(x))] + [(0, 0)] * (x.ndim - 1))

        per_token = [jnp.expand_dims(padded(x).T, -2) for x in per_token]
        members_spec = None
        if members is not None:
            words = self.rows // WORD
            members = jnp.pad(padded(members), [(0, 0), (0, self.row_tiles * words - members.shape[1])])
            members = members.view(jnp.int32).T.reshape(self.row_tiles, words, self.length)
            members_spec = self.spec((None, words, self.tokens), lambda i, j: (j, 0, i))
        hidden_spec = self.spec((self.tokens, self._head.shape[1]), lambda i, _: (i, 0))
        return pl.pallas_call(
            functools.partial(kernel, len(self._head), temperature),
            grid=(self.token_tiles, self.row_tiles)[:: self._order],
            in_specs=[[hidden_spec, self.by_row(), members_spec, *map(self.by_token, per_token)]],
            out_specs=[[spec for _, spec in outputs]],
            out_shape=[[shape for shape, _ in outputs]],
            compiler_params=pltpu.CompilerParams(
                dimension_semantics=("parallel", "arbitrary"), vmem_limit_bytes=_VMEM_LIMIT
            ),
            interpret=interpret,
            name=f"fused_loss{kernel.__name__}",
        )([padded(self._hidden), self._head, members, *per_token])[0]


def forward(
    hidden: jax.Array,
    head: jax.Array,
    ids: jax.Array,
    members: jax.Array | None,
    temperature: float,
    interpret: bool,
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The logits of `ids` [N, K], the log-sum-exp [N] and the entropy [N]."""
    grid = _Grid(hidden, head, tokens_stay=True)
    shapes = [jax.ShapeDtypeStruct((*k, 1, grid.length), jnp.float32) for k in (ids.shape[1:], (), (), ())]
    outputs = [(shape, grid.by_token(shape)) for shape in shapes]
    results = grid.run(_forward_kernel, temperature, members, [ids], outputs, interpret)
    chosen, maximum, total, moment = (x[..., 0, : len(hidden)].T for x in results)
    entropy = jnp.where(maximum == EXCLUDED, 0, jnp.log(total) - moment / total)
    return chosen, maximum + jnp.log(total), entropy


def fused_loss_gradients(
    hidden: jax.Array,
    head: jax.Array,
    ids: jax.Array,
    members: jax.Array | None,
    normalizer: jax.Array,
    cotangents: tuple[jax.Array, ...],
    *,
    temperature: float = 1.0,
    of_head: bool = True,
    interpret: bool = False,
) -> tuple[jax.Array, Any]:
    """The backward pass for one slice of the vocabulary, for a caller that loops over the slices.

    `head` is a few thousand of the rows that `normalizer` was taken over, `ids` and `members` count from the
    first of them, and `cotangents` are what `Softmax.cotangents` gives.

    Returns:
        In float32, these rows' term of the gradient of `hidden`, and their own gradient if `of_head`.
    """
    grid = _Grid(hidden, head, tokens_stay=False)
    tile = grid.spec((grid.rows, grid.tokens), lambda i, j: (j, i))
    outputs = [
        (jax.ShapeDtypeStruct((len(head), grid.length), head.dtype), tile),
        (jax.ShapeDtypeStruct(head.shape, jnp.float32), grid.by_row()) if of_head else (None, None),
    ]
    per_token = [ids, normalizer, *cotangents]
    slopes, d_head = grid.run(_backward_kernel, temperature, members, per_token, outputs, interpret)
    # A second accumulator would not fit in VMEM, and a second kernel would compute the logits again.
    return product("vn,vd->nd", slopes[:, : len(hidden)], head), d_head


def product(spec: str, a: jax.Array, b: jax.Array) -> jax.Array:
    return jnp.einsum(spec, a, b, precision=precision_for(b.dtype), preferred_element_type=jnp.float32)
