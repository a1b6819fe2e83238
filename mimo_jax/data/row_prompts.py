"""Puts a row's prompt together from all the columns that it needs: for tasks and transcripts alike."""

import dataclasses
import functools
import re
from collections.abc import Callable, Mapping
from typing import Any

from mimo_jax.data import choices, prompt_template
from mimo_jax.data.column_names import CHAT_COLUMNS, USUAL
from mimo_jax.data.columns import Columns
from mimo_jax.data.media.files import SUFFIXES
from mimo_jax.data.media.parts import Supply, marked, pieces_of, read_content, text_only
from mimo_jax.data.messages import checked_text, is_chat, message_of, read_history, read_messages, read_tools
from mimo_jax.data.row_options import NO_COLUMN, RowOptions, checked_variables
from mimo_jax.data.rows import Row, as_text, fold, is_blank, parsed
from mimo_jax.errors import UserError

Chat = list[dict[str, Any]]
VARIABLES = "chat_template_kwargs"
_BY_CHANCE = 10  # A prompt may hold a text of fewer characters without meaning it, as "15" holds "5".
_ONE_TOOL = re.compile(r"""\s*\{\s*["'](type|function|name)["']""")


@dataclasses.dataclass(frozen=True)
class RowPrompt:
    prompt: str | Chat  # A chat has all the row's messages, including a final one of the model's.
    column: str  # The main one that it came from.
    tools: tuple[Mapping[str, Any], ...]
    template_kwargs: Mapping[str, Any]
    joined: tuple[str, ...] = ()  # The columns of context and choices that were added to it.


def read_prompt(columns: Columns, options: RowOptions, labelling: choices.Labelling = "letters") -> RowPrompt:
    """Raw text or a chat. `options.system_prompt` makes it a chat, but is for the caller to put in."""
    row, supply = columns.row, _supply(columns)
    if options.prompt_template:
        column, value = "prompt_template", from_template(columns, options.prompt_template, labelling)
    else:
        column, value = _main_column(columns, options, has_media=bool(supply.columns))
    where, tools = columns.where(column), _listed(columns, "tools", _is_tools, read_tools)
    variables, system = template_kwargs_of(row, options), system_of(columns)
    history = _listed(columns, "history", _is_list, functools.partial(read_history, supply=supply))
    if not isinstance(value, str):
        if options.prompt_format == "text":
            raise UserError(f'{where} does not hold text, which prompt_format "text" needs; use "auto"')
        chat = read_messages(row.unpadded(value), where, supply)
        seen = "\n".join(message["content"] for message in chat)
        history = [] if _repeats(seen, [message["content"] for message in history]) else history
    else:
        chat, seen = [], value
    before, after, joined = (
        ([], [], []) if options.prompt_template else _rest(columns, column, seen, labelling)
    )
    if isinstance(value, str):
        text = "\n\n".join([*before, value, *after])
        needs = {"media": supply.columns, "history": history, "tools": tools}
        if _is_raw(columns, column, options, needs, system):
            text = "\n\n".join([system, text]) if system and system not in text else text
            return RowPrompt(checked_text(text + "\n" * bool(after), where), column, (), {}, tuple(joined))
        chat = [message_of({"role": "user", "content": text}, where, supply)]
    elif joined:
        _surround(chat, before, after, where)
    if unplaced := supply.rest(row.origin):  # As in TRL, they open the user's first turn.
        first = next((message for message in chat if message["role"] == "user"), chat[0])
        first |= marked([*unplaced, *pieces_of(first)])
    opening = int(chat[0]["role"] == "system")
    chat[opening:opening] = history
    if system:
        chat = opened_with(chat, system)
    return RowPrompt(chat, column, tools, variables, tuple(joined))


def opened_with(chat: Chat, system: str) -> Chat:
    """The chat with a row's system text added, before the text of any system message that it has."""
    if chat[0]["role"] != "system":
        return [{"role": "system", "content": system}, *chat]
    if system in chat[0]["content"]:
        return chat
    return [{**chat[0], **marked([f"{system}\n\n", *pieces_of(chat[0])])}, *chat[1:]]


def _supply(columns: Columns) -> Supply:
    for kind in columns.named.keys() & SUFFIXES.keys():
        if columns.named[kind] != NO_COLUMN:
            columns.require(columns.named[kind])
    return Supply.of(columns.row, columns.named)


