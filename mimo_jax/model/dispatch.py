"""Sends tokens to their experts and combines the results, without dropping any (report, section 6.4).

A pair is a token and one of its k experts. Within a device, pairs are sorted by expert. Between the devices
(ranks) of the expert axis they travel in rounds, with a fixed capacity from each rank to each other, until
none remains. So buffer sizes never depend on the load, and an overloaded rank only costs more rounds.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array, Float, Int

from mimo_jax.model import grouped
from mimo_jax.model.execution import Execution
from mimo_jax.model.frozen import Wanted, overlaid, sparing_vjp
from mimo_jax.model.layers import PROJECTION, swiglu
from mimo_jax.model.matmul import take_rows
from mimo_jax.sizes import ceil_div

NO_ROUTE = -1
ExpertWeights = dict[str, grouped.Matrices]  # "gate", "up" and "down", of this device's experts.


def mix_experts(
    x: Float[Array, "N D"],
    experts: Int[Array, "N k"],
    gates: Float[Array, "N k"],
    weights: ExpertWeights,
    execution: Execution,
) -> Float[Array, "N D"]:
    """Σ_i gate_i · expert_i(x), at the cost of the chosen experts alone. NO_ROUTE costs nothing."""
    x = x.astype(weights["gate"].dtype)
    if execution.shards("experts") == 1:
        return _mix_here(x, experts, gates, weights, execution)
    return _mix_in_rounds(execution, x, experts, gates, weights)


def round_capacity(pairs: int, execution: Execution) -> int:
    """How many of its `pairs` a device sends to each rank in one round."""
    return max(1, int(execution.expert_capacity * pairs / execution.shards("experts")))


class _Seating(NamedTuple):
    """The pair in each row of a buffer, and the row of each pair. An index out of bounds means none."""

    pairs: Int[Array, "R"]
    rows: Int[Array, "N k"]

    @property
    def by_pair(self) -> "_Seating":
        """For arrays that have a row for each pair rather than for each token."""
        return _Seating(self.pairs, self.rows.reshape(-1, 1))


# `_spread` and `_collect` are each other's gradient. Autodiff would use a scatter, which is far slower.
@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _spread(execution: Execution, x: Float[Array, "N D"], seating: _Seating) -> Float[Array, "R D"]:
    """Copies tokens to their rows. Empty rows repeat the last token, as zeroing them would take a pass."""
    return take_rows(x, seating.pairs // seating.rows.shape[1], execution)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _collect(execution: Execution, y: Float[Array, "R D"], seating: _Seating) -> Float[Array, "N D"]:
    if kernel := execution.backend(y.dtype).sum_rows:
        return kernel(y, seating.rows)
    return y.at[seating.rows.T].get(mode="fill", fill_value=0).sum(axis=0, dtype=jnp.float32)


def _spread_backward(execution: Execution, seating: _Seating, cotangent: Array) -> tuple[Array, None]:
    return _collect(execution, cotangent, seating).astype(cotangent.dtype), None


def _collect_backward(
    execution: Execution, saved: tuple[_Seating, Array], cotangent: Array
) -> tuple[Array, None]:
    return _spread(execution, cotangent.astype(saved[1].dtype), saved[0]), None


_spread.defvjp(lambda execution, x, seating: (_spread(execution, x, seating), seating), _spread_backward)
_collect.defvjp(
    lambda execution, y, seating: (_collect(execution, y, seating), (seating, y[:0])), _collect_backward
)


def _stable_order(keys: Int[Array, "P"], bound: int) -> Int[Array, "P"]:
    """`argsort` of keys below `bound`. Sorting a single array compiles four times faster for a TPU."""
    if bound * len(keys) >= 2**31:
        return jnp.argsort(keys)
    return jax.lax.sort(keys * len(keys) + jnp.arange(len(keys)), is_stable=False) % len(keys)


class _Queues(NamedTuple):
    """Pairs sorted by destination. Those without one come last."""

    order: Int[Array, "pairs"]
    ranks: Int[Array, "N k"]  # The inverse of `order`.
    loads: Int[Array, "queues"]

    @classmethod
    def of(cls, destinations: Int[Array, "N k"], count: int) -> "_Queues":
        destinations = jnp.where(destinations < 0, count, destinations).astype(jnp.int32)
        order = _stable_order(destinations.reshape(-1), count + 1)
        ranks = jnp.zeros_like(order).at[order].set(jnp.arange(len(order)), unique_indices=True)
        loads = jnp.sum(destinations.reshape(-1) == jnp.arange(count)[:, None], axis=1, dtype=jnp.int32)
        return cls(order, ranks.reshape(destinations.shape), loads)

    def end_to_end(self, rows: int) -> _Seating:
        """Lays out the queues without gaps. For a TPU, this compiles much faster than `seat` with tile=1."""
        seated, pairs = self.loads.sum(), jnp.pad(self.order, (0, rows - len(self.order)))
        return _Seating(
            jnp.where(jnp.arange(rows) < seated, pairs, len(self.order)),
            jnp.where(self.ranks < seated, self.ranks, rows),
        )

    def seat(
        self, offsets: Int[Array, "queues"], owners: Int[Array, "tiles"], tile: int, skip: Any, most: int
    ) -> _Seating:
        """Lays up to `most` pairs of each queue, after its first `skip`, into a buffer from its offset.

        The buffer is made of tiles of rows, and `owners` says to which queue each belongs.
        """
        rows, firsts = len(owners) * tile, jnp.cumsum(self.loads) - self.loads + skip
        counts = jnp.minimum(self.loads - skip, most)
        wanted = jnp.arange(rows).reshape(-1, tile) - offsets[owners, None]
        pairs = self.order.at[firsts[owners, None] + wanted].get(mode="clip")
        places = self.ranks.reshape(-1) - firsts[:, None]  # Each pair's offset from each queue's start.
        seats = jnp.where((places >= 0) & (places < counts[:, None]), offsets[:, None] + places, rows)
        pairs = jnp.where(wanted < counts[owners, None], pairs, len(self.order)).reshape(rows)
        return grouped.computed_once(_Seating(pairs, seats.min(axis=0).reshape(self.ranks.shape)))


def _mix_here(x: Array, experts: Array, gates: Array, weights: ExpertWeights, execution: Execution) -> Array:
    """`mix_experts` for pairs whose experts are all on this device."""
    count = len(weights["gate"])
    tile, rows = grouped.arrangement(experts.size, weights["gate"], execution)
    queues = _Queues.of(experts, count)
    sizes = ceil_div(queues.loads, tile) * tile
    if tile == 1:
        seating = queues.end_to_end(rows)
    else:
        offsets = jnp.cumsum(sizes) - sizes
        owners = jnp.searchsorted(offsets[1:], jnp.arange(0, rows, tile), "right", method="compare_all")
        seating = queues.seat(offsets, owners, tile, 0, rows)

    def project(x: Array, name: str) -> Array:
        return grouped.grouped_matmul(x, weights[name], sizes, tile, execution)

    x = _spread(execution, x, seating)
    gate, up = (checkpoint_name(project(x, name), PROJECTION) for name in ("gate", "up"))
    # The gates are applied before the last product, so the backward pass does not need its result. A gate
    # of 0 keeps the empty rows out of every gradient.
    gates = jnp.where(
        seating.pairs[:, None] < gates.size, _spread(execution, gates.reshape(-1, 1), seating.by_pair), 0
    )
    return _collect(execution, project(swiglu(gate, up, execution, gates), "down"), seating)


def _plan(execution: Execution, experts: Array, weights: ExpertWeights) -> tuple[_Queues, Int[Array, ""]]:
    """A queue for each rank, and the number of rounds. All devices must run the same number."""
    queues = _Queues.of(experts // len(weights["gate"]), execution.shards("experts"))
    longest = execution.max(queues.loads.max(), "devices")
    return queues, ceil_div(longest, round_capacity(experts.size, execution))


def _round(
    execution: Execution,
    queues: _Queues,
    number: Array,
    experts: Array,
    x: Array,
    gates: Array,
    weights: ExpertWeights,
) -> Float[Array, "N D"]:
    """What the pairs of one round add to the result."""
    ranks, capacity = jnp.arange(len(queues.loads)), round_capacity(experts.size, execution)
    with jax.named_scope("dispatch"):
        seating = queues.seat(ranks * capacity, ranks, capacity, number * capacity, capacity)
        local = (experts % len(weights["gate"])).reshape(-1)
        local = local.at[seating.pairs].get(mode="fill", fill_value=NO_ROUTE)
        gates = _spread(execution, gates.reshape(-1, 1), seating.by_pair)[:, 0]
        x, local, gates = execution.exchange((_spread(execution, x, seating), local, gates), "experts")
    y = _mix_here(x, local[:, None], gates[:, None], weights, execution).astype(x.dtype)
    with jax.named_scope("combine"):
        return _collect(execution, execution.exchange(y, "experts"), seating)


def _forward(execution: Execution, x: Array, experts: Array, gates: Array, weights: ExpertWeights) -> Array:
    queues, rounds = _plan(execution, experts, weights)

    def add_round(number: Array, y: Array) -> Array:
        return y + _round(execution, queues, number, experts, x, gates, weights)

    return jax.lax.fori_loop(0, rounds, add_round, jnp.zeros(x.shape, jnp.float32))


def _backward(
    wanted: tuple[Wanted, ...], execution: Execution, inputs: Any, cotangent: Array
) -> tuple[Array, None, Array, Any]:
    """Runs each round again: keeping their activations would take memory that grows with the load."""
    x, experts, gates, weights = inputs
    queues, rounds = _plan(execution, experts, weights)
    primals = (x, gates, wanted[-1].select(weights))

    def run(number: Array, x: Array, gates: Array, trained: Any) -> Array:
        return _round(execution, queues, number, experts, x, gates, overlaid(weights, trained))

    def add_round(number: Array, grads: Any) -> Any:
        _, pullback = jax.vjp(functools.partial(run, number), *primals)
        return jax.tree.map(jnp.add, grads, pullback(cotangent))

    zeros = jax.tree.map(lambda x: jnp.zeros(x.shape, jnp.float32), primals)
    grads = jax.lax.fori_loop(0, rounds, add_round, zeros)
    grad_x, grad_gates, grad_weights = jax.tree.map(lambda grad, x: grad.astype(x.dtype), grads, primals)
    return grad_x, None, grad_gates, grad_weights


_mix_in_rounds = sparing_vjp(
    _forward, lambda _, execution, *inputs: (_forward(execution, *inputs), inputs), _backward, static=1
)
