"""Generates small visual tasks. Except in `tiny_pictures`, a prompt fully specifies its target."""

import functools
import random
from collections.abc import Callable
from typing import Any

from mimo_jax.data.generated import SPLITS
from mimo_jax.envs.registry import row_head

_Family = Callable[[random.Random], dict[str, Any]]

_COLOURS = ("red", "blue", "green", "orange", "purple", "teal", "navy", "maroon", "black")
_PALE = ("white", "ivory", "lavender", "mintcream", "mistyrose")
_EVENTS = ("Jazz Night", "Book Fair", "Chess Open", "Film Club", "Seed Swap", "Poetry Slam", "Repair Day")
_PLACES = ("Old Harbour", "Town Library", "Mill Garden", "North Station", "River Hall", "Corn Market")
_MONTHS = ("March", "April", "May", "June", "July", "August")
_WORDS = ("Home", "News", "Shop", "Plans", "Team", "Docs", "Help", "Blog", "Jobs", "Maps")
# A dark background, and an accent that stands out from it.
_SCHEMES = (
    ("#1d3557", "#f4a261"),
    ("#14342b", "#e9c46a"),
    ("#3d1c48", "#7bdff2"),
    ("#4a1416", "#ffd6a5"),
    ("#22223b", "#80ed99"),
)


def _tiny_shape(rng: random.Random) -> dict[str, Any]:
    """No two colours begin alike, and each number is one digit: a tiny model can learn to copy them."""
    shape, colour = rng.choice(("rect", "ellipse")), rng.choice(("red", "blue", "green", "cyan", "orange"))
    if shape == "rect":
        names, numbers = "x y width height", [*rng.choices(range(10), k=2), *rng.choices(range(2, 8), k=2)]
    else:
        names, numbers = "cx cy rx ry", [*rng.choices(range(2, 10), k=2), *rng.choices(range(2, 7), k=2)]
    attributes = " ".join(f'{name}="{number}"' for name, number in zip(names.split(), numbers, strict=True))
    prompt = f"{colour} {shape} {' '.join(map(str, numbers))}"
    target = f'<svg><{shape} {attributes} fill="{colour}"/></svg>'
    return {"kind": "svg", "width": 16, "height": 16, "prompt": prompt, "target": target}


def _tiny_picture(rng: random.Random) -> dict[str, Any]:
    """A task whose prompt is only "?", for a policy that is shown the target."""
    return _tiny_shape(rng) | {"prompt": "?"}


def _shape(rng: random.Random, colour: str) -> tuple[str, str]:
    """Draws a random shape, and returns its description and its SVG element."""
    x, y = rng.choices(range(8, 81, 4), k=2)
    a, b = rng.choices(range(16, 45, 4), k=2)
    return rng.choice(
        [
            (
                f"rectangle in {colour}, {a} wide and {b} high, with its top left corner at ({x}, {y})",
                f'<rect x="{x}" y="{y}" width="{a}" height="{b}" fill="{colour}"/>',
            ),
            (
                f"circle in {colour} of radius {a // 2}, centred on ({x + 16}, {y + 16})",
                f'<circle cx="{x + 16}" cy="{y + 16}" r="{a // 2}" fill="{colour}"/>',
            ),
            (
                f"triangle in {colour} with corners at ({x}, {y + b}), ({x + a}, {y + b}) and ({x + 8}, {y})",
                f'<polygon points="{x},{y + b} {x + a},{y + b} {x + 8},{y}" fill="{colour}"/>',
            ),
            (
                f"line in {colour}, 6 thick, from ({x}, {y}) to ({x + a}, {y + b})",
                f'<line x1="{x}" y1="{y}" x2="{x + a}" y2="{y + b}" stroke="{colour}" stroke-width="6"/>',
            ),
        ]
    )


def _svg_scene(rng: random.Random) -> dict[str, Any]:
    background, colours = rng.choice(_PALE), rng.sample(_COLOURS, rng.randint(2, 4))
    words, elements = zip(*(_shape(rng, colour) for colour in colours), strict=True)
    prompt = f"Write an SVG of 128 by 128. Fill it with {background}, then draw, in this order:"
    target = (
        '<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 128 128">'
        f'<rect width="128" height="128" fill="{background}"/>{"".join(elements)}</svg>'
    )
    prompt = "\n- a ".join([prompt, *words])
    return {"kind": "svg", "width": 128, "height": 128, "prompt": prompt, "target": target}


