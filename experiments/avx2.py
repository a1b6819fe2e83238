"""The flag `--avx2`, under which a wider x86 processor races as one that has only AVX2."""

import argparse
import os
from typing import Any

_ADDED_TO = {"MIMO_JAX_CXXFLAGS": "-mno-avx512f", "XLA_FLAGS": "--xla_cpu_max_isa=AVX2"}
_SET = {
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
    "ATEN_CPU_CAPABILITY": "avx2",
    "OPENBLAS_CORETYPE": "Haswell",
}


class _Cap(argparse.Action):
    """Acts through the environment, so that every arm and part inherits the cap."""

    def __call__(self, *_: Any, **__: Any) -> None:
        for name, flag in _ADDED_TO.items():
            os.environ[name] = f"{os.environ.get(name, '')} {flag}".strip()
        os.environ.update(_SET)


def add_flag(parser: argparse.ArgumentParser) -> None:
    about = "Cap our kernels, XLA, PyTorch, oneDNN, MKL, OpenBLAS and llama.cpp at AVX2"
    parser.add_argument("--avx2", action=_Cap, nargs=0, default=argparse.SUPPRESS, help=about)


def is_capped() -> bool:
    return _SET.items() <= os.environ.items()
