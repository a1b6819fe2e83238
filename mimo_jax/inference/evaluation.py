"""Measures pass rates on sets of tasks, of one model or of two with the same settings."""

import contextlib
import dataclasses
from collections.abc import Mapping
from typing import Any

from mimo_jax import progress
from mimo_jax.config.files import ConfigSource, load_config
from mimo_jax.config.root import Config
from mimo_jax.config.stored import overridden
from mimo_jax.data.in_memory import Data
from mimo_jax.data.prompts import encode_tasks
from mimo_jax.data.row_options import RowOptions
from mimo_jax.data.tokenizer import Tokenizer
from mimo_jax.envs import RewardSpec
from mimo_jax.envs.verifiers import VERIFIERS
from mimo_jax.errors import UserError, about, require_at_least
from mimo_jax.inference.answer_files import answer_files
from mimo_jax.inference.opened import Opened, Path
from mimo_jax.inference.signatures import with_options_of
from mimo_jax.limits import MAX_COMPLETIONS, require_counts, require_product
from mimo_jax.report.comparison import compare
from mimo_jax.report.evals import answers_of, write_answers
from mimo_jax.report.graders import with_graders
from mimo_jax.rl.types import ONLY_SOURCE, Sample, Task
from mimo_jax.rollout.config import SourceConfig
from mimo_jax.rollout.host import Lot
from mimo_jax.rollout.rewards import try_reward
from mimo_jax.rollout.sampler import GroupSampler
from mimo_jax.rollout.sources import Source
from mimo_jax.rollout.statistics import agent_metrics, pass_metrics
from mimo_jax.rollout.tasks import read_tasks
from mimo_jax.sampling.requests import Sampling
from mimo_jax.stages.shared_config import EvalConfig

Sets = Data | Mapping[str, Data]
# By a set's name, its tasks, prompts or samples. A lone set has no name.
_BySet = dict[str | None, list[Any]]


@with_options_of(Opened.row_options)
def evaluated(
    model: Opened,
    data: Sets,
    against: Opened | None,
    *,
    out: Path | None = None,
    n: int = EvalConfig.n,
    config: ConfigSource | None = None,
    reward: RewardSpec | None = None,
    check: str | None = None,
    pass_reward: float | None = None,
    temperature: float = Sampling.temperature,
    top_p: float | None = None,
    top_k: int | None = None,
    max_new_tokens: int | None = None,
    columns: Mapping[str, str] | None = None,
    limit: int | None = None,
    seed: int = 0,
    **prompting: Any,
) -> dict[str, Any]:
    require_counts(1, n=n)
    require_at_least(0, seed=seed)
    require_at_least(1, limit=limit)
    models, source = [model] if against is None else [model, against], prompting.pop("source", None)
    files = None if out is None else answer_files(out, compared=against is not None)
    trained = next((each for each in models if each.run), model)  # Its run supplies the settings of both.
    given = None if config is None else load_config(config)
    run = given or trained.run
    own = _source_config(given, source) if given else _stored_source(trained.name, run, reward)
    if reward is not None:
        own = dataclasses.replace(own, reward=reward, check=None)
    own = _with_given(own, check=check or None, pass_reward=pass_reward)
    limits = {"max_new_tokens": max_new_tokens, "top_p": top_p, "top_k": top_k}
    sampling = _with_given(run.rollout.sampling if run else Sampling(), temperature=temperature, **limits)
    options = own.data.row_options if given else trained.as_trained(source)
    options = overridden(options, columns=columns, **prompting)
    room = max(min(each.spec.model.max_positions for each in models) - sampling.max_new_tokens, 0)
    tokenizers = [_tokenizer(each) for each in models]
    with contextlib.closing(Source(ONLY_SOURCE, own)) as played:
        if given and played.agents:
            room = min(room, given.rollout.max_prompt_tokens)
        sets = {name: _tasks(name, x, played, options)[:limit] for name, x in _named(data)}
        require_product(MAX_COMPLETIONS, "completions", {"n": n, "the prompts": sum(map(len, sets.values()))})
        remedy = (
            "raise rollout.max_prompt_tokens" if played.agents else "shorten it, or lower --max_new_tokens"
        )
        # For both models before either is loaded, so that a mistake costs no work.
        encoded = [
            {name: encode_tasks(tasks, tokenizer, room, remedy) for name, tasks in sets.items()}
            for tokenizer in tokenizers
        ]
        for tasks in sets.values():
            if played.agents:
                played.agents.try_task(tasks[0])
            else:
                played.reward.check(tasks)
                try_reward(played.reward, tasks[0], tokenizers[0], n)
        results, answers = [], []
        for number, (each, prompts) in enumerate(zip(models, encoded, strict=True)):
            samples = _sampled(each, played, prompts, n, sampling, seed, room)
            by_set: dict[Any, Any] = {name: _metrics(own, played, n) for name, own in samples.items()}
            results.append(by_set.get(None, by_set))
            if files or against:
                found = [answer for name, own in samples.items() for answer in answers_of(own, name)]
                answers.append(with_graders(found, {ONLY_SOURCE: played}))
            if files:
                write_answers(files[number], answers[-1])
    if against is None:
        return results[0]
    comparison = compare(answers[1], answers[0], out=files and files[2], names=(against.name, model.name))
    progress.say(str(comparison))
    return {"model": results[0], "against": results[1], "comparison": comparison.as_dict()}


