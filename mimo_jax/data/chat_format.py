"""Chats with tools and reasoning, as a model's template writes them: prompts, and the replies to them."""

import dataclasses
import itertools
import json
import os
import re
from collections.abc import Mapping, Sequence
from typing import Any

from mimo_jax.data.json_calls import JsonCallParser
from mimo_jax.data.media.placeholders import keyed
from mimo_jax.data.replies import END_THINK, THINK, Markup, ReplyParser
from mimo_jax.data.row_options import OUR_VARIABLES
from mimo_jax.data.template_traits import traits_of
from mimo_jax.data.tokenizer import Tokenizer
from mimo_jax.data.tool_calls import CLOSE, OPEN
from mimo_jax.data.transcripts import Transcript
from mimo_jax.errors import UserError
from mimo_jax.rl.types import Message, Task

Tool = Mapping[str, Any]  # {"type": "function", "function": {"name", "description", "parameters"}}

CUT = "\ud800"  # Between the pieces of a text. No valid text holds half a surrogate pair.
_HERE = "\ud802"  # Put at the end of a message, to find that place in the template's text.
_NOT_VARIABLES = (*OUR_VARIABLES, "chat_template")
_EMPTY_REASONING = re.compile(rf"\A\s*(?:{THINK})?\s*{END_THINK}\s*")
_PLAIN_OPENING = OPEN + '\n{"name": "NAME", "arguments":'
_PLAIN_TOOLS = """You can call these tools:
<tools>
{}
</tools>
Write each call like this:
<tool_call>
{{"name": "the tool's name", "arguments": {{"a parameter": "its value"}}}}
</tool_call>"""


@dataclasses.dataclass(frozen=True)
class Conversation:
    """A chat that waits for the assistant's turn.

    Attributes:
      messages: Their calls have the arguments as objects.
      force: Opens the reply with a call: of the tool with this name, or, if True, of any.
      variables: For the template, such as `enable_thinking`.
      begun: The indices of prefills: messages that start an assistant's turn, which the next one completes.
    """

    messages: Sequence[Message]
    tools: Sequence[Tool] = ()
    force: bool | str = False
    variables: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    begun: tuple[int, ...] = ()

    @property
    def continues(self) -> bool:
        return len(self.messages) - 1 in self.begun

    @property
    def characters(self) -> int:
        """The total length of its texts, so that an overlong chat can be refused before it is rendered."""
        return _characters([self.messages, self.tools, self.variables])

    @classmethod
    def of(cls, task: Task) -> "Conversation":
        """A task's chat. If that ends in an assistant's message, the model goes on with it."""
        assert not isinstance(task.prompt, str)
        begun = (len(task.prompt) - 1,) if task.prompt and task.prompt[-1]["role"] == "assistant" else ()
        return cls(task.prompt, task.tools, variables=task.template_kwargs, begun=begun)


def conversation_before(transcript: Transcript, place: int) -> Conversation:
    """The chat before message `place`. An assistant's turn without loss, before one with, is a prefill."""
    messages, learnt = transcript.messages, set(transcript.learnt)
    unlearnt = (at - 1 for at in transcript.learnt if at <= place and at - 1 not in learnt)
    begun = (
        at for at in unlearnt if messages[at]["role"] == "assistant" and not messages[at].get("tool_calls")
    )
    return Conversation(messages[:place], transcript.tools, False, transcript.template_kwargs, tuple(begun))


@dataclasses.dataclass(frozen=True)
class ChatPrompt:
    """A conversation as text, and what reading its reply needs.

    Attributes:
      pieces: The text, split inside each special token that a message spells out, so that it is tokenized
        as plain text. Media appear as keys; see `placeholders`.
      opening: The start of the reply, with which the text ends, when a call is forced.
      thinking: Whether the text ends inside reasoning.
      json_calls: Whether a call is a whole reply of JSON, with no `<tool_call>` around it.
    """

    pieces: list[str]
    opening: str
    markup: Markup
    schemas: dict[str, Any] | None
    thinking: bool
    json_calls: bool = False

    def parser(self) -> ReplyParser:
        kind = JsonCallParser if self.json_calls and self.schemas else ReplyParser
        parser = kind(self.markup, self.schemas, self.thinking)
        parser.feed(self.opening)
        return parser


