"""Transcripts as the model would have seen and written them, so that only its own turns take loss."""

import dataclasses
import itertools
import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from mimo_jax.agents.dialogues import Dialogues
from mimo_jax.checkpoint.huggingface import ModelCard
from mimo_jax.data import documents
from mimo_jax.data.chat_format import ChatFormat, Conversation
from mimo_jax.data.media.placeholders import media_tokens
from mimo_jax.data.prompts import Prompt
from mimo_jax.data.transcripts import Transcript, transcript_of
from mimo_jax.errors import UserError, about
from mimo_jax.progress import say
from mimo_jax.rl.media import media_in, within
from mimo_jax.rl.types import Context, Segment, Task

_FEW_TURNS = 8

EARLIER_TURNS = "earlier_model_turns"  # The column of a prefix's task.


class Demonstration(NamedTuple):
    origin: str
    contexts: Sequence[Context]  # Several, if the chat template rewrites earlier turns.


def read_transcripts(source: str, split: str) -> Iterator[Transcript]:
    for name, path in documents.find_files(source, split).items():
        yield from map(transcript_of, documents.stream_rows(name, path))


def answered(prompt: Segment, answer: str, card: ModelCard) -> Context:
    """The prompt, then the answer and the stop token."""
    tokenizer = card.tokenizer
    assert tokenizer is not None
    stop = [*card.stop_tokens[:1]] if tokenizer.eos_id is None else [tokenizer.eos_id]
    return Context((prompt, Segment(np.array(tokenizer.encode(answer) + stop, np.int32), True)))


def demonstrations(
    transcripts: Iterable[Transcript], card: ModelCard, limit: int, drop: bool, file: str
) -> list[Demonstration]:
    """One with a context over `limit` tokens is refused, or with `drop` left out. None is cut."""
    assert card.tokenizer is not None
    format, kept, dropped, reasons = ChatFormat(card.tokenizer), [], 0, False
    for transcript in transcripts:
        reasons |= any(transcript.messages[at].get("reasoning_content") for at in transcript.learnt)
        with about(transcript.origin):
            contexts = _contexts(transcript, card, format, limit)
        if contexts and all(len(context.tokens) <= limit for context in contexts):
            kept.append(Demonstration(transcript.origin, contexts))
        elif drop:
            dropped += 1
        else:
            raise UserError(
                f"{transcript.origin} is over the {limit} tokens that micro_batch.tokens and the model's"
                " positions allow; raise that key, or leave such rows out with data.overlong=drop"
            )
    if not kept:
        raise UserError(f"{file} has no transcript{f' of up to {limit} tokens' if dropped else ''}")
    if dropped:
        say(f"{file}: left out {dropped} of {dropped + len(kept)} transcripts, which are over {limit} tokens")
    if reasons and not format.markup.reasons:
        say(f"{file}: the chat template has no place for reasoning, so that is not learnt")
    return kept


def _contexts(
    transcript: Transcript, card: ModelCard, format: ChatFormat, limit: int
) -> list[Context] | None:
    tokenizer = card.tokenizer
    assert tokenizer is not None
    messages = transcript.messages
    if max(len(message["content"]) for message in messages) > limit * tokenizer.longest_token:
        return None
    if media_tokens(messages[: transcript.learnt[-1]], tokenizer.encoders) > limit:
        return None
    if transcript.raw:
        if not (prompt := tokenizer.encode_prompts([messages[0]["content"]])[0]):
            raise UserError("the prompt has no tokens; give it some text")
        return [answered(Segment(np.array(prompt, np.int32)), messages[1]["content"], card)]
    if len(transcript.learnt) > _FEW_TURNS and (context := _turn_by_turn(transcript, card, format)):
        return [context]
    return _taught(transcript, card, format, limit)


def _taught(transcript: Transcript, card: ModelCard, format: ChatFormat, limit: int) -> list[Context] | None:
    """Renders the whole history for each turn."""
    assert card.tokenizer is not None
    dialogues, messages = Dialogues(format, card.tokenizer, card.stop_tokens), transcript.messages
    for at in transcript.learnt:
        if (turn := dialogues.open(Conversation(messages[:at], transcript.tools), limit)) is None:
            return None
        dialogues.teach(turn, messages[at])
    return [Context(context.segments) for context in dialogues.contexts]


def _turn_by_turn(transcript: Transcript, card: ModelCard, format: ChatFormat) -> Context | None:
    """The same in linear time, rendering each turn after only the opening and the turn before it.

    None unless the parts add up to the template's own text for the whole.
    """
    messages, learnt, segments = transcript.messages, transcript.learnt, list[Segment]()
    for before, at in itertools.pairwise(learnt):
        short = (*messages[: learnt[0]], *messages[before : at + 1])
        pair = dataclasses.replace(transcript, messages=short, learnt=(learnt[0], len(short) - 1))
        contexts = _taught(pair, card, format, sys.maxsize)
        if contexts is None or len(contexts) != 1:
            return None
        # After the first pair, the opening and the turn before are there already.
        segments += contexts[0].segments[2:] if segments else contexts[0].segments
    assert card.tokenizer is not None
    last = learnt[-1]
    whole = "".join(format.answered(Conversation(messages[:last], transcript.tools), messages[last]))
    context = Context(tuple(segments))
    if any(map(media_in, messages)):
        whole = card.tokenizer.spell(card.tokenizer.encode_turn([whole], messages).tokens)
    return context if card.tokenizer.spell(context.tokens) == whole.rstrip() else None


def prefixes(shown: Iterable[Demonstration]) -> Iterator[Prompt]:
    """A trajectory with k model turns gives k histories, each ending before one (report, section 5.6)."""
    for origin, contexts in shown:
        turn = 0
        for context in contexts:
            tokens, media, start = context.tokens, context.media, 0
            for segment in context.segments:
                if segment.generated:
                    turn += 1
                    task = Task("", None, {EARLIER_TURNS: turn - 1}, f"{origin}, turn {turn}")
                    yield Prompt(task, tokens[:start], within(media, 0, start))
                start += len(segment.tokens)
