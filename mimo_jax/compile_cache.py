"""Keeps compiled programs on disk, so that a second start of any command loads them (docs/commands.md)."""

import contextlib
import functools
import hashlib
import math
import os
import pathlib
import platform
import tempfile
import warnings
from collections.abc import Callable
from typing import Any

import jax
from jax._src import cache_key, compilation_cache

from mimo_jax import progress

FORMAT_VERSION = 1
_DEFAULT_BYTES = 4 << 30
_SUFFIX = ".mimo-jax"
LEAST_SECONDS = "jax_persistent_cache_min_compile_time_secs"
# The lines of /proc/cpuinfo that decide which machine code is generated, on x86-64 and on Arm.
_PROCESSOR_FIELDS = ("vendor_id", "cpu family", "model", "flags", "CPU implementer", "CPU part", "Features")


class Store:
    """A folder of checksummed entries, of which the least recently used go first. It never raises.

    It replaces JAX's store, which keeps a half-written or damaged entry for good and warns at every start.
    """

    def __init__(self, folder: str, max_bytes: int) -> None:
        self._path = pathlib.Path(folder)  # JAX reads this name.
        self._max_bytes = max_bytes
        self._bytes = math.inf  # Unknown until the first write.
        self._warned = False

    def get(self, key: str) -> bytes | None:
        file = self._path / f"{key}{_SUFFIX}"
        try:
            entry = file.read_bytes()
        except OSError:
            return None
        with contextlib.suppress(OSError):
            os.utime(file)
        return entry[32:] if entry[:32] == hashlib.sha256(entry[32:]).digest() else None

    def put(self, key: str, value: bytes) -> None:
        entry = hashlib.sha256(value).digest() + value
        if len(entry) > self._max_bytes:
            return
        try:
            self._path.mkdir(mode=0o700, parents=True, exist_ok=True)
            if self._bytes + len(entry) > self._max_bytes:
                self._shrink(0.9 * self._max_bytes - len(entry))
            # It has the suffix too, so that what a killed process leaves is counted and evicted.
            descriptor, draft = tempfile.mkstemp(_SUFFIX, dir=self._path)
            try:
                with open(descriptor, "wb") as file:
                    file.write(entry)
                os.replace(draft, self._path / f"{key}{_SUFFIX}")
            except OSError:
                os.unlink(draft)  # It would hold the last of a full disk's room.
                raise
            self._bytes += len(entry)
        except OSError as error:
            if not self._warned:
                progress.say(
                    f"Compiled programs cannot be kept in {self._path} ({error.strerror});"
                    " JAX_COMPILATION_CACHE_DIR names another folder"
                )
            self._warned = True

    def _shrink(self, target: float) -> None:
        entries = []
        for file in self._path.glob(f"*{_SUFFIX}"):
            with contextlib.suppress(FileNotFoundError):  # Another process evicts too.
                status = file.stat()
                entries.append((status.st_mtime_ns, status.st_size, file))
        self._bytes = sum(size for _, size, _ in entries)
        for _, size, file in sorted(entries):
            if self._bytes <= target:
                break
            file.unlink(missing_ok=True)
            self._bytes -= size


def default_folder() -> str | None:
    """Our folder in the user's XDG cache directory, or None for a user without a home."""
    base = os.environ.get("XDG_CACHE_HOME", "")
    if not os.path.isabs(base):
        home = os.path.expanduser("~")
        if not (os.path.isabs(home) and os.path.isdir(home)):
            return None
        base = os.path.join(home, ".cache")
    return os.path.join(base, "mimo-jax", "compiled")


def enable() -> None:
    """Turns the cache on, unless `JAX_ENABLE_COMPILATION_CACHE` is false. JAX's own settings are obeyed."""
    settings = jax.config.values
    if not settings["jax_enable_compilation_cache"]:
        return
    if settings["jax_compilation_cache_dir"] is None:
        # Only process 0 writes, so hosts need a folder that they share. With one each, the leader would load
        # a program while the others compile it, and on GPUs they would wait for its share of the tuning.
        if jax.distributed.is_initialized() or (folder := default_folder()) is None:
            return
        jax.config.update("jax_compilation_cache_dir", folder)
        if "JAX_PERSISTENT_CACHE_ENABLE_XLA_CACHES" not in os.environ:  # Nothing bounds those.
            jax.config.update("jax_persistent_cache_enable_xla_caches", "none")
    if LEAST_SECONDS.upper() not in os.environ:  # Many small programs add up to seconds.
        jax.config.update(LEAST_SECONDS, 0)
    _install()


def _store(folder: str) -> Store:
    limit = jax.config.values["jax_compilation_cache_max_size"]
    return Store(os.path.expanduser(folder), _DEFAULT_BYTES if limit < 0 else limit)


def kept(name: str, make: Callable[[], bytes]) -> bytes:
    """Caches machine code that JAX did not compile. `make` runs once for each name and processor type."""
    settings = jax.config.values
    folder = settings["jax_compilation_cache_dir"]
    if folder is None or "://" in str(folder):
        folder = default_folder()
    if folder is None or not settings["jax_enable_compilation_cache"]:
        return make()
    store, key = _store(folder), f"{name}-{hashlib.sha256(processor().encode()).hexdigest()[:16]}"
    if (value := store.get(key)) is None:
        store.put(key, value := make())
    return value


@functools.cache
def _install() -> None:
    """Patches in our store and cache keys, since JAX has no public way to change either."""
    open_bucket, users_hook = compilation_cache.get_file_cache, cache_key.custom_hook

    def open_cache(path: str) -> Any:
        return open_bucket(path) if "://" in str(path) else (_store(path), path)

    compilation_cache.get_file_cache = open_cache
    cache_key.custom_hook = lambda: f"{users_hook()} {FORMAT_VERSION} {processor()}"
    compilation_cache.reset_cache()
    # After either, the program is simply compiled.
    warnings.filterwarnings("ignore", "Error (reading|writing) persistent compilation cache entry")


@functools.cache
def processor() -> str:
    """Identifies the CPU. Machines may share a cache, and XLA would run code built for another CPU."""
    try:
        with open("/proc/cpuinfo") as file:
            lines = {line for line in file if line.partition(":")[0].strip() in _PROCESSOR_FIELDS}
    except OSError:
        lines = set()
    return "".join(sorted(lines)) or f"{platform.machine()} {platform.node()}"
