"""The shipped ablations, and the page of their results."""

import dataclasses
import subprocess
import sys

import pytest
from support.runs import leave_plots_blank
from support.shipped import CONFIGS, cut_down, shipped

import mimo_jax
from experiments import ablations, harness, reproductions
from mimo_jax.ablation.cells import cells_of, tuned_keys
from mimo_jax.ablation.design import read_ablation


@pytest.mark.parametrize("spec", [*shipped(CONFIGS / "ablations")])
def test_it_has_its_cells_and_says_what_each_claim_rests_on(spec):
    ablation = read_ablation(spec)
    names = {cell.name for cell in cells_of(ablation, {})}
    assert {f"{arm}/seed{seed}" for arm in ablation.arms for seed in range(3)} <= names
    assert all(claim.text and claim.mechanism for claim in ablation.claims)


def by_chance(completions, **_):
    return [float(sum(str(completion).encode()) % 2) for completion in completions]


@pytest.mark.slow
@pytest.mark.parametrize("name", ablations.SHIPPED)
def test_every_arm_takes_a_step_or_two_and_has_its_metrics(name, tmp_path, monkeypatch):
    leave_plots_blank(monkeypatch)
    ablation = read_ablation(name)

    def quick(own):
        own = own | {key: each.values[0] for key, each in tuned_keys(own).items()}
        config = mimo_jax.load_config(ablation.base, {**ablation.keys, **own})
        keys = cut_down(config) | {"teacher.tasks": 4}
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


@pytest.mark.slow
def test_one_command_redraws_the_page_and_its_plots(tmp_path):
    subprocess.run(
        [sys.executable, "-m", "experiments.reproductions", f"--out={tmp_path}"], cwd=harness.ROOT, check=True
    )
    for name, kept in reproductions.read_kept().items():
        assert (tmp_path / f"plots/{name}.svg").read_text("utf-8").count("each seed") == len(
            kept["results"]["claims"]
        )
