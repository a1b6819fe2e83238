"""Opens the models that a config names, and refuses those that cannot play their part."""

import dataclasses
import hashlib
from collections.abc import Iterable, Mapping, Sequence

from etils import epath

from mimo_jax import storage
from mimo_jax.checkpoint.huggingface import ModelCard, encoder_names, tensor_names
from mimo_jax.checkpoint.sources import ModelSource, open_model
from mimo_jax.config.root import FIRST_RUN, Config
from mimo_jax.config.run_references import reference
from mimo_jax.data.media.items import Encoders, items_of
from mimo_jax.errors import UserError, about
from mimo_jax.model.config import ModelConfig
from mimo_jax.model.drafter import DrafterConfig
from mimo_jax.progress import say
from mimo_jax.rl.media import Media
from mimo_jax.rl.types import Task
from mimo_jax.rollout.sources import Source
from mimo_jax.stages.base import Need
from mimo_jax.training.vocabulary import new_tokenizer

LATER_RUNS = "then"  # The folder, in the first run's workdir.
_SAMPLED_BYTES = 1 << 22


def _open(source: str, first_workdir: epath.Path | None, weights: bool = True) -> ModelSource:
    """`run:NAME[@…]` is an earlier run of the same recipe."""
    if not (named := reference(source)):
        return open_model(source, weights)
    if first_workdir is None:
        raise UserError(
            f"{source} names an earlier run, which only a run under `then` has; to go on with DIR/then/NAME,"
            " give --workdir=DIR, and set its keys as --config.then.NAME.KEY"
        )
    folder = first_workdir if named[1] == FIRST_RUN else first_workdir / LATER_RUNS / named[1]
    return open_model(f"{folder}{named[2] or ''}")


def open_policy(
    config: Config, sources: Sequence[tuple[Source, Sequence[Task]]], first_workdir: epath.Path | None
) -> ModelSource:
    options = config.model
    if options.source is not None:
        model = _open(options.source, first_workdir)
        if options.architecture is not None:
            check_shapes(options.source, model.card.config, options.architecture)
        if model.released_in_mxfp4 and not options.mxfp4:
            say(
                "This model's experts came in MXFP4. Set model.mxfp4=true to train them so;"
                " otherwise an export in its layout rounds small updates away."
            )
        return model
    if options.architecture is None or not (options.alphabet or options.tokenizer or config.texts):
        raise UserError(
            "model.source is not set; pass --config.model.source=MODEL,"
            " or give model.architecture, with model.alphabet, model.tokenizer or pretrain.text"
        )
    if options.tokenizer is None:
        tokenizer = new_tokenizer(config, sources)
        card = ModelCard(
            options.architecture, tokenizer, () if tokenizer.eos_id is None else (tokenizer.eos_id,)
        )
        key = "model.alphabet with model.merges" if options.merges else "model.alphabet"
    else:
        key = "model.tokenizer"
        lender = _open(options.tokenizer, first_workdir, weights=False).card
        card = ModelCard(options.architecture, lender.tokenizer, lender.stop_tokens)
    if card.tokenizer is not None and card.tokenizer.vocab_size > options.architecture.vocab_size:
        raise UserError(
            f"{key} needs a model.architecture.vocab_size of at least {card.tokenizer.vocab_size}"
        )
    return ModelSource(card, seed=config.seed)


def check_shapes(source: str, found: ModelConfig, planned: ModelConfig) -> None:
    """Refuses a source of another architecture, for which the config's mesh and its plan would not hold.

    The source may lack an encoder, and the architecture may leave one unsaid.
    """

    def shapes(model: ModelConfig, other: ModelConfig) -> dict[str, tuple[int, ...]]:
        model = dataclasses.replace(
            model, vision=other.vision and model.vision, audio=other.audio and model.audio
        )
        parts = (tensor_names.tensors, encoder_names.tensors, encoder_names.tokenizer_tensors)
        return {tensor.name: tensor.stored_shape for part in parts for tensor in part(model)}

    ours, theirs = shapes(planned, found), shapes(found, planned)
    for name in ours | theirs:
        if ours.get(name) != theirs.get(name):
            raise UserError(
                f"{source} is not of model.architecture: its {name} is {theirs.get(name, 'absent')}, not"
                f" {ours.get(name, 'absent')}; to train it anyway, pass --config.model.architecture=None"
            )


