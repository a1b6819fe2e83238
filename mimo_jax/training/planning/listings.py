"""Programs that are compiled only to be read, and a cache of what is read of them."""

import hashlib
import json
import math
import os
import zlib
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
from jax._src import compilation_cache, config

from mimo_jax.chips import WITHOUT_GPU
from mimo_jax.compile_cache import FORMAT_VERSION


class Listing(NamedTuple):
    """What is read of a compiled program."""

    memory: Mapping[str, int] = {}  # The sizes of `jax.stages.Compiled.memory_analysis()`.
    text: str = ""
    refusal: str | None = None  # In place of those, the compiler's words if it ran out of memory.


def compile_to_read(lowered: jax.stages.Lowered, devices: Sequence[Any], with_text: bool = False) -> Listing:
    """JAX cannot load a cached program for devices that are not attached. For those, the listing is kept."""
    client = devices[0].client
    attached = client is jax.local_devices()[0].client
    options = WITHOUT_GPU if devices[0].platform == "gpu" and not attached else None
    if attached or not (store := compilation_cache._get_cache(client)):
        return _listing(lowered, with_text, options)
    identity = [
        lowered.as_text(debug_info=True),  # The listing has the names of scopes.
        [(device.device_kind, str(device)) for device in devices],
        [FORMAT_VERSION, jax.__version__, client.platform_version],
        [os.environ.get(name) for name in ("XLA_FLAGS", "LIBTPU_INIT_ARGS")],
    ]
    key = f"listing-{hashlib.sha256(json.dumps(identity).encode()).hexdigest()}"
    if stored := store.get(key):
        return Listing(**json.loads(zlib.decompress(stored)))
    with config.persistent_cache_min_compile_time_secs(math.inf):  # JAX would store it in vain.
        listing = _listing(lowered, with_text=True, options=options)
    store.put(key, zlib.compress(json.dumps(listing._asdict()).encode()))
    return listing


def _listing(lowered: jax.stages.Lowered, with_text: bool, options: Any) -> Listing:
    try:
        compiled = lowered.compile(options)
    except jax.errors.JaxRuntimeError as error:
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        return Listing(refusal=str(error))
    analysis = compiled.memory_analysis()
    memory = {name: getattr(analysis, name) for name in dir(analysis) if name.endswith("_in_bytes")}
    return Listing(memory, (with_text and compiled.as_text()) or "")
