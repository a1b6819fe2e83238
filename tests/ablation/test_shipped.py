"""The shipped ablations, and the page of their results."""

import dataclasses
import re
import runpy
import sys

import pytest
from support import trainers
from support.runs import leave_plots_blank
from support.shipped import CONFIGS, cut_down, shipped

import mimo_jax
from experiments import ablations, harness, reproductions
from mimo_jax.ablation.cells import cells_of, tuned_keys
from mimo_jax.ablation.design import read_ablation
from mimo_jax.ablation.results import summarize


@pytest.mark.parametrize("spec", [*shipped(CONFIGS / "ablations")])
def test_it_has_its_cells_and_says_what_each_claim_rests_on(spec):
    ablation = read_ablation(spec)
    names = {cell.name for cell in cells_of(ablation, {})}
    assert {f"{arm}/seed{seed}" for arm in ablation.arms for seed in range(3)} <= names
    assert all(claim.text and claim.mechanism for claim in ablation.claims)


def by_chance(completions, **_):
    return [float(sum(str(completion).encode()) % 2) for completion in completions]


def cheapest(name, config):
    """Keys for what is quickest to compile, wherever the ablation is about something else.

    tests/test_shipped_configs.py runs each base with its own optimizers and with experts.
    """
    keys = {f"{stage}.optimizer.name": "adamw" for stage in ("sft", "draft", "online_draft", "mopd")}
    keys |= {"draft.model.layers": 1, "draft.model.taps": 1, "teacher.tasks": 4}
    if name != "optimizers":
        keys["optimizer.name"] = "adamw"
    if name not in ("consistency", "mxfp4", "router"):
        keys |= {"model.architecture.layers": ("global_dense",), "model.mxfp4": False}
    if name == "mixer":
        for source, own in config.sources.items():
            keys[f"sources.{source}.env.options.median_seconds"] = own.env.options["median_seconds"] / 20
    return keys


@pytest.mark.slow
@pytest.mark.parametrize("name", ablations.SHIPPED)
def test_every_arm_takes_a_step_or_two_and_has_its_metrics(name, tmp_path, monkeypatch):
    leave_plots_blank(monkeypatch)
    trainers.share(monkeypatch)
    ablation = read_ablation(name)

    def quick(own):
        own = own | {key: each.values[0] for key, each in tuned_keys(own).items()}
        config = mimo_jax.load_config(ablation.base, {**ablation.keys, **own})
        keys = cut_down(config) | cheapest(name, config)
        if name == "optimizers":
            keys["rollout.prompts"] = len(str(own["steps"]))
        elif name == "grading":  # Only passes are graded.
            keys |= {"reward": f"{__file__}:by_chance", "rollout.group_size": 4}
        elif name == "prefixes" and config.sft.steps:  # Only a teacher that ends its turns gives prefixes.
            keys |= {"sft.steps": 40, "sft.eval_every": 0, "sft.until_pass_rate": None}
        return own | keys

    arms = {arm: quick(own) for arm, own in ablation.arms.items()}
    results = mimo_jax.ablate(dataclasses.replace(ablation, arms=arms, seeds=[0]), tmp_path)
    for claim in results["claims"]:
        assert claim["difference"]["mean"] is not None
        assert all(set(by_arm.values()) != {None} for by_arm in claim["mechanism"].values()), claim


@pytest.mark.parametrize("name", ablations.SHIPPED)
def test_the_kept_results_are_of_the_shipped_claims_and_their_mechanisms_acted(name):
    kept, ablation = reproductions.read_kept()[name], read_ablation(name)
    claims = kept["results"]["claims"]
    assert [(claim["statement"], claim["text"]) for claim in claims] == [
        (str(x), x.text) for x in ablation.claims
    ]
    assert (
        kept["results"]["seeds"] == [*ablation.seeds] and kept["commit"] and not kept["uncommitted_changes"]
    )
    assert [[name.partition(" − ")[0] for name in claim["mechanism"]] for claim in claims] == [
        [*x.idle_values] for x in ablation.claims
    ]
    assert not any(claim["verdict"].startswith(("faulty", "unfinished")) for claim in claims)


def test_the_page_is_that_of_the_kept_results():
    assert (harness.ROOT / "docs/reproductions.md").read_text("utf-8") == reproductions.page(
        reproductions.read_kept()
    )


@pytest.mark.parametrize(("drafts", "faulty"), [(5, False), (7, True)])
def test_the_claims_on_blocks_are_faulty_if_block_6_proposes_as_many_drafts_as_block_8(drafts, faulty):
    ablation = read_ablation("drafters")
    row = {"stage": "rl", "step": 1} | {claim.metric: 2 for claim in ablation.claims}
    runs = {
        arm: {seed: [row | {"draft/proposed_length": drafts if "6" in arm else 7}] for seed in ablation.seeds}
        for arm in ablation.arms
    }
    claims = [
        claim
        for claim in summarize(ablation, runs)["claims"]
        if "6" in claim["better"] and "8" in claim["than"]
    ]
    assert [claim["verdict"].startswith("faulty") for claim in claims] == [faulty] * 3


def test_controls_are_shown_and_not_counted():
    kept = reproductions.read_kept()
    for own in kept.values():
        for claim in own["results"]["claims"]:
            claim["verdict"] = "reproduced"
    page, count = reproductions.page(kept), sum(len(own["results"]["claims"]) for own in kept.values())
    controls = [line for line in page.splitlines() if line.endswith("| control: our test holds |")]
    assert len(controls) == 2 and "A control" in controls[0] and "The premise" in controls[1]
    assert f"| All | {count - 2} | 0 | 0 |" in page


@pytest.mark.parametrize("commits", [[], ["afca3c9"], ["afca3c9", "de37be9"]])
def test_the_page_names_each_commit_that_is_not_published(commits):
    kept = reproductions.read_kept()
    for at, own in enumerate(kept.values()):
        own["commit"] = commits[at] if at < len(commits) else "bf703b5"
    page = reproductions.page(kept)
    assert re.findall(r"commit (\w+), which is not in the published", page) == commits
    assert ("6c13c22" in page) == bool(commits)


def test_the_prose_on_replay_follows_the_figures():
    kept = reproductions.read_kept()
    curves = kept["mixer"]["results"]["curves"]["time/rollout"]
    for arm in curves:
        waits = (0, 5 if "target" in arm else 3, 4) if "replay" in arm else (4, 2, 4)
        curves[arm] = [*enumerate(waits, 1)]
    page = reproductions.page(kept)
    assert "25 to 75% of the wait" in page and "falls by 10 to 30%" in page


@pytest.mark.slow
def test_one_command_redraws_the_page_and_its_plots(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["reproductions", f"--out={tmp_path}"])
    runpy.run_path(reproductions.__file__, run_name="__main__")
    for name, kept in reproductions.read_kept().items():
        assert (tmp_path / f"plots/{name}.svg").read_text("utf-8").count("each seed") == len(
            kept["results"]["claims"]
        )
