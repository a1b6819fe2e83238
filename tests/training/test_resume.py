import json
import pathlib
import shutil
import signal
import time

import numpy as np
import pytest
from support import runs

import mimo_jax
from mimo_jax.checkpoint import store
from mimo_jax.training import resume


def refusal(workdir, *flags, config=runs.PLAIN):
    """The error of a command that must leave the workdir as it is."""

    def content():
        return {path: data for path, data in runs.files(workdir).items() if path.parts[0] != ".lock"}

    before = content()
    error = runs.run("train", config, f"--workdir={workdir}", *flags).error
    assert content() == before
    return error


def places(workdir):
    return [(row["stage"], row["step"]) for row in mimo_jax.read_metrics(workdir)]


@pytest.mark.slow
def test_a_run_that_is_killed_twice_ends_with_the_bits_of_an_unbroken_one(project):
    unbroken, workdir = project.recipe(), pathlib.Path("my runs/100% a@b")
    command, log = ["train", runs.RECIPE, f"--workdir={workdir}"], pathlib.Path("log")

    # Orbax has written the optimizer's arrays, and is about to give their folder its name.
    process = project.start(*command, KILL_SAVING="checkpoints/draft/4/optimizer")
    assert process.wait() == -signal.SIGKILL, log.read_text()
    assert runs.files(workdir / "checkpoints/draft/4") and runs.checkpoints(workdir) == ["sft:2", "draft:2"]

    process = project.start(*command, HANG_AFTER="3", HANGING="hanging")
    try:
        while not pathlib.Path("hanging").exists():
            assert process.poll() is None, log.read_text()
            time.sleep(0.05)
        assert f"in use by process {process.pid}" in refusal(workdir, config=runs.RECIPE)
    finally:
        process.kill()
        process.wait()
    assert places(workdir)[-1] == ("rl", 3) and runs.checkpoints(workdir)[-1] == "rl:2"

    assert "Resuming" in runs.train(workdir, config=runs.RECIPE).err
    runs.assert_same_run(workdir, unbroken)
    assert not list(workdir.rglob("*tmp*"))


def test_steps_and_logging_may_change_and_each_task_is_used_once_an_epoch(project):
    runs.train("unbroken", "--config.steps=5")
    workdir = project.plain()
    runs.train(workdir, "--config.steps=5", "--noconfig.log.tensorboard", "--config.eval.every", "7")
    runs.assert_same_run(workdir, "unbroken")
    assert runs.checkpoints(workdir) == ["rl:4", "rl:5"]
    origins = [sample.task.origin for step in range(1, 6) for sample in mimo_jax.read_rollouts(workdir, step)]
    assert len(set(origins[:7])) == len(set(origins[7:14])) == 7

    # With the last checkpoint gone, its row and its rollouts go too.
    shutil.rmtree(workdir / "checkpoints/rl/5")
    assert "no step left" in runs.train(workdir, "--config.steps=4").err
    assert places(workdir)[-1] == ("rl", 4) and not list(workdir.glob("rollouts/000005*"))


@pytest.mark.slow
def test_a_run_saved_on_four_devices_goes_on_with_two_and_with_one(project):
    runs.train("four", "--config.mesh.data=2", "--config.mesh.fsdp=2")
    leaner = ["--config.model.remat=full", "--config.rollout.slots=5"]  # As the memory check may advise.
    for name, flags in {"two": ["--config.mesh.fsdp=2", *leaner], "one": []}.items():
        shutil.copytree("four", name)
        shutil.rmtree(f"{name}/checkpoints/rl/2")
        assert "rl:1" in runs.train(name, *flags).err
        for item, tolerance in {"policy": 2e-5, "optimizer": 1e-7}.items():  # A step moves a weight by 1e-3.
            expected = runs.arrays("four", item)
            for leaf, found in runs.arrays(name, item).items():
                np.testing.assert_allclose(found, expected[leaf], rtol=0, atol=tolerance, err_msg=leaf)


