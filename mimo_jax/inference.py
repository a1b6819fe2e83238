"""Using a model: sample from it, score tokens, evaluate it, export it."""

import contextlib
import dataclasses
import os
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from mimo_jax import progress, runtime
from mimo_jax.checkpoint import huggingface
from mimo_jax.checkpoint.huggingface import released
from mimo_jax.checkpoint.lazy import lazy_params
from mimo_jax.checkpoint.sources import ModelSource, open_model
from mimo_jax.config.files import ConfigSource, load_config
from mimo_jax.config.root import Config
from mimo_jax.config.stored import as_trained, overridden, stored_config
from mimo_jax.data.inputs import Inputs, read_inputs
from mimo_jax.data.media.items import Encoders
from mimo_jax.data.packing import BatchShape, Example, HeldExamples
from mimo_jax.data.prompts import encode_tasks
from mimo_jax.envs import RewardSpec
from mimo_jax.envs.verifiers import VERIFIERS
from mimo_jax.errors import UserError, require_at_least
from mimo_jax.limits import MAX_COMPLETIONS, require_counts, require_product
from mimo_jax.loaded.model import LoadedModel
from mimo_jax.loaded.stored import DTYPE, Draft, load_for_sampling, load_for_scoring
from mimo_jax.rl.types import ONLY_SOURCE, Segment
from mimo_jax.rollout.config import SourceConfig
from mimo_jax.rollout.host import Lot
from mimo_jax.rollout.rewards import completion_text, try_reward
from mimo_jax.rollout.sampler import GroupSampler
from mimo_jax.rollout.sources import Source
from mimo_jax.rollout.statistics import agent_metrics, pass_metrics
from mimo_jax.rollout.tasks import read_tasks
from mimo_jax.sampling.requests import Request, Sampling
from mimo_jax.shapes import round_up
from mimo_jax.stages.shared_config import EvalConfig

Path = str | os.PathLike[str]
_SLOTS = 32
_SLOT_TOKENS = 1 << 16  # Fewer slots for long sequences, so that the caches stay within this.
_SCORE_WIDTH = 1024  # Shorter rows are scored side by side, in passes of so many tokens.
_GROUP_TOKENS = 8 * _SCORE_WIDTH


def _check_counts(n: int, seed: int) -> None:
    require_counts(1, n=n)
    require_at_least(0, seed=seed)


