"""Finished chats, with tools and reasoning, as OpenAI's fine-tuning files, TRL and ShareGPT write them."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from mimo_jax.data.column_names import CHAT_COLUMNS, REPLY_COLUMNS
from mimo_jax.data.columns import Columns
from mimo_jax.data.media.parts import in_parts
from mimo_jax.data.messages import is_chat, message_of, read_messages
from mimo_jax.data.row_options import NO_COLUMN, RowOptions
from mimo_jax.data.row_prompts import VARIABLES, read_prompt
from mimo_jax.data.rows import Row, check_version, parsed
from mimo_jax.errors import UserError
from mimo_jax.rl.types import Message

FORMAT_VERSION = 1  # Of the rows that a run writes for its teacher.


@dataclasses.dataclass(frozen=True)
class Transcript:
    """One finished chat.

    Attributes:
      messages: Their calls have the arguments as objects. Raw text is two messages, with no template.
      learnt: The indices of the model's turns that the loss covers.
    """

    messages: tuple[Message, ...]
    learnt: tuple[int, ...]
    origin: str
    tools: tuple[Mapping[str, Any], ...] = ()
    raw: bool = False
    template_kwargs: Mapping[str, Any] = dataclasses.field(default_factory=dict)

    def row(self) -> dict[str, Any]:
        """The transcript as a JSON row, which `transcript_of` reads back."""
        row: dict[str, Any] = {"format_version": FORMAT_VERSION}
        if self.raw:
            return row | {"prompt": self.messages[0]["content"], "completion": self.messages[1]["content"]}
        messages = [
            {**message, "weight": 0} if message["role"] == "assistant" and at not in self.learnt else message
            for at, message in enumerate(self.messages)
        ]
        row |= {"messages": [*map(in_parts, messages)], "tools": list(self.tools)}
        return row | ({VARIABLES: dict(self.template_kwargs)} if self.template_kwargs else {})


def is_transcript(row: Row) -> bool:
    return any(row.get(column) is not None for column in (*CHAT_COLUMNS, "completion"))


def raw_transcript(prompt: str, completion: str, origin: str) -> Transcript:
    pair = ({"role": "user", "content": prompt}, {"role": "assistant", "content": completion})
    return Transcript(tuple(message_of(message, origin) for message in pair), (1,), origin, raw=True)


def refuse_undesirable(row: Row) -> None:
    """KTO's data sets mix good replies with bad ones, and tell them apart by `label`."""
    if str(row.get("label")).lower() == "false":
        raise UserError(
            f"{row.origin} has the label false, which marks a reply that must not be learnt; remove such"
            " rows, or rename the column if it means something else"
        )


def transcript_of(row: Row, options: RowOptions | None = None) -> Transcript:
    """From `messages`, or from TRL's `prompt` and `completion`. A turn with `"weight": 0` takes no loss.

    The names of columns and the template in `options` are those of the tasks' rows, and do not apply.
    """
    check_version(row, FORMAT_VERSION)
    column = next((column for column in CHAT_COLUMNS if row.get(column) is not None), "prompt")
    if column == "prompt" and None in (row.get("prompt"), row.get("completion")):
        raise UserError(f'{row.origin} is no transcript: give it "messages", or "prompt" and "completion"')
    refuse_undesirable(row)
    completion, options = row.get("completion") if column == "prompt" else None, options or RowOptions()
    form = options.prompt_format
    if not isinstance(completion, str) or is_chat(completion) or not isinstance(row.get(column), str):
        form = "chat"
    if column != "prompt":  # Text there must be a chat in JSON.
        chat = parsed(row.get(column), f"{row.origin}: column {column!r}")
        row = dataclasses.replace(row, values={**row.values, column: chat})
    own = dataclasses.replace(options, prompt_format=form, prompt_template=None)
    named = {"prompt": column} | ({"tools": "tools"} if row.has("tools") else {})
    left_out = {role: name for role, name in options.columns.items() if name == NO_COLUMN}
    read = read_prompt(Columns(row, row.values, named | left_out), own)
    if isinstance(read.prompt, str):
        return raw_transcript(read.prompt, str(completion), row.origin)
    messages = read.prompt
    if options.system_prompt and messages[0]["role"] != "system":
        messages = [{"role": "system", "content": options.system_prompt}, *messages]
    first = len(messages) if column == "prompt" else 0
    if column != "prompt" and messages[-1]["role"] != "assistant":
        replies = (row.get(name) for name in REPLY_COLUMNS)
        completion = next((x for x in replies if x and (isinstance(x, str) or is_chat(x))), None)
    if completion is not None:
        if isinstance(completion, str) and not is_chat(completion):
            completion = [{"role": "assistant", "content": completion}]
        messages += read_messages(row.unpadded(completion), f"{row.origin}: completion")
    learnt = _learnt(messages, first, row.origin)
    return Transcript(tuple(messages), learnt, row.origin, read.tools, template_kwargs=read.template_kwargs)


def _learnt(messages: list[dict[str, Any]], first: int, origin: str) -> tuple[int, ...]:
    """The indices of the turns to train on. It also removes the `weight` key from the messages."""
    weights = [message.pop("weight", 1) for message in messages]
    if odd := [weight for weight in weights if weight not in (0, 1)]:
        raise UserError(f"{origin} has the weight {odd[0]!r:.40}; a turn's weight is 0 or 1")
    turns = [at for at, message in enumerate(messages) if message["role"] == "assistant"]
    if not (learnt := tuple(at for at in turns if at >= first and weights[at])):
        raise UserError(f"{origin} has no model turn to learn; add an assistant's message, or remove it")
    if learnt[0] == 0:
        raise UserError(f"{origin} opens with the model's turn, which has no prompt; give it weight 0")
    return learnt
