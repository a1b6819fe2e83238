"""Xiaomi's `webdev` rows, written in their format."""

import json

import numpy as np
import pyarrow
import pytest
from pyarrow import parquet
from support.xiaomi_rows import webdev_row

from mimo_jax.data.media.pictures import read_picture
from mimo_jax.data.rows import Row
from mimo_jax.envs import registry
from mimo_jax.envs.base import Solution
from mimo_jax.envs.visual import websites
from mimo_jax.envs.visual.briefs import read_brief
from mimo_jax.envs.visual.environment import VisualEnvironment
from mimo_jax.errors import UserError
from mimo_jax.judges.base import Judge
from mimo_jax.judges.rules import RuleJudge
from mimo_jax.sandbox.load import SandboxConfig, load_sandboxes

# Its green part lies three windows down, and appears only once it has been scrolled to.
PAGE = """<body style="margin: 0"><div style="height: 300vh">Welcome</div>
<div id="end" style="height: 100px"></div><script src="app.js"></script>"""
SCRIPT = """new IntersectionObserver(([seen]) => { if (seen.isIntersecting) end.style.background = "lime" })
.observe(end)"""


class Reader(Judge):
    """Accepts whatever says Welcome, and prefers the page with the most files."""

    def check(self, task, candidate, criteria):
        return ["Welcome" in candidate.text] * len(criteria)

    def compare(self, task, candidates, criteria):
        return [len(each.files) / 2 for each in candidates]


@pytest.fixture
def with_judge(browser_env):
    return lambda judge: VisualEnvironment(browser_env.sandboxes, judge, seconds=120)


@pytest.fixture
def no_trial(monkeypatch):
    """Saves a start of the browser, where the trial page is not what is tested."""
    monkeypatch.setattr(websites, "check_graders", lambda *_: None)


@pytest.mark.slow
def test_a_parquet_row_is_shown_whole_and_compared_in_its_group(with_judge, tmp_path, no_trial):
    parquet.write_table(pyarrow.Table.from_pylist([webdev_row()]), tmp_path / "webdev.parquet")
    [row] = registry.read_task_rows(tmp_path / "webdev.parquet")
    assert (registry.environment_of(row), registry.task_id(row)) == ("visual", "cafe")
    environment = with_judge(Reader())
    task = environment.task(row)
    assert "A café's {menu}." in task.prompt[0]["content"] and "dist/index.html" in task.prompt[0]["content"]

    def graded(files):
        with environment.start(task) as episode:
            assert episode.workspace.run("pwd").stdout == b"/site\n"
            return episode.play(Solution(files=files, commands=["truncate -s 1G node_modules"]))

    whole = graded({"dist/index.html": PAGE, "dist/app.js": SCRIPT})
    broken = graded({"dist/index.html": PAGE.replace("300vh", "1em"), "app.js": SCRIPT})
    blank, misplaced = graded({"dist/index.html": "<!-- Welcome -->"}), graded({"index.html": PAGE})
    picture = read_picture(whole.work.images[0])
    assert picture.shape == (2800, 1440, 3) and np.all(picture[-100:] == (0, 255, 0))
    verdicts = [whole, broken, blank, misplaced]
    assert [each.reward for each in verdicts] == [1, 0.75, 0, 0]
    assert [each.reward for each in environment.compare(task, verdicts)] == [1, 0.375, 0, 0]


def test_a_row_needs_a_judge_that_reads(svg_env):
    with pytest.raises(UserError, match=r"^row 1: .*in place of Xiaomi's grading service; set judge\.name"):
        VisualEnvironment(None, RuleJudge()).task(Row(webdev_row(), "row 1"))


def test_a_row_needs_a_browser(sandboxes):
    with pytest.raises(UserError, match=r"^row 1: the sandbox has no absent: install Chromium"):
        VisualEnvironment(sandboxes, Reader(), chromium="absent").task(Row(webdev_row(), "row 1"))


@pytest.mark.slow
def test_a_judge_that_fails_every_page_is_refused(with_judge):
    class Blind(Reader):
        def check(self, task, candidate, criteria):
            return [False] * len(criteria)

    with pytest.raises(UserError, match=r"^row 1: .*judge\.model that takes pictures"):
        with_judge(Blind()).task(Row(webdev_row(), "row 1"))


def test_a_container_engine_needs_the_rows_image(svg_env, engine, no_trial):
    environment = VisualEnvironment(load_sandboxes(SandboxConfig(name="docker", image="plain")), Reader())
    with pytest.raises(UserError, match=r"^row 1: cannot pull the image webdev:v2"):
        environment.task(Row(webdev_row(), "row 1"))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"problem_statement": " "}, "'problem_statement' is ' '"),
        ({"docker_image": None}, "has no 'docker_image'"),
        ({"cwd": "/site/../.."}, "absolute path"),
        ({"dataset_type": "general_agent"}, "to the general environment"),
    ],
)
def test_a_bad_row_is_refused(changes, message):
    with pytest.raises(UserError, match=f"^row 1.*{message}"):
        read_brief(Row(webdev_row(**changes), "row 1"), workspace=False)


def test_a_column_named_dataset_type_does_not_make_a_row_xiaomis():
    row = {"kind": "svg", "texts": json.dumps(["Fair"]), "dataset_type": "train"}
    assert read_brief(Row(row, "row 1"), workspace=False).website is None
