"""The phases of a step: each runs one program, while some kinds of arrays are alive on the devices."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, Literal

import jax

from mimo_jax.data.packing import Batch
from mimo_jax.model.encoders.embedding import embed_round, encode, encoders_of, trained_encoder
from mimo_jax.model.parameters import part, publish
from mimo_jax.sampling.replica import Replica
from mimo_jax.sampling.state import Weights
from mimo_jax.shapes import laid_out
from mimo_jax.training.planning.media import largest_inputs, largest_items, with_media
from mimo_jax.training.programs import Programs

Part = Literal["train", "decode"]


@dataclasses.dataclass(frozen=True)
class Phase:
    """Each dict holds shapes and layouts, by kind of array."""

    name: str
    lower: Callable[[], jax.stages.Lowered]
    reads: dict[str, Any]  # The program's arguments.
    beside: dict[str, Any]  # All else that is alive, its results included.
    makes: str | None = None  # The kind of its results.


def phases(programs: Programs, only: Part | None = None, media: bool = False) -> list[Phase]:
    """Lists a step's phases in order. With `only`, lists just the trainer's, or just a lone sampler's.

    With `media`, those of the model's encoders too.
    """
    encoders = list(largest_items(programs)) if media else []
    weights = programs.published
    if only == "decode":
        return _sampling(programs, weights, None, encoders)

    trainer, precision = programs.trainer, programs.precision("backbone")
    masters, optimizer = state = trainer.abstract_state
    grads, unshared = trainer.abstract_grads, programs.unshared(programs.masters.backbone)
    held = programs.masters._replace(backbone=unshared)  # The rest are counted as compute weights.
    packed = with_media(programs) if encoders else programs.largest_batch
    batch = packed._replace(media=())
    online = programs.online
    optimizers = [optimizer, online and online.trainer.abstract_state.optimizer]
    lasting: dict[str, Any] = {"masters": held, "optimizer": optimizers}
    published = {"compute_weights": weights}
    if programs.adapts:
        lasting["adapter"] = masters
    if programs.references and not programs.config.rollout.devices:
        lasting["reference_weights"] = [each.published.backbone for each in programs.references.values()]
    inputs = {
        "accumulator": grads,
        "batch": packed._replace(routes=None, candidates=None),
        "replay_inputs": (batch.routes, batch.candidates),
    }
    # Only the weights that are about to change are dropped before the update.
    shared = part(weights.backbone, programs.shared)
    kept = [x for name, x in weights._asdict().items() if name not in programs.goal.trained.parts]
    if "backbone" in programs.goal.trained.parts:
        kept.append(shared)
    waiting = {"drafter_accumulator": online.trainer.abstract_grads} if online else {}

    def lower_publish() -> jax.stages.Lowered:
        if programs.config.model.lora.rank:
            return programs.publish_adapted.lower(unshared, programs.adapter)
        return publish.lower(unshared, precision, programs.execution)

    def lower_accumulate() -> jax.stages.Lowered:
        return trainer.accumulate.lower(programs.trained(weights), grads, programs.fixed(weights), batch)

    embedding, learning = _rounds(programs, packed, published | inputs, lasting | waiting)
    return [
        Phase("publish", lower_publish, {"masters": held}, lasting | published, "compute_weights"),
        *([] if only else _sampling(programs, weights, lasting | published, encoders)),
        *(_drafters_update(online, weights, lasting, shared) if online else []),
        *embedding,
        Phase("accumulate", lower_accumulate, published | inputs, lasting | waiting),
        *learning,
        Phase(
            "apply",
            lambda: trainer.apply.lower(state, grads),
            lasting | {"accumulator": grads},
            {"compute_weights": kept} | waiting,
        ),
    ]


def _rounds(
    programs: Programs, batch: Batch, reads: dict[str, Any], beside: dict[str, Any]
) -> tuple[list[Phase], list[Phase]]:
    """The encoders' phases before `accumulate`, and after it."""
    weights, before, after = encoders_of(programs.published.backbone), [], []
    for round in batch.media:
        assert batch.embedded is not None
        name, gradient = trained_encoder(round.inputs), batch.embedded.values
        embed = functools.partial(embed_round.lower, programs.model, programs.execution, weights, round)
        before.append(Phase(f"embed_{name}", embed, reads, beside))
        if name in reads["accumulator"]:
            arguments = (weights, reads["accumulator"], round, gradient)
            learn = functools.partial(programs.trainer.accumulate_round.lower, *arguments)
            after.append(
                Phase(f"accumulate_{name}", learn, reads | {"embeddings_gradient": gradient}, beside)
            )
    return before, after


def _drafters_update(online: Programs, weights: Weights, lasting: dict[str, Any], shared: Any) -> list[Phase]:
    trainer, batch, state = online.trainer, online.largest_batch, online.trainer.abstract_state
    grads = {"drafter_accumulator": trainer.abstract_grads}

    def lower_accumulate() -> jax.stages.Lowered:
        return trainer.accumulate.lower(weights.drafter, trainer.abstract_grads, weights.backbone, batch)

    reads = grads | {"compute_weights": weights, "batch": batch}
    return [
        Phase("accumulate_drafter", lower_accumulate, reads, lasting),
        Phase(
            "apply_drafter",
            lambda: trainer.apply.lower(state, trainer.abstract_grads),
            lasting | grads,
            {"compute_weights": shared},
        ),
    ]


def _sampling(
    programs: Programs, weights: Weights, trainers: dict[str, Any] | None, encoders: list[str]
) -> list[Phase]:
    """`trainers` are the arrays of a trainer on the same devices; None if there is no trainer at all."""
    replica = Replica(programs.spec, programs.capacity)
    if programs.config.rollout.devices:  # Then it has its devices to itself, and a copy of the weights.
        weights = laid_out(weights, replica.layouts(weights))
        trainers = None if trainers is None else {}
    lowered = functools.cache(lambda: replica.lower(weights))
    published = {"compute_weights": weights}
    shared = trainers is not None and not replica.converts(weights)
    own = published if shared else {"sampler_weights": replica.abstract_weights(weights)}
    cache = {"sampler_cache": replica.abstract_state}

    def phase(name: str, reads: dict[str, Any], makes: str | None = None) -> Phase:
        return Phase(name, lambda: lowered()[name], reads, (trainers or {}) | own | cache, makes)

    def encoding(name: str) -> Phase:
        execution = programs.spec.execution
        inputs = largest_inputs(programs, name, execution.mesh or programs.mesh)

        def lower() -> jax.stages.Lowered:
            held = encoders_of(replica.abstract_weights(weights).backbone)
            return encode.lower(programs.model, execution, held, inputs)

        return Phase(f"encode_{name}", lower, own | {"items": inputs}, (trainers or {}) | cache)

    loading = [] if shared or trainers is None else [phase("for_sampler", published, "sampler_weights")]
    feeding = [*map(encoding, encoders), phase("prefill", own | cache)]
    return [*loading, *feeding, phase("fork", cache), phase("decode", own | cache)]
