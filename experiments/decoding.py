"""Tokens a second of mimo-jax's engine, transformers' `generate` and llama.cpp, side by side.

All sample a fixed number of tokens at top-p 0.97, after the same distinct prompts of English text, with
16-bit weights but for transformers_float32. Each arm has a process of its own, and they run in turn.
With JAX_PLATFORMS=cuda, they use a GPU. Leave the machine otherwise idle.
"""

import argparse
import pydoc_data.topics
import statistics
from pathlib import Path
from typing import Any

from experiments import decoding_arms, harness, models, peers
from experiments.decoding_arms import ARMS, Job
from mimo_jax.data.tokenizer import Tokenizer
from mimo_jax.errors import UserError

_OURS = "mimo_jax"
# Rounding flips a close call now and then; a model that was converted wrongly agrees almost nowhere.
_LEAST_AGREEMENT = 0.6


def measure(flags: argparse.Namespace) -> dict[str, Any]:
    if flags.new_tokens < 2:
        raise UserError("--new_tokens must be at least 2, since the first belongs to the prefill")
    flags.arms = flags.arms or [name for name in ARMS if name != "llama_cpp" or not harness.on_gpu()]
    if "llama_cpp" in flags.arms and harness.on_gpu():
        raise UserError("llama.cpp is built for the CPU alone: on a GPU, leave it out of --arms")
    if set(flags.arms) != {_OURS}:
        peers.require("transformers")
    environments = {name: {} if name == _OURS else harness.KEEP_FREED_MEMORY for name in flags.arms}
    llama_cpp = peers.LlamaCpp.build(flags.cache) if "llama_cpp" in flags.arms else None
    if llama_cpp:
        environments["llama_cpp"] = harness.KEEP_FREED_MEMORY | llama_cpp.environment
    jobs = {}
    for model in flags.models:
        folder = models.folder(model, flags.cache).resolve()
        gguf = {kind: str(llama_cpp.gguf(folder, kind)) for kind in ("bf16", "f16")} if llama_cpp else {}
        prompts = make_prompts(folder, max(flags.batches), flags.prompt_tokens)
        jobs[model] = Job(str(folder), prompts, flags.batches, flags.new_tokens, flags.repeats, gguf)

    results = {}
    for model, job in jobs.items():
        outcomes = {
            name: harness.run_arm(decoding_arms.__name__, name, job, environment)
            for name, environment in environments.items()
        }
        results[harness.public_name(model)] = compare(outcomes, job.new_tokens)
    return {
        "prompt_tokens": flags.prompt_tokens,
        "new_tokens": flags.new_tokens,
        "repeats": flags.repeats,
        "llama_cpp_python": llama_cpp and peers.LLAMA_CPP_PYTHON,
        "models": results,
    }


def make_prompts(folder: Path, count: int, length: int) -> list[list[int]]:
    """Passages of Python's manual. After random tokens a model is unsure, and top-p has unusual work."""
    tokenizer = Tokenizer.load(folder)
    if tokenizer is None:
        raise UserError(f"{folder} has no tokenizer.json")
    words = " ".join(pydoc_data.topics.topics.values()).split()
    tokens = tokenizer.encode(" ".join(words[: count * length]))
    if len(tokens) < count * length:
        raise UserError(f"the text is too short for {count} prompts of {length} tokens")
    return [tokens[row * length : (row + 1) * length] for row in range(count)]


def compare(outcomes: dict[str, dict[str, Any]], new_tokens: int) -> dict[str, dict[str, Any]]:
    """From each arm's outcome at each batch size to each batch size's rates, by arm."""
    reference = next(iter(outcomes))
    likeliest = {
        name: [token for part in outcome.values() for token in part["likeliest"]]
        for name, outcome in outcomes.items()
    }
    batches: dict[str, dict[str, Any]] = {batch: {} for batch in outcomes[reference]}
    for name, outcome in outcomes.items():
        pairs = zip(likeliest[name], likeliest[reference], strict=True)
        agreement = statistics.fmean(a == b for a, b in pairs)
        if agreement < _LEAST_AGREEMENT:
            raise UserError(
                f"{name} and {reference} agree on {agreement:.0%} of next tokens: their models differ"
            )
        for batch, part in outcome.items():
            runs, tokens = part["runs"], int(batch) * new_tokens
            notes = {key: part[key] for key in ("settings", "trials") if key in part}
            batches[batch][name] = summarize(runs, tokens) | {"agreement": agreement} | notes
            if "sampling_seconds" in runs[0]:  # llama.cpp's own benchmark does not sample.
                bare = [
                    run | {"decode_seconds": run["decode_seconds"] - run["sampling_seconds"]} for run in runs
                ]
                batches[batch][f"{name}_without_sampling"] = summarize(bare, tokens)
    for arms in batches.values():
        if ours := arms.get(_OURS):
            ours["against"] = {
                name: {key: ours[key]["median"] / arm[key]["median"] for key in ("decode", "end_to_end")}
                for name, arm in arms.items()
                if name != _OURS
            }
    return batches


def summarize(runs: list[dict[str, float]], tokens: int) -> dict[str, Any]:
    """`decode` and `end_to_end` are in new tokens a second, of which a run has `tokens`."""
    return {
        "prefill_seconds": harness.spread(run["prefill_seconds"] for run in runs),
        "decode": harness.spread(run["decoded_tokens"] / run["decode_seconds"] for run in runs),
        "end_to_end": harness.spread(
            tokens / (run["prefill_seconds"] + run["decode_seconds"]) for run in runs
        ),
    }


def show(result: dict[str, Any]) -> str:
    header = ["Batch", "Arm", "Prefill, s", "Decode", "Ours against it", "End to end", "Ours against it"]

    def row(batch: str, name: str, arms: dict[str, Any]) -> list[str]:
        arm, against = arms[name], arms.get(_OURS, {}).get("against", {}).get(name)
        if settings := arm.get("settings"):
            name += " ({type}, -ub {micro_batch}, -fa {flash_attention:d})".format(**settings)
        cells = [batch, name, harness.with_range(**arm["prefill_seconds"])]
        for key in ("decode", "end_to_end"):
            cells += [harness.with_range(**arm[key]), f"{against[key]:.2f}×" if against else ""]
        return cells

    return "\n\n".join(
        f"New tokens a second of {model}: median (range)\n\n"
        + harness.table(header, [row(batch, name, arms) for batch, arms in batches.items() for name in arms])
        for model, batches in result["models"].items()
    )


if __name__ == "__main__":
    parser = harness.make_parser("decoding", __doc__)
    harness.add_cache_flag(parser)
    models.add_flag(parser)
    parser.add_argument("--arms", nargs="+", choices=list(ARMS), help="Default: all that suit the device")
    parser.add_argument(
        "--batches", nargs="+", type=harness.count, default=[1, 8, 32], help="Default: 1 8 32"
    )
    parser.add_argument("--prompt_tokens", type=harness.count, default=96, help="Default: %(default)s")
    parser.add_argument("--new_tokens", type=harness.count, default=64, help="Default: %(default)s")
    parser.add_argument("--repeats", type=harness.count, default=3, help="Default: %(default)s")
    harness.run(parser, measure, show)
