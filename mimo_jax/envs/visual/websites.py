"""Xiaomi's `webdev` tasks, with our browser and our judge in place of their grading service."""

from collections.abc import Mapping

from mimo_jax.data.media.pictures import read_picture
from mimo_jax.envs.visual.briefs import Brief, Website
from mimo_jax.envs.visual.browser import Browser
from mimo_jax.envs.visual.looks import Design
from mimo_jax.envs.visual.pictures import NoPicture
from mimo_jax.errors import InfrastructureError, UserError
from mimo_jax.judges.base import Criterion, Judge
from mimo_jax.sandbox.base import Spec

_TALLEST = 8000  # Pixels. Some endpoints refuse a larger picture.
_PROMPT = """Build a website for this request:

{request}

Deliver it as {deliverable} in the current folder, with all that it loads under dist/. It is shown with no \
network, so use nothing from a CDN."""
_TRIAL = b"<h1 style='font-size: 120px'>Welcome</h1>"


def prompt_of(brief: Brief) -> str:
    assert brief.website
    return _PROMPT.format(request=brief.website.request.strip(), deliverable=brief.deliverable)


def workspace_spec(website: Website) -> Spec:
    return Spec(workdir=website.folder, image_if_any=website.image)


def shown(browser: Browser, site: Mapping[str, bytes], entry: str, brief: Brief) -> Design:
    shot = browser.show(site, entry, brief.width, brief.height, live=True, tallest=_TALLEST)
    pixels = read_picture(shot.picture)
    blank = ("the picture is blank",) if (pixels == pixels[0, 0]).all() else ()
    return Design(site[entry].decode(errors="replace"), (shot.picture,), site, shot.errors, blank)


def check_graders(browser: Browser, judge: Judge, brief: Brief) -> None:
    """Grades a trivial page. A judge that cannot see would otherwise give every page 0."""
    if not judge.reads:
        raise UserError(
            "a webdev task needs a model as its judge, in place of Xiaomi's grading service;"
            " set judge.name to endpoint (with judge.url and judge.model) or local"
        )
    try:
        page = shown(browser, {"index.html": _TRIAL}, "index.html", brief)
    except (InfrastructureError, NoPicture) as error:
        raise UserError(f"a webdev task needs the browser, but {error}; mend env.options.chromium") from None
    try:
        [holds] = judge.check("Greet visitors.", page, [Criterion("The page says Welcome.")])
    except InfrastructureError as error:
        raise UserError(f"a webdev task needs the judge, but {error}; start it, or mend judge.url") from None
    if not holds:
        raise UserError(
            "a webdev task needs a judge, but this one does not find the one word of a trial page;"
            " choose a judge.model that takes pictures, or set judge.images=false to show it the source alone"
        )
