"""Turns a config into everything that a run needs but its weights, refusing what cannot work.

All of this comes before anything is compiled, or written to the workdir.
"""

import contextlib
import dataclasses
import datetime
import functools
import hashlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import jax
import numpy as np
from etils import epath
from jax.sharding import Mesh

from mimo_jax.checkpoint.sources import ModelSource
from mimo_jax.data.corpus import Corpus
from mimo_jax.data.documents import read_transcripts
from mimo_jax.data.fingerprints import released_fingerprint
from mimo_jax.data.prompts import Prompt
from mimo_jax.data.tasks import fingerprint
from mimo_jax.data.tokenizer import Tokenizer
from mimo_jax.envs import Score
from mimo_jax.errors import UserError, about
from mimo_jax.mesh import sampler_mesh
from mimo_jax.model.drafter import DrafterConfig
from mimo_jax.model.parameters import Precision, check_fits
from mimo_jax.plugins import plugin_file
from mimo_jax.progress import say
from mimo_jax.rl.media import Inset, Media
from mimo_jax.rl.types import Task
from mimo_jax.rollout.rewards import try_reward
from mimo_jax.rollout.sources import Source
from mimo_jax.sampling.loading import precision_of
from mimo_jax.shapes import ceil_div
from mimo_jax.training import model_data, models
from mimo_jax.training.config import Config
from mimo_jax.training.config_plugins import load_plugins, plugin_specs
from mimo_jax.training.demonstrations import Demonstration
from mimo_jax.training.task_sources import about_source, open_sources, source_key

_COUNTED_ROWS = 4096  # For a drafter's vocabulary.


@dataclasses.dataclass(frozen=True)
class Setup:
    config: Config
    model: ModelSource
    tokenizer: Tokenizer
    mesh: Mesh
    sources: dict[str, Source]
    plugins: dict[str, Callable[..., Any]]  # By config key.
    teachers: Mapping[str, ModelSource]  # By the names that the config gives them.
    started_from: str | None = None  # Under `then`: the identity of the run whose model it takes.
    # These five are by source, for those that have any. The last is filled once teachers have played.
    train: dict[str, list[Prompt]] = dataclasses.field(default_factory=dict)
    held_out: dict[str, list[Prompt]] = dataclasses.field(default_factory=dict)
    transcripts: dict[str, list[Demonstration]] = dataclasses.field(default_factory=dict)
    held_out_transcripts: dict[str, list[Demonstration]] = dataclasses.field(default_factory=dict)
    taught: dict[str, list[Demonstration]] = dataclasses.field(default_factory=dict)
    corpora: dict[str, list[Corpus]] = dataclasses.field(default_factory=dict)  # By stage.
    sounds: list[Media] = dataclasses.field(default_factory=list)  # For the audio tokenizer.
    hashes: dict[str, str] = dataclasses.field(default_factory=dict)  # Of the data and of the user's files.
    _raw_transcripts: dict[str, set[bool]] = dataclasses.field(default_factory=dict)  # By source.
    _released_hashes: dict[str, Callable[[], str | None]] = dataclasses.field(default_factory=dict)

    def keep_hashes(self, stored: Mapping[str, str]) -> None:
        """Takes over the hashes of a run that had the same rows, but whose release read less of them.

        The run then passes the check of its data, and keeps its place in them.
        """
        for name, released in self._released_hashes.items():
            if stored.get(name, self.hashes[name]) != self.hashes[name] and stored[name] == released():
                say(f"{name} is unchanged, but more of each row is read than when this run began.")
                self.hashes[name] = stored[name]

    @property
    def checks(self) -> dict[str, str | None]:
        """By source, the score of its reward that decides a pass."""
        return {name: source.reward.deciding for name, source in self.sources.items()}

    @property
    def trained_formats(self) -> dict[str, str]:
        """By source, "text" or "chat", if all that it trains on is of one kind."""
        kinds = {name: set[bool]() for name in self.sources}
        for name, prompts in self.train.items():
            kinds[name] |= {isinstance(prompt.task.prompt, str) for prompt in prompts}
        for name, raw in self._raw_transcripts.items():
            kinds[name] = kinds[name] or raw
        return {name: "text" if True in raw else "chat" for name, raw in kinds.items() if len(raw) == 1}

    def source_hashes(self, name: str) -> list[str]:
        keys = (source_key(self.config, name, f"data.{field}") for field in ("train", "transcripts"))
        return [self.hashes[key] for key in keys if key in self.hashes]

    def teachers_in(self, stage: str) -> dict[str, ModelSource]:
        """Those that score the stage's rollouts, to send to the workers."""
        return {name: each.for_weights() for name, each in self.teachers.items() if stage == "mopd"}

    def close(self) -> None:
        with contextlib.ExitStack() as stack:
            for source in self.sources.values():
                stack.callback(source.close)

    def try_reward(self, name: str) -> tuple[str, Score]:
        """A source's first task's own answer, and its score."""
        source, task = self.sources[name], self.train[name][0].task
        with about_source(self.config, name):
            if source.agents:
                answer, verdict = source.agents.try_task(task)
                return answer, Score(verdict.reward, dict(verdict.scores)) if verdict else Score(None, {})
            size, steps = self.config.rollout.group_size, max(self.config.steps, 1)
            return try_reward(source.reward, task, self.tokenizer, size, steps)

    @property
    def prompts(self) -> list[Prompt]:
        """To train on, of all sources."""
        return [prompt for prompts in self.train.values() for prompt in prompts]

    @property
    def drafter(self) -> DrafterConfig | None:
        """The one that RL has."""
        return models.last_drafter(self.config, self.model.card.config, self.model.drafter)

    def draft_tokens(self) -> np.ndarray | None:
        """A new drafter's vocabulary: the stop tokens, then the most frequent in the tasks.

        Ties go to the lowest ids, which in a BPE vocabulary are the more common tokens.
        """
        if (drafter := self.config.new_drafter) is None or drafter.vocabulary is None:
            return None
        counts, prompts = np.zeros(self.model.card.config.vocab_size), self.prompts
        for prompt in prompts[:: ceil_div(len(prompts), _COUNTED_ROWS) or 1]:
            said = prompt.task.target[-1]["content"] if prompt.task.target else prompt.task.answer
            answer = [] if said is None else self.tokenizer.encode(str(said))
            np.add.at(counts, [*prompt.tokens, *answer], 1)
        for own in self.transcripts.values():
            for shown in own[:: ceil_div(len(own), _COUNTED_ROWS)]:
                np.add.at(counts, shown.contexts[-1].tokens, 1)
        counts[list(self.model.card.stop_tokens)] = np.inf
        return np.sort(np.argsort(-counts, kind="stable")[: drafter.vocabulary])


