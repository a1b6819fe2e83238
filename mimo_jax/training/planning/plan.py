"""`mimo-jax plan`: compiles a config's RL step for GPUs or a TPU slice, without them, data or weights."""

import collections
import math
from collections.abc import Sequence
from typing import Any, get_args

import jax

from mimo_jax import compile_cache, progress, runtime
from mimo_jax.checkpoint.sources import ModelSource, open_model
from mimo_jax.chips import GIB, Chip, chip
from mimo_jax.config.files import ConfigSource, load_config
from mimo_jax.config.root import Config
from mimo_jax.errors import HubUnreachable, UserError, suggest
from mimo_jax.mesh import SamplerMeshConfig
from mimo_jax.model.config import ModelConfig
from mimo_jax.model.drafter import DrafterConfig
from mimo_jax.model.parameters import ENCODERS, check_fits
from mimo_jax.stages.rl import Rl
from mimo_jax.training.config_plugins import load_plugins
from mimo_jax.training.models import check_drafter, check_shapes
from mimo_jax.training.planning import gpus, hlo, media, memory, slices
from mimo_jax.training.planning.advice import advise
from mimo_jax.training.planning.phases import Part, phases
from mimo_jax.training.planning.roofline import Workload, roofline
from mimo_jax.training.programs import Programs

FORMAT_VERSION = 1
# The named scopes that traffic is reported by. A collective belongs to the innermost.
_SCOPES = {"weights", "attention", "halo", "gather_kv", "balance", "ffn", "dispatch", "combine"}
_SCOPES |= {"embedding", "head", "loss", "optimizer", "draft", "sample"}


def plan(config: ConfigSource, topology: str, only: Part | None = None) -> dict[str, Any]:
    """Whether the config's RL step fits the devices, with its memory, its traffic and a roofline estimate.

    Args:
      config: As for `train`. Data and weights are not read.
      topology: A TPU generation and a shape in chips, such as "v5p:4x8x8"; or a GPU and a count, as "h100:8".
      only: "train" leaves out the sampler. "decode" gives the whole slice to the sampler.

    Returns:
      Plain JSON, whose keys docs/plan.md explains. A step that does not fit is a result, and no error.

    Raises:
      UserError: If the config or the topology is bad, the mesh does not match it, or its compiler is missing.
    """
    if only is not None and only not in get_args(Part):
        raise UserError(f"only is {only!r}; {suggest(str(only), get_args(Part))}")
    runtime.prepare_cuda()  # The programs are compiled under the flags of a run.
    compile_cache.enable()
    with slices.offline_libtpu():
        programs, source = _programs(load_config(config), topology, only)
        figures = chip(kind := programs.mesh.devices.flat[0].device_kind)
        assert figures is not None
        capacity = gpus.usable_memory(kind) or figures.memory - figures.reserved
        usages = memory.measure(phases(programs, only, media=True), capacity, for_plan=True)
    peak, fits = memory.worst(usages), memory.fits(usages, capacity)
    meshes = {"mesh": programs.mesh, "rollout.mesh": programs.spec.execution.mesh}
    counts = {
        name: sum(x.size for x in jax.tree.leaves(own)) for name, own in programs.masters.backbone.items()
    }
    unused = {"train": "rollout.mesh", "decode": "mesh"}.get(only or "")
    return {
        "format_version": FORMAT_VERSION,
        "topology": topology,
        "unread_source": None if source else programs.config.model.source,
        "devices": programs.mesh.size,
        "meshes": {key: dict(mesh.shape) for key, mesh in meshes.items() if mesh and key != unused},
        "parameters": sum(count for name, count in counts.items() if name not in ENCODERS),
        "encoder_parameters": {name: counts[name] for name in ENCODERS if name in counts},
        "largest_item_tokens": media.largest_items(programs),
        "fits": fits,
        "memory_per_chip_gib": peak.total / GIB,
        "capacity_gib": capacity / GIB,
        "peak_phase": peak.name,
        "memory_gib": {u.name: {kind: size / GIB for kind, size in u.bytes.items()} for u in usages},
        "host_memory_per_chip_gib": max(usage.host_bytes for usage in usages) / GIB,
        "advice": [] if fits else advise(programs, peak.name, peak.bytes, peak.refusal),
        "refusals": {usage.name: usage.refusal for usage in usages if usage.refusal},
        "compile_seconds": {usage.name: usage.seconds for usage in usages if usage.seconds},
        **_read_programs(programs, usages, figures),
    }


def layer_repeats(programs: Programs) -> dict[str, int]:
    """The trip counts of the loops over layers and experts' rounds, which the compiled text does not show."""
    layers = {} if programs.config.model.unroll else collections.Counter(programs.model.layers)
    rounds = math.ceil(1 / programs.config.model.expert_capacity)  # At a balanced load.
    return {**layers, "dispatch": rounds, "combine": rounds}


