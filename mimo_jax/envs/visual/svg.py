"""Draws SVG with resvg, which runs no scripts, in child processes that bound its time and memory."""

import base64
import signal
from pathlib import Path

from mimo_jax.envs.visual.pictures import NoPicture, OverLimit
from mimo_jax.envs.visual.sources import clean_svg
from mimo_jax.envs.workers import Died, Workers
from mimo_jax.errors import InfrastructureError


class SvgRenderer(Workers):
    def __init__(self, seconds: float, concurrency: int) -> None:
        super().__init__(Path(__file__).with_name("svg_worker.py"), seconds, concurrency)

    def draw(self, source: str, width: int, height: int) -> bytes:
        """Returns the drawing as a PNG. Raises NoPicture if the SVG cannot be drawn."""
        try:
            png, error = self.ask([clean_svg(source, width, height)])
        except Died as died:
            if -died.status in (signal.SIGKILL, signal.SIGTERM, signal.SIGINT):
                raise InfrastructureError(f"the process that draws SVG got signal {-died.status}") from None
            resource = "time" if died.out_of_time else "memory"
            raise OverLimit(f"the SVG needs too much {resource} to draw") from None
        if png is None:
            raise NoPicture(f"the SVG cannot be drawn: {error}")
        return base64.b64decode(png)
