"""Using a model: sample from it, score tokens, evaluate it, export it."""

import dataclasses
import functools
import os
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import numpy as np

from mimo_jax import progress, runtime
from mimo_jax.checkpoint import huggingface
from mimo_jax.checkpoint.sources import ModelSource, open_model
from mimo_jax.data.inputs import Inputs, read_inputs
from mimo_jax.data.packing import BatchShape, Example, pack
from mimo_jax.data.prompts import encode_tasks
from mimo_jax.data.tasks import load_tasks
from mimo_jax.envs import RewardSpec, load_reward
from mimo_jax.envs.verifiers import VERIFIERS
from mimo_jax.errors import UserError, suggest
from mimo_jax.mesh import make_mesh
from mimo_jax.model.backbone import Backbone
from mimo_jax.model.execution import Execution
from mimo_jax.model.parameters import Precision, publish
from mimo_jax.rollout.groups import GroupSampler, completion_text, try_reward
from mimo_jax.rollout.statistics import pass_metrics
from mimo_jax.sampling.engine import Engine
from mimo_jax.sampling.programs import Spec, Weights
from mimo_jax.sampling.requests import Request, Sampling
from mimo_jax.shapes import round_up
from mimo_jax.training.config import RolloutConfig
from mimo_jax.training.losses import target_logprobs

Path = str | os.PathLike[str]
_DTYPES = ("float32", "bfloat16")
_SLOTS = 32
_SLOT_TOKENS = 1 << 16  # Fewer slots for long sequences, so that the caches stay within this.
_SCORE_TOKENS = 512


def _precision(model: ModelSource, dtype: Any) -> Precision:
    """A run's experts stay rounded as they were in training."""
    if dtype not in _DTYPES:
        raise UserError(f"dtype is {dtype!r}; {suggest(str(dtype), _DTYPES)}")
    trained = model.run_config.get("model", {})
    return Precision(dtype, trained.get("mxfp4", False), trained.get("mxfp4_exponent_span"))


def _setting(model: ModelSource, given: Any, section: str, name: str, default: Any) -> Any:
    """What was given, or else the config key of the run that made the model, or else the default."""
    return model.run_config.get(section, {}).get(name, default) if given is None else given


def _check_counts(n: int, seed: int) -> None:
    if n < 1 or seed < 0:
        raise UserError(f"n must be at least 1 and seed at least 0; got {n} and {seed}")


