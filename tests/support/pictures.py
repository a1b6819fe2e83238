"""Plays visual tasks."""

import base64
import io

from PIL import Image

from mimo_jax.data.rows import Row
from mimo_jax.envs.base import Solution
from mimo_jax.envs.registry import task_of


def visual_task(environment, row):
    return task_of(environment, Row({"prompt": "Draw it."} | row, "tasks.jsonl line 1"))


def play(environment, row, answer=None, **files):
    """With neither an answer nor `files`, plays the reference."""
    task = visual_task(environment, row)
    solution = (
        environment.solution(task) if answer is None and not files else Solution(answer or "", (), files)
    )
    with environment.start(task) as episode:
        return episode.play(solution)


def png_of(pixels):
    Image.fromarray(pixels).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def data_url(png):
    return f"data:image/png;base64,{base64.b64encode(png).decode()}"
