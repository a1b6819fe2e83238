"""Context management: what a harness shows the model of the turns so far."""

import dataclasses
from collections.abc import Awaitable, Callable

from mimo_jax.agents.chat import ContextFull, with_content
from mimo_jax.data.media.parts import pieces_of
from mimo_jax.rl.media import Media, media_in
from mimo_jax.rl.types import Message

Ask = Callable[[list[Message]], Awaitable[Message]]

_LEFT_OUT = "[left out to save room]"
_SUMMARISE = "The context is full. Without calling a tool, sum up what you have done and what remains."
_RECENT = 3


@dataclasses.dataclass
class History:
    opening: list[Message]  # The system prompt and the task.
    exchanges: list[list[Message]] = dataclasses.field(default_factory=list)  # A reply, and its results.

    @property
    def messages(self) -> list[Message]:
        return [*self.opening, *(message for exchange in self.exchanges for message in exchange)]

    def leave_out_results(self, keep: int) -> None:
        """Replaces the tools' results by a short note, in all but the last `keep` exchanges."""
        for exchange in self.exchanges[: len(self.exchanges) - keep]:
            exchange[1:] = [with_content(result, [_LEFT_OUT]) for result in exchange[1:]]

    def replace(self, media: Media, text: str) -> bool:
        """Replaces this media by `text`, and returns whether any message held it."""
        found = False
        for exchange in self.exchanges:
            for at, message in enumerate(exchange):
                if media in media_in(message):
                    pieces = (text if piece == media else piece for piece in pieces_of(message))
                    exchange[at] = with_content(message, pieces)
                    found = True
        return found


async def keep(history: History, ask: Ask) -> Message:
    """Shows the whole history. The rollout ends when the context is full."""
    return await ask(history.messages)


async def trim(history: History, ask: Ask) -> Message:
    """Drops the old tool results when the context is full."""
    try:
        return await ask(history.messages)
    except ContextFull:
        history.leave_out_results(keep=1)
        return await ask(history.messages)


async def compact(history: History, ask: Ask) -> Message:
    """When the context is full, the model's own summary replaces all but the last exchange."""
    try:
        return await ask(history.messages)
    except ContextFull:
        if len(history.exchanges) < 2:
            raise
    last = history.exchanges.pop()
    summary = await trim(History(history.opening, history.exchanges), lambda shown: ask(_asking(shown)))
    notes = {"role": "assistant", "content": summary.get("content") or ""}
    history.exchanges = [[notes, {"role": "user", "content": "Go on."}], last]
    return await ask(history.messages)


def _asking(shown: list[Message]) -> list[Message]:
    """The request for a summary joins the last result, since some templates want the roles to alternate."""
    return [*shown[:-1], {**shown[-1], "content": f"{shown[-1]['content']}\n\n{_SUMMARISE}"}]


async def recent(history: History, ask: Ask) -> Message:
    """Shows only the last few exchanges."""
    del history.exchanges[:-_RECENT]
    return await trim(history, ask)


Strategy = Callable[[History, Ask], Awaitable[Message]]
STRATEGIES: dict[str, Strategy] = {strategy.__name__: strategy for strategy in (keep, trim, compact, recent)}
