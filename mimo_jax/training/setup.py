"""Turns a config into everything that a run needs but its weights, refusing what cannot work.

All of this is quick, and comes before anything is compiled or written.
"""

import dataclasses
import datetime
import hashlib
from collections.abc import Callable
from typing import Any

import jax
from jax.sharding import Mesh

from mimo_jax.checkpoint.huggingface import ModelCard
from mimo_jax.checkpoint.sources import ModelSource, open_model
from mimo_jax.data.prompts import Prompt, encode_tasks
from mimo_jax.data.tasks import fingerprint, load_tasks
from mimo_jax.data.tokenizer import Tokenizer
from mimo_jax.envs import Reward, Score, load_reward
from mimo_jax.errors import UserError
from mimo_jax.mesh import make_mesh
from mimo_jax.model.execution import Execution
from mimo_jax.model.parameters import check_fits
from mimo_jax.plugins import plugin_file
from mimo_jax.progress import say
from mimo_jax.rl.types import Task
from mimo_jax.rollout.groups import try_reward
from mimo_jax.training.config import Config
from mimo_jax.training.config_plugins import load_plugins, plugin_specs


@dataclasses.dataclass(frozen=True)
class Setup:
    config: Config
    model: ModelSource
    tokenizer: Tokenizer
    mesh: Mesh
    train: list[Prompt]
    held_out: list[Prompt]
    reward: Reward
    plugins: dict[str, Callable[..., Any]]  # By config key.
    hashes: dict[str, str]  # Of the data and of the user's files.

    @property
    def execution(self) -> Execution:
        options = self.config.model
        return Execution(self.mesh, options.kernels, options.remat, options.unroll)

    def try_reward(self) -> tuple[str, Score]:
        """The first task's own answer, and its score."""
        size, steps = self.config.rollout.group_size, self.config.steps
        return try_reward(self.reward, self.train[0].task, self.tokenizer, size, steps)


def prepare(config: Config, model: ModelSource | None = None, date: str | None = None) -> Setup:
    """A run that goes on brings its own `model`, and the `date` that its chat template first saw."""
    if not config.stages:
        raise UserError("steps, sft.steps and draft.steps are all 0; give one of them some")
    if config.data.train is None:
        raise UserError("data.train is not set; pass --config.data.train=FILE")
    mesh = make_mesh(config.mesh)
    if mesh.size < jax.device_count():
        say(f"Using {mesh.size} of the {jax.device_count()} devices; --config.mesh.fsdp=-1 takes them all.")
    plugins = load_plugins(config)
    reward = load_reward(config.reward)
    tasks = _load_tasks(config, reward)

    model = model or _open_model(config)
    check_fits(model.card.config, config.model.precision, mesh)
    tokenizer = model.card.tokenizer
    if tokenizer is None:
        raise UserError(f"{config.model.source} has no tokenizer.json, which training on text needs")
    if date is not None:
        tokenizer.date = datetime.date.fromisoformat(date)
    prompts = {key: _encode(config, key, rows, model.card) for key, rows in tasks.items()}

    files = {*reward.files, *filter(None, map(plugin_file, plugin_specs(config).values()))}
    hashes = {key: fingerprint(rows) for key, rows in tasks.items()}
    for file in sorted(files):
        name = file.name if file.name not in hashes else f"{file.parent.name}/{file.name}"
        hashes[name] = hashlib.sha256(file.read_bytes()).hexdigest()
    held_out = prompts.get("data.eval", [])[: config.eval.limit]
    return Setup(config, model, tokenizer, mesh, prompts["data.train"], held_out, reward, plugins, hashes)


def _load_tasks(config: Config, reward: Reward) -> dict[str, list[Task]]:
    data, tasks = config.data, {}
    for key, source, split in (("data.train", data.train, "train"), ("data.eval", data.eval, "test")):
        if source is not None:
            tasks[key] = load_tasks(
                source,
                columns=data.columns,
                system_prompt=data.system_prompt,
                prompt_format=data.prompt_format,
                split=split,
            )
            if config.steps or key == "data.eval":
                reward.check(tasks[key])
    if config.sft.steps and (bare := next((t for t in tasks["data.train"] if t.answer is None), None)):
        raise UserError(
            f"{bare.origin} has no answer for SFT to learn; name its column in data.columns.answer"
        )
    return tasks


def _open_model(config: Config) -> ModelSource:
    options = config.model
    if options.source is not None:
        if options.architecture is not None:
            raise UserError("model.source and model.architecture are both set; set one of them to None")
        return open_model(options.source)
    if options.architecture is None or not options.alphabet:
        raise UserError(
            "model.source is not set; pass --config.model.source=MODEL,"
            " or give model.architecture and model.alphabet"
        )
    tokenizer = Tokenizer.characters(options.alphabet)
    if tokenizer.vocab_size > options.architecture.vocab_size:
        raise UserError(
            f"model.alphabet needs a model.architecture.vocab_size of at least {tokenizer.vocab_size}"
        )
    assert tokenizer.eos_id is not None
    return ModelSource(ModelCard(options.architecture, tokenizer, (tokenizer.eos_id,)), seed=config.seed)


def _check_alphabet(config: Config, tasks: list[Task]) -> None:
    """Other characters would all become one token, and different questions the same prompt."""
    for task in tasks:
        turns = [task.prompt] if isinstance(task.prompt, str) else [turn["content"] for turn in task.prompt]
        texts = [*turns, task.answer] if config.sft.steps else turns
        if unknown := set("".join(map(str, texts))) - set(config.model.alphabet):
            raise UserError(f"{task.origin} has the character {min(unknown)!r}; add it to model.alphabet")


def _encode(config: Config, key: str, tasks: list[Task], card: ModelCard) -> list[Prompt]:
    assert card.tokenizer is not None
    if config.model.source is None:
        _check_alphabet(config, tasks)
    limit, new = config.rollout.max_prompt_tokens, config.rollout.max_new_tokens
    remedy = "raise rollout.max_prompt_tokens, or leave such rows out with data.overlong=drop"
    prompts = encode_tasks(tasks, card.tokenizer, limit, remedy if config.data.overlong == "error" else None)
    if not prompts:
        raise UserError(f"every prompt of {key} is over {limit} tokens; raise rollout.max_prompt_tokens")
    if len(prompts) < len(tasks):
        say(
            f"{key}: left out {len(tasks) - len(prompts)} of {len(tasks)} rows,"
            f" whose prompts are over {limit} tokens"
        )
    longest = max(prompts, key=lambda prompt: len(prompt.tokens))
    needed = len(longest.tokens) + new
    if needed > card.config.max_positions:
        raise UserError(
            f"{longest.task.origin}: {len(longest.tokens)} prompt tokens and rollout.max_new_tokens={new}"
            f" exceed the model's {card.config.max_positions} positions; lower it"
        )
    if key == "data.train" and (config.micro_batch.tokens or needed) < needed:
        raise UserError(f"micro_batch.tokens is too small for {longest.task.origin}; raise it to {needed}")
    return prompts