def _main_column(columns: Columns, options: RowOptions, has_media: bool) -> tuple[str, Any]:
    row, (column, value) = columns.row, columns.find("prompt")
    if has_media and value is None:  # The picture or the sound is all of the question.
        return column or "question", ""
    if column is None:
        raise UserError(
            f"{row.origin} has no prompt column, only {row.names}: name it under columns.prompt,"
            " or put several together with prompt_template"
        )
    if value is None or value == []:
        raise UserError(f"{columns.where(column)} is empty; fill in the prompt or remove the row")
    columns.mark_read(column)
    if isinstance(value, str) and fold(column) in ("prompt", *CHAT_COLUMNS) and is_chat(value):
        return column, parsed(value, columns.where(column))
    if not isinstance(value, str):
        return column, value
    if "prompt" not in columns.named and options.prompt_format != "text":
        # Many data sets repeat the question of a whole chat in a column of its own.
        for other in (name for name in columns.candidates("prompt") if name in CHAT_COLUMNS):
            if is_chat(chat := columns.get(other)) and _asks(chat := parsed(chat, row.origin), value):
                columns.mark_read(other)
                return other, chat
    if fold(column) == "instruction" and (half := columns.get("input")) is not None:  # Alpaca's two halves.
        columns.mark_read("input")
        value = f"{value}\n\n{as_text(half)}"
    return column, value


def _asks(chat: Any, question: str) -> bool:
    texts = (text for message in chat if isinstance(message, Mapping) for text in message.values())
    return any(isinstance(text, str) and question.strip() in text for text in texts)


def from_template(columns: Columns, template: str, labelling: choices.Labelling = "letters") -> str:
    answer, _ = columns.find("answer")

    def text_of(column: str) -> str:
        escape = f"for the braces themselves, write {{{{{column}}}}}"
        columns.require(column, f" (prompt_template names it; {escape})")
        if answer and fold(column) == fold(answer):
            raise UserError(
                f"prompt_template would show the model its answer, the column {column!r}; {escape},"
                " or name another column as columns.answer"
            )
        if isinstance(value := columns.get(column), list) and is_chat(value):
            raise UserError(f"{columns.where(column)} holds a chat, and prompt_template takes text; drop one")
        columns.mark_read(column)
        is_choices = fold(column) in (*USUAL["choices"], fold(columns.named.get("choices", "")))
        if is_choices and (found := choices.choices_in(value, column)):
            return found.text(labelling)
        return "" if value is None else as_text(value)

    text, names = prompt_template.filled(template, text_of), prompt_template.columns_in(template)
    if all(columns.get(name) is None for name in names):
        raise UserError(f"{columns.where(names[0])} is empty; fill in the prompt or remove the row")
    return text


def choices_of(columns: Columns) -> choices.Choices | None:
    column, value = columns.find("choices")
    if column is not None and value is not None:
        return choices.choices_in(value, column)
    return None if "choices" in columns.named else choices.one_in_each_column(columns.row)


def _rest(
    columns: Columns, main: str, prompt: str, labelling: choices.Labelling
) -> tuple[list[str], list[str], list[str]]:
    """The texts to add before and after the prompt, and their columns. Text already in it is skipped."""
    before, after, joined, answer = [], [], [], fold(columns.named.get("answer", ""))

    for column in columns.candidates("context"):
        if fold(column) not in (fold(main), answer) and (value := columns.get(column)) is not None:
            columns.mark_read(column)
            if not _repeats(prompt, value):
                before.append(as_text(value))
                joined.append(column)
    if answer != "input" and (given := _input_to(columns, main, prompt)):
        columns.mark_read("input")
        after.append(given)
        joined.append("input")
    if (found := choices_of(columns)) and fold(found.columns[0]) not in (fold(main), answer):
        columns.mark_read(*found.columns)
        # "A cat or a dog?" holds its choices, but not the labels by which its answer names one.
        lettered = _letters_only(found.text("letters")) in _letters_only(prompt)
        if not (lettered or (_holds(prompt, found.items) and fold(main) in ("prompt", *CHAT_COLUMNS))):
            after.append(found.text(labelling))
            joined += found.columns
    return before, after, joined