def _load(
    model: ModelSource, dtype: str, draft: Draft, sequences: int, longest: int, new: int, draft_fp8: bool
) -> LoadedModel:
    slots = min(sequences, _SLOTS, _SLOT_TOKENS // (longest + new) + 1)
    return load_for_sampling(model, dtype, draft, slots, longest, new, draft_fp8)


def sample(
    model: Path,
    inputs: Inputs,
    *,
    n: int = 1,
    temperature: float = Sampling.temperature,
    top_p: float = Sampling.top_p,
    top_k: int = Sampling.top_k,
    max_new_tokens: int = Sampling.max_new_tokens,
    seed: int = 0,
    draft: Draft = False,
    draft_fp8: bool = False,
    dtype: str = DTYPE,
    source: str | None = None,
    system_prompt: str | None = None,
    prompt_format: str | None = None,
    prompt_template: str | None = None,
    chat_template_kwargs: Mapping[str, Any] | None = None,
) -> Iterator[dict[str, Any]]:
    """Samples completions of prompts.

    Args:
      model: A hub id, a Hugging Face folder, a workdir or `DIR@STEP`.
      inputs: A file, or a list of rows with `prompt` or `tokens`.
      n: The number of completions of each input.
      temperature: 0 is greedy.
      top_p: 1 is off.
      top_k: 0 is off.
      max_new_tokens: The longest completion. One also ends where the model's positions do.
      seed: The same seed gives the same completions.
      draft: Speculate with the model's drafter: True, the size of a block, or "auto" for the fastest.
      draft_fp8: Hold the drafter's matrices in FP8.
      dtype: "float32", "bfloat16", or "auto" for the faster on this machine.
      source: If the workdir trained on a mixture, the source whose way of prompting to use.
      system_prompt, prompt_format, prompt_template, chat_template_kwargs: As the config's keys under `data`.
        By default they are the run's, if `model` is a workdir.

    Yields:
      For each input in order, `n` dicts of `text`, `tokens`, `logprobs` and `finish`. The log-probabilities
      are those of the distribution sampled, after temperature and filters; at temperature 0, the model's own.

    Raises:
      UserError: If the model or an input cannot be read, an argument is out of range, or they do not fit.
    """
    runtime.start()
    _check_counts(n, seed)
    sampling = Sampling(max_new_tokens, temperature, top_p, top_k)
    opened = open_model(model)
    card, positions = opened.card, opened.card.config.max_positions
    options = overridden(
        as_trained(opened.checkpoint, source),
        system_prompt=system_prompt,
        prompt_format=prompt_format,
        prompt_template=prompt_template,
        chat_template_kwargs=chat_template_kwargs,
    )
    prompts = read_inputs(inputs, card.tokenizer, card.config.vocab_size, positions - 1, options)
    require_product(MAX_COMPLETIONS, "completions", {"n": n, "the prompts": len(prompts)})
    requests = [
        Request(
            prompt.tokens,
            dataclasses.replace(sampling, max_new_tokens=min(max_new_tokens, positions - len(prompt.tokens))),
            n,
            (seed, index),
            replay=False,
            media=prompt.media,
        )
        for index, prompt in enumerate(prompts)
    ]
    longest = max(len(prompt.tokens) for prompt in prompts)
    new = max(request.sampling.max_new_tokens for request in requests)
    engine = _load(opened, dtype, draft, n * len(prompts), longest, new, draft_fp8).engine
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


def score(
    model: Path,
    inputs: Inputs,
    *,
    dtype: str = DTYPE,
    source: str | None = None,
    system_prompt: str | None = None,
    prompt_format: str | None = None,
    prompt_template: str | None = None,
    chat_template_kwargs: Mapping[str, Any] | None = None,
) -> Iterator[dict[str, Any]]:
    """Computes the log-probabilities of given tokens.

    Args:
      model: A hub id, a Hugging Face folder, a workdir or `DIR@STEP`.
      inputs: A file or a list of rows. A row without `tokens` is its prompt, made as for `sample`, followed
        by its completion if it has one.
      dtype, source, system_prompt, prompt_format, prompt_template, chat_template_kwargs: As for `sample`.

    Yields:
      For each row in order, a dict whose `logprobs` has a value for each token but the first.

    Raises:
      UserError: If the model or a row cannot be read, or a row is longer than the model's positions.
    """
    runtime.start()
    opened = open_model(model)
    config, loaded = opened.card.config, load_for_scoring(opened, dtype)
    options = overridden(
        as_trained(opened.checkpoint, source),
        system_prompt=system_prompt,
        prompt_format=prompt_format,
        prompt_template=prompt_template,
        chat_template_kwargs=chat_template_kwargs,
    )
    tokenizer = opened.card.tokenizer
    rows = read_inputs(inputs, tokenizer, config.vocab_size, config.max_positions, options, with_replies=True)
    narrowest = _score_width(min(sum(len(row.tokens) - 1 for row in rows), _SCORE_WIDTH))
    with progress.bar("score", len(rows)) as advance:
        for group in _in_groups(rows):
            for logprobs in _score_group(loaded, group, narrowest):
                advance()
                yield {"logprobs": logprobs.tolist()}


def _in_groups(rows: list[Segment]) -> Iterator[list[Segment]]:
    """Groups enough neighbouring rows to pack them tightly, and few enough that results keep coming."""
    group, tokens = list[Segment](), 0
    for row in rows:
        if group and tokens + len(row.tokens) > _GROUP_TOKENS:
            yield group
            group, tokens = [], 0
        group.append(row)
        tokens += len(row.tokens)
    yield group


def _score_group(loaded: LoadedModel, rows: list[Segment], narrowest: int) -> list[np.ndarray]:
    """All rows that fit `narrowest` are packed at that width, so that they share one program."""
    config, starts = loaded.card.config, np.cumsum([0, *(len(row.tokens) - 1 for row in rows)])
    logprobs, by_width = np.zeros(starts[-1], np.float32), dict[int, list[Example]]()
    for row, start in zip(rows, starts, strict=False):
        if fed := len(row.tokens) - 1:
            by_width.setdefault(max(narrowest, _score_width(fed)), []).append(_to_score(row, start))
    for width, examples in by_width.items():
        shape = BatchShape(1, width, width, config.vocab_size, False, encoders=Encoders.of(config))
        for values, scores in loaded.score(HeldExamples(examples), shape):
            logprobs[values["places"]] = scores
    return np.split(logprobs, starts[1:-1])


def _to_score(row: Segment, start: int) -> Example:
    """Makes a row's example. Its log-probabilities go to the `places` from `start` on."""
    index = np.arange(len(row.tokens) - 1)
    values = {"targets": row.tokens[1:], "places": (start + index).astype(np.int32)}
    return Example(row.tokens[:-1], index, values, media=row.media)


def _score_width(tokens: int) -> int:
    """Each width is a program to compile, so there are few: powers of two, and then steps of up to 2,048."""
    power = max(64, 1 << (tokens - 1).bit_length())
    return power if power <= _SCORE_WIDTH else round_up(tokens, min(power // 4, 2048))


def evaluate(
    model: Path,
    data: Path,
    *,
    n: int = EvalConfig.n,
    config: ConfigSource | None = None,
    source: str | None = None,
    reward: RewardSpec | None = None,
    check: str | None = None,
    pass_reward: float | None = None,
    temperature: float = Sampling.temperature,
    top_p: float | None = None,
    top_k: int | None = None,
    max_new_tokens: int | None = None,
    columns: Mapping[str, str] | None = None,
    system_prompt: str | None = None,
    prompt_format: str | None = None,
    prompt_template: str | None = None,
    chat_template_kwargs: Mapping[str, Any] | None = None,
    limit: int | None = None,
    seed: int = 0,
    draft: Draft = False,
    draft_fp8: bool = False,
    dtype: str = DTYPE,
) -> dict[str, Any]:
    """Measures a model's pass rate on tasks.

    An argument left at None comes from `config`, or else from the run if `model` is a workdir. With neither,
    it is that of `sample`, and the reward is `number`.

    Args:
      model: A hub id, a Hugging Face folder, a workdir or `DIR@STEP`.
      data: A file or a hub data set of tasks.
      n: The number of rollouts of each task.
      config: A training config. Only this can name an environment or an agent.
      source: If the config has a mixture, the source to take the settings from.
      reward: A built-in reward's name, `file.py:name`, or a function.
      check: The function of `reward` that decides a pass.
      pass_reward: The least value of your own check that is a pass.
      columns: By role, the columns of `data`, as in `{"prompt": "question"}`.
      limit: Use only so many of the first tasks.
      temperature, top_p, top_k, max_new_tokens, system_prompt, prompt_format, prompt_template,
        chat_template_kwargs, seed, draft, draft_fp8, dtype: As for `sample`.

    Returns:
      The metrics: among them `pass_rate` with its 95% interval, `average@n` and `pass@n`.

    Raises:
      UserError: If the model, the tasks or the reward cannot be used, or an argument is out of range.
    """
    runtime.start()
    _check_counts(n, seed)
    require_at_least(1, limit=limit)
    opened = open_model(model)
    card, given = opened.card, None if config is None else load_config(config)
    run = given or (stored_config(opened.checkpoint) if opened.checkpoint else None)
    own = _source_config(given, source) if given else _stored_source(model, run, reward)
    if reward is not None:
        own = dataclasses.replace(own, reward=reward, check=None)
    own = _with_given(own, check=check or None, pass_reward=pass_reward)
    limits = {"max_new_tokens": max_new_tokens, "top_p": top_p, "top_k": top_k}
    sampling = _with_given(run.rollout.sampling if run else Sampling(), temperature=temperature, **limits)
    if card.tokenizer is None:
        raise UserError(f"{model} has no tokenizer.json, which evaluation needs")
    with contextlib.ExitStack() as stack:
        played = stack.enter_context(contextlib.closing(Source(ONLY_SOURCE, own)))
        agents, scorer = played.agents, played.reward
        room = max(card.config.max_positions - sampling.max_new_tokens, 0)
        if given and agents:
            room = min(room, given.rollout.max_prompt_tokens)
        options = overridden(
            own.data.row_options if given else as_trained(opened.checkpoint, source),
            columns=columns,
            system_prompt=system_prompt,
            prompt_format=prompt_format,
            prompt_template=prompt_template,
            chat_template_kwargs=chat_template_kwargs,
        )
        tasks = read_tasks(data, "test", agents, options)[:limit]
        require_product(MAX_COMPLETIONS, "completions", {"n": n, "the prompts": len(tasks)})
        remedy = "raise rollout.max_prompt_tokens" if agents else "shorten it, or lower --max_new_tokens"
        prompts = encode_tasks(tasks, card.tokenizer, room, remedy)
        if agents:
            agents.try_task(tasks[0])
        else:
            scorer.check(tasks)
            try_reward(scorer, tasks[0], card.tokenizer, n)
        longest = room if agents else max(len(prompt.tokens) for prompt in prompts)
        loaded = _load(opened, dtype, draft, n * len(prompts), longest, sampling.max_new_tokens, draft_fp8)
        sampler = GroupSampler(loaded.engine, card.tokenizer, {ONLY_SOURCE: played})
        lot = Lot(ONLY_SOURCE, list(enumerate(prompts)), n, sampling, (seed,), "evaluation")
        with contextlib.closing(sampler), progress.bar("eval", len(prompts)) as advance:
            samples = sampler([lot], advance)
    metrics = pass_metrics(samples)
    metrics |= agent_metrics(samples) if agents else {}
    if "pass_rate" in metrics:
        metrics[f"average@{n}"] = metrics["pass_rate"]
    else:
        progress.say(f"There is no pass rate, since {scorer.how_to_check('--check')}")
    return {"tasks": len(prompts), "n": n, **metrics}


def _with_given(options: Any, **given: Any) -> Any:
    return dataclasses.replace(options, **{name: x for name, x in given.items() if x is not None})


def _source_config(config: Config, name: str | None) -> SourceConfig:
    mixture = config.mixture
    if name is None and len(mixture) == 1:
        return next(iter(mixture.values()))
    if name not in mixture:
        raise UserError(f"the config has the sources {', '.join(mixture)}; choose one with --source")
    return mixture[name]


def _stored_source(model: Path, run: Config | None, reward: RewardSpec | None) -> SourceConfig:
    """Takes only a built-in reward from the run: opening a workdir must not run code that it names."""
    if run is None:
        return SourceConfig()
    if reward is None:
        if run.sources:
            raise UserError(f"{model} was trained on a mixture; give --config and --source, or --reward")
        if run.env.name or run.agent.external:
            raise UserError(
                f"{model} was trained as an agent; name its config with --config, or give --reward"
            )
        if not isinstance(run.reward, str) or run.reward not in VERIFIERS:
            raise UserError(
                f"{model} was trained with the reward {run.reward!r}; name the one to use with --reward"
            )
    return SourceConfig(reward=run.reward, check=run.check, pass_reward=run.eval.pass_reward)


def export(
    model: Path, out: Path, *, dtype: str | None = None, layout: str | None = None, carry: str | None = None
) -> None:
    """Writes a Hugging Face folder. Experts trained in MXFP4 are written as their rounded values.

    Args:
      model: A hub id, a Hugging Face folder, a workdir or `DIR@STEP`.
      out: The folder to write.
      dtype: The type of the weights that are not quantised. By default float32, or bfloat16 in a
        quantised layout.
      layout: `plain`, which is transformers' own, or one of Xiaomi's, which hold the drafter too: `v2-flash`,
        `v2.5`, `v2.6` or `unquantised`. By default the layout that the model was imported in; for a run,
        `unquantised` in place of one with FP8.
      carry: Where to copy unmodelled parts from, if the source has moved; "none" leaves them out.

    Raises:
      UserError: If the model cannot be read, the layout cannot hold it, or `out` cannot be written.
    """
    runtime.start()
    source = open_model(model)
    config, folder, drafter = source.card.config, source.folder, source.drafter
    imported = released.layout_of(source.card.hf_config)
    if layout is None and folder is None and imported and imported.fp8_block:
        layout = "unquantised"  # FP8's steps are far larger than RL's updates, and would undo most of them.
        progress.say("Writing unquantised weights; FP8, which --layout can ask for, would undo updates.")
    job = huggingface.prepare_export(source.card, os.path.expanduser(out), dtype, layout, carry, drafter)
    if folder is not None:
        stored = (drafter, huggingface.open_drafter(folder, drafter, config)) if drafter else None
        huggingface.write_export(job, huggingface.open_backbone(folder, config), stored)
        return
    assert source.checkpoint is not None
    precision = source.precision("float32")
    if job.layout and job.layout.fp8_block:
        unrounded = job.layout.mxfp4 and config.moe_layers and not precision.mxfp4
        progress.say(
            f"This layout rounds trained matrices to FP8{', and experts to MXFP4' if unrounded else ''},"
            " which can undo small updates; --layout=unquantised keeps them."
        )
    trained = (drafter, lazy_params(source.checkpoint, "drafter")) if drafter else None
    huggingface.write_export(job, lazy_params(source.checkpoint, "policy"), trained, precision)