def prepare(
    config: Config,
    model: ModelSource | None = None,
    date: str | None = None,
    first_workdir: epath.Path | None = None,
) -> Setup:
    """A run that goes on brings its own `model`, and the `date` that its chat template first saw.

    A run under `then` has the `first_workdir` of its recipe.
    """
    mesh = _trainer_mesh(config)
    rollout_mesh = sampler_mesh(config.rollout.mesh, mesh, config.rollout.devices)
    plugins = load_plugins(config)
    sources, tasks = open_sources(config)

    studied = [(sources[name], tasks[name].get("data.train", [])) for name in sources]
    model = model or models.open_policy(config, studied, first_workdir)
    tokenizer = model.card.tokenizer
    if tokenizer is None:
        named = config.model.source or config.model.tokenizer
        raise UserError(f"{named} has no tokenizer.json, which training on text needs")
    if date is not None:
        tokenizer.date = datetime.date.fromisoformat(date)
    teachers = models.open_teachers(config, model.card, first_workdir)
    _check_meshes(model, config.model.precision, mesh, rollout_mesh)
    for name, teacher in teachers.items():
        with about(f"the teacher {name}"):
            _check_meshes(teacher, precision_of(teacher, config.model.dtype), mesh, rollout_mesh)

    started_from = models.followed_run(config, first_workdir)
    setup = Setup(config, model, tokenizer, mesh, sources, plugins, teachers, started_from)
    models.check_drafter(config, model.card.config, setup.drafter)
    setup.hashes.update({f"teacher {name}": models.identity(each) for name, each in teachers.items()})
    for name, source in sources.items():
        _add_tasks(setup, source, tasks[name])
        _add_transcripts(setup, source)
        if config.mopd.steps:
            _check_teacher(setup, source)
    for stage in config.text_stages:
        setup.corpora[stage] = model_data.open_corpora(config, stage, model.card)
        setup.hashes[f"{stage}.text"] = _joint_digest(setup.corpora[stage])
    if config.audio_tokenizer.steps:
        setup.sounds.extend(model_data.open_sounds(config, model.card))
        setup.hashes["audio_tokenizer.sounds"] = _joint_digest(setup.sounds)
    _add_code_hashes(setup)
    return setup


