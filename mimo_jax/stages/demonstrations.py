"""Transcripts as the model would have seen and written them, so that only its own turns take loss."""

import dataclasses
import itertools
import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from mimo_jax.agents.dialogues import Dialogues
from mimo_jax.checkpoint.huggingface import ModelCard
from mimo_jax.data.chat_format import ChatFormat, Conversation, conversation_before, has_reasoning
from mimo_jax.data.media.placeholders import media_tokens
from mimo_jax.data.prompts import Prompt
from mimo_jax.data.rows import Row
from mimo_jax.data.transcripts import Transcript, raw_transcript, refuse_undesirable
from mimo_jax.errors import UserError, about
from mimo_jax.progress import say
from mimo_jax.rl.media import within
from mimo_jax.rl.types import Context, Segment, Task

_FEW_TURNS = 8

EARLIER_TURNS = "earlier_model_turns"  # The column of a prefix's task.


class Demonstration(NamedTuple):
    origin: str
    contexts: Sequence[Context]  # Several, if the chat template rewrites earlier turns.


def transcript_for(task: Task) -> Transcript:
    """A row as SFT learns it: its prompt, and then its own turns, or else its answer."""
    row = Row(dict(task.columns), task.origin)
    if task.target or row.get("completion") is not None:
        refuse_undesirable(row)
    target = task.target or ({"role": "assistant", "content": _answer_text(task)},)
    if isinstance(task.prompt, str):
        return raw_transcript(task.prompt, target[-1]["content"], task.origin)
    messages, given = (*task.prompt, *target), (0, *Conversation.of(task).begun)
    turns = (at for at, message in enumerate(messages) if message["role"] == "assistant" and at not in given)
    if not (learnt := tuple(at for at in turns if messages[at].get("weight", 1))):
        raise UserError(
            f"{task.origin} has no model turn to learn; give one a weight of 1, or remove the row"
        )
    return Transcript(messages, learnt, task.origin, task.tools, template_kwargs=task.template_kwargs)


def _answer_text(task: Task) -> str:
    """Refuses an object or a list of texts, since those usually hold several accepted answers."""
    answer = task.answer
    if isinstance(answer, dict) or (isinstance(answer, list) and any(isinstance(x, str) for x in answer)):
        raise UserError(
            f"{task.origin} has the answer {answer!r:.60}, which is not one text to learn;"
            " give the row a `completion`, or name a column of text as data.columns.answer"
        )
    return str(answer)


