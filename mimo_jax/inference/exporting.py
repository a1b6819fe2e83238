"""Writes a model as a Hugging Face folder, from its files and a tensor at a time."""

import os

from etils import epath

from mimo_jax import progress, storage
from mimo_jax.checkpoint import huggingface
from mimo_jax.checkpoint.huggingface import released
from mimo_jax.checkpoint.lazy import lazy_params
from mimo_jax.checkpoint.sources import ModelSource
from mimo_jax.inference.opened import Path


def write_folder(
    source: ModelSource,
    out: Path,
    *,
    dtype: str | None = None,
    layout: str | None = None,
    carry: str | None = None,
) -> None:
    config, folder, drafter = source.card.config, source.folder, source.drafter
    imported = released.layout_of(source.card.hf_config)
    if layout is None and folder is None and imported and imported.fp8_block:
        layout = "unquantised"  # FP8's steps are far larger than RL's updates, and would undo most of them.
        progress.say("Writing unquantised weights; FP8, which --layout can ask for, would undo updates.")
    job = huggingface.prepare_export(source.card, os.path.expanduser(out), dtype, layout, carry, drafter)
    if folder is not None:
        stored = (drafter, huggingface.open_drafter(folder, drafter, config)) if drafter else None
        huggingface.write_export(job, huggingface.open_backbone(folder, config), stored)
        return
    assert source.checkpoint is not None
    precision = source.precision("float32")
    if job.layout and job.layout.fp8_block:
        unrounded = job.layout.mxfp4 and config.moe_layers and not precision.mxfp4
        progress.say(
            f"This layout rounds trained matrices to FP8{', and experts to MXFP4' if unrounded else ''},"
            " which can undo small updates; --layout=unquantised keeps them."
        )
    trained = (drafter, lazy_params(source.checkpoint, "drafter")) if drafter else None
    huggingface.write_export(job, lazy_params(source.checkpoint, "policy"), trained, precision)


def weight_files(source: ModelSource) -> list[tuple[str, int, float]]:
    """The names, sizes and times of what an export would read. They change if the weights are replaced."""
    if source.checkpoint is not None:
        files = [*(source.checkpoint.folder / "policy").glob("*")]
    else:
        assert source.folder is not None
        files = [*source.folder.glob("*.safetensors")]

    def described(file: epath.Path) -> tuple[str, int, float]:
        found = file.stat()  # Its time is in whole seconds.
        return file.name, found.length, os.path.getmtime(file) if storage.is_local(file) else found.mtime

    return sorted(map(described, files))
