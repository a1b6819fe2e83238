"""Renders a page in Chromium. A page is code, so each gets a new browser in a new sandbox."""

import base64
import dataclasses
import json
import shutil
import threading
from collections.abc import Mapping
from pathlib import Path

from mimo_jax.envs.visual.pictures import NoPicture, OverLimit
from mimo_jax.errors import InfrastructureError, UserError
from mimo_jax.sandbox.base import Limits, Sandboxes, Spec, last_words

PROGRAMS = ("chromium", "chromium-browser", "google-chrome", "chrome")
_START_SECONDS = 120.0
# A browser is many processes and threads even when it shows nothing.
_LIMITS = Limits(memory_mib=2048, processes=512, output_bytes=64 << 20, disk_mib=256)

Box = tuple[float, float, float, float]  # Left, top, right, bottom.


@dataclasses.dataclass(frozen=True)
class Run:
    """A piece of text, as it was laid out."""

    text: str
    boxes: list[Box]  # One for each line.
    shown: list[Box]  # The part of each box that its ancestors do not clip.


@dataclasses.dataclass(frozen=True)
class Screenshot:
    picture: bytes  # PNG.
    errors: tuple[str, ...]
    # The rest is measured on live pages only.
    without_text: bytes = b""
    runs: tuple[Run, ...] = ()
    overflows: bool = False  # Whether the page is wider than the window.


class Browser:
    def __init__(
        self, sandboxes: Sandboxes, program: str | None, image: str | None, seconds: float, concurrency: int
    ) -> None:
        self._sandboxes, self._image, self._seconds = sandboxes, image, seconds
        self._slots = threading.BoundedSemaphore(concurrency)
        self._programs, self._mounts = [program] if program else list(PROGRAMS), {}
        if not image and (found := next(filter(None, map(shutil.which, self._programs)), None)):
            path = Path(found).resolve()
            self._programs.insert(0, str(path))
            if not path.is_relative_to("/usr"):  # A sandbox already has /usr.
                self._mounts[str(path.parent)] = path.parent

    def show(
        self, files: Mapping[str, bytes], entry: str, width: int, height: int, live: bool, tallest: int = 0
    ) -> Screenshot:
        """Takes a screenshot. Only a `live` page may run scripts and show pictures. Raises NoPicture.

        With `tallest`, the page is shown beyond the window, down to that many pixels, and is not measured.
        """
        places = {name: str(number) for number, name in enumerate(files)}  # Policy names never become paths.
        job = {"programs": self._programs, "files": places, "entry": entry, "live": live, "tallest": tallest}
        own = {
            name: Path(__file__).with_name(name).read_bytes() for name in ("browser_driver.py", "measure.js")
        }
        own["job.json"] = json.dumps(job | {"width": width, "height": height}).encode()
        own |= {f"site/{places[name]}": content for name, content in files.items()}
        spec = Spec(files=own, image=self._image, mounts=self._mounts, limits=_LIMITS)
        with self._slots, self._sandboxes(spec) as sandbox:
            process = sandbox.start(["python3", "browser_driver.py"], _START_SECONDS + self._seconds)
            greeting = process.readline(_START_SECONDS)
            line = process.readline(self._seconds) if greeting == b"ready\n" else b""
            process.kill()
            outcome = process.finish()
        if greeting == b"missing\n":
            raise UserError(
                f"the sandbox has no {self._programs[0]}: install Chromium (apt install chromium), or name it"
                " in env.options.chromium, or an image that has it in env.options.image"
            )
        if greeting != b"ready\n":
            raise InfrastructureError(
                f"Chromium did not start: {outcome.limit or last_words(outcome.stderr)}"
            )
        if not line.endswith(b"\n"):
            if outcome.limit:
                raise OverLimit(f"the page went over the limit on {outcome.limit}")
            raise NoPicture("the page ended the browser")
        seen = json.loads(line)
        if "failure" in seen:
            raise NoPicture(f"the page cannot be shown: {seen['failure']}")
        return Screenshot(
            picture=base64.b64decode(seen["picture"]),
            errors=tuple(seen["errors"]),
            without_text=base64.b64decode(seen.get("without_text", "")),
            runs=tuple(Run(**run) for run in seen.get("runs", ())),
            overflows=seen.get("overflows", False),
        )
