"""Programs that are compiled only to be read, and a cache of what is read of them."""

import contextlib
import dataclasses
import hashlib
import json
import math
import os
import types
import zlib
from collections.abc import Iterator, Sequence
from typing import Any

import jax
from jax._src import compilation_cache

from mimo_jax.compile_cache import FORMAT_VERSION, LEAST_SECONDS


@dataclasses.dataclass(frozen=True)
class Listing:
    """What can be read of a compiled program, under the names of `jax.stages.Compiled`."""

    text: str
    memory: dict[str, int]

    def as_text(self) -> str:
        return self.text

    def memory_analysis(self) -> Any:
        return types.SimpleNamespace(**self.memory)


def compile_to_read(lowered: jax.stages.Lowered, devices: Sequence[Any]) -> jax.stages.Compiled | Listing:
    """`lowered.compile()`, for a program that is only read.

    JAX cannot load a program for devices that are not attached. For those, the listing is kept instead,
    or the compiler's refusal for lack of memory.
    """
    client = devices[0].client
    if client is jax.local_devices()[0].client or not (store := compilation_cache._get_cache(client)):
        return lowered.compile()
    identity = [
        lowered.as_text(debug_info=True),  # The listing has the names of scopes.
        [(device.device_kind, str(device)) for device in devices],
        [FORMAT_VERSION, jax.__version__, client.platform_version],
        [os.environ.get(name) for name in ("XLA_FLAGS", "LIBTPU_INIT_ARGS")],
    ]
    key = f"listing-{hashlib.sha256(json.dumps(identity).encode()).hexdigest()}"
    if stored := store.get(key):
        outcome = json.loads(zlib.decompress(stored))
    else:
        outcome = _outcome(lowered)
        store.put(key, zlib.compress(json.dumps(outcome).encode()))
    if "refusal" in outcome:
        raise jax.errors.JaxRuntimeError(outcome["refusal"])
    return Listing(**outcome)


def _outcome(lowered: jax.stages.Lowered) -> dict[str, Any]:
    try:
        with _unsaved():
            compiled = lowered.compile()
    except jax.errors.JaxRuntimeError as error:
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        return {"refusal": str(error)}
    analysis = compiled.memory_analysis()
    memory = {name: getattr(analysis, name) for name in dir(analysis) if name.endswith("_in_bytes")}
    return {"text": compiled.as_text() or "", "memory": memory}


@contextlib.contextmanager
def _unsaved() -> Iterator[None]:
    before = jax.config.values[LEAST_SECONDS]
    jax.config.update(LEAST_SECONDS, math.inf)
    try:
        yield
    finally:
        jax.config.update(LEAST_SECONDS, before)
