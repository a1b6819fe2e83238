"""Times plain decoding, fixed draft blocks and the automatic choice, on a run that has a drafter.

The prompts are held out: the run's own `data.eval`, and GSM8K's questions. Each round gives every arm the
same fresh prompts, in turns of one tick, and times them from prefill to the last token. Sampling is that
of the run's rollouts, and then greedy. A speed-up is against plain decoding in the same round. Every arm
first has an untimed batch of each task, and compiles every block that it may choose.

Where an engine's arrays lie in memory can change its speed by several percent. So each round loads the arms
anew and takes them in another order, and a second arm of plain decoding shows what chance still does.
"""

import argparse
import collections
import dataclasses
import functools
import itertools
import sys
import time
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from experiments import harness, peers
from mimo_jax import runtime
from mimo_jax.checkpoint.sources import ModelSource, open_model
from mimo_jax.config.root import Config
from mimo_jax.config.stored import stored_config
from mimo_jax.data.prompts import encode_tasks
from mimo_jax.data.tasks import load_tasks
from mimo_jax.errors import UserError
from mimo_jax.loaded.stored import Draft, load_for_sampling
from mimo_jax.sampling.engine import Counts, Engine
from mimo_jax.sampling.requests import Request
from mimo_jax.sampling.slots import Slots
from mimo_jax.sizes import round_up


def shipped_run(cache: Path, config: str, rows: str | None) -> Path:
    """The workdir of a variant of `drafter`, trained into `cache` once for each version of that file."""
    flags = [f"--config={config}", *([f"--config.data.train={rows}"] if rows else [])]
    version = zlib.crc32((harness.ROOT / "configs" / "drafter.py").read_bytes() + " ".join(flags).encode())
    return peers.once(cache / f"drafter-{version:08x}", lambda folder: harness.train(folder, *flags))


