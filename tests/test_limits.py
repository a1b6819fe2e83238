"""No count or size can be so large that the product hangs, or fills the memory, before it says a word."""

import dataclasses
import json
import pathlib
import typing

import pytest
from support import runs
from support.runs import project  # noqa: F401
from support.servers import random_model  # noqa: F401

import mimo_jax
from mimo_jax import limits
from mimo_jax.cli.main import _COMMANDS, _flags_of
from mimo_jax.config.root import Config

HUGE = 10**12
# These cap or schedule something, and cost nothing however large they are.
FREE = {
    *("every", "eval_every", "keep", "keep_every", "keep_rollouts", "limit", "profile", "tasks"),
    *("eval_tokens", "eval_sounds", "max_rounds", "patience", "max_turns", "retries", "cache"),
    *("max_tokens", "max_characters", "max_candidates", "max_body_bytes"),
}
# These are held to the devices, the layers or the like, where they are used.
RELATIVE = {"seed", "devices", "data", "fsdp", "expert", "context", "tensor", "skip_layer", "rope_dim"}
RELATIVE |= {"tap_layers", "port", "process_id"}
NEIGHBOURS = {
    "heads": ["width"],
    "kv_heads": ["heads"],
    "key_heads": ["value_heads"],
    "top_k": ["experts"],
    "min_pixels": ["max_pixels"],
}
# Sections that are absent by default.
EVERY_SECTION = {
    "model.architecture.vision": {},
    "model.architecture.audio": {},
    "model.architecture.delta": dict(key_heads=1, value_heads=1, key_dim=4, value_dim=4),
    **{
        f"model.architecture.{kind}_attention.rope_scaling": dict(
            factor=2, low_freq_factor=1, high_freq_factor=2, original_max_positions=8
        )
        for kind in ("global", "window")
    },
}


def whole_numbers(kind, key=""):
    """The keys of a type that hold one. `own` stands for a name that the user chooses."""
    if kind is int:
        yield key
    elif dataclasses.is_dataclass(kind):
        for name, inner in typing.get_type_hints(kind).items():
            if name != "then":  # Each is a config like this one.
                yield from whole_numbers(inner, f"{key}.{name}".lstrip("."))
    elif typing.get_origin(kind) is dict:
        yield from whole_numbers(typing.get_args(kind)[1], f"{key}.own")
    else:
        for inner in typing.get_args(kind):
            yield from whole_numbers(inner, key)


KEYS = list(whole_numbers(Config))


def name_of(key):
    return key.rpartition(".")[2]


def test_every_whole_number_has_a_limit_or_needs_none():
    flags = {
        flag
        for command in _COMMANDS
        for flag, (define, _) in _flags_of(command).items()
        if define.__name__ == "DEFINE_integer"
    }
    names = {*map(name_of, KEYS), *flags}
    assert len(KEYS) > 150 and {"n", "slots", "reruns"} <= flags
    assert names - FREE - RELATIVE == {name for name in limits.MOST if "seconds" not in name}


def test_every_key_of_a_config_is_held_to_its_limit():
    config = mimo_jax.load_config("nano", EVERY_SECTION)
    for key in (key for key in KEYS if name_of(key) in limits.MOST):
        # A section's own checks come first. These neighbours, and a power of two, pass them.
        section, name = key.removesuffix(name_of(key)), name_of(key)
        keys = {key: 2**40}
        keys |= {section + other: 2**41 for other in NEIGHBOURS.get(name, ()) if section + other in KEYS}
        if "penalties" in key or name == "codebooks":
            continue  # The first has a lower limit of its own, and the second is held to a vocabulary.
        with pytest.raises(mimo_jax.UserError, match=f"^{section}.* must be at most"):
            mimo_jax.load_config(config, keys)


def test_what_is_held_to_something_else_is_refused_too(project):  # noqa: F811
    for key in ("seed", "rollout.devices", "mesh.data", "rollout.mesh.tensor", "penalties.own.window"):
        with pytest.raises(mimo_jax.UserError, match=name_of(key)):
            keys = {"penalties.own.rule": "repetition"} if "penalties" in key else {}
            mimo_jax.train(mimo_jax.load_config("tiny.py", keys | {key: HUGE}), "out")


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"rollout.prompts": 10**9}, "^rollout.prompts must be at most 1,048,576; got 1000000000$"),
        ({"then.more.sft.batch": 10**9}, "^then.more.sft.batch must be at most"),
        ({"sources.own.teacher.rollouts": 10**9}, "^sources.own.teacher.rollouts must be at most"),
        ({"model.architecture.layers": ["global_dense"] * 5000}, "length of model.architecture.layers"),
        (
            {"rollout.prompts": 50_000, "rollout.group_size": 50_000},
            r"\(50,000\) makes 2,500,000,000 rollouts",
        ),
        ({"mopd.prompts": 50_000, "mopd.rollouts": 50_000}, "mopd.prompts .* × mopd.rollouts"),
        ({"midtrain.batch": 10**5, "midtrain.length": 10**6}, "midtrain.batch .* × midtrain.length"),
        ({"agent.stall_seconds": 1e18}, "^agent.stall_seconds must be at most"),
        ({"model.architecture.audio.tokenizer.codebooks": [2] * 5000}, "length of .*codebooks"),
        ({"steps": 10**9, "epochs": 10}, "10,000,000,000 updates"),
    ],
)
def test_a_refusal_names_the_keys(keys, message):
    with pytest.raises(mimo_jax.UserError, match=message):
        mimo_jax.load_config("nano", keys)


def test_the_page_states_each_limit():
    rows = (pathlib.Path(__file__).parents[1] / "docs/limits.md").read_text().splitlines()
    for name, most in limits.MOST.items():
        spellings = (f"`{name}`", f".{name}`", f"`--{name}`")
        assert any(row.startswith(f"| {most:,} |") and any(map(row.__contains__, spellings)) for row in rows)


def test_an_evaluation_of_too_many_completions_is_refused(project, monkeypatch):  # noqa: F811
    monkeypatch.setattr("mimo_jax.training.preflight.MAX_COMPLETIONS", 1000)
    with pytest.raises(mimo_jax.UserError, match=r"eval.n \(1,000\) × the held-out tasks"):
        mimo_jax.dry_run(mimo_jax.load_config("tiny.py:recipe", {"eval.n": 1000}))


def test_a_top_k_past_32_bits_is_refused(random_model):  # noqa: F811
    result = runs.run("sample", f"--model={random_model}", "--prompt=a", f"--top_k={HUGE}")
    assert "top_k must be at most" in result.error


def test_a_folder_that_claims_endless_layers_is_refused(random_model, tmp_path):  # noqa: F811
    values = json.loads((random_model / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(values | {"num_hidden_layers": 10**7}))
    result = runs.run("sample", f"--model={tmp_path}", "--prompt=a")
    assert "num_hidden_layers must be at most 4,096" in result.error


@pytest.mark.slow
def test_what_only_caps_or_schedules_may_be_huge(project):  # noqa: F811
    own = [key for key in KEYS if name_of(key) in FREE and not key.startswith(("sources.", "penalties."))]
    most = [f"--config.{key}={limits.MAX_INT32}" for key in ("rollout.top_k", "rollout.max_prompt_tokens")]
    runs.train("out", *most, *(f"--config.{key}={HUGE}" for key in own))
    assert runs.checkpoints("out") == ["rl:2"]