class ChatFormat:
    """How one tokenizer's template writes chats.

    Attributes:
      has_tools: Whether the template writes tools, and calls in a form that we can read.
    """

    def __init__(self, tokenizer: Tokenizer, reads_calls: bool = True) -> None:
        """Tools that the template has no place for are written into the turns' text.

        With `reads_calls`, that also happens if the template's format for calls is one that we cannot parse.
        """
        self._tokenizer, self._reads_calls = tokenizer, reads_calls
        self.traits = traits_of(tokenizer)
        self.markup, self.has_tools = self.traits.markup, self.traits.call_opening is not None
        self._opening = self.traits.call_opening or _PLAIN_OPENING

    def prompt(self, conversation: Conversation) -> ChatPrompt:
        """The prompt for the assistant's next turn, or for the rest of one that has begun."""
        tools, force = conversation.tools, conversation.force
        schemas = {tool["function"]["name"]: tool["function"].get("parameters", {}) for tool in tools}
        if conversation.continues:
            text = self._continued(conversation)
            opened = THINK in (conversation.messages[-1].get("content") or "").rpartition(END_THINK)[2]
        else:
            text, opened = self._render(conversation), False
        opened = self.markup.reasons and (opened or text.rstrip().endswith(THINK))
        opening = ""
        if force:
            name = next(iter(schemas)) if force is True and len(schemas) == 1 else force
            before, _, after = self._opening.partition("NAME")
            opening = before + name + after if isinstance(name, str) else before
            if opened:
                opening = self.markup.before_end_think + END_THINK + self.markup.after_end_think + opening
        pieces, json_calls = (text + opening).split(CUT), OPEN not in self._opening
        return ChatPrompt(pieces, opening, self.markup, schemas or None, opened, json_calls)

    def answered(self, conversation: Conversation, reply: Message) -> list[str]:
        """The pieces of the conversation with this reply, as the template writes a finished chat."""
        return self._finished(conversation, reply).split(CUT)

    def kept(self, conversation: Conversation, prompt: ChatPrompt, reply: Message) -> str | None:
        """The finished chat's text after the prompt, with `CUT` between its pieces.

        It is None if the template changes the prompt, or drops the reasoning, once the reply is added.
        """
        before = CUT.join(prompt.pieces).removesuffix(prompt.opening)
        return self._rest(self._finished(conversation, reply), before, reply)

    def written(self, conversation: Conversation, prompt: ChatPrompt, reply: Message) -> str:
        """What the model would write after the prompt, for a reply that the template has not `kept`.

        A template may rewrite earlier turns (Mistral), drop reasoning (DeepSeek-R1) or close it early.
        """
        if conversation.continues:
            ending = self._finished(conversation, {**reply, "content": _HERE}).rpartition(_HERE)[2]
            return CUT.join(self._tokenizer.reserved.own_pieces(reply["content"])) + ending
        *earlier, last = conversation.messages
        marked = {**last, "content": f"{last.get('content') or ''}{_HERE}"}
        conversation = dataclasses.replace(conversation, messages=[*earlier, marked])
        header = self._render(conversation).rpartition(_HERE)[2]
        _, found, turn = self._finished(conversation, reply).rpartition(_HERE)
        if not found:
            raise UserError(
                f"the chat template leaves out the {last['role']}'s message before a reply; remove it"
            )
        if (rest := self._rest(turn, header, reply)) is not None:
            return rest

        reasoning, bare = _apart(reply)
        turn = self._finished(conversation, bare).rpartition(_HERE)[2]
        name = header.partition(THINK)[0].partition(END_THINK)[0]
        if not turn.startswith(name):  # The prompt has words of its own, such as "Let me solve this."
            empty = self._finished(conversation, {"role": "assistant", "content": _HERE})
            name = os.path.commonprefix([turn, "".join(empty.split(_HERE)[1:2])])  # noqa: RUF071 (text)
        body, markup = _EMPTY_REASONING.sub("", turn.removeprefix(name)), self.markup
        if END_THINK in header or not (reasoning or prompt.thinking):
            return body
        opening = "" if prompt.thinking else THINK + markup.after_think
        reasoning = CUT.join(self._tokenizer.reserved.own_pieces(reasoning))
        return opening + reasoning + markup.before_end_think + END_THINK + markup.after_end_think + body

    def unended(self, conversation: Conversation, prompt: ChatPrompt, reply: Message) -> list[str]:
        """The pieces that the model would write after the prompt, without the end of its turn."""
        kept = self.kept(conversation, prompt, reply)
        text = self.written(conversation, prompt, reply) if kept is None else kept
        ending = self._finished(conversation, {"role": "assistant", "content": _HERE}).rpartition(_HERE)[2]
        return text.removesuffix(ending).split(CUT)

    def variables_for(self, turns: Sequence[Message], given: Mapping[str, Any]) -> Mapping[str, Any]:
        """Adds `enable_thinking` if the turns have reasoning and the template allows it only on request."""
        asks = self.traits.thinks_if_asked and any(map(has_reasoning, turns))
        return {"enable_thinking": True, **given} if asks else given

    def _rest(self, whole: str, before: str, reply: Message) -> str | None:
        if not whole.startswith(before):
            return None
        rest = whole[len(before) :]
        return None if self.markup.reasons and _apart(reply)[0] not in rest.replace(CUT, "") else rest

    def _finished(self, conversation: Conversation, reply: Message) -> str:
        whole = dataclasses.replace(conversation, messages=[*conversation.messages, reply])
        return self._render(whole, add_generation_prompt=False)

    def _continued(self, conversation: Conversation) -> str:
        """As transformers' `continue_final_message`: a template that trims a turn trims this one too."""
        if conversation.messages[-1].get("tool_calls"):
            raise UserError("the chat ends in the assistant's tool calls; add their results, or remove them")
        text, found, rest = self._finished(conversation, {"content": f"{_HERE} "}).rpartition(_HERE)
        if not found:
            raise UserError("the chat template leaves out the assistant's last message; remove that message")
        return text if rest.startswith(" ") else text.rstrip()

    def _render(self, conversation: Conversation, **variables: Any) -> str:
        for name in conversation.variables:
            if name in _NOT_VARIABLES or name in self._tokenizer.named_tokens:
                raise UserError(f"chat_template_kwargs cannot set {name!r}; remove it")
        variables |= conversation.variables
        if conversation.force:
            variables.setdefault("enable_thinking", False)
        messages, tools, traits = _whole_turns(conversation), conversation.tools, self.traits
        all_as_text = not self.has_tools and (self._reads_calls or (tools and not traits.lists_tools))
        if all_as_text or not (self.has_tools or traits.writes_calls):
            messages = [*map(_with_calls_as_text, messages)]
        if all_as_text or not (self.has_tools or traits.writes_results):
            messages = _with_results_as_text(messages)
        if tools and all_as_text:
            messages = _with_tools_as_text(messages, tools)
        elif tools:
            variables["tools"] = list(tools)
        return CUT.join(self._tokenizer.render_pieces(messages, **variables))


