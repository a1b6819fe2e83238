"""The `visual` environment. docs/environments/visual.md describes its rows, rewards and options."""

import contextlib
import dataclasses
import functools
import math
import os
import posixpath
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from mimo_jax.agents.chat import messages_of, picture_part, statement_of, with_content
from mimo_jax.agents.tools import Tool, ToolError
from mimo_jax.data.media.files import open_media
from mimo_jax.data.media.parts import pieces_of
from mimo_jax.data.rows import Row
from mimo_jax.data.tool_calls import ToolCall
from mimo_jax.envs.base import Episode, Solution, Verdict, all_or_nothing
from mimo_jax.envs.fields import row_of
from mimo_jax.envs.options import WithOptions, number
from mimo_jax.envs.visual import design, looks, pictures, websites
from mimo_jax.envs.visual.briefs import Brief, Website, read_brief
from mimo_jax.envs.visual.browser import Browser
from mimo_jax.envs.visual.generators import GENERATORS
from mimo_jax.envs.visual.pictures import NoPicture
from mimo_jax.envs.visual.sources import MAX_SOURCE, clean_svg, markup_in
from mimo_jax.envs.visual.svg import SvgRenderer
from mimo_jax.errors import InfrastructureError, UserError, about
from mimo_jax.judges.base import Candidate
from mimo_jax.plugins import require_extra
from mimo_jax.rl.types import Task
from mimo_jax.sandbox.base import Sandbox, Spec

_CACHED_TARGETS = 256
_MAX_SITE_BYTES, _MAX_SITE_FILES = 16 << 20, 1000
_RENDER = "render"

Site = Mapping[str, bytes]  # The deliverable, and the files in its folder.


