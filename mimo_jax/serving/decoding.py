"""Decodes a request's media before it is queued, so that no file can stop the engine or hold it up."""

from collections.abc import Iterable

import numpy as np

from mimo_jax.data.media.items import Encoders, values_of
from mimo_jax.errors import UserError
from mimo_jax.rl.media import Inset
from mimo_jax.serving.media import Damaged


def prepare(insets: Iterable[Inset], encoders: Encoders) -> None:
    """Decodes the media as the engine would. The result is cached, so the engine need not repeat that."""
    for item in dict.fromkeys(inset.item for inset in insets):
        media = item.media
        try:
            finite = np.isfinite(values_of(item, encoders)).all()
        except UserError as error:
            raise Damaged(str(error), media) from error
        except Exception as error:
            raise Damaged(f"{media.origin}: it is damaged", media) from error
        if not finite:
            raise Damaged(f"{media.origin}: some of its values are no numbers", media)
