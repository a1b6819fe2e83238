"""The transcripts that a teacher writes, for distillation and for its prefixes (report, sections 7 and 5.6).

`transcripts/SOURCE/` in the workdir has a file for each `_CHUNK` tasks, so a restart loses less than one.
"""

import contextlib
import dataclasses
import functools
import json
from collections.abc import Iterator

from etils import epath

from mimo_jax import progress, storage
from mimo_jax.agents.chat import assistant_message
from mimo_jax.checkpoint import store
from mimo_jax.checkpoint.sources import ModelSource
from mimo_jax.cluster import preemption
from mimo_jax.cluster.roles import Leader
from mimo_jax.config.root import Config
from mimo_jax.data.chat_format import ChatFormat, Conversation
from mimo_jax.data.documents import read_transcripts
from mimo_jax.data.prompts import Prompt, encode_tasks
from mimo_jax.data.replies import THINK
from mimo_jax.data.template_traits import traits_of
from mimo_jax.data.tokenizer import Tokenizer
from mimo_jax.data.transcripts import Transcript, raw_transcript
from mimo_jax.errors import UserError
from mimo_jax.loaded.devices import DeviceModel
from mimo_jax.loaded.model import LoadedModel
from mimo_jax.loaded.stored import stored_weights
from mimo_jax.rl.types import Message, Sample, Sequence, Task
from mimo_jax.rollout.host import Lot
from mimo_jax.rollout.sampler import GroupSampler
from mimo_jax.stages.base import Need
from mimo_jax.stages.demonstrations import Demonstration, demonstrations
from mimo_jax.stages.feed import Lengths, Purpose
from mimo_jax.stages.mopd import Mopd
from mimo_jax.training.programs import Programs
from mimo_jax.training.setup import Setup
from mimo_jax.training.workdir import TRANSCRIPTS

_CHUNK = 256


def sources_to_transcribe(setup: Setup, start: store.Checkpoint | None) -> list[str]:
    """The sources whose teacher's transcripts a stage from `start` on needs."""
    config, first = setup.config, start.stage if start else None
    return [name for name, x in config.mixture.items() if Need.TEACHER_TRANSCRIPTS in config.needs(x, first)]


def transcribe(leader: Leader, setup: Setup, workdir: epath.Path, name: str) -> list[Demonstration]:
    """The source's transcripts, in the student's tokens. Its teacher first writes those that are missing."""
    config, options, folder = setup.config, setup.sources[name].config.teacher, workdir / TRANSCRIPTS / name
    assert options.model is not None
    tasks = [prompt.task for prompt in setup.train[name][: options.tasks]]
    teacher = setup.teachers[options.model].card.tokenizer
    assert teacher is not None
    lines_of = functools.partial(_lines, keep=options.keep, teacher=teacher, student=setup.tokenizer)
    chunks = {f"{start // _CHUNK:06d}.jsonl": start for start in range(0, len(tasks), _CHUNK)}
    storage.remove_partial_files(folder)
    written = set(storage.list_names(folder))
    if missing := {file: start for file, start in chunks.items() if file not in written}:
        with _teacher(leader, setup, name, tasks) as (sampler, prompts):
            seed, done = Purpose.TEACHER.seed(config.seed, name), len(chunks) - len(missing)
            with progress.bar(f"{options.model} writes transcripts", len(chunks), done) as advance:
                for file, start in missing.items():
                    own = [(at, prompts[at]) for at in range(start, start + _CHUNK) if at in prompts]
                    lot = Lot(name, own, options.rollouts, config.rollout.sampling, seed, "transcripts")
                    samples = sampler.pool.whole(sampler([lot])) if own else []
                    lines = [line for sample in samples for line in lines_of(sample)]
                    storage.write_whole(folder / file, "".join(lines))
                    advance(f"kept {len(lines)}")
    if not (transcripts := list(read_transcripts(str(folder), "train"))):
        with storage.explained("remove", folder):
            (folder if len(storage.list_names(folder.parent)) > 1 else folder.parent).rmtree()
        passed = " and passed; set teacher.keep=all, or" if options.keep == "passed" else ";"
        raise UserError(
            f"none of the teacher {options.model}'s rollouts ended by itself{passed} raise teacher.rollouts"
            " or rollout.max_new_tokens"
        )
    progress.say(f"{folder}: {len(transcripts)} transcripts from {len(tasks) * options.rollouts} rollouts")
    return demonstrations(transcripts, setup.model.card, setup.longest_context, True, str(folder))


