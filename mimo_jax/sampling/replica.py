"""What the sampler keeps on the devices, behind calls that take and return NumPy arrays.

A replica may span hosts, which must all make the same calls in the same order.
"""

import dataclasses
import functools
from typing import Any, NamedTuple, Self

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jaxtyping import Int

from mimo_jax import hosts
from mimo_jax import mesh as mesh_lib
from mimo_jax.model.cache import Cursor, Ring
from mimo_jax.model.encoders.embedding import Embedded, Inputs, encode, encoders_of
from mimo_jax.model.execution import Execution
from mimo_jax.model.moe import NO_ROUTE
from mimo_jax.model.parameters import for_sampler, matrix_reordering, parameter_shardings
from mimo_jax.sampling import decoding, programs
from mimo_jax.sampling.capacity import Capacity
from mimo_jax.sampling.offload import Cache, HostStore, Transfers
from mimo_jax.sampling.slots import Emitted, Slots
from mimo_jax.sampling.state import STATE_SPECS, Spec, State, Weights, allocate, weight_specs
from mimo_jax.shapes import laid_out


class Chunk(NamedTuple):
    """The next tokens of each prompt row."""

    tokens: Int[np.ndarray, "B T"]
    cursor: Cursor
    counts: Int[np.ndarray, "B"]
    replay: Int[np.ndarray, "B T moe_layers k"] | None  # The routes of tokens that have been fed before.
    media: Embedded | None = None

    @classmethod
    def empty(cls, spec: Spec, capacity: Capacity, rows: int) -> Self:
        shape, model = (capacity.lanes * rows, capacity.chunk), spec.model
        replay = None
        if model.moe and model.moe_layers:
            replay = np.full((*shape, model.moe_layers, model.moe.top_k), NO_ROUTE, np.int16)
        cursor = Cursor(np.zeros(shape[0], np.int32), np.zeros((shape[0], capacity.table_width), np.int32))
        return cls(np.zeros(shape, np.int32), cursor, np.zeros(shape[0], np.int32), replay)


def _converted(spec: Spec, source: Mesh | None, weights: Weights) -> Weights:
    trainer, sampler = Execution(source), spec.execution
    return Weights(*(tree and for_sampler(tree, spec.precision, trainer, sampler) for tree in weights))


