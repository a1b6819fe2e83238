"""A config's data as its model will see it: prompts, transcripts, corpora and sounds that fit."""

from mimo_jax.checkpoint.huggingface import ModelCard
from mimo_jax.data.corpus import Corpus, open_corpus, text_of
from mimo_jax.data.media.items import mel_frames
from mimo_jax.data.prompts import Prompt, encode_tasks
from mimo_jax.data.sounds import read_sounds
from mimo_jax.data.transcripts import Transcript
from mimo_jax.errors import UserError, about
from mimo_jax.model.config import MEL_FRAMES_PER_CODE
from mimo_jax.progress import say
from mimo_jax.rl.media import Media
from mimo_jax.rl.types import Task
from mimo_jax.rollout.sources import Source
from mimo_jax.training.config import Config
from mimo_jax.training.demonstrations import Demonstration, demonstrations
from mimo_jax.training.task_sources import learns_answers, source_key
from mimo_jax.training.vocabulary import check_alphabet, task_texts


def prompts_of(config: Config, source: Source, key: str, tasks: list[Task], card: ModelCard) -> list[Prompt]:
    """`key` is "data.train" or "data.eval"."""
    assert card.tokenizer is not None
    answer = learns_answers(config, source)
    check_alphabet(config, ((task.origin, "".join(task_texts(task, answer))) for task in tasks))
    limit = config.rollout.max_prompt_tokens
    remedy = "raise rollout.max_prompt_tokens, or leave such rows out with data.overlong=drop"
    drops = source.config.data.overlong == "drop"
    prompts = encode_tasks(tasks, card.tokenizer, limit, None if drops else remedy)
    if not prompts:
        raise UserError(f"every prompt of {key} is over {limit} tokens; raise rollout.max_prompt_tokens")
    if len(prompts) < len(tasks):
        say(
            f"{source_key(config, source.name, key)}: left out {len(tasks) - len(prompts)} of {len(tasks)}"
            f" rows, whose prompts are over {limit} tokens"
        )
    longest = max(prompts, key=lambda prompt: len(prompt.tokens))
    origin, length = longest.task.origin, len(longest.tokens)
    if source.agents:  # A dialogue may grow to the limit.
        origin, length = "rollout.max_prompt_tokens", limit
    check_room(config, card, origin, length, packed=key == "data.train" or config.mopd.steps > 0)
    return prompts


def check_room(config: Config, card: ModelCard, origin: str, prompt: int, packed: bool) -> None:
    """Refuses a prompt whose rollouts would not fit the model, or, if they are `packed`, a row."""
    new, positions = config.rollout.max_new_tokens, config.backbone_in("rl", card.config).max_positions
    if (needed := prompt + new) > positions:
        raise UserError(
            f"{origin}: {prompt} prompt tokens and rollout.max_new_tokens={new}"
            f" exceed the model's {positions} positions; lower it"
        )
    if packed and (config.micro_batch.tokens or needed) < needed:
        raise UserError(f"micro_batch.tokens is too small for {origin}; raise it to {needed}")


def demonstrations_of(
    config: Config, source: Source, transcripts: list[Transcript], card: ModelCard, file: str
) -> list[Demonstration]:
    check_alphabet(config, ((transcript.origin, text_of(transcript)) for transcript in transcripts))
    drop = source.config.data.overlong == "drop"
    return demonstrations(transcripts, card, config.longest_context(card.config), drop, file)


def open_corpora(config: Config, stage: str, card: ModelCard) -> list[Corpus]:
    assert card.tokenizer is not None
    options, positions = config.options(stage), config.backbone_in(stage, card.config).max_positions
    if options.length > positions:
        raise UserError(
            f"{stage}.length is over the model's {positions} positions; only midtrain.length may be"
        )
    ends = [id for id in (card.tokenizer.eos_id, *card.stop_tokens) if id is not None]
    if not ends:
        raise UserError("the model has no end-of-sequence token to close documents with; name its eos_token")
    with about(f"{stage}.text"):
        corpora = [open_corpus(text, options.column, card.tokenizer, ends[0]) for text in options.text]
    if stage == "pretrain" and any(corpus.media for corpus in corpora):
        raise UserError("pretrain.text has media, and this stage trains no encoder; give those as omni.text")
    return corpora


def open_sounds(config: Config, card: ModelCard) -> list[Media]:
    """Each distinct one that the audio tokenizer can learn from."""
    audio = card.config.audio
    if audio is None or not audio.tokenizer.decoder_width:
        raise UserError(
            "audio_tokenizer.steps needs a model.architecture.audio whose tokenizer has a decoder_width;"
            " give it one, or set the steps to 0"
        )
    with about("audio_tokenizer.sounds"):
        found = dict.fromkeys(x for source in config.audio_tokenizer.sounds for x in read_sounds(source))
        sounds = [sound for sound in found if mel_frames(sound, audio.tokenizer) >= MEL_FRAMES_PER_CODE]
        if not sounds:
            raise UserError("there is no sound there that is long enough for one frame of codes")
    return sounds
