"""Each command's flags, and its call of the library. Results go to standard output."""

import contextlib
import dataclasses
import json
import os
import re
import signal
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import mimo_jax
from mimo_jax.cli.ablation_text import describe_cells, describe_results
from mimo_jax.cli.flag_kinds import (
    DRAFT,
    LIST,
    MAPPING,
    NUMBER,
    REPEATED,
    SIZES,
    SWITCH,
    TEXT,
    WHOLE,
    WHOLES,
    Flags,
)
from mimo_jax.cli.plan_text import describe_plan
from mimo_jax.errors import UserError

_RESULTS = (
    ("eval/loss", "loss", ".4g"),
    ("eval/reverse_kl", "reverse KL", ".4g"),
    ("eval/pass_rate", "pass rate", ".1%"),
)
_MEDIA = ("image", "video", "audio")
# Every default is the library's: a flag that is not given is not passed.
FLAGS: Flags = {
    "config": (
        TEXT,
        "A shipped config or file.py, with an optional :variant. Set keys with --config.a.b=value.",
    ),
    "source": (TEXT, "Of a mixture, the source whose prompts, environment or reward to use."),
    "workdir": (TEXT, "Where the run is kept. If it holds one, that resumes, and needs no --config."),
    "from": (TEXT, "DIR@STEP of another run, whose full state this one starts from."),
    "dry_run": (SWITCH, "Check everything; show the config, a rendered prompt and its reward."),
    "topology": (
        TEXT,
        "GPUs, as h100:8; or a TPU slice, as its generation and its shape in chips: v5p:4x8x8.",
    ),
    "only": (TEXT, "train leaves out the sampler; decode gives it the whole slice."),
    "json": (SWITCH, "Print one JSON object."),
    "model": (TEXT, "A hub id, a Hugging Face folder, a workdir, DIR@STEP or DIR@best."),
    "prompt": (TEXT, "One prompt: a user's turn, or raw text for a model that knows only that."),
    "image": (REPEATED, "A picture to put before --prompt. It may be repeated,"),
    "video": (REPEATED, "as may a video,"),
    "audio": (REPEATED, "and a sound."),
    "input": (TEXT, "A file whose rows hold `tokens` or `prompt`."),
    "data": (TEXT, "A file or a hub data set of tasks."),
    "out": (TEXT, "Where to write."),
    "n": (WHOLE, "Completions of each prompt (1)."),
    "temperature": (NUMBER, "0 is greedy (1)."),
    "top_p": (NUMBER, "1 is off (1)."),
    "top_k": (WHOLE, "0 is off (0)."),
    "max_new_tokens": (WHOLE, "The longest completion (256)."),
    "seed": (WHOLE, "The same seed gives the same completions (0)."),
    "draft": (DRAFT, "Speculate with the model's drafter; =N sets the block, =auto times them."),
    "draft_fp8": (SWITCH, "With --draft, hold the drafter's matrices in FP8."),
    "dtype": (TEXT, "float32 or bfloat16 (the faster here; in an export float32, or bfloat16 if quantised)."),
    "layout": (
        TEXT,
        "plain, or Xiaomi's v2-flash, v2.5, v2.6 or unquantised (the source's; no FP8 for a run).",
    ),
    "carry": (TEXT, "Where the source's unmodelled parts now are; none leaves them out."),
    "mesh": (SIZES, "Spread the model over this machine's devices, as in tensor=2,data=-1 (one device)."),
    "prompt_format": (TEXT, "auto, chat or text (auto)."),
    "reward": (TEXT, "number, exact, math or file.py:name (number)."),
    "check": (TEXT, "The function of --reward that decides a pass (the built-in one, or the only one)."),
    "pass_reward": (NUMBER, "The least value of your own check that is a pass (0.5)."),
    "columns": (MAPPING, "Such as prompt=question,answer=solution."),
    "system_prompt": (TEXT, "Opens each chat."),
    "prompt_template": (TEXT, "The prompt, in which {name} stands for a column."),
    "chat_template_kwargs": (MAPPING, "For the chat template: enable_thinking=false, or a JSON object."),
    "limit": (WHOLE, "Use only the first rows."),
    "host": (TEXT, "The address to listen on (127.0.0.1: this machine only)."),
    "port": (WHOLE, "0 takes any free one (8000)."),
    "name": (TEXT, "What clients call the model (--model, as given)."),
    "api_key": (TEXT, "The key that clients must send (MIMO_JAX_API_KEY, which ps does not show)."),
    "slots": (WHOLE, "Completions that decode together (32)."),
    "max_queue": (WHOLE, "Completions that may wait for a slot (256)."),
    "max_body_bytes": (WHOLE, "The largest request (4 MiB; 32 for a model that sees or hears)."),
    "max_media": (WHOLE, "The images, sounds and videos of one request (64)."),
    "media_folder": (TEXT, "A folder whose files requests may name (none)."),
    "media_hosts": (LIST, "HOST or HOST:PORT, with commas, whose URLs requests may name (none)."),
    "context_tokens": (WHOLE, "The longest prompt with its completion (4096, or the model's limit)."),
    "cache_tokens": (WHOLE, "The tokens whose KV the device holds (4 contexts, and 16384 at least)."),
}