def measure(flags: argparse.Namespace) -> dict[str, Any]:
    source = flags.model or str(shipped_run(flags.cache, flags.config, flags.train))
    runtime.start()
    model = open_model(source)
    if model.drafter is None:
        raise UserError(f"{source} has no drafter; train one with --config=drafter")
    assert model.checkpoint is not None
    run = stored_config(model.checkpoint)
    sampling = run.rollout.sampling
    count = (flags.repeats + 1) * max(round_up(flags.prompts, batch) for batch in flags.batches)
    names = [*run.data.held_out.values(), *flags.data]
    tasks = {harness.public_name(name): held_out(model, run, name, count) for name in names}
    longest = max(len(request.prompt) for requests in tasks.values() for request in requests)
    usual = sorted({max(model.drafter.block // 2, 2), model.drafter.block})
    blocks = usual if flags.blocks is None else flags.blocks
    fixed = {f"block {block}": block for block in blocks}
    arms: dict[str, Draft] = {"plain": False, "plain again": False, **fixed, "auto": "auto"}

    def load(batch: int, name: str) -> Engine:
        draft, sizes = arms[name], (batch, longest, sampling.max_new_tokens)
        return load_for_sampling(model, flags.dtype, draft, *sizes, flags.fp8 and bool(draft)).engine

    rows = []
    for batch in flags.batches:
        engines = {name: load(batch, name) for name in arms}
        compile_every_block(engines["auto"])
        for task, temperature in itertools.product(tasks, flags.temperatures or [sampling.temperature, 0.0]):
            print(f"== {task}, batch {batch}, temperature {temperature:g}", file=sys.stderr, flush=True)
            own = dataclasses.replace(sampling, temperature=temperature)
            requests = [dataclasses.replace(request, sampling=own) for request in tasks[task]]
            sizes = (batch, round_up(flags.prompts, batch), flags.repeats)
            results = race(engines, functools.partial(load, batch), requests, *sizes)
            rows.append({"task": task, "batch": batch, "temperature": temperature, "arms": results})
        del engines
    return {
        "model": harness.public_name(run.model.source or source),
        "drafter": dataclasses.asdict(model.drafter),
        "settings": {"dtype": flags.dtype, "fp8": flags.fp8, "repeats": flags.repeats},
        "sampling": dataclasses.asdict(sampling),
        "rows": rows,
    }


def held_out(model: ModelSource, run: Config, source: str, count: int) -> list[Request]:
    sampling, options = (
        run.rollout.sampling,
        {key: getattr(run.data, key) for key in ("system_prompt", "prompt_format")},
    )
    columns = run.data.columns if source in run.data.held_out.values() else None
    tasks = load_tasks(source, columns=columns, split="test", **options)[:count]
    assert model.card.tokenizer is not None
    prompts = encode_tasks(tasks, model.card.tokenizer, run.rollout.max_prompt_tokens, None)
    if not prompts:
        raise UserError(f"every prompt of {source} is over the run's rollout.max_prompt_tokens")
    numbered = zip(range(count), itertools.cycle(prompts))
    return [Request(prompt.tokens, sampling, seed=(i,), replay=False) for i, prompt in numbered]


def compile_every_block(engine: Engine) -> None:
    idle = Slots.idle(engine.capacity.lanes * engine.capacity.slots, engine.capacity.table_width)
    for block in range(1, engine.spec.block + 1):
        engine.replica.decode(idle, block, 0, 1)


def move(engines: dict[str, Engine], load: Callable[[str], Engine], warming: list[Request]) -> None:
    """Gives each engine new weights and caches. It keeps its counts, and what its tuner has learnt."""
    for engine in engines.values():
        engine.replica.load(None)
        engine.clear()
    loaded = {name: load(name) for name in engines}
    for name, engine in loaded.items():  # The first ticks after loading are slow.
        for request in warming:
            engine.submit(request)
        engine.tick()
        engines[name].replica = engine.replica


def abreast(engines: dict[str, Engine], requests: list[Request]) -> dict[str, float]:
    """Each engine's seconds. The one that has written least ticks next, so all meet the same slow moments."""
    seconds, written = dict.fromkeys(engines, 0.0), dict.fromkeys(engines, 0)
    for engine, request in itertools.product(engines.values(), requests):
        engine.submit(request)
    while busy := [name for name, engine in engines.items() if engine.busy]:
        name, start = min(busy, key=written.__getitem__), time.perf_counter()
        written[name] += sum(len(update.tokens) for update in engines[name].tick())
        seconds[name] += time.perf_counter() - start
    return seconds


def race(
    engines: dict[str, Engine],
    load: Callable[[str], Engine],
    requests: list[Request],
    batch: int,
    size: int,
    rounds: int,
) -> dict[str, Any]:
    """Each of the `rounds` has `size` requests, which run `batch` at a time."""
    names = list(engines)
    for engine in engines.values():
        list(engine.generate(requests[-batch:]))
        engine.counts = Counts()
    speeds: dict[str, list[float]] = {name: [] for name in names}
    for turn in range(rounds):
        in_order = {name: engines[name] for name in np.roll(names, turn).tolist()}
        move(in_order, load, requests[-batch:])
        before, seconds = {name: engines[name].counts.emitted for name in names}, collections.Counter[str]()
        for first in range(turn * size, (turn + 1) * size, batch):  # So that no more run at once.
            seconds.update(abreast(in_order, requests[first : first + batch]))
        for name in names:
            speeds[name].append((engines[name].counts.emitted - before[name]) / seconds[name])
    return {
        name: {
            "tokens_per_second": harness.spread(speeds[name]),
            "speed_up": harness.spread(a / b for a, b in zip(speeds[name], speeds["plain"], strict=True)),
            "accepted_length": engine.counts.emitted / engine.counts.steps,
            "mean_length": engine.counts.emitted / (rounds * size),
        }
        for name, engine in engines.items()
    }


def show(result: dict[str, Any]) -> str:
    speeds, lengths = ("Tokens a second", "Against plain"), ("Accepted length", "Mean length")
    cells = [
        (
            row["task"],
            row["batch"],
            f"{row['temperature']:g}",
            name,
            harness.with_range(**arm["tokens_per_second"]),
            harness.with_range(**arm["speed_up"]),
            f"{arm['accepted_length']:.2f}",
            f"{arm['mean_length']:.0f}",
        )
        for row in result["rows"]
        for name, arm in row["arms"].items()
    ]
    return harness.table(("Task", "Batch", "Temperature", "Arm", *speeds, *lengths), cells)


if __name__ == "__main__":
    parser = harness.make_parser("speculation", __doc__)
    counts: dict[str, Any] = {"type": harness.count, "nargs": "+"}
    harness.add_cache_flag(parser)
    parser.add_argument("--model", help="A workdir or DIR@STEP. Default: trains --config into --cache")
    variants = ("drafter:gsm8k", "drafter", "drafter:mtp")
    parser.add_argument("--config", choices=variants, default=variants[0], help="Default: %(default)s")
    parser.add_argument("--train", help="Rows to train on, in place of the config's data.train")
    parser.add_argument(
        "--data",
        nargs="+",
        default=["openai/gsm8k"],
        help="Beside the run's data.eval. Default: openai/gsm8k",
    )
    parser.add_argument("--batches", **counts, default=[1, 8, 32], help="Default: 1 8 32")
    about = "Fixed blocks, or none. Default: the drafter's own, and half of it"
    parser.add_argument("--blocks", type=harness.count, nargs="*", help=about)
    parser.add_argument("--repeats", type=harness.count, default=3, help="Rounds. Default: %(default)s")
    about = "A round's, rounded up to whole batches. Default: %(default)s"
    parser.add_argument("--prompts", type=harness.count, default=3, help=about)
    parser.add_argument("--temperatures", type=float, nargs="+", help="Default: the run's, and 0")
    parser.add_argument("--dtype", default="bfloat16", help="Default: %(default)s")
    parser.add_argument("--fp8", action="store_true", help="Hold the drafter's matrices in FP8")
    harness.run(parser, measure, show)
