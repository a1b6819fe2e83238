"""Which config keys shrink each kind of memory."""

import re
from collections.abc import Mapping

from jax.sharding import Mesh

from mimo_jax.chips import GIB
from mimo_jax.training.programs import Programs

_REMEDIES = 3
_LEAST_SHARE = 0.02  # A kind of array with less of the phase's memory gets no remedy.
_ITEM_LIMITS = {  # For a model from random weights, and for one from a source.
    "vision": (
        "lower model.architecture.vision.max_pixels and max_video_pixels",
        "lower image_max_pixels and video_max_pixels in the source's config.json",
    ),
    "audio": (
        "lower model.architecture.audio.tokenizer.segment",
        "lower audio_segment_size in the source's config.json",
    ),
}


def advise(programs: Programs, phase: str, sizes: Mapping[str, int], refusal: str | None = None) -> list[str]:
    """Returns a few remedies for a phase that does not fit. The one for the most memory comes first."""
    if refusal and re.search(r"\b[vs]mem\b", refusal, re.IGNORECASE):
        return ["a kernel's blocks overflow the on-chip memory: raise mesh.tensor, or set model.kernels=xla"]
    remedies: dict[str, dict[str, int]] = {}
    large = [kind for kind in sizes.keys() - {"code"} if sizes[kind] >= _LEAST_SHARE * sum(sizes.values())]
    for kind in sorted(large, key=lambda kind: (-sizes[kind], kind)):
        remedies.setdefault(_remedy(programs, phase, kind), {})[kind] = sizes[kind]
    largest = sorted(remedies.items(), key=lambda item: -sum(item[1].values()))[:_REMEDIES]
    return [
        f"{', '.join(kinds)} ({sum(kinds.values()) / GIB:.2f} GiB): {remedy}" for remedy, kinds in largest
    ]


def _remedy(programs: Programs, phase: str, kind: str) -> str:
    config, experts = programs.config, programs.model.moe_layers > 0
    sampler = "rollout.mesh" if config.rollout.mesh.own else "mesh"

    def split_weights(key: str, mesh: Mesh | None) -> str:
        axes = [f"{key}.{axis}" for axis in ("expert", "fsdp", "tensor") if experts or axis != "expert"]
        source = f"in place of {key}.data" if mesh and mesh.shape["data"] > 1 else "with more devices"
        return f"raise {' or '.join(axes)}, {source}"

    def either(*options: tuple[bool, str]) -> str:
        return ", or ".join(text for applies, text in options if applies)

    rows_axis = "tensor" if programs.model.recurrent else "context"  # DeltaNet cannot split a row.
    shorter = "rollout.max_new_tokens and rollout.max_prompt_tokens"
    smaller_batch = (
        (config.micro_batch.rows > 1, "lower micro_batch.rows"),
        (True, f"raise mesh.{rows_axis}"),
        (True, f"lower micro_batch.tokens, {shorter}"),
    )
    if kind in ("temporaries", "items") and (encoder := phase.rpartition("_")[2]) in _ITEM_LIMITS:
        learns = phase.startswith("accumulate")
        return either(
            (learns and config.model.remat != "full", "set model.remat=full"),
            (learns, "set freeze_encoders=true"),
            (True, _ITEM_LIMITS[encoder][config.model.source is not None]),
        )
    if kind == "optimizer" and not config.memory.offload_optimizer:
        return "set memory.offload_optimizer=true"
    if kind == "sampler_weights" or (kind, phase) == ("temporaries", "for_sampler"):
        return either(
            (experts and not config.model.mxfp4, "set model.mxfp4=true"),
            (True, split_weights(sampler, programs.spec.execution.mesh)),
        )
    if kind == "sampler_cache" or (kind == "temporaries" and phase in ("prefill", "fork", "decode")):
        # Splitting a lane's cache further leaves fewer lanes, and so helps only a lane with one slot.
        many = programs.capacity.slots > 1
        copied = programs.spec.execution.shards("kv_heads") > programs.model.global_attention.kv_heads
        return either(
            (many, "lower rollout.slots"),
            (copied, f"lower {sampler}.tensor to the number of KV heads"),
            (not many and not (copied and programs.model.recurrent), f"raise {sampler}.{rows_axis}"),
            (True, f"lower {shorter}"),
        )
    if kind == "temporaries" and phase.startswith("accumulate"):
        return either((config.model.remat != "full", "set model.remat=full"), *smaller_batch)
    if kind == "replay_inputs":
        return either(*smaller_batch, (True, "turn off replay.candidates or replay.routes"))
    if kind in ("batch", "embeddings_gradient"):
        return either(*smaller_batch)
    return split_weights("mesh", programs.mesh)
