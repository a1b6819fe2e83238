"""Installs and builds the peers in a cache folder, once. Everything comes from PyPI, at fixed versions."""

import dataclasses
import importlib.util
import json
import os
import shutil
import subprocess
import sys
import tarfile
import timeit
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

from experiments import avx2, harness
from mimo_jax.errors import UserError

LLAMA_CPP_PYTHON = "0.3.38"  # Its source package holds llama.cpp's tree, and ctypes bindings that fit it.
_LLAMA_CPP_NEEDS = ("diskcache==5.6.3", "sentencepiece==0.2.3")  # For the bindings, and for the converter.


def require(package: str) -> None:
    if importlib.util.find_spec(package) is None:
        raise UserError(
            f"{package} is not installed: run `make oracle-venv`, and use .venv-oracle/bin/python"
        )


def torch_emulates_bfloat16() -> bool:
    """As on x86 without AVX-512: a product takes 100 times as long as in float32, and a benchmark hours."""
    if importlib.util.find_spec("torch") is None:
        return False
    import torch

    def seconds(dtype: torch.dtype) -> float:
        x = torch.ones(256, 256, dtype=dtype)
        return min(timeit.repeat(lambda: x @ x, number=1, repeat=9))

    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # Threads that wait for a busy core would blur the difference.
    try:
        return seconds(torch.bfloat16) > 10 * seconds(torch.float32)
    finally:
        torch.set_num_threads(threads)


def once(folder: Path, make: Callable[[Path], None]) -> Path:
    """Has `make` fill `folder`, unless it has done so before. What an interrupted call left is removed."""
    if not (folder / ".complete").exists():
        print(f"== making {folder}", file=sys.stderr, flush=True)
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
        make(folder)
        (folder / ".complete").touch()
    return folder


def tunix_python(cache: Path) -> Path:
    """The interpreter of a virtual environment with Tunix, whose pins clash with ours."""
    pins = harness.ROOT / "requirements" / "tunix.txt"

    def install(folder: Path) -> None:
        _call(sys.executable, "-m", "venv", "--without-pip", folder)
        _pip(f"--python={folder / 'bin' / 'python'}", "install", "--no-deps", "--no-compile", "-r", pins)

    return once(cache / f"tunix-{zlib.crc32(pins.read_bytes()):08x}", install) / "bin" / "python"


@dataclasses.dataclass(frozen=True)
class LlamaCpp:
    """llama.cpp, built for this processor."""

    root: Path

    @classmethod
    def build(cls, cache: Path) -> "LlamaCpp":
        peer = cls(cache / f"llama_cpp_python-{LLAMA_CPP_PYTHON}")
        once(peer.root / "source", _unpack_llama_cpp)
        once(peer.root / "packages", lambda folder: _pip("install", f"--target={folder}", *_LLAMA_CPP_NEEDS))
        once(peer._build, peer._compile)
        return peer

    @property
    def environment(self) -> dict[str, str]:
        """Under which `import llama_cpp` finds this build."""
        paths = os.pathsep.join(str(self.root / name) for name in ("source", "packages"))
        return {"PYTHONPATH": paths, "LLAMA_CPP_LIB_PATH": str(self._build / "bin")}

    def gguf(self, model: Path, kind: str) -> Path:
        """A Hugging Face folder, through llama.cpp's own converter. `kind` is bf16 or f16."""

        def convert(folder: Path) -> None:
            config, view = json.loads((model / "config.json").read_text()), folder / "view"
            mimo = config["model_type"] == "mimo_v2_flash"
            view.mkdir()
            for path in model.iterdir():
                if path.name != "config.json":
                    (view / path.name).symlink_to(path.resolve())
            (view / "config.json").write_text(json.dumps(config | xiaomi_fields(config) if mimo else config))
            options = [f"--outtype={kind}", f"--outfile={folder / 'model.gguf'}", *["--no-mtp"] * mimo]
            _call(sys.executable, self._tree / "convert_hf_to_gguf.py", view, *options, **self.environment)

        files = [(str(path.resolve()), path.stat().st_mtime) for path in sorted(model.iterdir())]
        name = f"{zlib.crc32(json.dumps(files).encode()):08x}-{kind}"
        return once(self.root / "models" / name, convert) / "model.gguf"

    @property
    def _build(self) -> Path:
        return self.root / ("build-avx2" if avx2.is_capped() else "build")

    @property
    def _tree(self) -> Path:
        return self.root / "source" / "vendor" / "llama.cpp"

    def _compile(self, folder: Path) -> None:
        if shutil.which("cmake") is None:
            raise UserError(
                "llama.cpp needs cmake and a C++ compiler: install them, or leave it out of --arms"
            )
        _call(
            "cmake",
            "-S",
            Path(__file__).parent / "llama_cpp_build",
            "-B",
            folder,
            f"-DLLAMA_SOURCE={self._tree}",
            f"-DGGML_NATIVE={'OFF' if avx2.is_capped() else 'ON'}",  # When it is off, ggml builds for AVX2.
        )
        _call("nice", "cmake", "--build", folder, "--target=llama", f"--parallel={harness.cores()}")


def xiaomi_fields(config: dict[str, Any]) -> dict[str, Any]:
    """llama.cpp's converter reads a MiMo config under Xiaomi's names, which differ from transformers'."""
    rope = config["rope_parameters"]
    return {
        "hybrid_layer_pattern": [int(kind == "sliding_attention") for kind in config["layer_types"]],
        "swa_num_attention_heads": config["num_attention_heads"],
        "swa_num_key_value_heads": 2 * config["num_key_value_heads"],
        "swa_head_dim": config["head_dim"],
        "swa_v_head_dim": config["v_head_dim"],
        "topk_method": "noaux_tc",
        "layernorm_epsilon": config["rms_norm_eps"],
        "rope_parameters": rope | {"partial_rotary_factor": rope["full_attention"]["partial_rotary_factor"]},
    }


def _unpack_llama_cpp(folder: Path) -> None:
    package = "llama-cpp-python"
    _pip(
        "download",
        "--no-deps",
        f"--no-binary={package}",
        f"--dest={folder}",
        f"{package}=={LLAMA_CPP_PYTHON}",
    )
    [archive] = folder.iterdir()
    with tarfile.open(archive) as files:
        files.extractall(folder, filter="data")
    archive.unlink()
    [top] = folder.iterdir()
    for path in list(top.iterdir()):
        path.rename(folder / path.name)


def _pip(*arguments: str | Path) -> None:
    _call(sys.executable, "-m", "pip", "--quiet", *arguments)


def _call(*command: str | Path, **environment: str) -> None:
    subprocess.run(list(map(str, command)), env=os.environ | environment, stdout=sys.stderr, check=True)