@dataclasses.dataclass(frozen=True)
class Invocation:
    flags: dict[str, Any]  # Those that were given.
    overrides: dict[str, str]  # From --config.KEY=VALUE; or a workbench's own keys, in full.
    operands: list[str]


@dataclasses.dataclass(frozen=True)
class Command:
    run: Callable[[Invocation], int | None]  # It may give an exit status.
    summary: str
    required: tuple[str, ...]
    optional: tuple[str, ...]
    operands: str = ""
    flags: Flags = dataclasses.field(default_factory=dict)  # Its own, in place of those in FLAGS.
    workbench: bool = False  # Whether it takes the flags of workbench_flags.py too.


def _print_rows(rows: Iterable[Mapping[str, Any]], indent: int | None = None) -> None:
    for row in rows:
        try:
            text = json.dumps(row, indent=indent, allow_nan=False)
        except ValueError:  # JSON has no NaN or infinity.
            text = json.dumps(json.loads(json.dumps(row), parse_constant=lambda _: None), indent=indent)
        print(text, flush=True)


def _aside(function: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    """Calls what may run the user's code, whose prints must not land among the results."""
    with contextlib.redirect_stdout(sys.stderr):
        return function(*arguments, **options)


def _config_to_train(given: Mapping[str, Any], overrides: Mapping[str, str]) -> Any:
    """Without --config, it is that of the run in --workdir, or else that of the run to fork."""
    if given.get("config"):
        return mimo_jax.load_config(given["config"], overrides)
    from mimo_jax.checkpoint import store  # It loads JAX, which --help must not wait for.

    workdir, flags = given.get("workdir"), [f"--{name}={value}" for name, value in given.items()]
    if workdir and store.is_workdir(workdir):
        return mimo_jax.workdir_config(workdir, overrides, flags=flags)
    if given.get("from"):
        return mimo_jax.workdir_config(store.find_checkpoint(given["from"]).workdir, overrides, flags=flags)
    unless = (
        f", since {workdir} holds no run to resume" if workdir else ", or --workdir=DIR of a run to resume"
    )
    raise UserError(f"train needs --config=NAME or file.py{unless}")


def _train(call: Invocation) -> None:
    given = call.flags
    config = _aside(_config_to_train, given, call.overrides)
    if given.get("dry_run"):
        if "from" in given:
            raise UserError("--dry_run checks a new run, not a fork; leave out --from")
        _print_rows([_aside(mimo_jax.dry_run, config)], indent=2)
        return
    if not given.get("workdir"):
        raise UserError("train needs --workdir=DIR, or --dry_run")
    rows = _aside(mimo_jax.train, config, given["workdir"], fork_from=given.get("from"))
    _print_results("", rows)
    for name in config.later_runs if rows else ():  # Only process 0 has rows.
        folder = os.path.join(os.path.expanduser(given["workdir"]), "then", name)
        _print_results(f"{name}: ", mimo_jax.read_metrics(folder))


def _print_results(prefix: str, rows: Sequence[Mapping[str, Any]]) -> None:
    """The first and the last evaluation of the last stage that has any."""
    for name, label, form in _RESULTS:
        found = [row for row in rows if row.get(name) is not None]
        found = [row for row in found if row["stage"] == found[-1]["stage"]]
        for row in found[:1] + found[1:][-1:]:
            of_sets = (re.fullmatch(f"eval/set/(.+)/{name.removeprefix('eval/')}", key) for key in row)
            apart = ", ".join(
                f"{key[1]} {row[key[0]]:{form}}" for key in of_sets if key and row[key[0]] is not None
            )
            figure = f"{row[name]:{form}}" + (f" ({apart})" if apart else "")
            print(f"{prefix}Held-out {label} at {row['stage']} step {row['step']}: {figure}")


def _ablate(call: Invocation) -> None:
    results = _aside(mimo_jax.ablate, overrides=call.overrides, **call.flags)
    for line in (describe_cells if call.flags.get("dry_run") else describe_results)(results):
        print(line)


def _plan(call: Invocation) -> None:
    os.environ["JAX_PLATFORMS"] = "cpu"  # Before JAX loads: nothing runs, so no accelerator is claimed.
    given = call.flags
    config = _aside(mimo_jax.load_config, given["config"], call.overrides)
    plan = _aside(mimo_jax.plan, config, given["topology"], given.get("only"))
    if given.get("json"):
        _print_rows([plan], indent=2)
    else:
        print(describe_plan(plan))


def _sample(call: Invocation) -> None:
    given = call.flags
    prompt, file = given.pop("prompt", None), given.pop("input", None)
    media = [{"type": kind, "path": path} for kind in _MEDIA for path in given.pop(kind, ())]
    if media and file is not None:
        raise UserError(f"--{media[0]['type']} goes with --prompt; the rows of --input name their own media")
    if (prompt is None and not media) == (file is None):
        raise UserError("sample needs either --prompt=TEXT or --input=FILE")
    if file is not None:
        _print_rows(mimo_jax.sample(inputs=file, **given))
        return
    question = [{"role": "user", "content": [*media, prompt or ""]}] if media else prompt
    for completion in mimo_jax.sample(inputs=[{"question": question}], **given):
        print(completion["text"], flush=True)


def _score(call: Invocation) -> None:
    _print_rows(mimo_jax.score(inputs=call.flags.pop("input"), **call.flags))


def _eval(call: Invocation) -> None:
    given = call.flags
    if "config" in given:
        given["config"] = _aside(mimo_jax.load_config, given["config"], call.overrides)
    elif call.overrides:
        raise UserError(f"--config.{next(iter(call.overrides))} needs --config=C, whose key it sets")
    given["data"] = _sets(given["data"])
    _print_rows([_aside(mimo_jax.evaluate, **given)])


def _sets(given: list[str]) -> str | dict[str, str]:
    """One --data, or each as NAME=DATA. A file such as `split=test/rows.jsonl` keeps its name."""
    named = [None if os.path.exists(each) else re.fullmatch(r"([\w-]+)=(.+)", each) for each in given]
    if len(given) == 1 and not named[0]:
        return given[0]
    if len(sets := {each[1]: each[2] for each in named if each}) < len(given):
        raise UserError("each of several --data needs a name of its own, as in --data=easy=easy.jsonl")
    return sets


def _export(call: Invocation) -> None:
    mimo_jax.export(**call.flags)
    print(call.flags["out"])


def _serve(call: Invocation) -> None:
    with mimo_jax.serve(**call.flags) as server, contextlib.suppress(KeyboardInterrupt):
        signal.signal(signal.SIGTERM, signal.default_int_handler)  # As Ctrl-C: clients are told.
        print(server.url, flush=True)
        server.wait()


def _report(call: Invocation) -> None:
    if not call.operands:
        raise UserError("report needs one or more workdirs: mimo-jax report DIR…")
    from mimo_jax.report.html import make_report

    report = make_report(call.operands, call.flags.get("out") or None)
    if report.summary:  # Scripts take the standard output for the page's path.
        print(report.summary, file=sys.stderr)
    if call.flags.get("json"):
        comparisons = [each.as_dict() for each in report.comparisons]
        _print_rows([{"path": str(report.path), "comparisons": comparisons}], indent=2)
    else:
        print(report.path)


_PROMPTING = ("source", "system_prompt", "prompt_format", "prompt_template", "chat_template_kwargs")
_SAMPLING = ("n", "temperature", "top_p", "top_k", "max_new_tokens", "seed")
_LOADING = ("draft", "draft_fp8", "dtype")
_GENERATING = (*_SAMPLING, *_LOADING, "mesh", *_PROMPTING)
_LIMITS = ("slots", "max_queue", "max_body_bytes", "max_media", "context_tokens", "cache_tokens")
COMMANDS = {
    "train": Command(
        _train, "Run a config's stages, or resume them.", (), ("config", "workdir", "from", "dry_run")
    ),
    "ablate": Command(
        _ablate,
        "Run an ablation's arms × seeds, or resume them, and compare them.",
        ("config", "workdir"),
        ("seeds", "cell", "dry_run"),
        flags={
            "config": (TEXT, "A shipped ablation or file.py. --config.a.b=value sets a key in every arm."),
            "workdir": (TEXT, "Where its runs and their comparison are kept."),
            "seeds": (WHOLES, "With commas (the ablation's own)."),
            "cell": (TEXT, "Run only this one: ARM/seedN, or its number, as in a job array."),
            "dry_run": (SWITCH, "List the cells and their commands."),
        },
    ),
    "plan": Command(
        _plan,
        "Compile a config for GPUs or a TPU slice, and say whether it fits.",
        ("config", "topology"),
        ("only", "json"),
    ),
    "sample": Command(_sample, "Sample completions.", ("model",), ("prompt", *_MEDIA, "input", *_GENERATING)),
    "score": Command(
        _score,
        "Print the log-probabilities of given tokens.",
        ("model", "input"),
        ("dtype", "mesh", *_PROMPTING),
    ),
    "eval": Command(
        _eval,
        "Measure the pass rate. A workdir or --config supplies limits, filters and the way of reading rows.",
        ("model", "data"),
        (*_GENERATING, "reward", "check", "pass_reward", "columns", "limit", "config", "against", "out"),
        flags={
            "data": (
                REPEATED,
                "A file or a hub data set of tasks. For several, repeat it as --data=NAME=FILE.",
            ),
            "against": (TEXT, "A baseline model, which answers the same tasks. Adds the paired difference."),
            "out": (
                TEXT,
                "A .jsonl file for the answers. With --against, the baseline's and a page go beside it.",
            ),
        },
    ),
    "serve": Command(
        _serve,
        "Serve OpenAI's and Anthropic's APIs, and print the URL.",
        ("model",),
        ("host", "port", "name", "api_key", *_LIMITS, "media_folder", "media_hosts", *_LOADING),
    ),
    "export": Command(
        _export, "Write a Hugging Face folder.", ("model", "out"), ("dtype", "layout", "carry")
    ),
    "report": Command(
        _report,
        "Write report.html for a run, or compare several task by task, each with the first.",
        (),
        ("out", "json"),
        operands="DIR[@STEP|@best]…",
    ),
}