def has_reasoning(turn: Message) -> bool:
    return bool(turn.get("reasoning_content")) or END_THINK in turn["content"]


def _characters(value: Any) -> int:
    if isinstance(value, str):
        return len(value)
    if isinstance(value, list | tuple):
        return sum(map(_characters, value))
    if isinstance(value, dict):
        return sum(map(_characters, value.values())) + (0 if "role" in value else _characters([*value]))
    return 0


def joined(start: Message, rest: Message) -> Message:
    """The one turn that a prefill makes with the message that completes it."""
    text, reasoning = ((start.get(x) or "") + (rest.get(x) or "") for x in ("content", "reasoning_content"))
    return {**start, **rest, "content": text, "reasoning_content": reasoning or None}


def _whole_turns(conversation: Conversation) -> list[Message]:
    turns: list[Message] = []
    for at, message in enumerate(map(keyed, conversation.messages)):
        turns.append(joined(turns.pop(), message) if at - 1 in conversation.begun else message)
    return turns


def _apart(reply: Message) -> tuple[str, Message]:
    """Splits a reply into its reasoning, which may be inline in its content, and the rest."""
    reasoning, content = reply.get("reasoning_content") or "", reply.get("content") or ""
    if not reasoning and END_THINK in content:
        reasoning, _, content = content.partition(END_THINK)
        reasoning, content = reasoning.lstrip().removeprefix(THINK), content.lstrip("\n")
    return reasoning.strip(), {**reply, "content": content, "reasoning_content": None}


def _with_tools_as_text(turns: list[Message], tools: Sequence[Tool]) -> list[Message]:
    listing = _PLAIN_TOOLS.format("\n".join(_json(tool["function"]) for tool in tools))
    own = [turns[0]["content"]] if turns and turns[0]["role"] == "system" else []
    return [{"role": "system", "content": "\n\n".join([*own, listing])}, *turns[len(own) :]]


def _with_results_as_text(messages: Sequence[Message]) -> list[Message]:
    turns: list[Message] = []
    for role, run in itertools.groupby(messages, lambda message: message["role"]):
        if role == "tool":
            results = (f"<tool_response>\n{message['content']}\n</tool_response>" for message in run)
            turns.append({"role": "user", "content": "\n".join(results)})
        else:
            turns += run
    return turns


def _with_calls_as_text(message: Message) -> Message:
    if "tool_calls" not in message:
        return message
    turn = dict(message)
    calls = [f"{OPEN}\n{_json(call['function'])}\n{CLOSE}" for call in turn.pop("tool_calls") or ()]
    return turn | {"content": "\n".join(filter(None, [turn.get("content"), *calls]))}


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