def _tokenizer(model: Opened) -> Tokenizer:
    if model.card.tokenizer is None:
        raise UserError(f"{model.name} has no tokenizer.json, which evaluation needs")
    return model.card.tokenizer


def _named(data: Sets) -> list[tuple[str | None, Any]]:
    if not isinstance(data, Mapping):
        return [(None, data)]
    if not data or not all(isinstance(name, str) and name for name in data):
        raise UserError('give each set of tasks a name, as in {"easy": "easy.jsonl", "hard": rows}')
    return list(data.items())


def _tasks(name: str | None, data: Data, played: Source, options: RowOptions) -> list[Task]:
    with about(name and f"the set named {name!r}"):
        return read_tasks(data, "test", played.agents, options)


def _sampled(
    model: Opened, played: Source, sets: _BySet, n: int, sampling: Sampling, seed: int, room: int
) -> _BySet:
    """Each set has the seeds that it would have alone."""
    lengths = [len(prompt.tokens) for prompts in sets.values() for prompt in prompts]
    sizes = n * max(map(len, sets.values())), room if played.agents else max(lengths), sampling.max_new_tokens
    with (
        # An agent's dialogue ends where the engine is full, so a larger one would change the result.
        model.engine(*sizes, exact=played.agents is not None) as engine,
        contextlib.closing(GroupSampler(engine, _tokenizer(model), {ONLY_SOURCE: played})) as sampler,
        progress.bar("eval", len(lengths)) as advance,
    ):
        return {
            name: sampler([Lot(ONLY_SOURCE, [*enumerate(own)], n, sampling, (seed,), "evaluation")], advance)
            for name, own in sets.items()
        }


def _metrics(samples: list[Sample], played: Source, n: int) -> dict[str, Any]:
    metrics = pass_metrics(samples) | (agent_metrics(samples) if played.agents else {})
    if "pass_rate" in metrics:
        metrics[f"average@{n}"] = metrics["pass_rate"]
    else:
        progress.say(f"There is no pass rate, since {played.reward.how_to_check('--check')}")
    return {"tasks": len(samples), "n": n, **metrics}


def _with_given(options: Any, **given: Any) -> Any:
    return dataclasses.replace(options, **{name: x for name, x in given.items() if x is not None})


def _source_config(config: Config, name: str | None) -> SourceConfig:
    mixture = config.mixture
    if name is None and len(mixture) == 1:
        return next(iter(mixture.values()))
    if name not in mixture:
        raise UserError(f"the config has the sources {', '.join(mixture)}; choose one with --source")
    return mixture[name]


def _stored_source(model: str, run: Config | None, reward: RewardSpec | None) -> SourceConfig:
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