def _html_page(rng: random.Random) -> dict[str, Any]:
    count, background = rng.randint(2, 4), rng.choice(_PALE)
    (bar, *colours), (title, *labels) = rng.sample(_COLOURS, count + 1), rng.sample(_WORDS, count + 1)
    top, gap, height = rng.choice((40, 48, 64)), rng.choice((8, 16, 24)), rng.choice((64, 96, 128))
    cards = list(zip(colours, labels, strict=True))
    prompt = (
        f"Write an HTML page for a window of 480 by 320, with no margin and the background {background}. A"
        f' {bar} bar, {top}px high, spans the top and reads "{title}". Under it {count} cards of equal width,'
        f" {height}px high, fill a row, with {gap}px around and between them. From the left: "
        + "; ".join(f'{colour}, reading "{label}"' for colour, label in cards)
        + ". All text is white 20px sans-serif, centred both ways in its box."
    )
    target = (
        f"<!DOCTYPE html><style>body{{margin:0;background:{background};color:white;font:20px sans-serif}}"
        f"header,div{{display:grid;place-items:center}}header{{height:{top}px;background:{bar}}}"
        f"main{{display:flex;gap:{gap}px;padding:{gap}px}}div{{flex:1;height:{height}px}}</style>"
        f"<header>{title}</header><main>"
        + "".join(f'<div style="background:{colour}">{label}</div>' for colour, label in cards)
        + "</main>"
    )
    return {"kind": "html", "width": 480, "height": 320, "prompt": prompt, "target": target}


def _poster(rng: random.Random) -> dict[str, Any]:
    kind, (dark, accent) = rng.choice(("svg", "html")), rng.choice(_SCHEMES)
    texts = [rng.choice(_EVENTS), rng.choice(_PLACES), f"{rng.randint(1, 30)} {rng.choice(_MONTHS)}"]
    event, place, date = texts
    prompt = (
        f'Design a poster in {kind.upper()} for the event "{event}", with its place, "{place}", and its date,'
        f' "{date}". Use the colours {dark} and {accent}. Everything must fit in 480 by 320 pixels.'
    )
    references = {
        "svg": f'<svg viewBox="0 0 480 320" font-family="sans-serif" text-anchor="middle" fill="white">'
        f'<rect width="480" height="320" fill="{dark}"/><rect x="120" y="156" width="240" height="6"'
        f' fill="{accent}"/><text x="240" y="130" font-size="52" fill="{accent}">{event}</text>'
        f'<text x="240" y="206" font-size="24">{place}</text>'
        f'<text x="240" y="242" font-size="20">{date}</text></svg>',
        "html": f"<!DOCTYPE html><style>body{{margin:0;height:100vh;display:grid;place-content:center;"
        f"text-align:center;background:{dark};color:white;font:22px sans-serif}}p{{margin:6px}}"
        f"h1{{margin:0 0 16px;padding:12px;font-size:48px;color:{accent};border-bottom:6px solid}}</style>"
        f"<h1>{event}</h1><p>{place}</p><p>{date}</p>",
    }
    row = {"kind": kind, "width": 480, "height": 320, "prompt": prompt}
    return row | {"texts": texts, "colors": [dark, accent], "reference": references[kind]}


def _rows(name: str, family: _Family, count: int, split: str) -> list[dict[str, Any]]:
    """Generates one family's rows. No task occurs twice, within or across splits."""
    rng = random.Random(name)
    rows: dict[Any, dict[str, Any]] = {}
    while len(rows) < (SPLITS[split].stop or count):
        row = family(rng)
        rows.setdefault((row["prompt"], row.get("target")), row)
    chosen = list(enumerate(rows.values()))[SPLITS[split]]
    return [row_head("visual", f"{name}-{number}") | row for number, row in chosen]


_FAMILIES = {
    "tiny_shapes": (_tiny_shape, 12_256),
    "tiny_pictures": (_tiny_picture, 4256),
    "svg_scenes": (_svg_scene, 4256),
    "html_pages": (_html_page, 4256),
    "posters": (_poster, 4256),
}
GENERATORS = {name: functools.partial(_rows, name, *family) for name, family in _FAMILIES.items()}
