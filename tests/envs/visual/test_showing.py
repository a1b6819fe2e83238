"""With `show`, the policy sees its target and its own rendering."""

import contextlib

import numpy as np
import pytest
from support.pictures import data_url, png_of, visual_task

from mimo_jax.agents.tools import call_tool
from mimo_jax.data.tool_calls import ToolCall
from mimo_jax.envs.visual.environment import VisualEnvironment
from mimo_jax.envs.visual.pictures import decode
from mimo_jax.judges.rules import RuleJudge
from mimo_jax.rl.media import MARK

SVG = '<svg><rect width="8" height="16" fill="{}"/></svg>'
ROW = {"kind": "svg", "width": 16, "height": 16, "target": SVG.format("red")}
RENDER = ToolCall("render", {})


def half(colour):
    return np.uint8([[colour] * 8 + [(255, 255, 255)] * 8] * 16)


@pytest.fixture(scope="module")
def showing(sandboxes):
    with contextlib.closing(VisualEnvironment(sandboxes, RuleJudge(), show=True, seconds=120)) as environment:
        yield environment


@pytest.mark.parametrize("row", [ROW, {"kind": "svg", "target_png": data_url(png_of(half((255, 0, 0))))}])
def test_the_target_opens_a_single_turn(showing, svg_env, row):
    (message,) = (task := visual_task(showing, row)).prompt
    assert message["content"] == f"{MARK}Draw it." and "media" not in visual_task(svg_env, row).prompt[0]
    np.testing.assert_array_equal(decode(message["media"][0].content), half((255, 0, 0)))
    with showing.start(task) as episode:
        assert not episode.tools and episode.workspace is None


def test_a_tool_draws_the_file_as_it_is(showing):
    task = visual_task(showing, ROW | {"deliverable": "out/a.svg"})
    with showing.start(task) as episode:
        assert call_tool(episode.tools, RENDER) == "Error: there is no file out/a.svg"
        episode.workspace.write("out/a.svg", b"<svg><rect \xff")
        assert call_tool(episode.tools, RENDER).startswith("Error: ")
        episode.workspace.write("out/a.svg", SVG.format("blue"))
        (shown,) = call_tool(episode.tools, RENDER)
        np.testing.assert_array_equal(decode(shown.content), half((0, 0, 255)))
        solution = showing.solution(task)
        assert solution.calls == (RENDER,) and episode.play(solution).reward == 1


@pytest.mark.usefixtures("browser_env")
def test_a_design_is_shown_as_the_browser_draws_it(showing):
    row = {"kind": "html", "width": 16, "height": 16, "colors": ["blue"], "deliverable": "a.html"}
    with showing.start(visual_task(showing, row)) as episode:
        episode.workspace.write("a.html", "<body><script>document.body.style.background = 'blue'</script>")
        (shown,) = call_tool(episode.tools, RENDER)
    assert (decode(shown.content) == (0, 0, 255)).all()
