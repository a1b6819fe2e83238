"""Turns a config into everything that a run needs but its weights, refusing what cannot work.

All of this comes before anything is compiled, or written to the workdir.
"""

import contextlib
import dataclasses
import datetime
import functools
import hashlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import numpy as np
from etils import epath
from jax.sharding import Mesh

from mimo_jax.checkpoint.sources import ModelSource
from mimo_jax.config.root import Config
from mimo_jax.data.corpus import text_of
from mimo_jax.data.documents import read_transcripts
from mimo_jax.data.fingerprints import released_fingerprint
from mimo_jax.data.held_rows import without_rows
from mimo_jax.data.overlap import Hashes, Overlap, chat_hashes, overlaps, task_hashes
from mimo_jax.data.prompts import Prompt
from mimo_jax.data.readers import name_of
from mimo_jax.data.tasks import fingerprint
from mimo_jax.envs import Score
from mimo_jax.errors import UserError, about
from mimo_jax.mesh import sampler_mesh
from mimo_jax.model.parameters import Precision, check_fits
from mimo_jax.plugins import plugin_file
from mimo_jax.progress import say
from mimo_jax.rl.media import Inset
from mimo_jax.rl.types import Task
from mimo_jax.rollout.rewards import try_reward
from mimo_jax.rollout.sources import Source
from mimo_jax.sizes import ceil_div
from mimo_jax.stages.base import Need, Stage
from mimo_jax.stages.demonstrations import Demonstration, demonstrations
from mimo_jax.stages.inputs import HeldOutSet, RunInputs
from mimo_jax.training import models
from mimo_jax.training.config_plugins import load_plugins, plugin_specs
from mimo_jax.training.prompts import check_room, prompts_of
from mimo_jax.training.task_sources import open_sources
from mimo_jax.training.vocabulary import check_alphabet

_COUNTED_ROWS = 4096  # For a drafter's vocabulary.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Setup(RunInputs):
    """Adds what only the trainer reads to the stages' inputs."""

    config: Config
    mesh: Mesh
    teachers: Mapping[str, ModelSource]  # By the names that the config gives them.
    started_from: str | None = None  # Under `then`: the identity of the run whose model it takes.
    overlaps: dict[str, Overlap] = dataclasses.field(default_factory=dict)  # By the held-out set's key.
    # By source: for its training prompts, or else its transcripts, whether they are raw text.
    _raw: dict[str, set[bool]] = dataclasses.field(default_factory=dict)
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
        return {name: "text" if True in raw else "chat" for name, raw in self._raw.items() if len(raw) == 1}

    def teachers_in(self, stage: Stage[Any]) -> dict[str, ModelSource]:
        """The teachers that score the stage's rollouts, in a form that can be sent to the workers."""
        scoring = stage.references().values()
        return {name: each.for_weights() for name, each in self.teachers.items() if name in scoring}

    def close(self) -> None:
        with contextlib.ExitStack() as stack:
            for source in self.sources.values():
                stack.callback(source.close)

    def try_reward(self, name: str) -> tuple[str, Score]:
        """Tries the reward on the reference answer of the source's first task. Returns both."""
        source, task = self.sources[name], self.train[name][0].task
        with self.config.about_source(name):
            if source.agents:
                answer, verdict = source.agents.try_task(task)
                return answer, Score(verdict.reward, dict(verdict.scores)) if verdict else Score(None, {})
            size, steps = self.config.rollout.group_size, max(self.config.steps, 1)
            return try_reward(source.reward, task, self.tokenizer, size, steps)

    def draft_tokens(self) -> np.ndarray | None:
        """A new drafter's vocabulary: the stop tokens, then the most frequent in the tasks.

        Ties go to the lowest ids, which in a BPE vocabulary are the more common tokens.
        """
        drafter = next(filter(None, (stage.new_drafter for stage in self.config.stages.values())), None)
        if drafter is None or drafter.vocabulary is None:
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
    """A resumed run passes its checkpoint's `model`, and the `date` that its chat template first saw.

    A run under `then` has the `first_workdir` of its recipe.
    """
    mesh = _trainer_mesh(config)
    config = config.changed("model", dtype=config.model.dtype_on(mesh))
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
            _check_meshes(teacher, teacher.precision(config.model.dtype), mesh, rollout_mesh)

    setup = Setup(
        config=config,
        model=model,
        tokenizer=tokenizer,
        sources=sources,
        plugins=plugins,
        drafter=config.last_drafter(model.card.config, model.drafter),
        positions=config.backbone_in(None, model.card.config).max_positions,
        mesh=mesh,
        teachers=teachers,
        started_from=models.followed_run(config, first_workdir),
    )
    models.check_drafter(config, model.card.config, setup.drafter)
    setup.hashes.update({f"teacher {name}": models.identity(each) for name, each in teachers.items()})
    chats: dict[str, list[Hashes]] = {}
    for name, source in sources.items():
        _add_tasks(setup, source, tasks[name])
        chats |= _add_transcripts(setup, source)
        if Need.TEACHER_SCORES in config.needs(source.config):
            _check_teacher(setup, source)
    for stage in config.stages.values():
        stage.open_data(setup)
    _add_code_hashes(setup)
    _add_overlaps(setup, chats)
    return dataclasses.replace(setup, config=without_rows(config))  # It is sent to every host.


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
    sets = {(each := HeldOutSet(name, own)).key: each for own in source.config.data.held_out}
    for key, rows in tasks.items():
        with config.about_source(name):
            prompts = prompts_of(setup, source, key, config.needs(source.config), rows)
        if key == "data.train":
            setup.train[name] = prompts
            setup._raw[name] = {isinstance(prompt.task.prompt, str) for prompt in prompts}
        else:
            setup.held_out[sets[key]] = prompts[: config.eval.limit]
        key, options = config.source_key(name, key), source.config.data.row_options
        setup.hashes[key] = fingerprint(rows)
        setup._released_hashes[key] = functools.partial(released_fingerprint, rows, options)