class Demonstrator:
    """Turns transcripts into one model's contexts."""

    def __init__(self, card: ModelCard) -> None:
        assert card.tokenizer is not None
        self._tokenizer, self._stop_tokens = card.tokenizer, card.stop_tokens
        self._format = ChatFormat(card.tokenizer, reads_calls=False)
        self._unlearnt_reasoning: str | None = None  # Why some was left out.

    def contexts(
        self, transcript: Transcript, limit: int, prompt: Prompt | None = None
    ) -> list[Context] | None:
        """Returns None if a context would be over `limit` tokens. A given `prompt` is not encoded again."""
        messages, tokenizer = transcript.messages, self._tokenizer
        if max(len(message["content"]) for message in messages) > limit * tokenizer.longest_token:
            return None
        if media_tokens(messages[: transcript.learnt[-1]], tokenizer.encoders) > limit:
            return None
        opening = Segment(prompt.tokens, media=prompt.media) if prompt else None
        with about(transcript.origin):
            if transcript.raw:
                found = [self._continued(messages[0]["content"], messages[1]["content"], opening)]
            else:
                own = self._with_room_to_reason(transcript)
                same = prompt and own is transcript and own.learnt[0] == len(prompt.task.prompt)
                found = self._turn_by_turn(own) or self._taught(own, limit, opening if same else None)
        return found if found and all(len(context.tokens) <= limit for context in found) else None

    def say_what_is_unlearnt(self, file: str) -> None:
        if self._unlearnt_reasoning:
            say(f"{file}: {self._unlearnt_reasoning}, so that is not learnt")

    def _continued(self, prompt: str, answer: str, opening: Segment | None) -> Context:
        """Raw text: the prompt, then the answer and a stop token."""
        tokenizer = self._tokenizer
        opening = opening or Segment(np.array(tokenizer.encode_prompts([prompt])[0], np.int32))
        if not len(opening.tokens):
            raise UserError("the prompt has no tokens; give it some text")
        tokens = tokenizer.encode_pieces([answer], after=prompt)
        if not tokens or tokens[-1] not in self._stop_tokens:
            tokens += self._stop_tokens[:1] if tokenizer.eos_id is None else [tokenizer.eos_id]
        return Context((opening, Segment(np.array(tokens, np.int32), generated=True)))

    def _with_room_to_reason(self, transcript: Transcript) -> Transcript:
        turns, traits = [transcript.messages[at] for at in transcript.learnt], self._format.traits
        if not any(map(has_reasoning, turns)):
            return transcript
        variables = self._format.variables_for(turns, transcript.template_kwargs)
        if variables != transcript.template_kwargs:
            return dataclasses.replace(transcript, template_kwargs=variables)
        if not traits.markup.reasons and any(turn.get("reasoning_content") for turn in turns):
            self._unlearnt_reasoning = "the chat template has no place for reasoning"
        elif traits.switches_thinking and not variables.get("enable_thinking", True):
            self._unlearnt_reasoning = "enable_thinking is false, which leaves no place for reasoning"
        return transcript

    def _taught(self, transcript: Transcript, limit: int, opening: Segment | None = None) -> list[Context]:
        """Renders the whole history for each turn. There are none if a prompt is over the limit."""
        dialogues = Dialogues(self._format, self._tokenizer, self._stop_tokens)
        for at in transcript.learnt:
            if (turn := dialogues.open(conversation_before(transcript, at), limit, opening)) is None:
                return []
            dialogues.teach(turn, transcript.messages[at])
            opening = None
        return [Context(context.segments) for context in dialogues.contexts]

    def _turn_by_turn(self, transcript: Transcript) -> list[Context]:
        """The same in linear time, rendering each turn after only the opening and the turn before it.

        There are none unless the transcript is long, and the parts add up to the template's own whole.
        """
        messages, learnt, segments = transcript.messages, transcript.learnt, list[Segment]()
        if len(learnt) <= _FEW_TURNS:
            return []
        for before, at in itertools.pairwise(learnt):
            short = (*messages[: learnt[0]], *messages[before : at + 1])
            pair = dataclasses.replace(transcript, messages=short, learnt=(learnt[0], len(short) - 1))
            if len(contexts := self._taught(pair, sys.maxsize)) != 1:
                return []
            # After the first pair, the opening and the turn before are there already.
            segments += contexts[0].segments[2:] if segments else contexts[0].segments
        pieces = self._format.answered(conversation_before(transcript, learnt[-1]), messages[learnt[-1]])
        whole, context = self._tokenizer.encode_turn(pieces, messages), Context(tuple(segments))
        spell = self._tokenizer.spell
        return [context] if spell(context.tokens) == spell(whole.tokens).rstrip() else []


def demonstrations(
    transcripts: Iterable[Transcript], card: ModelCard, limit: int, drop: bool, file: str
) -> list[Demonstration]:
    """Tokenizes transcripts. One over `limit` tokens is refused, or with `drop` left out, but never cut."""
    demonstrator, kept, dropped = Demonstrator(card), [], 0
    for transcript in transcripts:
        if contexts := demonstrator.contexts(transcript, limit):
            kept.append(Demonstration(transcript.origin, contexts))
        elif drop:
            dropped += 1
        else:
            raise UserError(
                f"{transcript.origin} is over the {limit} tokens that micro_batch.tokens and the model's"
                " positions allow; leave such rows out with data.overlong=drop, or raise that key if set"
            )
    if not kept:
        raise UserError(f"{file} has no transcript{f' of up to {limit} tokens' if dropped else ''}")
    if dropped:
        say(f"{file}: left out {dropped} of {dropped + len(kept)} transcripts, which are over {limit} tokens")
    demonstrator.say_what_is_unlearnt(file)
    return kept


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
