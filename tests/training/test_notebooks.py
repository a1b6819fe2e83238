"""Rewards that live in a cell, and `train` in a real Jupyter kernel."""

import pathlib

import pytest
from support import runs

import mimo_jax
from mimo_jax.envs import load_reward
from mimo_jax.training.cell_code import CellCode

CELL = """
import functools, re
import numpy as np

BONUS, WEIGHTS, DIGIT, TABLE = 0.5, {"long": 2}, re.compile("7"), np.arange(3)
seen, calls, unused = [], 0, 1

@functools.cache
def helper(text):
    return helper(text[1:]) if text[:1] in {"a", "b", "c"} else len(DIGIT.findall(text))

def scaled(factor):
    def reward(completions, shift=1, **_):
        global calls
        calls += 1
        seen.extend(completions)
        return [factor * helper(x) + BONUS * WEIGHTS["long"] + TABLE[1] + shift for x in completions]
    return reward

reward = functools.partial(scaled(3), shift=4)
"""


def cell(source, name="cell"):
    exec(compile(source, name, "exec"), scope := {"__name__": "__main__"})
    return scope


def code_of(scope):
    return CellCode(load_reward(scope["reward"]).functions)


@pytest.mark.parametrize(
    ("old", "new", "named"),
    [
        ("+ shift", "- shift", "the reward reward"),
        ("scaled(3)", "scaled(2)", "the reward reward"),
        ("shift=4", "shift=5", "the reward reward"),
        ("0.5", "0.25", "BONUS"),
        ('"long": 2', '"long": 3', "WEIGHTS"),
        ('"7"', '"8"', "DIGIT"),
        ("arange(3)", "ones(3)", "TABLE"),
        ('"c"', '"d"', "helper"),
    ],
)
def test_an_edit_changes_the_hash_of_what_was_edited(old, new, named):
    before, after = (code_of(cell(source)).hashes for source in (CELL, CELL.replace(old, new)))
    assert [name.partition(",")[0] for name in before if before[name] != after[name]] == [named]


def test_comments_other_variables_and_the_runs_own_changes_do_not_count():
    before = code_of(scope := cell(CELL))
    moved = "# A note.\n\n" + CELL.replace("[], 0, 1", "[], 0, 2").replace(
        "calls += 1", "calls += 1  # Count."
    )
    assert code_of(cell(moved, "another cell")).hashes == before.hashes
    for _ in range(2):
        with code_of(scope):
            scope["reward"](["77"])
        assert code_of(scope).hashes == before.hashes
    scope["WEIGHTS"]["long"] = 5
    assert code_of(scope).hashes != before.hashes


SETUP = """
import asyncio, os, signal, sys
import jax
import mimo_jax
from support import trainers
from mimo_jax.report import plots
from mimo_jax.training import programs

programs.Trainer, plots.draw = trainers.SharingTrainer, lambda wanted: [""] * len(wanted)
assert asyncio.get_running_loop()

def train(workdir, **options):
    keys = {"reward": sevens, "steps": 4, "data.eval": "my data/test.csv", "eval.every": 1}
    keys |= {"checkpoint.keep": 1, "checkpoint.every": 0, "checkpoint.keep_best": False}
    return mimo_jax.train(mimo_jax.load_config("tiny.py", keys), workdir, **options)
"""
REWARD = """
class Sevens:
    def __init__(self, digit):
        self.digit, self.calls = digit, 0

    async def __call__(self, completions, **_):
        self.calls += 1
        return [x[-1]["content"].count(self.digit) + len(x[-1]["content"]) / 16 for x in completions]

sevens = Sevens("7")
"""
# "Interrupt kernel" sends this signal.
INTERRUPTED = (
    "train('run', callbacks=[lambda row: 'seconds' in row and os.kill(os.getpid(), signal.SIGINT)]);"
)


def outputs(*cells):
    """Runs the cells in a new kernel."""
    nbformat, nbclient = pytest.importorskip("nbformat"), pytest.importorskip("nbclient")
    paths = [str(pathlib.Path(file).parents[1]) for file in (mimo_jax.__file__, runs.__file__)]
    sources = [f"import sys; sys.path[:0] = {paths!r}\n{SETUP}", *cells]
    notebook = nbformat.v4.new_notebook(cells=[*map(nbformat.v4.new_code_cell, sources)])
    nbclient.NotebookClient(notebook, kernel_name="python3", allow_errors=True).execute()
    assert not errors(notebook.cells[0].outputs)
    return [each.outputs for each in notebook.cells[1:]]


def errors(shown):
    return [f"{each.ename}: {each.evalue}" for each in shown if each.output_type == "error"]


@pytest.mark.oracle
def test_a_kernel_shows_a_bar_and_the_report_and_resumes_after_an_interrupt(project):
    _, whole, *stopped, held = outputs(
        REWARD, "train('whole');", INTERRUPTED, INTERRUPTED, "jax.live_arrays()"
    )
    assert not errors(whole) and [*map(errors, stopped)] == [["KeyboardInterrupt: "]] * 2
    first_evaluation, bar, report = (
        each.data["text/html"] for each in whole if each.output_type == "display_data"
    )
    assert (
        not first_evaluation
        and bar.count("<progress") == 1
        and 'value="4" max="4"' in bar
        and "reward" in bar
    )
    assert "<iframe sandbox" in report and "rewards/Sevens/mean" in report
    assert held[0].data["text/plain"] == "[]"  # Although the kernel keeps the traceback.
    assert runs.checkpoints("run") == ["rl:2"]

    edited = REWARD.replace('"7"', '"8"'), REWARD.replace("16", "8")
    shown = outputs(*(f"{source}\ntrain('run');" for source in (*edited, f"# Again.\n{REWARD}")))
    assert all("the content of the reward Sevens changed" in errors(each)[0] for each in shown[:2])
    assert not errors(shown[2])
    runs.assert_same_run("run", "whole")
