import json
import pathlib
import re
import shlex
import shutil

import pytest
from support.runs import files, run, state_bits, write_jsonl

import mimo_jax

SAVE_AT_THE_END = {"checkpoint.every": 0}
FILE = """
from mimo_jax import Ablation, Claim, Tuned

def get_config():
    arms = {"long": {"steps": 2}, "short": {"steps": 1}}
    keys = {"sft.steps": 1, "sft.batch": 4, "sft.optimizer.name": "adamw", "checkpoint.every": 0}
    claim = Claim("long", "short", "reward", mechanism="loss", text="<b>Longer</b>")
    return Ablation("tiny.py", arms, keys, seeds=(0, 1), claims=[claim])
"""
ABLATE = ("ablate", "--config=ablation.py", "--workdir=my runs")


def shared_folder():
    (folder,) = pathlib.Path("my runs/shared").iterdir()
    return f"shared/{folder.name}"


def run_as_listed(cell, workdir):
    _, *command, _ = shlex.split(cell["command"])
    assert (
        run(*(word for word in command if not word.startswith("--from")), f"--workdir={workdir}").status == 0
    )
    return state_bits(workdir)


@pytest.mark.slow
@pytest.mark.plots
def test_cells_run_apart_resume_and_equal_their_commands(project):
    pathlib.Path("ablation.py").write_text(FILE)
    assert "4 of 6 runs are unfinished" in run(*ABLATE, "--cell=3").out
    before = files("my runs/short/seed0")
    whole = run(*ABLATE)
    assert "reward is higher with long than with short: inconclusive" in whole.out
    assert re.findall(r"== (\S*)", whole.err)[:2] == [f"{shared_folder()}/seed1", "long/seed0"]
    assert files("my runs/short/seed0") == before and "==" not in run(*ABLATE).err
    results = json.loads(pathlib.Path("my runs/results.json").read_text())
    figure = results["claims"][0]["arms"]["long"]["figures"]["1"]
    assert figure == mimo_jax.read_metrics("my runs/long/seed1")[-1]["reward"]
    page = pathlib.Path("my runs/report.html").read_text()
    assert "&lt;b&gt;Longer" in page and page.count("<svg") == 2 and 'href="long/seed1/report.html"' in page

    assert run_as_listed(results["cells"][4], "alone") == state_bits("my runs/long/seed1")
    assert "it was run with optimizer.clip=1.0, not 3" in run(*ABLATE, "--config.optimizer.clip=3").error
    assert "it was run with mixer.alpha=0.5, not 1" in run(*ABLATE, "--config.mixer.alpha=1").error
    assert (moved := run(*ABLATE, "--config.checkpoint.keep=5")).status == 0 and "==" not in moved.err


@pytest.mark.slow
def test_more_steps_let_no_other_key_change_and_an_edit_between_seeds_is_told(project):
    pathlib.Path("ablation.py").write_text(FILE)
    assert "Warning" not in run(*ABLATE, "--seeds=0").out
    pathlib.Path("ablation.py").write_text(FILE.replace('"steps": 1}', '"steps": 3, "mixer.alpha": 1}'))
    assert "short/seed0: it was run with mixer.alpha=0.5" in run(*ABLATE, "--seeds=0").error
    pathlib.Path("ablation.py").write_text(FILE.replace('"steps": 1}', '"steps": 3}'))
    assert run(*ABLATE, "--seeds=0").status == 0
    assert mimo_jax.read_metrics("my runs/short/seed0")[-1]["step"] == 3

    with open("ideas.py", "a") as file:
        file.write("# An edit.\n")
    warning = f"ideas.py differs between {shared_folder()}/seed0 and {shared_folder()}/seed1"
    out = run(*ABLATE, "--cell=long/seed1").out
    assert warning in out and out.count("Warning") == 1
    assert warning in pathlib.Path("my runs/report.html").read_text()


@pytest.mark.slow
@pytest.mark.parametrize("alone", [False, True], ids=["it shared SFT", "it shared nothing"])
def test_a_run_goes_on_after_an_arm_is_put_before_it(project, alone):
    def ablate(**arms):
        keys = {"sft.steps": 1, "sft.batch": 4, "sft.optimizer.name": "adamw", **SAVE_AT_THE_END}
        claims = [mimo_jax.Claim("a", "b", "reward")]
        mimo_jax.ablate(
            mimo_jax.Ablation("tiny.py", arms, keys, seeds=[0], claims=claims), "my runs", cell="a/seed0"
        )

    other = {"steps": 3} | ({"sft.batch": 2} if alone else {})
    ablate(a={"steps": 1}, b=other)
    before = mimo_jax.read_metrics("my runs/a/seed0")
    ablate(c={"steps": 4}, a={"steps": 2}, b=other)
    after = mimo_jax.read_metrics("my runs/a/seed0")
    assert after[: len(before)] == before and after[-1]["step"] == 2
    assert shared_folder().startswith("shared/sft-")  # There is only one.