def test_any_other_change_is_refused_with_a_fork_that_works(project):
    workdir = project.plain("a run@2")
    for flag in ("seed=1", "rollout.top_p=0.8", "optimizer.learning_rate=0.1"):
        error = refusal(workdir, f"--config.{flag}")
        assert f"{flag.partition('=')[0]} changed from" in error and "--from=a run@2@rl:2" in error
    assert "already past steps=1" in refusal(workdir, "--config.steps=1")

    with open("ideas.py", "a") as file:
        file.write("# An edit.\n")
    assert "the content of ideas.py changed" in refusal(workdir)
    runs.write_jsonl("my data/train@1.jsonl", [{"question": "123456", "answer": "1"}])
    assert "the content of data.train changed" in refusal(workdir)

    result = runs.train("fork", "--from=a run@2@rl:2", "--config.steps=3", "--config.optimizer.name=muon")
    assert "the data starts afresh" in result.err and "its state starts afresh" in result.err
    assert places("fork") == [("rl", 3)]


def test_a_fork_has_the_full_state_and_needs_its_origin_no_longer(project):
    origin = project.plain()
    runs.train("fork", "--from=plain@1")
    assert runs.timeless_metrics("fork") == runs.timeless_metrics(origin)[1:]
    assert runs.state_bits("fork@2") == runs.state_bits("plain@2")
    assert "already holds a fork of" in refusal("fork", "--from=plain@2")
    assert "already holds a run" in refusal(origin, "--from=fork")

    shutil.rmtree(origin)
    runs.train("fork", "--from=plain@1", "--config.steps=3")
    assert places("fork") == [("rl", 2), ("rl", 3)]
    assert json.loads(pathlib.Path("fork/config.json").read_text())["forked_from"].endswith("plain@rl:1")


def test_sft_ends_at_its_pass_rate_and_a_fork_does_not_take_it_up_again(project):
    keys = ["steps=0", "sft.steps=9", "sft.eval_every=2", "sft.until_pass_rate=0", "sft.optimizer.name=adamw"]
    flags = [f"--config.{key}" for key in (*keys, "data.eval=my data/test.csv")]
    runs.train("sft", *flags)
    assert places("sft") == [("sft", 1), ("sft", 2), ("sft", 2)]
    runs.train("fork", "--from=sft", *flags, "--config.steps=1")
    assert places("fork") == [("rl", 0), ("rl", 1), ("rl", 1)]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--from=recipe", "--config.model.architecture.width=64"], "model.architecture.width must stay 32"),
        (["--from=recipe@draft", "--config.draft.model.block=4"], "draft.model.block must stay 3"),
        (["--from=recipe", "--config.draft.steps=20"], "use --config.model.source="),
        (["--from=recipe", "--config.steps=0"], "already past steps=0"),
        (["--from=recipe@3"], "it has sft:2, draft:8, rl:2, rl:4"),
        (["--from=elsewhere@3"], "elsewhere is not a workdir"),
    ],
)
def test_a_fork_that_cannot_do_as_asked_is_refused(project, flags, message):
    project.recipe()
    assert message in runs.run("train", runs.RECIPE, "--workdir=fork", *flags).error
    assert not pathlib.Path("fork").exists()


@pytest.mark.parametrize("file", ["config.json", "checkpoints/rl/2/state.json"])
def test_a_newer_format_is_refused(project, file):
    path = project.plain() / file
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format_version": 99}))
    assert "upgrade mimo-jax" in refusal("plain", "--config.steps=3")


@pytest.mark.parametrize("item", ["policy", "optimizer"])
def test_a_damaged_checkpoint_costs_no_older_one(project, item):
    shutil.rmtree(project.plain() / "checkpoints/rl/2" / item)
    error = runs.run("train", runs.PLAIN, "--workdir=plain", "--config.checkpoint.keep=1").error
    assert item in error and "to go back to the checkpoint before" in error
    assert runs.checkpoints("plain") == ["rl:1", "rl:2"]


