import pytest

import mimo_jax
from mimo_jax.ablation.cells import Cell
from mimo_jax.ablation.edits import find_edits
from mimo_jax.sections import to_json

REWARD = {"reward": "mine/ideas.py:sevens"}


def edits_between(name, base, keys, other_keys, other_cell="b/seed0"):
    """Of two runs whose hashes under `name` differ."""
    runs = {}
    for cell, own in (("a/seed0", keys), (other_cell, keys | other_keys)):
        config = to_json(mimo_jax.load_config(base, own))
        arm, _, seed = cell.partition("/seed")
        runs[Cell(cell, arm, int(seed), own)] = {"config": config, "hashes": {name: cell}}
    return find_edits(runs)


@pytest.mark.parametrize(
    ("name", "base", "keys", "other_keys", "edited"),
    [
        ("data.train", "nano", {}, {"optimizer.name": "adamw"}, True),
        ("data.train", "nano", {}, {"data.train": "other.jsonl"}, False),
        ("data.train", "nano", {}, {"data.system_prompt": "Be brief."}, False),
        ("data.train", "nano_agent", {}, {"agent.harnesses": ("bash",)}, True),
        ("data.eval", "nano", {}, {"data.train": "other.jsonl"}, True),
        ("ideas.py", "nano", REWARD, {"steps": 3}, True),
        ("ideas.py", "nano", REWARD, {"reward": "mine/ideas.py:eights"}, True),
        ("ideas.py", "nano", REWARD, {"reward": "yours/ideas.py:sevens"}, False),
        ("sources.code.data.train", "mixed", {}, {"mixer.alpha": 1}, True),
        ("sources.code.data.train", "mixed", {}, {"sources.code.data.train": "other.jsonl"}, False),
        ("pretrain.text", "recipe", {}, {"pretrain.steps": 7}, True),
        ("pretrain.text", "recipe", {}, {"pretrain.column": "body"}, False),
        ("pretrain.text", "recipe", {}, {"model.merges": 7}, False),
    ],
)
def test_arms_are_compared_in_what_they_ask_for_alike(name, base, keys, other_keys, edited):
    warnings = [f"{name} differs between a/seed0 and b/seed0"]
    assert edits_between(name, base, keys, other_keys) == (warnings if edited else [])


def test_the_seeds_of_an_arm_are_compared_though_each_starts_from_its_own_run():
    assert edits_between("pretrain.text", "recipe", {}, {"model.merges": 7}, "a/seed1")
