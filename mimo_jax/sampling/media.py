"""The embeddings of the media in prompts, cached on the host until the weights change.

An item is encoded when the first of its tokens is prefilled. So what a cached context holds is never encoded
again (report, section 6.4).
"""

from collections.abc import Callable, Mapping

import numpy as np

from mimo_jax.data.media.items import Encoders, recent_arrays, without_content
from mimo_jax.data.media.rounds import deal, inputs_of
from mimo_jax.model.encoders.embedding import Embedded, Inputs
from mimo_jax.rl.media import Insets, Item
from mimo_jax.sampling.state import Spec

_BYTES = 1 << 30


class Embeddings:
    def __init__(self, spec: Spec) -> None:
        self._spec, self._known = spec, recent_arrays(_BYTES)

    def of_chunk(
        self,
        insets: Mapping[int, Insets],
        counts: np.ndarray,
        length: int,
        encode: Callable[[Inputs], np.ndarray],
    ) -> Embedded | None:
        """The embeddings for one prefill chunk, given the media in each row. None if it has no media."""
        if not (items := [inset.item for own in insets.values() for inset in own]):
            return None
        found = {item: x for item in items if (x := self._known.get(without_content(item))) is not None}
        found |= self._encoded([item for item in items if item not in found], encode)
        values = np.zeros((len(counts), length, self._spec.model.width), np.float32)
        mask = np.zeros(values.shape[:2], bool)
        for row, own in insets.items():
            for start, item in own:
                low, high = max(start, 0), min(start + item.tokens, counts[row])
                values[row, low:high], mask[row, low:high] = found[item][low - start : high - start], True
        return Embedded(values, mask)

    def _encoded(self, items: list[Item], encode: Callable[[Inputs], np.ndarray]) -> dict[Item, np.ndarray]:
        found = {}
        for dealt in deal(items, self._spec.execution.shards("devices")):
            rows = encode(inputs_of(dealt, Encoders.of(self._spec.model)))
            for item, (device, token) in dealt.places.items():
                found[item] = rows[device, token : token + item.tokens].copy()
                self._known[without_content(item)] = found[item]
        return found