def check_drafter(config: Config, model: ModelConfig, drafter: DrafterConfig | None) -> None:
    if drafter is None and config.steps and config.online_draft.batch:
        raise UserError(
            "online_draft.batch goes on training a drafter, and this run has none;"
            " set draft.steps, or set online_draft.batch to 0"
        )
    if drafter is not None and model.recurrent:
        raise UserError(
            "this model's recurrent layers cannot take back rejected drafts, so it has no use for a drafter;"
            " set draft.steps, sft.draft_weight, pretrain.mtp_weight and midtrain.mtp_weight to 0"
        )
    if drafter is not None and (drafter.vocabulary or 0) > model.vocab_size:
        raise UserError(
            f"draft.model.vocabulary={drafter.vocabulary} is over the model's {model.vocab_size} tokens;"
            " lower it, or set it to None"
        )


def open_teachers(
    config: Config, student: ModelCard, first_workdir: epath.Path | None
) -> Mapping[str, ModelSource]:
    """Opens the teachers that some stage needs, under the names that the config gives them."""
    teaching = Need.TEACHER_TRANSCRIPTS | Need.TEACHER_SCORES
    needs = {own.teacher.model: config.needs(own) for own in config.mixture.values() if own.teacher.model}
    names = [name for name in needs if needs[name] & teaching]
    teachers = {name: _open(name, first_workdir) for name in names}
    needed = config.rollout.max_prompt_tokens + config.rollout.max_new_tokens
    for name, teacher in teachers.items():
        if teacher.card.tokenizer is None:
            raise UserError(f"the teacher {name} has no tokenizer.json; copy it from the original model")
        if Need.TEACHER_SCORES in needs[name]:
            _check_same_tokens(name, teacher.card, student)
        if (positions := teacher.card.config.max_positions) < min(needed, student.config.max_positions):
            raise UserError(
                f"the teacher {name} has {positions} positions; lower rollout.max_prompt_tokens and"
                " rollout.max_new_tokens to that sum"
            )
    return teachers


def _check_same_tokens(name: str, teacher: ModelCard, student: ModelCard) -> None:
    assert teacher.tokenizer is not None and student.tokenizer is not None
    remedy = "choose a teacher of the student's family, or learn from its text with distill.steps"
    if difference := student.tokenizer.differs_from(teacher.tokenizer):
        raise UserError(
            f"the teacher {name} has another tokenizer than the student ({difference}), and MOPD2 compares"
            f" their probabilities token by token; {remedy}"
        )
    if (theirs := teacher.config.vocab_size) < (ours := student.config.vocab_size):
        raise UserError(
            f"the teacher {name} scores {theirs} ids, and the student may sample {ours}; {remedy}"
        )


def check_teachers_media(name: str, teacher: ModelCard, student: ModelCard, media: Iterable[Media]) -> None:
    """Refuses a teacher that tokenizes a file differently, since it must score the student's tokens."""
    for each in dict.fromkeys(media):
        with about(f"the teacher {name} cannot score {each.origin}"):
            if items_of(each, Encoders.of(teacher.config)) != items_of(each, Encoders.of(student.config)):
                raise UserError(
                    "it makes other tokens of it than the student; choose one with the same encoders"
                )


def followed_run(config: Config, first_workdir: epath.Path | None) -> str | None:
    """The identity of a `model.source` of `run:NAME[@STAGE]`. A named step cannot move, and may be pruned."""
    named = reference(config.model.source)
    if not named or (named[2] or "")[-1:].isdecimal():
        return None
    return identity(_open(named[0], first_workdir))


def identity(model: ModelSource) -> str:
    """A string that changes when the model does: with a newer checkpoint, commit, or set of files."""
    if model.checkpoint is not None:
        return f"{storage.read_run(model.checkpoint.workdir).get('id', '')}@{model.checkpoint.place}"
    assert model.folder is not None
    if model.hub_id:
        return model.folder.name
    digest = hashlib.sha256()
    with storage.explained("read", model.folder):
        for path in sorted(model.folder.glob("*.safetensors")):
            with path.open("rb") as file:  # Training changes the end of a file too.
                file.seek(max(path.stat().length - _SAMPLED_BYTES, 0))
                digest.update(file.read())
    return digest.hexdigest()