@dataclasses.dataclass(eq=False)
class VisualEnvironment(WithOptions):
    workspace: bool = False
    groupwise: bool = True
    show: bool = False
    seconds: float = 20.0
    concurrency: int | None = None
    chromium: str | None = None
    image: str | None = None

    generators = GENERATORS

    def __post_init__(self) -> None:
        super().__post_init__()
        require_extra("a visual task", "visual", "PIL", "resvg_py")
        seconds = number(self.seconds, "seconds", most=3600)
        concurrency = min(os.cpu_count() or 1, 8) if self.concurrency is None else self.concurrency
        concurrency = math.ceil(number(concurrency, "concurrency"))
        self._svg = SvgRenderer(seconds, concurrency)
        self._browser = Browser(self.sandboxes, self.chromium, self.image, seconds, concurrency)
        self._drawn_target = functools.lru_cache(_CACHED_TARGETS)(self._draw_target)
        self._met: set[str] = set()  # The images of websites whose needs have been checked.

    def task(self, row: Row) -> Task:
        if (brief := read_brief(row, self.workspace)).website:
            with about(row.origin):
                self._check_needs(brief, brief.website)
            chat = ({"role": "user", "content": websites.prompt_of(brief)},)
            return Task(chat, None, row.values, row.origin)
        task = super().task(row)
        if brief.criteria and not self.judge.reads:
            raise UserError(
                f"{row.origin}: 'criteria' need a model to judge them;"
                " set judge.name, or use 'texts' and 'colors'"
            )
        *earlier, last = messages_of(task)
        if brief.deliverable and brief.deliverable not in last["content"]:
            last = {**last, "content": f"{last['content']}\n\nSave your work as {brief.deliverable}."}
        if self.show and brief.target is not None:
            target = open_media(self._drawn(brief, task), "image", f"{row.origin}: the target")
            last = with_content(last, [target, *pieces_of(last)])
        return dataclasses.replace(task, prompt=(*earlier, last), answer=brief.reference)

    @contextlib.contextmanager
    def start(self, task: Task) -> Iterator[Episode]:
        brief = self._brief(task)
        target = None if brief.target is None else self._target(brief, task)
        spec = websites.workspace_spec(brief.website) if brief.website else Spec()
        with self.sandboxes(spec) if brief.deliverable else contextlib.nullcontext() as workspace:

            def grade(answer: str) -> Verdict:
                if workspace and brief.website:  # A build's packages alone can pass the limits on files.
                    workspace.run(["rm", "-rf", "node_modules"])
                try:
                    entry, site = _saved(workspace, brief) if workspace else _replied(answer, brief)
                    if target is None:
                        made = self._design(site, entry, brief)
                        return design.grade(statement_of(task), brief, made, self.judge)
                    return self._replica(site, entry, brief, target)
                except NoPicture as error:
                    return all_or_nothing([str(error)], rendered=0.0)

            tools = [self._renderer(workspace, brief)] if workspace and self.show else ()
            yield Episode(grade, tools, workspace)

    def solution(self, task: Task) -> Solution | None:
        if (brief := self._brief(task)).reference is None:
            return None
        if brief.deliverable:
            look = (ToolCall(_RENDER, {}),) if self.show else ()
            return Solution(f"It is in {brief.deliverable}.", look, {brief.deliverable: brief.reference})
        return Solution(brief.reference)

    def compare(self, task: Task, verdicts: Sequence[Verdict]) -> Sequence[Verdict]:
        if not self.groupwise or (brief := self._brief(task)).target is not None:
            return verdicts
        return design.compare(statement_of(task), brief, verdicts, self.judge)

    def audit(self, task: Task) -> list[str]:
        request = " ".join(statement_of(task).casefold().split())
        brief = self._brief(task)
        unasked = [text for text in brief.texts if " ".join(text.casefold().split()) not in request]
        problems = [f"the prompt does not ask for the required text {text!r:.80}" for text in unasked]
        if any(secret in statement_of(task) for secret in self.secrets(task)):
            problems.append("the prompt holds the source of the answer")
        return problems

    def secrets(self, task: Task) -> list[str]:
        brief = self._brief(task)
        return sorted({text.strip() for text in (brief.target, brief.reference) if isinstance(text, str)})

    def close(self) -> None:
        self._svg.close()

    def _brief(self, task: Task) -> Brief:
        return read_brief(row_of(task), self.workspace)

    def _check_needs(self, brief: Brief, website: Website) -> None:
        if not self._met:
            websites.check_graders(self._browser, self.judge, brief)
        if website.image not in self._met:
            self.sandboxes(websites.workspace_spec(website)).close()
            self._met.add(website.image)

    def _renderer(self, workspace: Sandbox, brief: Brief) -> Tool:
        """Returns the `render` tool, which shows the policy the same picture that would be graded."""

        def render() -> list[dict[str, Any]]:
            try:
                entry, site = _saved(workspace, brief)
                if brief.target is None:
                    return [picture_part(self._design(site, entry, brief).images[0])]
                return [picture_part(self._draw(site, entry, brief))]
            except NoPicture as error:
                raise ToolError(str(error)) from None

        purpose = f"Draws {brief.deliverable} as it is now, and shows you the picture."
        return Tool(_RENDER, purpose, {"type": "object", "properties": {}, "required": []}, render)

    def _drawn(self, brief: Brief, task: Task) -> bytes:
        try:
            return brief.target if isinstance(brief.target, bytes) else self._drawn_target(brief)
        except pictures.OverLimit as error:  # The machine may only be busy.
            raise InfrastructureError(f"{task.origin}: cannot draw the target: {error}") from None
        except NoPicture as error:
            raise UserError(f"{task.origin}: mend or drop this target: {error}") from None

    def _target(self, brief: Brief, task: Task) -> pictures.Pixels:
        if pictures.is_flat(target := pictures.decode(self._drawn(brief, task))):
            raise UserError(
                f"{task.origin}: the target is blank, so nothing could earn a reward; mend or drop it"
                " (its scripts do not run, and its pictures are not shown)"
            )
        return target

    def _draw_target(self, brief: Brief) -> bytes:
        entry = f"index.{brief.kind}"
        return self._draw({entry: str(brief.target).encode(errors="replace")}, entry, brief)

    def _draw(self, site: Site, entry: str, brief: Brief) -> bytes:
        if brief.kind == "svg":
            return self._svg.draw(_source(site, entry), brief.width, brief.height)
        return self._browser.show(site, entry, brief.width, brief.height, live=False).picture

    def _replica(self, site: Site, entry: str, brief: Brief, target: pictures.Pixels) -> Verdict:
        png = self._draw(site, entry, brief)
        score = pictures.similarity(pictures.decode(png), target)
        reasons = (f"its similarity to the target is {score:.3f}",) if score < 1 else ()
        work = Candidate(_source(site, entry), (png,), site)
        return Verdict(score, {"rendered": 1.0, "similarity": score}, reasons, work)

    def _design(self, site: Site, entry: str, brief: Brief) -> looks.Design:
        """Measures an open design. An SVG goes to the browser too, since only that can locate its text."""
        if brief.website:
            return websites.shown(self._browser, site, entry, brief)
        source, shown = _source(site, entry), site
        if brief.kind == "svg":
            shown = {entry: clean_svg(source, brief.width, brief.height).encode()}
        shot = self._browser.show(shown, entry, brief.width, brief.height, live=True)
        return looks.measured(source, site, shot, brief)


def _source(site: Site, entry: str) -> str:
    return site[entry].decode(errors="replace")


def _replied(answer: str, brief: Brief) -> tuple[str, Site]:
    entry = f"index.{brief.kind}"
    return entry, {entry: markup_in(answer, brief.kind).encode(errors="replace")}


def _saved(workspace: Sandbox, brief: Brief) -> tuple[str, Site]:
    folder, entry = posixpath.split(brief.deliverable or "")
    prefix = f"{folder}/" if folder else ""
    try:
        files = workspace.files()
    except OSError as error:
        raise NoPicture(f"the workspace cannot be read: {error.strerror}") from None
    site = {path.removeprefix(prefix): content for path, content in files.items() if path.startswith(prefix)}
    if entry not in site:
        raise NoPicture(f"there is no file {brief.deliverable}")
    if len(site[entry]) > MAX_SOURCE:
        raise NoPicture(f"{brief.deliverable} is over {MAX_SOURCE >> 20} MiB")
    if len(site) > _MAX_SITE_FILES or sum(map(len, site.values())) > _MAX_SITE_BYTES:
        raise NoPicture(f"its folder has over {_MAX_SITE_FILES} files or {_MAX_SITE_BYTES >> 20} MiB")
    return entry, site