def _input_to(columns: Columns, main: str, prompt: str) -> str | None:
    """The `input` column that goes with a question, unless it only repeats the question in some format."""
    if fold(main) not in ("question", "problem", "query") or "context" in columns.named:
        return None
    if not isinstance(value := columns.get("input"), str | int | float) or is_chat(value):
        return None
    return None if _repeats(prompt, value) or _repeats(str(value), prompt) else str(value)


def _texts(value: Any) -> list[str]:
    return [" ".join(as_text(x).split()) for x in (value if isinstance(value, list | tuple) else [value])]


def _holds(prompt: str, value: Any) -> bool:
    (whole,) = _texts(prompt)
    return all(text in whole for text in _texts(value))


def _repeats(prompt: str, value: Any) -> bool:
    """Whether the prompt already contains the value. A short value must be a whole line to count."""
    if sum(map(len, texts := _texts(value))) >= _BY_CHANCE:
        return _holds(prompt, value)
    return {*texts} <= {"", *_texts(prompt.split("\n"))}


def _letters_only(text: str) -> str:
    return "".join(filter(str.isalnum, text))


def _surround(chat: Chat, before: list[str], after: list[str], where: str) -> None:
    """Context opens the user's first turn, and choices close the last."""
    asked = [message for message in chat if message["role"] == "user"] or chat[:1]
    opening, closing = "".join(f"{text}\n\n" for text in before), "".join(f"\n\n{text}" for text in after)
    asked[0] |= marked([checked_text(opening, where), *pieces_of(asked[0])])
    asked[-1] |= marked([*pieces_of(asked[-1]), checked_text(closing, where)])


def _is_raw(
    columns: Columns, column: str, options: RowOptions, needs: Mapping[str, Any], system: str | None
) -> bool:
    """Whether the prompt is raw text. `needs` holds the parts of the row that only a chat can carry."""
    need = next((name for name, given in needs.items() if given), None)
    if options.prompt_format == "text" and need:
        raise UserError(
            f'{columns.row.origin} has {need}, which stand only in a chat; use prompt_format "auto"'
            + ("" if need == "media" else f", or columns.{need}={NO_COLUMN}")
        )
    if options.prompt_format != "auto":
        return options.prompt_format == "text"
    if need or options.system_prompt:
        return False
    if options.trained_format:
        return options.trained_format == "text"
    has_variables = options.chat_template_kwargs or columns.get(VARIABLES)
    return fold(column) == "prompt" and not (system or has_variables)


def system_of(columns: Columns) -> str | None:
    column, value = columns.find("system")
    if isinstance(value, list) and value and all(isinstance(x, Mapping) and "text" in x for x in value):
        value = read_content(value, columns.where(column), text_only())  # Anthropic's blocks.
    elif value is None or not (isinstance(value, str) or "system" in columns.named):
        return None
    columns.mark_read(column)
    return checked_text(as_text(value), columns.where(column))


def _is_list(value: Any) -> bool:
    """Whether it is a list of lists or objects, perhaps as JSON. Anything else is no history or tool list."""
    if isinstance(value, str):
        return "".join(value[:64].split()).startswith(("[[", "[(", "[{", '["{', "['{", "[]"))
    return isinstance(value, list | tuple) and all(
        isinstance(item, list | tuple | Mapping) or str(item).lstrip().startswith("{") for item in value
    )


def _is_tools(value: Any) -> bool:
    return bool(isinstance(value, str | Mapping) and _ONE_TOOL.match(as_text(value))) or _is_list(value)


def _listed(columns: Columns, role: str, fits: Callable[[Any], bool], read: Callable[[Any, str], Any]) -> Any:
    """The history or the tools, from the column that the user names, or else from a usual one that `fits`."""
    column, value = columns.find(role)
    if value is None or not (role in columns.named or fits(value)):
        return ()
    columns.mark_read(column)
    try:
        return read(columns.row.unpadded(value), columns.where(column))
    except UserError as error:
        raise UserError(f"{error} (if it is not for the model, set columns.{role}={NO_COLUMN})") from error


def template_kwargs_of(row: Row, options: RowOptions) -> Mapping[str, Any]:
    """The chat template's variables: those of the options, overridden by the row's own."""
    if is_blank(own := row.get(VARIABLES)) or not own:
        return options.chat_template_kwargs
    where = f"{row.origin}: column {VARIABLES!r}"
    return {**options.chat_template_kwargs, **checked_variables(parsed(row.unpadded(own), where), where)}