def test_a_checkpoint_that_lost_its_state_is_not_taken_for_a_killed_save(project):
    workdir = project.plain()
    (workdir / "checkpoints/rl/2/state.json").unlink()
    for error in (refusal(workdir), runs.run("export", "--model=plain", "--out=out").error):
        assert "rl/2/state.json (it is missing)" in error
    assert runs.run("export", "--model=plain@1", "--out=out").status == 0

    # Once it is moved away, a kill in the next save of that step leaves no damage.
    shutil.move(workdir / "checkpoints/rl/2", "damaged")
    runs.train(workdir, "--config.steps=1")
    shutil.move("damaged", workdir / "checkpoints/rl/2")
    assert runs.checkpoints(workdir) == ["rl:1"]


def test_a_run_whose_checkpoints_are_gone_keeps_its_metrics_and_rollouts(project):
    shutil.rmtree(project.plain() / "checkpoints")
    assert "had the checkpoint rl:2" in refusal("plain")


def test_metrics_that_end_before_the_checkpoint_are_refused(project):
    metrics = project.plain() / "metrics.jsonl"
    metrics.write_bytes(metrics.read_bytes()[:-20])
    assert "metrics.jsonl is cut off: it ends at rl:1" in refusal("plain")
    with pytest.raises(mimo_jax.UserError, match="is cut off"):  # Or an ablation would compare step 1.
        resume.has_ended(store.absolute("plain"), mimo_jax.load_config("tiny.py"))
    metrics.unlink()
    runs.train("plain", "--config.steps=3")
    assert places("plain") == [("rl", 3)]


def test_a_run_may_be_given_a_check_but_not_another(project):
    with open("ideas.py", "a") as file:
        file.write("def always(completions, **_):\n    return [1.0] * len(completions)\n")
    reward = "--config.reward=ideas.py:sevens,ideas.py:always"
    runs.train("run", reward)
    runs.train("run", reward, "--config.check=sevens")
    runs.train("run", reward, "--config.check=ideas.py:sevens")
    assert "its check changed from 'sevens' to 'always'" in refusal("run", reward, "--config.check=always")
    assert "its check changed from 'sevens' to None" in refusal("run", reward)
    error = refusal("run", reward, "--config.check=sevens", "--config.eval.pass_reward=1")
    assert "eval.pass_reward changed" in error


def test_a_later_run_does_not_pass_for_the_heir_of_a_run_that_has_gone_on(project):
    later = ("--config.then.next.steps=1", "--config.then.pinned.steps=1")
    later += ("--config.then.pinned.model.source=run:main@2",)
    runs.train(project.plain(), *later)
    before = runs.files("plain/then/next/checkpoints")
    error = runs.run("train", runs.PLAIN, "--workdir=plain", *later, "--config.steps=4").error
    assert "then.next: it started from run:main" in error and "move plain/then/next" in error
    assert runs.files("plain/then/next/checkpoints") == before
    shutil.move("plain/then/next", "old")
    runs.train("plain", *later, "--config.steps=4")
    assert runs.checkpoints("plain") == ["rl:3", "rl:4"]
    assert runs.state_bits("plain/then/next") != runs.state_bits("old")


def test_a_folder_of_other_files_is_not_overwritten(project):
    pathlib.Path("mine/model").mkdir(parents=True)
    pathlib.Path("mine/model/weights").write_text("precious")
    assert "would overwrite its model" in refusal("mine")
    assert "cannot write to tiny.py" in runs.run("train", runs.PLAIN, "--workdir=tiny.py").error


def test_a_long_run_prunes_its_rollouts_and_says_so_once(project):
    result = runs.train(project.plain(), "--config.steps=6", "--config.log.keep_rollouts=1")
    assert [path.stem for path in sorted(pathlib.Path("plain/rollouts").glob("*.jsonl"))] == [
        "000001",
        "000004",
        "000006",
    ]
    assert result.err.count("log.keep_rollouts=None keeps them all") == 1


def test_entropy_control_goes_on_from_its_checkpoint(project):
    runs.train(project.plain("run"), "--config.steps=3")
    shifts = [row["clip_shift"] for row in mimo_jax.read_metrics("run")]
    assert shifts == pytest.approx([0, -0.1, -0.2])  # An untrained model's entropy is over the band.
