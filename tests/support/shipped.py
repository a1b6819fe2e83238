"""Every shipped config, and the keys that cut one down to a step or two of one layer, on few rows."""

import inspect
import pathlib
import string
import typing

import mimo_jax
from mimo_jax.plugins import load_module

CONFIGS = pathlib.Path(__file__).parents[2] / "configs"
_AXES = ("data", "fsdp", "expert", "context", "tensor")


def shipped(folder=CONFIGS):
    """Each `name[:variant]`."""
    for path in sorted(folder.glob("*.py")):
        parameters = inspect.signature(load_module(path).get_config).parameters.values()
        variants = [variant for each in parameters for variant in typing.get_args(each.annotation)]
        assert variants or not parameters, f"{path} must list its variants in a Literal"
        yield from (f"{path.stem}:{variant}".rstrip(":") for variant in variants or [""])


def cut_down(config):
    keys = {x.key("steps"): min(x.steps, 2 if name == "rl" else 1) for name, x in config.stages.items()}
    keys |= {f"{stage}.batch": 4 for stage in ("sft", "draft", "distill")}
    keys |= {"rollout.prompts": 4, "rollout.group_size": 2, "mopd.prompts": 4, "eval.limit": 2, "eval.n": 1}
    keys |= {"rollout.filter": "none", "teacher.keep": "all"}  # An untrained model passes nothing.
    keys |= {"draft.model.layers": min(config.draft.model.layers, 2)}
    keys |= {"draft.minibatches": min(config.draft.minibatches, 2), "draft.model.tap_layers": ()}
    keys |= {"online_draft.batch": min(config.online_draft.batch, 4)}
    for name, source in config.mixture.items():
        if (rows := source.data.train or "").startswith("generated:"):
            keys[config.source_key(name, "data.train")] = rows.replace(":train", ":test")
    if config.model.architecture is not None and config.model.architecture.width <= 96:
        return keys | few_layers(config.model.architecture)
    return keys | _stand_in(config)


def few_layers(architecture):
    keys = {"layers": ("window_moe",)}
    if architecture.vision:
        keys["vision.layers"] = ("rows", "global")
    return {f"model.architecture.{key}": value for key, value in keys.items()}


def _stand_in(config):
    """For a model that must be downloaded, or that needs a pod."""
    small = mimo_jax.read_config("models/nano").to_dict()
    keys = {
        "model.source": None,
        "model.architecture": small | {"layers": ("window_moe",), "vocab_size": 1024, "max_positions": 4096},
        "model.alphabet": string.printable,
        "model.merges": 256,
        "micro_batch.tokens": None,
        "rollout.max_prompt_tokens": 2048,
        "rollout.max_new_tokens": 4,
        "rollout.cache_tokens": None,
        "rollout.slots": 8,
        "agent.max_turns": 2,
    }
    keys |= {f"mesh.{axis}": 1 for axis in _AXES} | {f"rollout.mesh.{axis}": None for axis in _AXES}
    if config.data.train in (None, "openai/gsm8k"):
        keys["data.train"] = "generated:tiny_functions:test" if config.env.name else "generated:stock:test"
    return keys