def _engine(
    model: ModelSource, dtype: str, draft: int | bool, sequences: int, longest: int, new: int
) -> Engine:
    card, execution, precision = model.card, Execution(make_mesh()), _precision(model, dtype)
    assert execution.mesh is not None
    spec = Spec(card.config, execution, card.stop_tokens)
    if draft:
        if model.drafter is None:
            raise UserError("this model has no drafter; train one with draft.steps, or leave out --draft")
        block = min(RolloutConfig.draft_block, model.drafter.block) if draft is True else draft
        if not 2 <= block <= model.drafter.block:
            raise UserError(f"draft is {draft}; this drafter takes blocks of 2 to {model.drafter.block}")
        spec = dataclasses.replace(spec, drafter=model.drafter, block=block)
    engine = Engine(spec, min(sequences, _SLOTS, _SLOT_TOKENS // (longest + new) + 1), longest, new)
    backbone = publish(model.masters(execution.mesh), precision, execution)
    drafter = publish(model.drafter_masters(execution.mesh), precision, execution) if draft else None
    engine.load(Weights(backbone, drafter))
    return engine


def sample(
    model: Path,
    inputs: Inputs,
    *,
    n: int = 1,
    temperature: float = 1.0,
    top_p: float = 1.0,
    top_k: int = 0,
    max_new_tokens: int = 256,
    seed: int = 0,
    draft: int | bool = False,
    dtype: str = "float32",
    system_prompt: str | None = None,
    prompt_format: str | None = None,
) -> Iterator[dict[str, Any]]:
    """Yields `n` completions of each input, in order: `text`, `tokens`, `logprobs` and `finish`.

    Args:
      model: A hub id, a Hugging Face folder, a workdir or `DIR@STEP`.
      inputs: A file, or a list of rows with `prompt` or `tokens`.
      draft: Speculate with the run's drafter: True, or the size of a block.
      system_prompt: By default the run's, if `model` is a workdir. So is `prompt_format`.

    `logprobs` are those of the distribution sampled, after temperature and filters; at temperature 0,
    the model's own. A completion also ends where the model's positions do.
    """
    runtime.start()
    _check_counts(n, seed)
    sampling = Sampling(max_new_tokens, temperature, top_p, top_k)
    source = open_model(model)
    card, positions = source.card, source.card.config.max_positions
    prompt_format = _setting(source, prompt_format, "data", "prompt_format", "auto")
    system_prompt = _setting(source, system_prompt, "data", "system_prompt", None)
    prompts = read_inputs(
        inputs, card.tokenizer, card.config.vocab_size, positions - 1, prompt_format, system_prompt
    )
    requests = [
        Request(
            tokens,
            dataclasses.replace(sampling, max_new_tokens=min(max_new_tokens, positions - len(tokens))),
            n,
            (seed, index),
            replay=False,
        )
        for index, tokens in enumerate(prompts)
    ]
    longest, new = max(map(len, prompts)), max(request.sampling.max_new_tokens for request in requests)
    engine = _engine(source, dtype, draft, n * len(prompts), longest, new)
    with progress.bar("sample", len(requests)) as advance:
        for group in engine.generate(requests):
            advance()
            for context in group:
                turn: Any = context.segments[-1]
                text = card.tokenizer and completion_text(context, card.tokenizer)
                yield {
                    "text": text,
                    "tokens": turn.tokens.tolist(),
                    "logprobs": turn.logprobs.tolist(),
                    "finish": turn.finish,
                }


def score(model: Path, inputs: Inputs, *, dtype: str = "float32") -> Iterator[dict[str, Any]]:
    """Yields, for each row of `inputs`, the `logprobs` of all its `tokens` but the first."""
    runtime.start()
    source = open_model(model)
    config, precision, mesh = source.card.config, _precision(source, dtype), make_mesh()
    rows = read_inputs(inputs, source.card.tokenizer, config.vocab_size, config.max_positions)
    weights = publish(source.masters(mesh), precision, Execution(mesh))
    forward = jax.jit(functools.partial(target_logprobs, Backbone(config, Execution(mesh))))

    def run(group: list[np.ndarray]) -> Iterator[dict[str, Any]]:
        ends = np.cumsum([len(tokens) - 1 for tokens in group])
        logprobs = np.zeros(ends[-1], np.float32)
        examples = [
            Example(
                t[:-1],
                np.arange(len(t) - 1),
                {"targets": t[1:], "places": np.arange(end - len(t) + 1, end, dtype=np.int32)},
            )
            for t, end in zip(group, ends, strict=True)
        ]
        # Powers of two, then multiples of 2,048, so that few shapes compile.
        width = min(max(64, 1 << int(ends[-1] - 1).bit_length()), round_up(max(int(ends[-1]), 1), 2048))
        for batch in pack(
            [e for e in examples if len(e.tokens)], BatchShape(1, width, width, config.vocab_size, False)
        ):
            logprobs[batch.values["places"][batch.mask]] = np.asarray(forward(weights, batch))[batch.mask]
        return ({"logprobs": part.tolist()} for part in np.split(logprobs, ends[:-1]))

    group: list[np.ndarray] = []
    with progress.bar("score", len(rows)) as advance:
        for tokens in rows:
            if group and sum(map(len, group)) + len(tokens) > _SCORE_TOKENS:
                yield from run(group)
                group = []
            group.append(tokens)
            advance()
        yield from run(group)


def evaluate(
    model: Path,
    data: Path,
    *,
    n: int = 1,
    reward: RewardSpec | None = None,
    pass_reward: float | None = None,
    temperature: float = 1.0,
    top_p: float | None = None,
    top_k: int | None = None,
    max_new_tokens: int | None = None,
    columns: Mapping[str, str] | None = None,
    system_prompt: str | None = None,
    prompt_format: str | None = None,
    limit: int | None = None,
    seed: int = 0,
    draft: int | bool = False,
    dtype: str = "float32",
) -> dict[str, Any]:
    """The pass rate on `data` with its 95% interval, average@n and pass@n.

    Settings left at None come from the run's config if `model` is a workdir; otherwise they are those
    of `sample`, with the `number` reward.
    """
    runtime.start()
    _check_counts(n, seed)
    if limit is not None and limit < 1:
        raise UserError(f"limit must be at least 1; got {limit}")
    source = open_model(model)
    card, run = source.card, source.run_config
    setting = functools.partial(_setting, source)
    if reward is None:
        reward = run.get("reward", "number")
        if not isinstance(reward, str) or reward not in VERIFIERS:  # Opening a workdir must not run code.
            raise UserError(
                f"{model} was trained with the reward {reward!r}; name the one to use with --reward"
            )
    sampling = Sampling(
        setting(max_new_tokens, "rollout", "max_new_tokens", Sampling.max_new_tokens),
        temperature,
        setting(top_p, "rollout", "top_p", Sampling.top_p),
        setting(top_k, "rollout", "top_k", Sampling.top_k),
    )
    tasks = load_tasks(
        data,
        columns=setting(columns, "data", "columns", None),
        system_prompt=setting(system_prompt, "data", "system_prompt", None),
        prompt_format=setting(prompt_format, "data", "prompt_format", "auto"),
        split="test",
    )[:limit]
    scorer = load_reward(reward)
    scorer.check(tasks)
    if card.tokenizer is None:
        raise UserError(f"{model} has no tokenizer.json, which evaluation needs")
    room = card.config.max_positions - sampling.max_new_tokens
    prompts = encode_tasks(tasks, card.tokenizer, max(room, 0), "shorten it, or lower --max_new_tokens")
    try_reward(scorer, tasks[0], card.tokenizer, n)
    longest = max(len(prompt.tokens) for prompt in prompts)
    engine = _engine(source, dtype, draft, n * len(prompts), longest, sampling.max_new_tokens)
    with progress.bar("eval", len(prompts)) as advance:
        samples = GroupSampler(engine, card.tokenizer, scorer)(
            list(enumerate(prompts)), n, sampling, (seed,), on_group=advance, replay=False
        )
    metrics = pass_metrics(samples, setting(pass_reward, "eval", "pass_reward", 0.5))
    return {"tasks": len(prompts), "n": n, **metrics, f"average@{n}": metrics["pass_rate"]}


def export(model: Path, out: Path, *, dtype: str = "float32") -> None:
    """Writes a Hugging Face folder. Experts trained in MXFP4 are written as their rounded values."""
    runtime.start()
    source = open_model(model)
    precision, mesh = dataclasses.replace(_precision(source, dtype), dtype="float32"), make_mesh()
    weights = publish(source.masters(mesh), precision, Execution(mesh))
    huggingface.export(source.card, jax.device_get(weights), os.path.expanduser(out), dtype)