def blank_last_reward(workdir):
    rows = mimo_jax.read_metrics(workdir)
    write_jsonl(f"{workdir}/metrics.jsonl", [*rows[:-1], rows[-1] | {"reward": None}])


@pytest.mark.slow
def test_a_run_without_a_figure_loses_its_trial_or_withholds_its_verdict(project):
    text = FILE.replace('"steps": 2}', '"steps": Tuned(2, 3)}').replace("seeds=(0, 1)", "seeds=[0]")
    pathlib.Path("ablation.py").write_text(text)
    for cell in ("long/trial0", "long/trial1", "short/seed0"):
        assert run(*ABLATE, f"--cell={cell}").status == 0
    trials = json.loads(pathlib.Path("my runs/results.json").read_text())["tuning"]["long"]
    best = [trial["chosen"] for trial in trials].index(True)
    blank_last_reward(f"my runs/long/trial{best}")
    blank_last_reward("my runs/short/seed0")
    out = run(*ABLATE).out
    assert "no verdict" in out and "short/seed0 has none" in out
    assert mimo_jax.read_metrics("my runs/long/seed0")[-1]["step"] == (3, 2)[best]
    assert 'seed0/report.html">none<' in pathlib.Path("my runs/report.html").read_text()

    blank_last_reward(f"my runs/long/trial{1 - best}")
    pathlib.Path("my runs/report.html").unlink()
    error = run(*ABLATE).error
    assert "no trial of long has a finite reward" in error and "remove my runs/long" in error
    page = pathlib.Path("my runs/report.html").read_text()
    assert "long/trial1/report.html" in page and ">chosen<" not in page
    for text in (page, run(*ABLATE, "--dry_run").out):
        assert "No command yet: no trial of long has a finite reward" in text
    assert run(*ABLATE, "--cell=short/seed0").status == 0


@pytest.mark.slow
@pytest.mark.parametrize(
    ("key", "wild", "cell", "cause"),
    [
        ("optimizer.learning_rate", 1e39, "tuned/trial0", "logits are not finite"),
        ("sft.optimizer.learning_rate", 1e38, "shared/sft-*/seed1000", "gradient is not finite"),
    ],
    ids=["its own stage", "a stage that two trials share"],
)
def test_a_trial_that_diverges_loses_and_is_not_run_again(project, key, wild, cell, cause):
    keys = {"sft.steps": 4, "sft.batch": 4, "sft.optimizer.name": "adamw", "rollout.patience": 2}
    keys |= SAVE_AT_THE_END

    def ablate(*rates, **options):
        tuned = {key: mimo_jax.Tuned(*rates), "steps": mimo_jax.Tuned(2, 3)}
        claims = [mimo_jax.Claim("tuned", "plain", "reward")]
        arms = {"tuned": tuned, "plain": {"steps": 1}}
        return mimo_jax.ablate(
            mimo_jax.Ablation("tiny.py", arms, keys, seeds=[0], claims=claims), "runs", **options
        )

    results = ablate(wild, 1e-3)
    (noted,) = pathlib.Path("runs").glob(f"{cell}/diverged.json")
    cell = noted.parent.relative_to("runs").as_posix()
    assert cause in json.loads(noted.read_text())["error"]
    trials = results["tuning"]["tuned"]
    assert [trial["diverged"] for trial in trials] == [True, True, False, False]
    assert [trial["keys"][key] for trial in trials if trial["chosen"]] == [1e-3]
    assert results["claims"][0]["difference"]["mean"] is not None
    assert pathlib.Path("runs/report.html").read_text().count("diverged</td>") == 2
    assert f'href="{cell}/report.html"' in pathlib.Path("runs/report.html").read_text()
    before = files("runs/tuned") | files("runs/shared")
    assert ablate(wild, 1e-3) == results and files("runs/tuned") | files("runs/shared") == before
    if cell.startswith("shared"):  # Another rate has another folder, and its trials have not begun.
        cells = ablate(1e-2, 1e-3, dry_run=True)["cells"]
        assert [x["finished"] for x in cells if "/trial" in x["name"]] == [False, False, True, True]
    else:
        with pytest.raises(mimo_jax.UserError, match=f"not 0.01; undo the change, or remove runs/{cell} "):
            ablate(1e-2, 1e-3)


@pytest.mark.slow
def test_when_all_trials_lose_by_their_origin_its_removal_is_the_remedy(project):
    def ablate(rate):
        tuned = {"model.source": "run:base", "steps": mimo_jax.Tuned(1, 2)}
        arms = {"base": {"optimizer.learning_rate": rate}, "tuned": tuned}
        ablation = mimo_jax.Ablation(
            "tiny.py", arms, seeds=[0], claims=[mimo_jax.Claim("tuned", "base", "reward")]
        )
        return mimo_jax.ablate(ablation, "runs", cell="tuned/trial1")["cells"]

    [*_, waiting] = ablate(1e39)
    assert waiting["why_no_command"].endswith(
        "since base/seed1000 diverged; choose other values, and remove runs/base/seed1000"
    )
    shutil.rmtree("runs/base/seed1000")
    assert [cell["name"] for cell in ablate(1e-3) if cell["finished"]] == ["base/seed1000", "tuned/trial1"]


