"""What a step costs: its trace for XProf, and its speed."""

import contextlib
import pathlib
import tempfile
from collections.abc import Iterator

import jax
import numpy as np
from etils import epath

from mimo_jax import chips, storage
from mimo_jax.model.flops import training_flops, weight_gradient_flops
from mimo_jax.training.programs import Programs


@contextlib.contextmanager
def trace(workdir: epath.Path, stage: str, step: int) -> Iterator[None]:
    """Traces this process into `workdir/profile`, laid out as XProf expects a log directory."""
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = 0  # Tracing each Python call slows the host, and buries the rest.
    session = workdir / "profile" / "plugins" / "profile" / f"{stage}_{step:06d}"
    with tempfile.TemporaryDirectory() as local:  # The profiler cannot write to every bucket.
        with (
            storage.explained("write", local),
            jax.profiler.trace(local, profiler_options=options),
            jax.profiler.StepTraceAnnotation(stage, step_num=step),
        ):
            yield
        for file in pathlib.Path(local).rglob("*.xplane.pb"):
            storage.write_whole(session / f"process_{jax.process_index()}.xplane.pb", file.read_bytes())


def training_speed(
    programs: Programs, lengths: np.ndarray, targets: int, computed: int, seconds: float
) -> dict[str, float]:
    """Tokens a second, and MFU: the model's FLOPs over what the devices could have done in the time.

    `computed` is what remains of the examples' `lengths` when a shared prefix counts once.
    """
    metrics = {"speed/train_tokens_per_second": float(lengths.sum()) / seconds}
    if (peak := _peak_flops(programs)) and programs.stage.trains_backbone:
        flops = training_flops(programs.model, lengths, targets)
        if programs.adapts:
            flops -= weight_gradient_flops(programs.model, lengths.sum(), targets)
        metrics["speed/mfu"] = flops * computed / float(lengths.sum()) / (seconds * peak * programs.mesh.size)
    return metrics


def _peak_flops(programs: Programs) -> float | None:
    """One device's peak FLOPs a second: the config's figure, or else the published one."""
    if tflops := programs.config.log.peak_tflops:
        return tflops * 1e12
    chip = chips.chip(programs.mesh.devices.flat[0].device_kind)
    return chip.flops if chip else None