@contextlib.contextmanager
def _teacher(
    leader: Leader, setup: Setup, name: str, tasks: list[Task]
) -> Iterator[tuple[GroupSampler, dict[int, Prompt]]]:
    """Loads the teacher on the run's mesh. Yields its sampler, and the prompts that fit, by task index."""
    config, options = setup.config, setup.sources[name].config.teacher
    assert options.model is not None
    teacher, rollout = setup.teachers[options.model], config.rollout
    tokenizer = teacher.card.tokenizer
    assert tokenizer is not None
    fitting = encode_tasks(tasks, tokenizer, rollout.max_prompt_tokens, None)
    places = {id(task): at for at, task in enumerate(tasks)}
    own = config.changed(Mopd.name, prompts=_CHUNK, rollouts=options.rollouts, outcome_weight=0.0)
    lengths = Mopd(own).lengths_at_limits()
    if not setup.sources[name].agents:
        lengths = lengths._replace(prompt=max((len(prompt.tokens) for prompt in fitting), default=1))
    devices = leader.create(_on_devices, own, teacher.for_weights(), lengths)
    model = LoadedModel(
        teacher.card, devices, tune=rollout.tune_draft_block, before_sampling=preemption.check
    )
    model.refresh(version=0)
    with contextlib.closing(GroupSampler(model.engine, tokenizer, setup.sources, config.pool)) as sampler:
        yield sampler, {places[id(prompt.task)]: prompt for prompt in fitting}
    devices.release()


def _on_devices(config: Config, teacher: ModelSource, lengths: Lengths) -> DeviceModel:
    """Every process calls it. The teacher samples as MOPD2's policy would, but keeps its own rounding."""
    teacher, card = teacher.on_this_host(), teacher.card
    config = dataclasses.replace(config, model=config.model.rounded_as(teacher.precision(config.model.dtype)))
    mesh = config.trainer_mesh()
    programs = Programs(config, card.config, card.stop_tokens, teacher.drafter, mesh, Mopd.name, lengths)
    precisions = programs.precision("backbone"), programs.precision("drafter")
    return programs.sampling_model(stored_weights(teacher, programs.execution, *precisions))


def _lines(sample: Sample, keep: str, teacher: Tokenizer, student: Tokenizer) -> list[str]:
    """A JSON line for each distinct rollout that ended by itself and that `teacher.keep` asks for."""
    rows = {}
    for rollout in sample.sequences:
        if (rollout.passed or keep == "all") and not (rollout.failure or rollout.clipped):
            for transcript in _transcripts(sample.task, rollout, teacher, student):
                row = transcript.row()
                rows[json.dumps(row)] = row | {"reward": rollout.reward, "origin": sample.task.origin}
    return [json.dumps(row) + "\n" for row in rows.values()]


def _transcripts(
    task: Task, rollout: Sequence, teacher: Tokenizer, student: Tokenizer
) -> Iterator[Transcript]:
    for context in rollout.contexts:
        if context.messages:
            turns = [at for at, message in enumerate(context.messages) if message["role"] == "assistant"]
            messages, own, tools = context.messages, tuple(turns[-len(context.generated) :]), context.tools
        elif isinstance(task.prompt, str):
            yield raw_transcript(task.prompt, _going_on(rollout, teacher), task.origin)
            continue
        else:
            reply = _reply(task, rollout, teacher, student)
            messages, own, tools = (*task.prompt, reply), (len(task.prompt),), task.tools
        yield Transcript(messages, own, task.origin, tools, template_kwargs=task.template_kwargs)


def _going_on(rollout: Sequence, teacher: Tokenizer) -> str:
    """The rollout's text as a continuation: with the leading space that some decoders drop."""
    spelt = teacher.spell(rollout.contexts[0].segments[-1].tokens)
    return " " + rollout.text if spelt.startswith(" " + rollout.text) else rollout.text


def _reply(task: Task, rollout: Sequence, teacher: Tokenizer, student: Tokenizer) -> Message:
    """Parses the reply's reasoning and calls, so that the student's template can write them its own way."""
    conversation, text = Conversation.of(task), rollout.text
    prompt = ChatFormat(teacher, reads_calls=False).prompt(conversation)
    inline = dataclasses.replace(
        prompt, markup=dataclasses.replace(prompt.markup, reasons=False), thinking=False
    )
    if conversation.continues:  # Any reasoning was begun in the content.
        prompt, text = inline, _going_on(rollout, teacher)
    elif not traits_of(student).markup.reasons:  # It would drop reasoning that did not stand in the content.
        prompt, text = inline, (THINK + prompt.markup.after_think) * prompt.thinking + text
    reply = prompt.parser().feed(text, final=True)
    return assistant_message(reply.content, reply.calls, reply.reasoning)
