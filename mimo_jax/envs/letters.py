"""Unicode helpers for matching a policy's text."""

import re
import unicodedata
from typing import Literal

UNSPACED = "\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff"  # Thai, Lao, kana and Han, for a character class.
_PIECE = re.compile(r"\w*\W{0,30}")


def normalized(form: Literal["NFC", "NFKC"], text: str) -> str:
    """Normalizes the text in pieces, since the time taken is quadratic in a run of combining accents."""
    return _PIECE.sub(lambda piece: unicodedata.normalize(form, piece[0]), text)
