"""Callbacks see every row, and end a run without losing a step."""

import pathlib
import traceback

import pytest
from support import runs

import mimo_jax

EVALUATED = {"data.eval": "my data/test.csv", "eval.every": 2, "steps": 3, "checkpoint.every": 0}


def places(rows):
    return [(row["step"], "step" if "seconds" in row else "eval") for row in rows]


def stop(row):
    raise mimo_jax.StopTraining


def test_a_run_that_is_stopped_at_every_row_ends_with_the_bits_of_an_unbroken_one(project):
    config = mimo_jax.load_config("tiny.py", EVALUATED | {"checkpoint.keep": 1})
    seen = []
    rows = mimo_jax.train(config, "unbroken", callbacks=[dict.clear, seen.append])
    assert seen == rows == mimo_jax.read_metrics("unbroken")
    assert places(rows) == [(0, "eval"), (1, "step"), (2, "step"), (2, "eval"), (3, "step"), (3, "eval")]

    # No checkpoint comes before the first step, so a stop at the first evaluation starts over.
    assert places(mimo_jax.train(config, "run", callbacks=[stop])) == [(0, "eval")]
    seen = []
    for count in range(2, len(rows) + 1):
        pathlib.Path("run/report.html").unlink()
        returned = mimo_jax.train(
            config, "run", callbacks=[lambda row: row["step"] and stop(row), seen.append]
        )
        assert returned == seen and len(seen) == count
        assert runs.checkpoints("run")[-1] == f"rl:{seen[-1]['step']}"
    assert mimo_jax.train(config, "run", callbacks=[seen.append]) == seen
    runs.assert_same_run("run", "unbroken")


@pytest.mark.parametrize("kind", [ZeroDivisionError, SystemExit])
def test_any_other_error_arrives_with_its_traceback_after_the_step_is_saved(project, kind):
    def broken(row):
        raise kind("mine")

    config = mimo_jax.load_config("tiny.py", {"checkpoint.every": 0})
    with pytest.raises(kind, match="mine") as caught:
        mimo_jax.train(config, "run", callbacks=[stop, broken, stop])
    assert traceback.extract_tb(caught.tb)[-1].name == "broken"
    assert runs.checkpoints("run") == ["rl:1"]
    mimo_jax.train(config, "run")
    runs.assert_same_run("run", project.plain())


def test_they_see_every_stage_and_later_run_and_a_stop_ends_them_all(project):
    later = {name: {"steps": 1} for name in ("a", "b")}
    config = mimo_jax.load_config("tiny.py", {"sft.steps": 1, "sft.batch": 4, "steps": 1, "then": later})
    seen = []
    mimo_jax.train(config, "run", callbacks=[seen.append, lambda row: "run" in row and stop(row)])
    assert [(row.get("run"), row["stage"]) for row in seen] == [(None, "sft"), (None, "rl"), ("a", "rl")]
    assert "run" not in mimo_jax.read_metrics("run/then/a")[0] and not pathlib.Path("run/then/b").exists()


async def awaited(row): ...


@pytest.mark.parametrize("callbacks", [stop, None, "stop", [3], [awaited]])
def test_what_cannot_be_called_is_refused_before_the_run(project, callbacks):
    with pytest.raises(mimo_jax.UserError, match=r"^callbacks .* give"):
        mimo_jax.train("tiny.py", "run", callbacks=callbacks)
    assert not pathlib.Path("run").exists()
