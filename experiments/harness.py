"""What the experiments share: their flags, the choice of device, and the result file."""

import argparse
import importlib.metadata
import json
import os
import platform
import re
import subprocess
from collections.abc import Callable
from pathlib import Path
from typing import Any

from mimo_jax.errors import UserError

ROOT = Path(__file__).parent.parent
_FORMAT_VERSION = 1
_PACKAGES = ("mimo-jax", "jax", "flax", "optax", "torch", "transformers", "trl")
# Without these, libtpu looks for a cloud metadata server, even in a run on the CPU.
_NO_TPU = {
    "TPU_SKIP_MDS_QUERY": "1",
    "TPU_WORKER_HOSTNAMES": "localhost",
    "TPU_ACCELERATOR_TYPE": "v5litepod-4",
}


def make_parser(name: str, description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        f"python -m experiments.{name}", None, description, formatter_class=argparse.RawTextHelpFormatter
    )
    default = ROOT / "experiments" / "results" / f"{name}.json"
    parser.add_argument("--out", type=Path, default=default, help=f"Default: experiments/results/{name}.json")
    return parser


def run(parser: argparse.ArgumentParser, measure: Callable[[argparse.Namespace], dict[str, Any]]) -> None:
    """Measures, on the CPU unless JAX_PLATFORMS says otherwise; then writes and prints the result."""
    flags = parser.parse_args()
    if os.environ.setdefault("JAX_PLATFORMS", "cpu") == "cpu":
        os.environ.update(_NO_TPU | dict(os.environ))
    provenance = _provenance()  # First, since the checkout may change during a long run.
    flags.out.parent.mkdir(parents=True, exist_ok=True)
    try:
        result = measure(flags)
    except (UserError, subprocess.CalledProcessError) as error:
        parser.exit(1, f"error: {error}\n")
    text = json.dumps(_rounded({"format_version": _FORMAT_VERSION, **provenance, **result}), indent=2)
    flags.out.write_text(text + "\n", "utf-8")
    print(text)


def public_name(source: str) -> str:
    """A hub id as it is, and a local path without its folders."""
    path = Path(source).expanduser()
    return path.name if path.is_absolute() or path.exists() else source


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _provenance() -> dict[str, Any]:
    versions = {"python": platform.python_version()}
    for package in _PACKAGES:
        try:
            versions[package] = importlib.metadata.version(package)
        except importlib.metadata.PackageNotFoundError:
            continue
    return {
        "commit": _output("git", "rev-parse", "--short", "HEAD") or None,
        "uncommitted_changes": bool(_output("git", "status", "--porcelain", "--", "*.py")),
        "machine": {"cpu": _cpu(), "cores": cores(), "jax_platforms": os.environ["JAX_PLATFORMS"]},
        "versions": versions,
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
