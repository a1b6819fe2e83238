"""The child process that draws SVG. It answers each JSON line [svg, has_text] with [png, error].

It dies if it passes its limit on time or memory.
"""

import base64
import faulthandler
import json
import sys
from typing import Any

_MEMORY_BYTES = 1 << 30
# resvg's own defaults are fonts that Linux rarely has, and it draws nothing for a font that it lacks.
_LINUX_FONTS: dict[str, Any] = {
    "font_family": "DejaVu Serif",
    "serif_family": "DejaVu Serif",
    "sans_serif_family": "DejaVu Sans",
    "monospace_family": "DejaVu Sans Mono",
}


def main(seconds: float) -> None:
    import resource

    try:
        import resvg_py
    except Exception as error:
        print(repr(error), flush=True)
        return

    fonts: dict[str, Any] = {}
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    if sys.platform == "linux":  # macOS refuses this limit.
        fonts = _LINUX_FONTS
        resource.setrlimit(resource.RLIMIT_AS, (_MEMORY_BYTES, resource.getrlimit(resource.RLIMIT_AS)[1]))
    print("ready", flush=True)
    for line in sys.stdin:
        svg, has_text = json.loads(line)
        faulthandler.dump_traceback_later(seconds, exit=True)  # It needs no interpreter lock.
        try:
            png = resvg_py.svg_to_bytes(
                svg, background="white", dpi=96, skip_system_fonts=not has_text, **fonts
            )
            reply = [base64.b64encode(png).decode(), None]
        except BaseException as error:  # A panic in Rust is no Exception.
            reply = [None, str(error)[:200]]
        faulthandler.cancel_dump_traceback_later()
        print(json.dumps(reply), flush=True)


if __name__ == "__main__":
    main(float(sys.argv[1]))
