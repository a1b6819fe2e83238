"""Each command's flags, and its call of the library. Results go to standard output."""

import contextlib
import dataclasses
import json
import math
import os
import sys
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from absl import flags

import mimo_jax
from mimo_jax.errors import UserError


class _DraftFlag(flags.BooleanFlag):
    """`--draft` alone, or `--draft=BLOCK`."""

    def _parse(self, argument: Any) -> Any:
        return int(argument) if str(argument).isdecimal() and int(argument) > 1 else super()._parse(argument)


def _define_draft(name: str, default: None, help: str, flag_values: flags.FlagValues) -> None:
    flags.DEFINE_flag(_DraftFlag(name, default, help), flag_values)


_TEXT, _WHOLE, _NUMBER = flags.DEFINE_string, flags.DEFINE_integer, flags.DEFINE_float
# Every default is the library's: a flag that is not given is not passed.
FLAGS: dict[str, tuple[Callable[..., Any], str]] = {
    "config": (
        _TEXT,
        "A shipped config or file.py, with an optional :variant. Set keys with --config.a.b=value.",
    ),
    "workdir": (_TEXT, "Where the run is kept. If it holds one, that run resumes."),
    "from": (_TEXT, "DIR@STEP of another run, whose full state this one starts from."),
    "dry_run": (flags.DEFINE_boolean, "Check everything; show the config, a rendered prompt and its reward."),
    "model": (_TEXT, "A hub id, a Hugging Face folder, a workdir or DIR@STEP."),
    "prompt": (_TEXT, "One prompt: a user's turn, if the model has a chat template."),
    "input": (_TEXT, "A file whose rows hold `tokens` or `prompt`."),
    "data": (_TEXT, "A file or a hub data set of tasks."),
    "out": (_TEXT, "Where to write."),
    "n": (_WHOLE, "Completions of each prompt (1)."),
    "temperature": (_NUMBER, "0 is greedy (1)."),
    "top_p": (_NUMBER, "1 is off (1)."),
    "top_k": (_WHOLE, "0 is off (0)."),
    "max_new_tokens": (_WHOLE, "The longest completion (256)."),
    "seed": (_WHOLE, "The same seed gives the same completions (0)."),
    "draft": (_define_draft, "Speculate with the run's drafter; --draft=N sets the block size."),
    "dtype": (_TEXT, "float32 or bfloat16 (float32)."),
    "prompt_format": (_TEXT, "auto, chat or text (auto)."),
    "reward": (_TEXT, "number, exact, math or file.py:name (number)."),
    "pass_reward": (_NUMBER, "The least reward that counts as a pass (0.5)."),
    "columns": (_TEXT, "Such as prompt=question,answer=solution."),
    "system_prompt": (_TEXT, "Opens each chat."),
    "limit": (_WHOLE, "Use only the first rows."),
}


@dataclasses.dataclass(frozen=True)
class Invocation:
    flags: dict[str, Any]  # Those that were given.
    overrides: dict[str, str]  # From --config.KEY=VALUE.
    operands: list[str]


@dataclasses.dataclass(frozen=True)
class Command:
    run: Callable[[Invocation], None]
    summary: str
    required: tuple[str, ...]
    optional: tuple[str, ...]
    operands: str = ""


def _strict(value: Any) -> Any:
    """JSON has no NaN and no infinity: they become null."""
    if isinstance(value, Mapping):
        return {key: _strict(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_strict(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _print_rows(rows: Iterable[Mapping[str, Any]], indent: int | None = None) -> None:
    for row in rows:
        print(json.dumps(_strict(row), indent=indent), flush=True)


def _aside(function: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    """Calls what may run the user's code, whose prints must not land among the results."""
    with contextlib.redirect_stdout(sys.stderr):
        return function(*arguments, **options)


def _train(call: Invocation) -> None:
    given = call.flags
    config = _aside(mimo_jax.load_config, given["config"], call.overrides)
    if given.get("dry_run"):
        if "from" in given:
            raise UserError("--dry_run checks a new run, not a fork; leave out --from")
        _print_rows([_aside(mimo_jax.dry_run, config)], indent=2)
        return
    if not given.get("workdir"):
        raise UserError("train needs --workdir=DIR, or --dry_run")
    rows = _aside(mimo_jax.train, config, given["workdir"], fork_from=given.get("from"))
    rates = [row for row in rows if "eval/pass_rate" in row and row["stage"] == rows[-1]["stage"]]
    for row in rates[:1] + rates[1:][-1:]:
        print(f"Held-out pass rate at {row['stage']} step {row['step']}: {row['eval/pass_rate']:.1%}")


def _sample(call: Invocation) -> None:
    given = dict(call.flags)
    prompt, file = given.pop("prompt", None), given.pop("input", None)
    if (prompt is None) == (file is None):
        raise UserError("sample needs either --prompt=TEXT or --input=FILE")
    if file is not None:
        _print_rows(mimo_jax.sample(inputs=file, **given))
        return
    for completion in mimo_jax.sample(inputs=[{"question": prompt}], **given):
        print(completion["text"], flush=True)


def _score(call: Invocation) -> None:
    given = dict(call.flags)
    _print_rows(mimo_jax.score(inputs=given.pop("input"), **given))


def _eval(call: Invocation) -> None:
    given = dict(call.flags)
    if "columns" in given:
        given["columns"] = dict(item.partition("=")[::2] for item in given["columns"].split(",") if item)
    _print_rows([_aside(mimo_jax.evaluate, **given)])


def _export(call: Invocation) -> None:
    mimo_jax.export(**call.flags)
    print(call.flags["out"])


def _report(call: Invocation) -> None:
    if not call.operands:
        raise UserError("report needs one or more workdirs: mimo-jax report DIR…")
    out = call.flags.get("out")  # A shell leaves the ~ of --out=~/x as it is.
    print(mimo_jax.write_report(call.operands, os.path.expanduser(out) if out else None))


_SAMPLING = (
    "n",
    "temperature",
    "top_p",
    "top_k",
    "max_new_tokens",
    "seed",
    "draft",
    "dtype",
    "system_prompt",
    "prompt_format",
)
COMMANDS = {
    "train": Command(
        _train, "Run a config's stages, or resume them.", ("config",), ("workdir", "from", "dry_run")
    ),
    "sample": Command(_sample, "Sample completions.", ("model",), ("prompt", "input", *_SAMPLING)),
    "score": Command(_score, "Print the log-probabilities of given tokens.", ("model", "input"), ("dtype",)),
    "eval": Command(
        _eval,
        "Measure the pass rate. A workdir supplies its limits, filters and way of reading rows.",
        ("model", "data"),
        (*_SAMPLING, "reward", "pass_reward", "columns", "limit"),
    ),
    "export": Command(_export, "Write a Hugging Face folder.", ("model", "out"), ("dtype",)),
    "report": Command(
        _report, "Write report.html for a run, or compare several.", (), ("out",), operands="DIR…"
    ),
}
