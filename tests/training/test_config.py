import pathlib

import pytest

import mimo_jax
from mimo_jax import UserError, load_config
from mimo_jax.config.root import Config
from mimo_jax.sections import to_json


@pytest.mark.parametrize("name", ["nano", "nano:smoke", "grpo", "grpo:report"])
def test_shipped_configs_survive_the_stored_form(name):
    config = load_config(name)
    assert load_config(to_json(config)) == config == load_config(config)


def test_the_default_config_is_the_typed_one():
    assert load_config(mimo_jax.default_config()) == Config()


@pytest.mark.parametrize(
    ("key", "text", "expected"),
    [
        ("steps", "1e3", 1000),
        ("optimizer.learning_rate", "3e-5", 3e-5),
        ("optimizer.clip", "None", None),
        ("model.mxfp4", "True", True),
        ("model.remat", "none", "none"),
        ("rollout.filter", "none", "none"),
        ("data.train", "2024", "2024"),
        ("data.system_prompt", "[Be brief], a=b", "[Be brief], a=b"),
        ("data.columns", "prompt=q,answer=a.b", {"prompt": "q", "answer": "a.b"}),
        ("data.columns.prompt", "1", "1"),
        ("clip.positive", "0.5,2", [0.5, 2.0]),
        ("clip.positive", "(0.5, 2)", [0.5, 2.0]),
        ("reward", "number,f.py:g*0.2", "number,f.py:g*0.2"),
        ("reward", '[["number", 2]]', [["number", 2]]),
    ],
)
def test_a_flag_is_read_by_the_type_of_its_key(key, text, expected):
    value = to_json(load_config("grpo", {key: text}))
    for name in key.split("."):
        value = value[name]
    assert value == expected and type(value) is type(expected)


@pytest.mark.parametrize(
    ("key", "text", "message"),
    [
        ("rollout.promts", "1", "did you mean 'rollout.prompts'"),
        ("learning_rate", "1", "did you mean 'optimizer.learning_rate'"),
        ("sft.learning_rate", "1", "did you mean 'sft.optimizer.learning_rate'"),
        ("rollout.seed", "1", "did you mean 'seed'"),
        ("steps.rl", "1", "steps is a value"),
        ("rollout", "1", "rollout is a section"),
        ("steps", "2.5", "steps is 2.5; give a whole number"),
        ("steps", "{[]}", "give a whole number"),
        ("seed", str(2**32), "seed must be below"),
        ("rollout.top_p", "nan", "rollout.top_p is nan"),
        ("rollout.top_p", "0,9", "rollout.top_p is"),
        ("rollout.group_size", "1", "rollout.group_size must be at least 2"),
        ("rollout.temperature", "0", "rollout.temperature must be above 0"),
        ("model.dtype", "bf16", "model.dtype is 'bf16'; did you mean 'bfloat16'"),
        ("model.mxfp4", "maybe", "true or false"),
        ("model.architecture.width", "8", "model.architecture.vocab_size is missing"),
        ("sft.optimizer.schedule", "cos", "sft.optimizer.schedule is 'cos'"),
    ],
)
def test_a_wrong_flag_names_its_key(key, text, message):
    with pytest.raises(UserError, match=message):
        load_config("grpo", {key: text})


def test_a_users_file_and_its_variants(project):
    for source in "tiny.py", pathlib.Path("tiny.py"):
        assert {name: stage.steps for name, stage in load_config(source).stages.items()} == {"rl": 2}
    assert list(load_config("tiny.py:recipe").stages) == ["sft", "draft", "rl"]


@pytest.mark.parametrize(
    ("body", "spec", "message"),
    [
        ("config.rollout.promts = 1", "c.py", r"promts.*c\.py:4"),
        ("config.rollout.update(promts=1)", "c.py", r"promts.*c\.py:4"),
        ("config = None", "c.py", "must return a ConfigDict"),
        ("pass", "c.py:big", "takes no variant"),
        ("pass", "other.py", "no such file"),
        ("pass", "nanno", "did you mean 'nano'"),
        ("pass", "nano:smok", "nano:smoke"),
    ],
)
def test_a_wrong_file_is_explained(project, body, spec, message):
    lines = [
        "import mimo_jax\ndef get_config():",
        "config = mimo_jax.default_config()",
        body,
        "return config",
    ]
    pathlib.Path("c.py").write_text("\n    ".join(lines))
    with pytest.raises(UserError, match=message):
        load_config(spec)
