"""Builds a `ChatBody` from another API's request, and names that API's own places in errors."""

import contextlib
import dataclasses
import functools
import itertools
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

from mimo_jax.data.chat_format import ChatFormat, Conversation
from mimo_jax.errors import UserError
from mimo_jax.serving.bodies import MAX_MESSAGES, ChatBody, Object
from mimo_jax.serving.errors import ApiError, invalid, unsupported
from mimo_jax.serving.wire import Json

_Kind = TypeVar("_Kind", bound=Object)


class Item(Object, extra="ignore"):
    """A block, an item or a tool. Clients add labels and hints for caching, which change no answer."""


class Picture(NamedTuple):
    url: str
    place: str


Piece = str | Picture


def each(
    values: Sequence[Any], place: str, kinds: Mapping[str, type[_Kind]], default: str | None = None
) -> Iterator[tuple[_Kind, str]]:
    """Validates each value as the kind that its "type" names. Yields it with its place."""
    for number, value in enumerate(values):
        yield one(value, f"{place}[{number}]", kinds, default), f"{place}[{number}]"


def one(value: Any, place: str, kinds: Mapping[str, type[_Kind]], default: str | None = None) -> _Kind:
    name = (value.get("type") or default) if isinstance(value, dict) else None
    if not isinstance(name, str):
        raise invalid(place, 'give an object with a "type"')
    if name not in kinds:
        raise unsupported(place, f"the type {name!r:.100} is not supported here, only {', '.join(kinds)}")
    return kinds[name].checked(value, place)


def text_as(kind: str) -> Any:
    """A validator's function that reads a string as a list of one text part."""
    return lambda content: [{"type": kind, "text": content}] if isinstance(content, str) else content


class _Translated(ChatBody):
    SHRINKS_TO_FIT = True  # Agents ask for as many tokens as their usual model could write.


@dataclasses.dataclass
class _Turn:
    role: str
    place: str
    pieces: list[Piece] = dataclasses.field(default_factory=list)
    reasoning: list[str] = dataclasses.field(default_factory=list)
    calls: list[Json] = dataclasses.field(default_factory=list)
    answers: str | None = None  # The id of the call whose result it is.


class Translation:
    """Takes a history and tools part by part, and then `finish` makes its `body`."""

    body: ChatBody

    def __init__(self, format: ChatFormat, places: Mapping[str, str]) -> None:
        """`places` has this API's names for the chat's parameters, where they differ."""
        self._format, self._places = format, dict(places)
        self._turns: list[_Turn] = []
        self._tools: list[Json] = []

    def say(self, role: str, pieces: Iterable[Piece], place: str) -> None:
        """Adds to the system's or the user's turn. Neighbours join, since many templates take only one."""
        is_later = any(turn.role != "system" for turn in self._turns[:2])
        if role == "system" and is_later and not _writes_later_system(self._format):
            role = "user"
        if pieces := [*pieces]:
            self._turn(role, place).pieces += pieces

    def assistant(self, place: str, afresh: bool = False) -> _Turn:
        """The assistant's turn that is under way, or a new one."""
        return self._turn("assistant", place, afresh)

    def call(self, id: str, name: str, arguments: str, place: str) -> None:
        calls = self.assistant(place).calls
        self._places[f"messages[{len(self._turns) - 1}].tool_calls[{len(calls)}].function"] = place
        calls.append({"id": id, "function": {"name": name, "arguments": arguments}})

    def result(self, id: str, pieces: Iterable[Piece], place: str) -> None:
        self._begin(_Turn("tool", place, [*pieces], answers=id))

    def tool(self, name: str, description: str | None, parameters: Json | None, place: str) -> None:
        self._places[f"tools[{len(self._tools)}].function"] = place
        function = {"name": name, "description": description, "parameters": parameters}
        self._tools.append({"type": "function", "function": function})

    def finish(self, thinks: bool | None, **parameters: Any) -> None:
        """`parameters` are a chat's. A wish for reasoning is dropped if the template has no switch."""
        if thinks and not self._format.traits.switches_thinking:
            thinks = None
        messages = [self._message(turn, f"messages[{at}]") for at, turn in enumerate(_in_order(self._turns))]
        chat = {
            "messages": messages,
            "tools": self._tools,
            "chat_template_kwargs": {"enable_thinking": thinks},
        }
        with self.blamed():
            self.body = _Translated.checked(chat | parameters)

    @contextlib.contextmanager
    def blamed(self) -> Iterator[None]:
        """Renames the place of an error, from the chat's to the one in the request."""
        try:
            yield
        except ApiError as error:
            param = error.param or ""
            ends = (found.start() for found in re.finditer(r"[.\[]|$", param))
            if not (known := [param[:end] for end in ends if param[:end] in self._places]):
                raise
            own = self._places[known[-1]] + param.removeprefix(known[-1])
            message = own + str(error).removeprefix(param) if str(error).startswith(param) else str(error)
            raise ApiError(error.status, message, own, error.code) from error

    def _turn(self, role: str, place: str, afresh: bool = False) -> _Turn:
        if afresh or not self._turns or self._turns[-1].role != role:
            self._begin(_Turn(role, place))
        return self._turns[-1]

    def _begin(self, turn: _Turn) -> None:
        if len(self._turns) == MAX_MESSAGES:
            raise invalid(turn.place, f"a history may have {MAX_MESSAGES} turns and results")
        self._turns.append(turn)

    def _message(self, turn: _Turn, place: str) -> Json:
        # The assistant's text must come back exactly as it was sampled.
        between, after_text, parts = "" if turn.role == "assistant" else "\n\n", False, list[Json]()
        self._places[place] = turn.place
        for piece in turn.pieces:
            if isinstance(piece, Picture):
                self._places[f"{place}.content[{len(parts)}]"] = piece.place
                parts.append({"type": "image_url", "image_url": piece.url})
            else:
                parts.append({"type": "text", "text": between * after_text + piece})
            after_text = isinstance(piece, str)
        return {
            "role": turn.role,
            "content": parts,
            "reasoning_content": "".join(turn.reasoning) or None,
            "tool_calls": turn.calls,
            "tool_call_id": turn.answers,
        }


def _in_order(turns: Iterable[_Turn]) -> Iterator[_Turn]:
    """Sorts results as their calls stand. These APIs pair the two by id, but most templates write no ids."""
    ranks: dict[str | None, int] = {}
    for are_results, neighbours in itertools.groupby(turns, lambda turn: turn.role == "tool"):
        run = [*neighbours]
        if are_results:
            run.sort(key=lambda result: ranks.get(result.answers, len(ranks)))
        else:
            ranks = {call["id"]: rank for rank, call in enumerate(run[-1].calls)}
        yield from run


@functools.lru_cache(maxsize=4)
def _writes_later_system(format: ChatFormat) -> bool:
    """Whether the template writes a system's message that is not the first. Others refuse it or drop it."""
    roles = ("user", "assistant", "system", "user")
    chat = Conversation([{"role": role, "content": role.upper()} for role in roles])
    try:
        return "SYSTEM" in "".join(format.prompt(chat).pieces).partition("ASSISTANT")[2]
    except UserError:
        return False
