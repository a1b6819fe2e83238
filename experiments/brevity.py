"""How much of a grpo run's gain is merely shorter answers?

An answer that is cut off fails, so a model gains by learning to stop in time. Controls get that for
nothing: the base model with room to finish, and the base model asked for the number alone. A control's
`share_of_gain` is its lead over the base model at the short limit, divided by the trained model's.
"""

import argparse
import itertools
from typing import Any

from etils import epath

import mimo_jax
from experiments import harness
from mimo_jax import storage

_REPORTED = ("pass_rate", "pass_rate_low", "pass_rate_high", "mean_length", "clipped_ratio")


def measure(flags: argparse.Namespace) -> dict[str, Any]:
    config = storage.read_run(epath.Path(flags.workdir))["config"]
    base = flags.model or config["model"]["source"]
    if base is None:
        raise mimo_jax.UserError(f"{flags.workdir} began from random weights; name a base with --model")
    training = describe_training(config, mimo_jax.read_metrics(flags.workdir))
    # A base model has no run to take its settings from, so every arm is given them.
    settings = {
        "reward": config["reward"],
        "pass_reward": config["eval"]["pass_reward"],
        "temperature": config["eval"]["temperature"],
        "dtype": config["model"]["dtype"],
        **{key: config["rollout"][key] for key in ("top_p", "top_k")},
        **{key: config["data"][key] for key in ("columns", "system_prompt", "prompt_format")},
        **{key: getattr(flags, key) for key in ("n", "limit", "seed")},
    }
    models = {
        "base": {"model": base},
        "base_asked_for_number": {"model": base, "system_prompt": flags.system_prompt},
        "trained": {"model": flags.workdir},
    }
    arms = {}
    for (name, model), tokens in itertools.product(models.items(), (flags.short, flags.long)):
        scores = mimo_jax.evaluate(data=flags.data, max_new_tokens=tokens, **settings | model)
        arms[f"{name}@{tokens}"] = {key: scores[key] for key in _REPORTED}

    before = arms[f"base@{flags.short}"]["pass_rate"]
    gain = arms[f"trained@{flags.short}"]["pass_rate"] - before
    for name, arm in arms.items():
        if name.startswith("base") and name != f"base@{flags.short}":
            arm["share_of_gain"] = (arm["pass_rate"] - before) / gain if gain > 0 else None
    return {
        "model": harness.public_name(base),
        "data": harness.public_name(flags.data),
        "tasks": scores["tasks"],
        **{key: settings[key] for key in ("n", "seed", "temperature", "top_p", "dtype")},
        "system_prompt": flags.system_prompt,
        "arms": arms,
        "training": training,
    }


def describe_training(config: dict[str, Any], rows: list[dict[str, Any]]) -> dict[str, Any]:
    """Minutes count the steps, compilation included, but neither evaluation nor saving."""
    minutes, curve = 0.0, []
    for row in rows:
        minutes += row.get("seconds", 0) / 60
        if "eval/pass_rate" in row:
            scores = {key: row[f"eval/{key}"] for key in _REPORTED}
            curve.append({"step": row["step"], "minutes": minutes, **scores})
    return {
        "data": harness.public_name(config["data"]["train"]),
        "seed": config["seed"],
        "optimizer": harness.public_name(config["optimizer"]["name"]),
        "learning_rate": config["optimizer"]["learning_rate"],
        **{key: config["rollout"][key] for key in ("prompts", "group_size", "max_new_tokens")},
        "steps": max((row["step"] for row in rows), default=0),
        "minutes": minutes,
        "curve": curve,
    }


if __name__ == "__main__":
    parser = harness.make_parser("brevity", __doc__)
    parser.add_argument("--workdir", required=True, help="Of a finished run.")
    parser.add_argument("--data", required=True, help="Held-out tasks.")
    parser.add_argument("--model", help="The base model. Default: the run's")
    parser.add_argument("--limit", type=int, help="Use only the first rows.")
    parser.add_argument("--n", type=int, default=1, help="Completions of each task. Default: %(default)s")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--short", type=int, default=32, help="New tokens. Default: %(default)s")
    parser.add_argument("--long", type=int, default=128, help="New tokens. Default: %(default)s")
    parser.add_argument(
        "--system_prompt", default="Answer with the number alone.", help="Default: %(default)s"
    )
    harness.run(parser, measure)
