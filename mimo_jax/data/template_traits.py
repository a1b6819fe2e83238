"""How a model's chat template writes reasoning, tools and the end of a turn, found by rendering samples."""

import dataclasses
import functools
import re
from collections.abc import Sequence
from typing import Any

from mimo_jax.data.replies import END_THINK, THINK, Markup
from mimo_jax.data.reserved import is_tag
from mimo_jax.data.template_limits import TemplateOverrun
from mimo_jax.data.tokenizer import Tokenizer
from mimo_jax.data.tool_calls import OPEN
from mimo_jax.errors import UserError
from mimo_jax.rl.types import Message

_QUESTION = {"role": "user", "content": "QUESTION"}
_ANSWER = {"role": "assistant", "content": "CONTENT"}
_REASONED = _ANSWER | {"reasoning_content": "REASONING"}
_CALL = {"id": "call12345", "type": "function", "function": {"name": "NAME", "arguments": {"KEY": "VALUE"}}}
_RESULT = {"role": "tool", "tool_call_id": "call12345", "content": "RESULT"}
_PARAMETERS = {"type": "object", "properties": {"KEY": {"type": "string", "description": "MEANING"}}}
_TOOL = {
    "type": "function",
    "function": {"name": "NAME", "description": "PURPOSE", "parameters": _PARAMETERS},
}
_TAGGED_CALL = re.compile(rf'CONTENT(\s*)({OPEN}[^N]*NAME(?:>\s*|", ?"arguments":))[^V]*?(\n?)VALUE')
_JSON_CALL = re.compile(r'((?:\[TOOL_CALLS\] ?\[)?\{"name": "NAME", "(?:arguments|parameters)":) \{"KEY"')
_SPACED = Markup(True, "\n", "\n", "\n\n")  # As DeepSeek-R1 writes. Its template does not show it.


@dataclasses.dataclass(frozen=True)
class Traits:
    """What a chat template supports.

    Attributes:
      switches_thinking: Whether it reads `enable_thinking`.
      thinks_if_asked: Whether its prompt leaves no room for reasoning unless that is true.
      call_opening: How a call of NAME begins, if the template lists tools and writes calls that we can read.
      end_of_turn: The token that follows the text of the assistant's turn, if one does.
    """

    markup: Markup = Markup(before_call="\n")  # noqa: RUF009 (it is frozen)
    switches_thinking: bool = False
    thinks_if_asked: bool = False
    lists_tools: bool = False
    writes_calls: bool = False
    writes_results: bool = False
    call_opening: str | None = None
    end_of_turn: str | None = None


@functools.lru_cache(maxsize=4)
def traits_of(tokenizer: Tokenizer) -> Traits:
    """A template that overruns its limits gets the default traits, and is refused once a chat needs it."""
    try:
        return _traits(tokenizer)
    except TemplateOverrun:
        return Traits()


def end_of_turn_id(tokenizer: Tokenizer) -> int | None:
    token = traits_of(tokenizer).end_of_turn
    return None if token is None else tokenizer.added_tokens[token]


def _traits(tokenizer: Tokenizer) -> Traits:
    def sample(messages: Sequence[Message], **variables: Any) -> str:
        try:
            return tokenizer.render([_QUESTION, *messages], **variables)
        except TemplateOverrun:
            raise
        except UserError:
            return ""

    finished = functools.partial(sample, add_generation_prompt=False)
    off, on, unsaid = sample([], enable_thinking=False), sample([], enable_thinking=True), sample([])
    turn = finished([_REASONED])
    inline = finished([_ANSWER | {"content": f"{THINK}REASONING{END_THINK}CONTENT"}])
    markup = Markup()
    if spaces := re.search(rf"{THINK}(\s*)REASONING(\s*){END_THINK}(\s*)CONTENT", turn):
        markup = Markup(True, spaces[1], spaces[2], spaces[3])
    elif any(THINK in text for text in (turn, off, on)) or ("CONTENT" in inline and "REASON" not in inline):
        markup = _SPACED if "REASONING" not in turn else Markup(True)

    calling = _REASONED | {"tool_calls": [_CALL]}
    lists_tools, turn = "PURPOSE" in sample([], tools=[_TOOL]), finished([calling], tools=[_TOOL])
    markup, opening = dataclasses.replace(markup, before_call="\n"), None
    if lists_tools and (call := _TAGGED_CALL.search(turn)):
        opening, bare_values = call[2], call[2].endswith("\n") and not call[3]
        markup = dataclasses.replace(markup, before_call=call[1], padded=not bare_values)
    elif lists_tools and (call := _JSON_CALL.search(turn)) and _opens_turn(call, tokenizer):
        opening = call[1]
    return Traits(
        markup,
        switches_thinking=off != on,
        thinks_if_asked=unsaid != on and unsaid.rstrip().endswith(END_THINK),
        lists_tools=lists_tools,
        writes_calls="VALUE" in turn,
        writes_results="RESULT" in sample([calling, _RESULT], tools=[_TOOL]),
        call_opening=opening,
        end_of_turn=_first_token(finished([_ANSWER]), tokenizer)
        or _first_token(sample([_ANSWER, _QUESTION]), tokenizer),
    )


def _opens_turn(call: re.Match[str], tokenizer: Tokenizer) -> bool:
    """Whether the call stands straight after the turn's header, as Llama 3's and Mistral's do."""
    header = tokenizer.render([_QUESTION], tools=[_TOOL]).rstrip()
    return call.string[: call.start()].rstrip() == header


def _first_token(chat: str, tokenizer: Tokenizer) -> str | None:
    """The first reserved token after the assistant's text, tags aside. It may be the next turn's opening."""
    rest = chat.partition("CONTENT")[2].partition("QUESTION")[0]
    tokens = (token for token in tokenizer.reserved.tokens if token in rest and not is_tag(token))
    return min(tokens, key=lambda token: (rest.index(token), -len(token)), default=None)