def _add_transcripts(setup: Setup, source: Source) -> dict[str, list[Hashes]]:
    """Returns their prompts, by config key."""
    config, name, chats = setup.config, source.name, {}
    data = config.mixture[name].data
    needs, drops = config.needs(source.config), data.overlong == "drop"

    def read(key: str, file: str, split: str) -> list[Demonstration]:
        with config.about_source(name):
            transcripts = list(read_transcripts(file, split, data.row_options))
            check_alphabet(config.model, ((each.origin, text_of(each)) for each in transcripts))
            shown = demonstrations(transcripts, setup.model.card, setup.longest_context, drops, name_of(file))
        rows = (
            Task(t.messages, (t.learnt, t.raw), {"tools": t.tools, **t.template_kwargs}, "")
            for t in transcripts
        )
        if key == "data.transcripts":
            setup._raw.setdefault(name, {transcript.raw for transcript in transcripts})
        setup.hashes[config.source_key(name, key)] = fingerprint(rows)
        chats[config.source_key(name, key)] = [chat_hashes(t.messages, t.origin) for t in transcripts]
        return shown

    if data.transcripts is not None and needs & (Need.ANSWERS | Need.PREFIXES):
        setup.transcripts[name] = read("data.transcripts", data.transcripts, "train")
    if data.eval_transcripts is not None and Need.EVAL_TRANSCRIPTS in needs:
        setup.held_out_transcripts[name] = read("data.eval_transcripts", data.eval_transcripts, "test")
    return chats


def _add_overlaps(setup: Setup, chats: dict[str, list[Hashes]]) -> None:
    """Compares each held-out set with all sources' training data, since one model learns them all."""

    def hashed(source: str, prompts: list[Prompt]) -> Iterator[Hashes]:
        own = setup.sources[source].config
        return (task_hashes(prompt.task, own.data.prompt_template, own.has_agents) for prompt in prompts)

    key_of = setup.config.source_key
    held_out = {key_of(x.source, x.key): [*hashed(x.source, own)] for x, own in setup.held_out.items()}
    held_out |= {key: own for key, own in chats.items() if key.endswith("eval_transcripts")}
    rows = {
        key_of(name, "data.train"): hashed(name, own)
        for name, own in setup.train.items()
        # Transcripts take the place of the rows in SFT.
        if name not in setup.transcripts or Need.TASKS in setup.config.needs(setup.sources[name].config)
    }
    transcripts = {key: own for key, own in chats.items() if key not in held_out}
    setup.overlaps.update(overlaps(held_out, {**rows, **transcripts}))
    for key, overlap in setup.overlaps.items():
        say(f"{key}: {overlap}")


def _check_teacher(setup: Setup, source: Source) -> None:
    """Refuses, before the first step, what a source's teacher could not score in MOPD2."""
    config, card, options = setup.config, setup.model.card, source.config.teacher
    if options.model:
        media = (inset.item.media for inset in _insets(setup, source.name))
        models.check_teachers_media(options.model, setup.teachers[options.model].card, card, media)
    if options.prefixes != "none":
        longest = config.rollout.max_prompt_tokens
        check_room(setup, "rollout.max_prompt_tokens", longest, packed=True)


def _insets(setup: Setup, source: str) -> Iterator[Inset]:
    held_out = (x for each, own in setup.held_out.items() if each.source == source for x in own)
    for prompt in (*setup.train.get(source, ()), *held_out):
        yield from prompt.media
    for shown in setup.transcripts.get(source, ()):
        yield from (inset for context in shown.contexts for inset in context.media)


def _add_code_hashes(setup: Setup) -> None:
    """Hashes the user's Python files, so that resuming notices an edit."""
    files = {*filter(None, map(plugin_file, plugin_specs(setup.config).values()))}
    for source in setup.sources.values():
        files |= {*source.reward.files, *filter(None, map(plugin_file, source.specs))}
    for file in sorted(files):
        name = file.name if file.name not in setup.hashes else f"{file.parent.name}/{file.name}"
        setup.hashes[name] = hashlib.sha256(file.read_bytes()).hexdigest()