@pytest.mark.slow
def test_an_arm_that_diverges_outside_tuning_stops_the_command(project):
    arms = {"sound": {"steps": 1}, "wild": {"optimizer.learning_rate": 1e39}}
    claims = [mimo_jax.Claim("sound", "wild", "reward")]
    with pytest.raises(mimo_jax.UserError, match=r"wild/seed0: .*logits are not finite"):
        mimo_jax.ablate(mimo_jax.Ablation("tiny.py", arms, seeds=[0], claims=claims), "runs")


@pytest.mark.slow
def test_a_mistyped_metric_costs_one_run_however_often_it_is_tried(project):
    pathlib.Path("ablation.py").write_text(FILE.replace('"reward"', '"rewart"'))
    for _ in range(2):
        assert "long/seed0: the run has no value of the metric rewart" in run(*ABLATE).error
    assert not pathlib.Path("my runs/short").exists()


@pytest.mark.slow
@pytest.mark.parametrize(("lower", "best"), [(False, 3), (True, 1)])
def test_the_best_trial_is_used_and_an_arm_may_start_from_another(project, lower, best):
    arms = {"tuned": {"steps": mimo_jax.Tuned(2, 3, 1)}, "later": {"steps": 1, "model.source": "run:tuned"}}
    claim = mimo_jax.Claim("tuned", "later", "step", lower_is_better=lower)
    ablation = mimo_jax.Ablation("tiny.py", arms, SAVE_AT_THE_END, seeds=[0], claims=[claim])
    planned = mimo_jax.ablate(ablation, "runs", dry_run=True)["cells"]
    assert [cell["name"] for cell in planned if not cell["command"]] == ["tuned/seed0"]

    results = mimo_jax.ablate(ablation, "runs", cell="later/seed0")
    assert [trial["keys"] for trial in results["tuning"]["tuned"] if trial["chosen"]] == [{"steps": best}]
    assert results["claims"][0]["difference"]["mean"] == best - 1
    assert f"model.source={pathlib.Path('runs/tuned/seed0').resolve()}" in results["cells"][-1]["command"]
    assert run_as_listed(results["cells"][-1], "alone") == state_bits("runs/later/seed0")

    shutil.rmtree("runs/tuned/seed0")
    for cell in (None, "tuned/seed0"):
        with pytest.raises(mimo_jax.UserError, match="later/seed0: it was run from tuned/seed0"):
            mimo_jax.ablate(ablation, "runs", cell=cell)


@pytest.mark.slow
def test_a_run_that_fails_leaves_the_page_of_the_others(project):
    pathlib.Path("never.py").write_text("def reject(rewards):\n    return 'never'\n")
    arms = {"sound": {}, "stuck": {"rollout.filter": "never.py:reject"}}
    claims = [mimo_jax.Claim("sound", "stuck", "reward")]
    with pytest.raises(mimo_jax.UserError, match=r"stuck/seed0: .*without a single update"):
        mimo_jax.ablate(mimo_jax.Ablation("tiny.py", arms, {"steps": 1}, seeds=[0], claims=claims), "runs")
    cells = json.loads(pathlib.Path("runs/results.json").read_text())["cells"]
    assert [cell["finished"] for cell in cells] == [True, False]


@pytest.mark.parametrize(
    ("change", "flags", "message"),
    [
        (('"steps": 1}', '"step": 1}'), (), "the arm short: unknown config key step"),
        (('"steps": 1}', '"steps": 2}'), (), "long and short have the same config"),
        (('"short"', '"../short"'), (), "an arm is called '../short'"),
        (("return Ablation", "return (lambda *_, **__: {})"), (), "must return a mimo_jax.Ablation"),
        (("", ""), ("--cell=6",), "give 0 to 5"),
        (("", ""), ("--seeds=1,1",), "different seeds"),
        (("", ""), ("--seeds=a",), "give whole numbers"),
        (("", ""), ("--config.steps=5",), "every arm sets its own steps"),
        (("", ""), ("--config.seed=1",), "choose them with --seeds"),
    ],
)
def test_mistakes_are_named_before_anything_runs(project, change, flags, message):
    pathlib.Path("ablation.py").write_text(FILE.replace(*change))
    assert message in run(*ABLATE, *flags).error and not pathlib.Path("my runs").exists()


@pytest.mark.parametrize(("name", "text"), [("results.json", "[0.9]"), ("report.html", "<p>Mine")])
def test_a_users_own_results_are_not_overwritten(project, name, text):
    pathlib.Path("ablation.py").write_text(FILE)
    pathlib.Path(name).write_text(text)
    assert f"would overwrite its {name}" in run("ablate", "--config=ablation.py", "--workdir=.").error
    assert pathlib.Path(name).read_text() == text and not pathlib.Path("shared").exists()
