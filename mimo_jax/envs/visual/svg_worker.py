"""Draws SVG, in a child process (worker_main.py)."""

import base64
import sys
from typing import Any

import resvg_py

# resvg's own defaults are fonts that Linux rarely has, and it draws nothing for a font that it lacks.
_LINUX_FONTS: dict[str, Any] = {
    "font_family": "DejaVu Serif",
    "serif_family": "DejaVu Serif",
    "sans_serif_family": "DejaVu Sans",
    "monospace_family": "DejaVu Sans Mono",
}


def respond(svg: str) -> tuple[str | None, str | None]:
    """Returns the PNG in base64, or else the error."""
    fonts = _LINUX_FONTS if sys.platform == "linux" else {}
    try:
        png = resvg_py.svg_to_bytes(
            svg, background="white", dpi=96, skip_system_fonts="text" not in svg, **fonts
        )
    except BaseException as error:  # A panic in Rust is no Exception.
        return None, str(error)[:200]
    return base64.b64encode(png).decode(), None