class Replica:
    """Samples from the weights last given to `load`. See `programs`, `decoding` and `offload`.

    An engine uses `spec`, `capacity`, and the calls from `encode` on, so a stand-in can pass them on.
    """

    def __init__(self, spec: Spec, capacity: Capacity) -> None:
        self.spec, self.capacity = spec, capacity
        self._mesh = spec.execution.mesh or mesh_lib.make_mesh(devices=jax.local_devices()[:1])
        specs = (STATE_SPECS, STATE_SPECS.rings)
        layouts = jax.tree.map(functools.partial(NamedSharding, self._mesh), specs)
        self._allocate = jax.jit(allocate, static_argnums=range(5), out_shardings=layouts)
        self._weights: Weights | None = None
        self._caches: dict[Cache, Any] = {}
        self.host = HostStore(spec, self._mesh, capacity.lanes)

    def load(self, weights: Weights | None, copy: bool = False) -> None:
        """Takes the trainer's published weights, between ticks; None frees them and the caches.

        With `copy`, they come from other devices than the replica's.
        """
        self._weights = None  # Frees the old weights first, so that both are never held.
        if weights is None:
            self._caches = {}
            self.host.clear()
            return
        self._weights = weights = self._needed(weights)
        if copy:
            self._weights = weights = jax.device_put(weights, self.layouts(weights))
        if self.converts(weights):
            self._weights = self._converter(weights)(self.spec, self._source(weights), self._weights)
        if not self._caches:
            self._make_caches()

    def resize(self, capacity: Capacity) -> None:
        """Starts again with empty caches of these sizes, which need a new engine. The weights stay."""
        self.capacity, self._caches = capacity, {}  # Frees the old caches first.
        self.host = HostStore(self.spec, self._mesh, capacity.lanes)
        self._make_caches()

    def _make_caches(self) -> None:
        state, prompts = self._allocate(self.spec, *self._sizes)
        self._caches = {"pages": state.pages, "slots": state.rings, "prompts": prompts}

    @property
    def weights(self) -> Weights:
        """Those that it samples from, which may be repacked."""
        assert self._weights is not None
        return self._weights

    def _needed(self, weights: Weights) -> Weights:
        return weights if self.spec.drafter else Weights(weights.backbone)

    def _source(self, weights: Weights) -> Mesh | None:
        return weights.backbone["embedding"].sharding.mesh if self._mesh.size > 1 else None

    def layouts(self, weights: Weights) -> Any:
        return Weights(*(tree and parameter_shardings(tree, self._mesh) for tree in weights))

    def _converter(self, weights: Weights) -> Any:
        # Without explicit layouts, JAX replicates a result whose layout the trainer's mesh cannot express.
        layouts = self.layouts(self._needed(weights))
        if self._mesh.size == 1:  # Its tree may gain a head.
            layouts = mesh_lib.sharding(self._mesh)
        return jax.jit(_converted, static_argnums=(0, 1), out_shardings=layouts)

    def _conversion(self, weights: Weights) -> jax.stages.Traced:
        return self._converter(weights).trace(self.spec, self._source(weights), self._needed(weights))

    def converts(self, weights: Weights) -> bool:
        """Whether the sampler needs weights of its own. Otherwise it reads the trainer's buffers."""
        precision = self.spec.precision
        repacks = precision.mxfp4 or matrix_reordering(precision, self.spec.execution) is not None
        return repacks or self._source(weights) not in (None, self._mesh)

    @property
    def abstract_state(self) -> tuple[State, dict[str, Ring]]:
        """The shapes and layouts of the slots' caches, and of the prompts' rings."""
        shapes = self._allocate.eval_shape(self.spec, *self._sizes)
        return self._abstract(shapes, (STATE_SPECS, STATE_SPECS.rings))

    def abstract_weights(self, weights: Weights) -> Weights:
        """What the sampler holds, given the shapes of the published weights."""
        shapes = self._conversion(weights).out_info
        return self._abstract(shapes, weight_specs(shapes))

    def lower(self, weights: Weights) -> dict[str, jax.stages.Lowered]:
        return {name: traced.lower() for name, traced in self.trace(weights).items()}

    def trace(self, weights: Weights) -> dict[str, jax.stages.Traced]:
        """The programs that the calls run, for published weights of these shapes and layouts."""
        spec, capacity, own = self.spec, self.capacity, self.abstract_weights(weights)
        state, prompts = self.abstract_state
        chunk = Chunk.empty(spec, capacity, capacity.prompt_rows)
        slots = Slots.idle(capacity.lanes * capacity.slots, capacity.table_width)
        chunk, slots = self._abstract((chunk, slots), mesh_lib.partition_spec("batch"))
        traced = {
            "prefill": programs.prefill.trace(spec, own, State(state.pages, prompts), *chunk),
            "fork": programs.fork.trace(spec, state, prompts, *[slots.anchors] * 3),
            "decode": decoding.decode.trace(spec, own, state, slots, np.int32(1), np.int32(1)),
        }
        if self.converts(weights):
            traced["for_sampler"] = self._conversion(weights)
        return traced

    def _abstract(self, tree: Any, specs: Any) -> Any:
        return laid_out(tree, jax.tree.map(functools.partial(NamedSharding, self._mesh), specs))

    @property
    def _sizes(self) -> tuple[int, ...]:
        capacity = self.capacity
        return capacity.slots, capacity.prompt_rows, capacity.pages, capacity.max_tokens

    def _by_row(self, *arrays: Any) -> Any:
        return hosts.place(arrays, mesh_lib.sharding(self._mesh, "batch"))

    def encode(self, inputs: Inputs) -> np.ndarray:
        """Encodes one row of media items on each device, and returns their embeddings."""
        assert self._weights is not None
        placed, spec = hosts.place(inputs, mesh_lib.sharding(self._mesh, "devices")), self.spec
        return hosts.fetch(encode(spec.model, spec.execution, encoders_of(self._weights.backbone), placed))

    def prefill(self, chunk: Chunk) -> np.ndarray | None:
        caches = self._caches
        state = State(caches["pages"], caches["prompts"])
        (caches["pages"], caches["prompts"]), routes = programs.prefill(
            self.spec, self._weights, state, *self._by_row(*chunk)
        )
        return hosts.fetch(routes)

    def fork(self, rows: np.ndarray, source_pages: np.ndarray, target_pages: np.ndarray) -> None:
        caches = self._caches
        state = State(caches["pages"], caches["slots"])
        caches["pages"], caches["slots"] = programs.fork(
            self.spec, state, caches["prompts"], *self._by_row(rows, source_pages, target_pages)
        )

    def move(self, rows: np.ndarray) -> None:
        if self._caches["slots"]:
            self._caches["slots"] = programs.move(self.spec, self._caches["slots"], *self._by_row(rows))

    def decode(self, slots: Slots, block: int, steps: int, min_live: int) -> Emitted:
        caches, spec = self._caches, dataclasses.replace(self.spec, block=block)
        state = State(caches["pages"], caches["slots"])
        (caches["pages"], caches["slots"]), emitted = decoding.decode(
            spec, self._weights, state, *self._by_row(slots), np.int32(steps), np.int32(min_live)
        )
        self.host.settle()  # While an accelerator decodes.
        return hosts.fetch(emitted)

    def transfer(self, transfers: Transfers) -> None:
        self.host.start(transfers, self._caches)

    def land(self) -> None:
        self.host.land(self._caches)
