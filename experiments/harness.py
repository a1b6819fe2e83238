"""What the experiments share: their flags, the choice of device, their arms' processes, and the results."""

import argparse
import dataclasses
import json
import os
import platform
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from experiments import avx2
from mimo_jax.errors import UserError
from mimo_jax.training.versions import installed

ROOT = Path(__file__).parent.parent
_FORMAT_VERSION = 1
_PACKAGES = ("mimo-jax", "jax", "flax", "optax", "torch", "transformers", "trl")
# Without these, libtpu looks for a cloud metadata server, even in a run on the CPU.
_NO_TPU = {
    "TPU_SKIP_MDS_QUERY": "1",
    "TPU_WORKER_HOSTNAMES": "localhost",
    "TPU_ACCELERATOR_TYPE": "v5litepod-4",
}
# For the peers: glibc keeps freed memory for reuse, as mimo-jax has it do by itself.
KEEP_FREED_MEMORY = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**40)}
HUGE_PAGES = {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"}


def make_parser(name: str, description: str | None, result: str | None = None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        f"python -m experiments.{name}", None, description, formatter_class=argparse.RawTextHelpFormatter
    )
    default = f"experiments/results/{result or name}.json"
    parser.add_argument("--out", type=Path, default=ROOT / default, help=f"Default: {default}")
    avx2.add_flag(parser)
    return parser


def add_cache_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--cache",
        type=lambda path: Path(path).expanduser().resolve(),
        default=os.environ.get("MIMO_PEER_CACHE") or str(ROOT / "build" / "peers"),
        help="For the peers' builds and the exported models. Default: $MIMO_PEER_CACHE, or build/peers",
    )


def count(text: str) -> int:
    """The type of a flag that counts something."""
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be at least 1; got {text}")
    return int(text)


def run(
    parser: argparse.ArgumentParser,
    measure: Callable[[argparse.Namespace], dict[str, Any] | Iterator[dict[str, Any]]],
    show: Callable[[dict[str, Any]], str] | None = None,
) -> dict[str, Any]:
    """Measures, on the CPU unless JAX_PLATFORMS says otherwise; then writes and prints the result.

    If `measure` yields its result as it grows, each is written, so an interrupted run keeps what it has.
    """
    flags = parser.parse_args()
    if os.environ.setdefault("JAX_PLATFORMS", "cpu") == "cpu":
        os.environ.update(_NO_TPU | dict(os.environ))
    if on_gpu():  # Or this process would take three quarters of the memory from its arms.
        os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    provenance = _provenance()  # First, since the checkout may change during a long run.
    flags.out.parent.mkdir(parents=True, exist_ok=True)
    try:
        measured = measure(flags)
        for result in [measured] if isinstance(measured, dict) else measured:
            text = json.dumps(_rounded({"format_version": _FORMAT_VERSION, **provenance, **result}), indent=2)
            flags.out.write_text(text + "\n", "utf-8")
    except (UserError, subprocess.CalledProcessError) as error:
        parser.exit(1, f"error: {error}\n")
    print(show(result) if show else text)
    return result


def train(workdir: Path | str, *flags: str) -> float | None:
    """Runs `mimo-jax train` as a user would. Returns the whole command's seconds, or None if it resumed."""
    resumed, start = Path(workdir, "config.json").exists(), time.perf_counter()
    command = [sys.executable, "-m", "mimo_jax", "train", *flags, f"--workdir={workdir}"]
    subprocess.run(command, stdout=sys.stderr, check=True)
    return None if resumed else time.perf_counter() - start


def run_arm(
    module: str, name: str, job: Any, environment: Mapping[str, str], python: Path | None = None
) -> dict[str, Any]:
    """Runs an arm in a process of its own, whose `module` calls `arm_main`. `job` is a dataclass."""
    print(f"== {name}", file=sys.stderr, flush=True)
    inherited = {key: value for key, value in os.environ.items() if not key.startswith("MALLOC_")}
    paths = [str(ROOT), environment.get("PYTHONPATH"), os.environ.get("PYTHONPATH")]
    fixed = {"PYTHONPATH": os.pathsep.join(filter(None, paths)), "HF_HUB_DISABLE_TELEMETRY": "1"}
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "job.json").write_text(json.dumps(dataclasses.asdict(job)))
        command = [str(python or sys.executable), "-m", module, name, folder]
        subprocess.run(command, env={**inherited, **environment, **fixed}, stdout=sys.stderr, check=True)
        return json.loads(Path(folder, "outcome.json").read_text())


def arm_main(run: Callable[[str, dict[str, Any], Path], dict[str, Any]]) -> None:
    """The other end of `run_arm`: calls `run(name, the job's fields, a scratch folder)`."""
    name, folder = sys.argv[1], Path(sys.argv[2])
    outcome = run(name, json.loads((folder / "job.json").read_text()), folder)
    (folder / "outcome.json").write_text(json.dumps(outcome))


def spread(values: Iterable[float]) -> dict[str, float]:
    values = list(values)
    return {"median": statistics.median(values), "min": min(values), "max": max(values)}


def with_range(median: float, min: float, max: float) -> str:
    """A `spread`, for a table."""
    digits = 0 if median >= 100 else 1 if median >= 10 else 2
    return f"{median:.{digits}f} ({min:.{digits}f}–{max:.{digits}f})"


def table(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> str:
    """Markdown, padded so that it reads well in a terminal too."""
    cells = [list(header), *([str(cell) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, row, widths))} |" for row in cells)


def public_name(source: str) -> str:
    """A hub id as it is, and a local path without its folders."""
    path = Path(source).expanduser()
    return path.name if path.is_absolute() or path.exists() else source


def on_gpu() -> bool:
    """Whether JAX was given an NVIDIA GPU, which the PyTorch peers then use too."""
    return os.environ.get("JAX_PLATFORMS", "").startswith("cuda")


def torch_clock() -> float:
    """The time at which PyTorch has done all that was asked of it."""
    import torch

    if on_gpu():
        torch.cuda.synchronize()
    return time.perf_counter()


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _provenance() -> dict[str, Any]:
    machine = {"cpu": _cpu(), "cores": cores(), "jax_platforms": os.environ["JAX_PLATFORMS"]}
    if avx2.is_capped():
        machine["capped_at"] = "AVX2"
    if on_gpu():
        machine["gpu"] = _output("nvidia-smi", "--query-gpu=name", "--format=csv,noheader").partition("\n")[0]
    return {
        "commit": _output("git", "rev-parse", "--short", "HEAD") or None,
        "uncommitted_changes": bool(_output("git", "status", "--porcelain", "--", "*.py")),
        "machine": machine,
        "versions": installed(_PACKAGES),
    }


def _cpu() -> str:
    if platform.system() == "Darwin":
        return _output("sysctl", "-n", "machdep.cpu.brand_string")
    info = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.+)", info.read_text()) if info.exists() else None
    return model[1] if model else platform.machine()


def _output(*command: str) -> str:
    """Empty where the command is missing or fails."""
    try:
        return subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True).stdout.strip()
    except (OSError, subprocess.CalledProcessError):
        return ""


def _rounded(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _rounded(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_rounded(item) for item in value]
    return float(f"{value:.4g}") if isinstance(value, float) else value
