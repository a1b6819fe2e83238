"""The sampler's caches: a ring buffer for window attention, pages for global attention, and DeltaNet's state.

The model only reads a cache, and returns the new keys and values beside its output. `commit` then
writes those of the tokens that are kept, so a rejected draft never has to be undone.

All of this is per-device code, `empty` included: the numbers of heads, rows and pages are one device's.
"""

from jaxtyping import Array

from mimo_jax.model.cache.memory import Carried, Memory, Writes
from mimo_jax.model.cache.pages import Pages, page_size
from mimo_jax.model.cache.ring import Ring
from mimo_jax.model.cache.stored import KV, Cursor

Caches = dict[str, Ring | Pages | Memory]  # By kind of layer.
Past = tuple[Ring | Pages, Array, Cursor]  # A kind's cache, the layer's index in it, and the cursor.

__all__ = ["KV", "Caches", "Carried", "Cursor", "Memory", "Pages", "Past", "Ring", "Writes", "page_size"]
