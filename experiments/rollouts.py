"""What the sampler's records cost, how decoding grows with the context, and what the Context Cache saves.

Compared engines take turns tick by tick, so that a slow minute falls on all alike. All run in bfloat16.
Leave the machine otherwise idle.
"""

import argparse
import collections
import dataclasses
import itertools
import time
from typing import Any

import numpy as np

from experiments import harness, models
from experiments.decoding import make_prompts
from experiments.decoding_arms import TOP_P
from mimo_jax import runtime
from mimo_jax.checkpoint.huggingface import ModelCard
from mimo_jax.checkpoint.sources import ModelSource, open_model
from mimo_jax.loaded.stored import load_for_sampling
from mimo_jax.sampling.engine import Engine
from mimo_jax.sampling.requests import Request, Sampling

_PROMPTS, _GROUP, _PROMPT_TOKENS, _NEW_TOKENS = 4, 8, 96, 64
_CONTEXTS = (1_000, 10_000)
_LAYERS = 4
_TURNS, _TURN_TOKENS, _REPLY_TOKENS = 10, 48, 16


def endless(model: str, flags: argparse.Namespace) -> ModelSource:
    """Without stop tokens, so that every run has the same work."""
    source = open_model(models.folder(model, flags.cache))
    return dataclasses.replace(source, card=dataclasses.replace(source.card, stop_tokens=()))


def tick_in_turns(engines: dict[Any, Engine], steps: int) -> dict[Any, float]:
    """The seconds that each takes to finish what it has."""
    seconds, order = dict.fromkeys(engines, 0.0), list(engines)
    while any(engine.busy for engine in engines.values()):
        order.reverse()
        for name in order:
            start = time.perf_counter()
            engines[name].tick(steps)
            seconds[name] += time.perf_counter() - start
    return seconds


def records(model: str, flags: argparse.Namespace) -> dict[str, Any]:
    """The same rollouts with their routes and candidate sets, and without."""
    source, sampling = endless(model, flags), Sampling(_NEW_TOKENS, top_p=TOP_P)
    prompts = make_prompts(models.folder(model, flags.cache), _PROMPTS, _PROMPT_TOKENS)
    sizes = (_PROMPTS * _GROUP, _PROMPT_TOKENS, _NEW_TOKENS)
    pair = [load_for_sampling(source, "bfloat16", False, *sizes).engine for _ in range(2)]
    rounds = [collections.Counter[bool]() for _ in range(1 + flags.repeats)]
    # Each round has the two swap roles, since where an engine lies in memory can matter more than records do.
    for (seed, seconds), first in itertools.product(enumerate(rounds), (True, False)):
        engines = dict(zip((first, not first), pair, strict=True))
        for replay, engine in engines.items():
            for row, prompt in enumerate(prompts):
                engine.submit(Request(prompt, sampling, _GROUP, (seed, row), replay))
        seconds.update(tick_in_turns(engines, 4))
    return {
        "seconds_without": harness.spread(x[False] / 2 for x in rounds[1:]),
        "ratio": harness.spread(x[True] / x[False] for x in rounds[1:]),
    }


def growth(kind: str, flags: argparse.Namespace) -> dict[str, Any]:
    """A group decodes after a long prompt, in a model with one kind of attention and next to no head."""
    config = dataclasses.replace(
        models.moe_config(), layers=(f"{kind}_dense",) * _LAYERS, moe=None, vocab_size=256, ffn_width=64
    )
    source, new = ModelSource(ModelCard(config, None, ())), _NEW_TOKENS * (1 + flags.repeats)
    engines = {n: load_for_sampling(source, "bfloat16", False, _GROUP, n, new).engine for n in _CONTEXTS}
    for length, engine in engines.items():
        engine.submit(Request(np.arange(length) % config.vocab_size, Sampling(new), _GROUP, replay=False))
        while not engine.tick(1):
            pass
    ticks: dict[int, list[float]] = {length: [] for length in engines}
    for _ in range(new // 16 - 1):
        for length, engine in engines.items():
            start = time.perf_counter()
            engine.tick(16)
            ticks[length].append((time.perf_counter() - start) / 16)
    sizes = {length: engine.capacity for length, engine in engines.items()}
    return {
        str(length): {
            "milliseconds": harness.spread(1e3 * x / _LAYERS for x in ticks[length]),
            "kib": (size.ring_bytes + size.pages_for(length) * size.page_bytes) / _LAYERS / 1024,
        }
        for length, size in sizes.items()
    }


def dialogue(model: str, flags: argparse.Namespace) -> dict[str, Any]:
    """Ten turns, with the Context Cache and without."""
    turns = make_prompts(models.folder(model, flags.cache), _TURNS, _TURN_TOKENS)
    longest, sampling = _TURNS * (_TURN_TOKENS + _REPLY_TOKENS), Sampling(_REPLY_TOKENS, top_p=TOP_P)
    engine = load_for_sampling(endless(model, flags), "bfloat16", False, 1, longest, _REPLY_TOKENS).engine

    def talk(keep: bool) -> dict[str, Any]:
        engine.clear()
        start, before, history = time.perf_counter(), engine.prefilled, None
        for number, turn in enumerate(turns):
            [[history]] = engine.generate([Request(turn, sampling, 1, (number,), history=history, keep=keep)])
        seconds = time.perf_counter() - start
        return {"seconds": seconds, "prefilled": engine.prefilled - before, "tokens": history.tokens.tolist()}

    talk(True)  # Compiles.
    cached, plain = talk(True), talk(False)
    return {"same_tokens": cached.pop("tokens") == plain.pop("tokens"), "cached": cached, "uncached": plain}


def measure(flags: argparse.Namespace) -> dict[str, Any]:
    runtime.start()
    return {
        "repeats": flags.repeats,
        "records": {harness.public_name(model): records(model, flags) for model in flags.models},
        "growth": {kind: growth(kind, flags) for kind in ("window", "global")},
        "dialogue": {harness.public_name(model): dialogue(model, flags) for model in flags.models},
    }


def show(result: dict[str, Any]) -> str:
    def cost(run: dict[str, Any]) -> str:
        return f"{run['prefilled']} tokens, {run['seconds']:.1f} s"

    tables = {
        ("Model", "Seconds without records", "With them, as a ratio"): [
            [
                model,
                harness.with_range(**x["seconds_without"]),
                "{median:.3f} ({min:.3f}–{max:.3f})".format(**x["ratio"]),
            ]
            for model, x in result["records"].items()
        ],
        ("Attention", "Context", "A layer's step, ms", "A layer's cache for one sequence, KiB"): [
            [kind, length, harness.with_range(**x["milliseconds"]), f"{x['kib']:.0f}"]
            for kind, lengths in result["growth"].items()
            for length, x in lengths.items()
        ],
        ("Model", "Prefilled with the cache", "Without", "Same tokens"): [
            [model, cost(x["cached"]), cost(x["uncached"]), x["same_tokens"]]
            for model, x in result["dialogue"].items()
        ],
    }
    return "\n\n".join(harness.table(header, rows) for header, rows in tables.items())


if __name__ == "__main__":
    parser = harness.make_parser("rollouts", __doc__)
    harness.add_cache_flag(parser)
    models.add_flag(parser)
    parser.add_argument("--repeats", type=harness.count, default=5, help="Default: %(default)s")
    harness.run(parser, measure, show)