def read_source(config: Config) -> ModelSource | None:
    """Opens `model.source` without weights. Returns None if the hub is down but an architecture is given."""
    if config.model.source is None:
        return None
    try:
        return open_model(config.model.source, weights=False)
    except HubUnreachable as error:
        if config.model.architecture is None:
            raise
        progress.say(f"{error}\nPlanning model.architecture instead.")
        return None


def model_in_rl(
    config: Config, source: ModelSource | None
) -> tuple[ModelConfig, tuple[int, ...], DrafterConfig | None]:
    """The backbone, its stop tokens and its drafter, as the stages before RL leave them."""
    options, drafter = config.model, None
    stop_tokens: tuple[int, ...] = (0,)
    if options.source is not None and source is not None:
        model, stop_tokens, drafter = source.card.config, source.card.stop_tokens, source.drafter
        if options.architecture is not None:
            check_shapes(options.source, model, options.architecture)
    elif options.architecture is not None:
        model = options.architecture
    else:
        raise UserError("the config has no model; pass --config.model.source=MODEL, or give an architecture")
    return config.backbone_in(Rl.name, model), stop_tokens, config.last_drafter(model, drafter)


def _programs(config: Config, topology: str, only: Part | None) -> tuple[Programs, ModelSource | None]:
    if not config.steps:
        raise UserError("plan compiles the RL step, and steps is 0; set it to 1 or more")
    if config.rollout.devices:
        raise UserError(
            "plan gives the whole slice to the trainer and the sampler; pass --config.rollout.devices=0,"
            " and plan each one's devices with --only=train and --only=decode"
        )
    devices, options, own = slices.slice_devices(topology), config.model, config.rollout.mesh.own
    if only == "decode" and own is not None:
        mesh = slices.whole_slice(own, devices, topology, "rollout.mesh")
    else:
        mesh = slices.whole_slice(config.mesh, devices, topology, "mesh")
    if only == "train":  # So that a layout for the sampler need not suit this slice.
        config = config.changed("rollout", mesh=SamplerMeshConfig())
    config = config.changed("model", dtype=options.dtype_on(mesh))
    options = config.model
    load_plugins(config)

    source = read_source(config)
    model, stop_tokens, drafter = model_in_rl(config, source)
    check_drafter(config, model, drafter)
    programs = Programs(config, model, stop_tokens, drafter, mesh, Rl.name)
    if own is not None and only != "train":
        check_fits(model, options.precision, programs.spec.execution.mesh or mesh, "rollout.mesh")
    check_fits(model, options.precision, mesh)
    return programs, source


def _read_programs(programs: Programs, usages: Sequence[memory.Usage], figures: Chip) -> dict[str, Any]:
    workload = Workload(programs)
    by_kind, by_scope = collections.Counter[str](), collections.Counter[str]()
    kernels, by_program, estimates = {}, {}, {}
    for usage in usages:
        if usage.compiled is None:
            continue
        text, runs, sent = usage.compiled.text, workload.runs(usage.name), 0
        for collective in hlo.collectives(text, layer_repeats(programs)):
            size = collective.count * collective.bytes_sent
            sent += size
            if runs:
                by_kind[collective.kind] += runs * size
                by_scope[_label(usage.name, collective.scopes, programs.model.kinds)] += runs * size
        kernels[usage.name] = sorted(hlo.kernels(text))
        by_program[usage.name] = {"runs": runs, "bytes_per_run": sent}
        if runs:
            estimates[usage.name] = roofline(workload, usage, sent, figures)
    if len(by_program) < len(usages):  # Totals without some programs would mislead.
        return {"kernels": kernels, "collectives": None, "roofline_estimate": None}
    return {
        "kernels": kernels,
        "collectives": {
            "bytes_per_step": by_kind.total(),
            "by_program": by_program,
            "by_kind": dict(by_kind.most_common()),
            "by_scope": dict(by_scope.most_common()),
        },
        "roofline_estimate": {
            "note": "A lower bound from published peaks, not a measurement.",
            "sequences": workload.sequences,
            "seconds_per_step": sum(estimate["seconds"] for estimate in estimates.values()),
            "by_program": estimates,
        },
    }


def _label(program: str, scopes: Sequence[str], kinds: Sequence[str]) -> str:
    """Names where a collective runs, as in "accumulate/window_moe/halo"."""
    layer, named = [s for s in scopes if s in kinds], [s for s in scopes if s in _SCOPES]
    return "/".join([program, *layer[:1], *named[-1:]])