def _trainer_mesh(config: Config) -> Mesh:
    mesh = config.trainer_mesh()
    if (used := mesh.size + config.rollout.devices) < jax.device_count():
        if jax.process_count() > 1:
            raise UserError(
                f"mesh has {mesh.size} of the {jax.device_count()} devices, and several processes need all of"
                " them; --config.mesh.fsdp=-1 takes those that the other axes leave"
            )
        say(f"Using {used} of the {jax.device_count()} devices; --config.mesh.fsdp=-1 takes them all.")
    return mesh


def _check_meshes(model: ModelSource, precision: Precision, mesh: Mesh, rollout_mesh: Mesh) -> None:
    check_fits(model.card.config, precision, mesh)
    check_fits(model.card.config, precision, rollout_mesh, key="rollout.mesh")


def _add_tasks(setup: Setup, source: Source, tasks: dict[str, list[Task]]) -> None:
    config, name = setup.config, source.name
    for key, rows in tasks.items():
        with about_source(config, name):
            prompts = model_data.prompts_of(config, source, key, rows, setup.model.card)
        if key == "data.train":
            setup.train[name] = prompts
        else:
            setup.held_out[name] = prompts[: config.eval.limit]
        key, options = source_key(config, name, key), source.config.data.row_options
        setup.hashes[key] = fingerprint(rows)
        setup._released_hashes[key] = functools.partial(released_fingerprint, rows, options)


def _add_transcripts(setup: Setup, source: Source) -> None:
    config, data, name = setup.config, source.config.data, source.name

    def read(key: str, file: str, split: str) -> list[Demonstration]:
        with about_source(config, name):
            transcripts = list(read_transcripts(file, split, data.row_options))
            shown = model_data.demonstrations_of(config, source, transcripts, setup.model.card, file)
        rows = (
            Task(t.messages, (t.learnt, t.raw), {"tools": t.tools, **t.template_kwargs}, "")
            for t in transcripts
        )
        if key == "data.transcripts":
            setup._raw_transcripts[name] = {transcript.raw for transcript in transcripts}
        setup.hashes[source_key(config, name, key)] = fingerprint(rows)
        return shown

    gives_prefixes = config.mopd.steps and source.config.teacher.prefixes == "sft"
    if data.transcripts is not None and (config.learns_answers or gives_prefixes):
        setup.transcripts[name] = read("data.transcripts", data.transcripts, "train")
    if data.eval_transcripts is not None and (config.sft.steps or config.distill.steps):
        setup.held_out_transcripts[name] = read("data.eval_transcripts", data.eval_transcripts, "test")


def _check_teacher(setup: Setup, source: Source) -> None:
    """Refuses, before the first step, what a source's teacher could not score in MOPD2."""
    config, card, options = setup.config, setup.model.card, source.config.teacher
    if options.model:
        media = (inset.item.media for inset in _insets(setup, source.name))
        models.check_teachers_media(options.model, setup.teachers[options.model].card, card, media)
    if options.prefixes != "none":
        longest = config.rollout.max_prompt_tokens
        model_data.check_room(config, card, "rollout.max_prompt_tokens", longest, packed=True)


def _insets(setup: Setup, source: str) -> Iterator[Inset]:
    for prompt in (*setup.train.get(source, ()), *setup.held_out.get(source, ())):
        yield from prompt.media
    for shown in setup.transcripts.get(source, ()):
        yield from (inset for context in shown.contexts for inset in context.media)


def _joint_digest(parts: Iterable[Corpus | Media]) -> str:
    return hashlib.sha256("".join(part.digest for part in parts).encode()).hexdigest()


def _add_code_hashes(setup: Setup) -> None:
    """Those of the user's Python files."""
    files = {*filter(None, map(plugin_file, plugin_specs(setup.config).values()))}
    for source in setup.sources.values():
        files |= {*source.reward.files, *filter(None, map(plugin_file, source.specs))}
    for file in sorted(files):
        name = file.name if file.name not in setup.hashes else f"{file.parent.name}/{file.name}"
        setup.hashes[name] = hashlib.sha256(file.read_bytes()).hexdigest()
