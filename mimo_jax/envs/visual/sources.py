"""Finds the SVG or the HTML in a reply, and makes an SVG safe to draw."""

import re
from xml.etree import ElementTree

from mimo_jax.envs.visual.pictures import NoPicture

MAX_SOURCE = 1 << 20  # Characters.
_SVG = "{http://www.w3.org/2000/svg}"
_PICTURES = ("image", "feImage")  # The only elements through which resvg opens a file or decodes a picture.
_PIXELS = re.compile(r"\s*(\d+(?:\.\d+)?)(?:px)?\s*")
_FENCE = re.compile(r"^[ \t]*```.*$", re.MULTILINE)
_OPENINGS = {
    "svg": [re.compile(r"<svg[\s/>]")],
    "html": [re.compile(r"<(!doctype|html)[\s>]", re.IGNORECASE), re.compile(r"<[a-zA-Z]")],
}


def markup_in(reply: str, kind: str) -> str:
    """Returns the markup of the last code block that has any, or else that of the reply itself."""
    if len(reply) > MAX_SOURCE:
        raise NoPicture(f"the reply is over {MAX_SOURCE:,} characters")
    texts = [*reversed(_FENCE.split(reply)[1::2]), reply]
    for opening in _OPENINGS[kind]:
        for text in texts:
            if start := opening.search(text):
                if kind == "html" and text is not reply:  # A page may end in text, so keep the whole block.
                    return text[start.start() :].rstrip()
                end = text.rfind("</svg") if kind == "svg" else -1
                end = text.find(">", end) if end >= 0 else text.rfind(">")
                return text[start.start() : end + 1]
    raise NoPicture(f"the reply holds no {kind.upper()}")


def clean_svg(source: str, width: int, height: int) -> str:
    """Returns the SVG scaled to the canvas, without any embedded or linked picture."""
    # Starting at the root leaves out the DTD, and so all entities.
    if not (start := _OPENINGS["svg"][0].search(source)):
        raise NoPicture("there is no <svg> element")
    try:
        root = ElementTree.fromstring(source[start.start() :])
        for element in root.iter():
            element.tag = element.tag if element.tag.startswith("{") else _SVG + element.tag
            element[:] = [child for child in element if child.tag.rpartition("}")[2] not in _PICTURES]
        own = [_PIXELS.fullmatch(root.get(side, "")) for side in ("width", "height")]
        size = f"{own[0][1]} {own[1][1]}" if own[0] and own[1] else f"{width} {height}"
        # resvg would take xml:width or xlink:width for the size.
        kept = {name: x for name, x in root.items() if name.rpartition("}")[2] not in ("width", "height")}
        root.attrib = {"viewBox": f"0 0 {size}", **kept, "width": str(width), "height": str(height)}
        return ElementTree.tostring(root, encoding="unicode")
    except (ElementTree.ParseError, UnicodeError, RecursionError) as error:
        raise NoPicture(f"the SVG is not well-formed XML: {error}") from None
