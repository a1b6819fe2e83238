"""The rules: each says whether a passage of a rollout is at fault."""

import codecs
import dataclasses
import functools
import inspect
import re
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from jaxtyping import Int

from mimo_jax.agents.call_formats import Attempt
from mimo_jax.agents.chat import in_words, statement_of
from mimo_jax.data import replies, tool_calls
from mimo_jax.data.media.parts import in_parts
from mimo_jax.data.tokenizer import Tokenizer
from mimo_jax.errors import InfrastructureError, UserError
from mimo_jax.judges.base import Candidate, Criterion, Judge
from mimo_jax.plugins import arguments_named, describe_error, load_plugin
from mimo_jax.rl.penalties import repeated_share
from mimo_jax.rl.types import Message, Task
from mimo_jax.rollout.grading import transcripts
from mimo_jax.rollout.penalties.config import PenaltyConfig

_REPEATED_SHARE = 0.5  # An edit that quotes the old text and the new stays below it.
# Control characters but white space and a terminal's escape, and what stands for bytes that are no UTF-8.
_STRAY = re.compile("[\x00-\x08\x0e-\x1a\x1c-\x1f\x7f-\x9f\ufffd-\uffff]")
_MARKUP = (replies.THINK, replies.END_THINK, tool_calls.OPEN, tool_calls.CLOSE)


@dataclasses.dataclass(frozen=True)
class Said:
    """One of the model's turns."""

    context: int
    tokens: Int[np.ndarray, "tokens"]  # Without the stop token.
    whole: bool  # Whether a stop token ended it.
    place: int  # The number of its context's messages, up to and including this one.
    attempt: Attempt
    tokenizer: Tokenizer

    @functools.cached_property
    def text(self) -> str:
        """The text with special tokens. A character that the length limit cut in two is left out."""
        spelt = b"".join(map(self.tokenizer.token_bytes, self.tokens.tolist()))
        return codecs.getincrementaldecoder("utf-8")("replace").decode(spelt, final=self.whole)


@dataclasses.dataclass(frozen=True)
class Passage:
    """What a rule judges: the model's turns in a segment, a context or a sequence."""

    task: Task
    turns: Sequence[Said]
    dialogues: Sequence[Sequence[Message]]  # Of each of the rollout's contexts.
    reward: float | None = None
    failure: str | None = None

    @property
    def tokens(self) -> Int[np.ndarray, "tokens"]:
        return np.concatenate([turn.tokens for turn in self.turns])

    def messages(self, turn: Said) -> Sequence[Message]:
        return self.dialogues[turn.context][: turn.place]


Rule = Callable[[Passage], bool]


def garbled(passage: Passage, limit: float = 0) -> bool:
    return sum(len(_STRAY.findall(turn.text)) + _stray_tokens(turn) for turn in passage.turns) > limit


def _stray_tokens(turn: Said) -> int:
    """Counts the special tokens that belong in no reply, and the ids beyond the tokenizer's vocabulary."""
    special, size = turn.tokenizer.special_tokens, turn.tokenizer.vocab_size
    return sum(id >= size or (id in special and special[id] not in _MARKUP) for id in turn.tokens.tolist())


def repetition(passage: Passage, window: int, limit: float = _REPEATED_SHARE) -> bool:
    return repeated_share(passage.tokens, window) > limit


def judged(passage: Passage, judge: Judge, criterion: str) -> bool:
    task = statement_of(passage.task)
    try:
        rulings = list(judge.check(task, Candidate(_transcript(passage)), [Criterion(criterion)]))
    except (InfrastructureError, UserError):
        raise
    except Exception:  # The user's own judge has broken on what the policy wrote.
        return True
    if rulings not in ([True], [False]):
        raise InfrastructureError(f"the judge gave {rulings!r:.200}, not true or false for one criterion")
    return not rulings[0]


def _transcript(passage: Passage) -> str:
    """Writes each turn for a judge, without its reasoning, after the messages that it answers."""
    parts = []
    for turn in passage.turns:
        *before, own = passage.messages(turn)
        last = max((i for i, message in enumerate(before) if message["role"] == "assistant"), default=-1)
        parts += [f"[{m['role']}]\n{in_words(m)}" for m in before[last + 1 :] if m["role"] != "system"]
        parts.append(f"[the model]\n{transcripts.text_of(transcripts.answer_of(own, answered=True))}")
    return "\n\n".join(parts)


_BUILT_IN: dict[str, Callable[..., bool]] = {
    "infrastructure": lambda passage: passage.failure is not None,
    "unknown_tool": lambda passage: any(turn.attempt.unknown for turn in passage.turns),
    "malformed_call": lambda passage: any(turn.attempt.malformed for turn in passage.turns),
    "garbled": garbled,
    "repetition": repetition,
    "judge": judged,
}
# What the user's own rule may ask for.
_ARGUMENTS: dict[str, Callable[[Passage], Any]] = {
    "text": lambda passage: "\n\n".join(turn.text for turn in passage.turns),
    "tokens": lambda passage: passage.tokens.tolist(),
    "calls": lambda passage: [call for turn in passage.turns for call in turn.attempt.calls],
    "messages": lambda passage: [*map(in_parts, passage.messages(passage.turns[-1]))],
    "row": lambda passage: dict(passage.task.columns),
    "reward": lambda passage: passage.reward,
}


def blocks(spec: str) -> bool:
    """Whether the rule may be slow, as a judge or the user's own function may be."""
    return spec == "judge" or spec not in _BUILT_IN


def load_rule(spec: str, config: PenaltyConfig, judge: Judge, key: str) -> Rule:
    """Returns the rule that `spec` names. `key` is the penalty's config key, for error messages."""
    rule = load_plugin(spec, _BUILT_IN, f"{key}.rule")
    for name, users in {"criterion": (judged,), "limit": (garbled, repetition)}.items():
        if getattr(config, name) is not None and rule not in users:
            raise UserError(f"{key}.{name} means nothing to the rule {spec}; drop it, or change the rule")
    limit: dict[str, Any] = {} if config.limit is None else {"limit": config.limit}
    if rule is judged:
        if not config.criterion:
            raise UserError(f"{key}.criterion is missing; give a statement that is true of good work")
        if not judge.reads:
            raise UserError(f"{key} needs a judge with a model: set judge.name to endpoint or local")
        return functools.partial(judged, judge=judge, criterion=config.criterion)
    if rule is repetition:
        if (config.limit or 0) >= 1:
            raise UserError(f"{key}.limit is a share of the tokens; give one below 1")
        return functools.partial(repetition, window=config.window, **limit)
    if spec == "infrastructure" and config.stops:
        raise UserError(f"{key}: a rollout that has failed has stopped already; choose another action")
    return functools.partial(rule, **limit) if spec in _BUILT_IN else _own(rule, f"{key}.rule: {spec}")


def _own(function: Any, what: str) -> Rule:
    """Wraps the user's function, which is passed the arguments that its signature names."""
    if not callable(function) or inspect.iscoroutinefunction(function):
        raise UserError(f"{what} must be a plain function")
    names = arguments_named(function, _ARGUMENTS, what)

    def rule(passage: Passage) -> bool:
        try:
            return bool(function(**{name: _ARGUMENTS[name](passage) for name in names}))
        except (InfrastructureError, UserError):
            raise
        except Exception as error:
            raise UserError(f"{what} raised {describe_error(error)}, on {passage.task.origin}") from error

    return rule
