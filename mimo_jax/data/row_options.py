"""How rows become prompts: the keys under `data` that `train`, `eval`, `sample` and `score` share."""

import dataclasses
import re
from collections.abc import Mapping
from typing import Any, Literal

from mimo_jax.data.media.files import SUFFIXES
from mimo_jax.data.prompt_template import columns_in
from mimo_jax.errors import UserError, suggest

PromptFormat = Literal["auto", "chat", "text"]
NO_COLUMN = "none"
_ROLES = ("prompt", "answer", "system", "context", "choices", "history", "tools", *SUFFIXES)
OUR_VARIABLES = ("messages", "tools", "add_generation_prompt", "continue_final_message")


@dataclasses.dataclass(frozen=True)
class RowOptions:
    """The options that turn a row into a prompt. docs/data.md has examples.

    Attributes:
      columns: The column's name for each role, dotted if nested. Other roles are detected.
      system_prompt: Opens the chat, in place of the row's own system message.
      prompt_format: "text" is continued as it stands; "chat" makes text a user turn. "auto" is "text" only
        for a string in a column called `prompt` with nothing that needs a chat, as in TRL.
      prompt_template: Text in which `{name}` stands for a column. It is the whole prompt.
      chat_template_kwargs: Variables for the model's chat template. A row's own override them.
      trained_format: What "auto" makes of text in any column, for a model whose training is known.
    """

    columns: Mapping[str, str] = dataclasses.field(default_factory=dict)
    system_prompt: str | None = None
    prompt_format: str = "auto"
    prompt_template: str | None = None
    chat_template_kwargs: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    trained_format: str | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.columns, Mapping):
            raise UserError(
                f'columns must be a mapping such as {{"prompt": "question"}}, not {self.columns!r}'
            )
        for role in self.columns:
            if role not in _ROLES:
                raise UserError(f"columns has the unknown key {role!r}; {suggest(role, _ROLES)}")
        if self.prompt_format not in (formats := ("auto", "chat", "text")):
            raise UserError(
                f"prompt_format is {self.prompt_format!r}; {suggest(self.prompt_format, formats)}"
            )
        if self.prompt_format == "text" and self.system_prompt:
            raise UserError(
                'prompt_format "text" has no place for a system prompt: drop it, or use prompt_format "chat"'
            )
        if self.prompt_template and not columns_in(self.prompt_template):
            raise UserError("prompt_template names no column; write one in single braces, as in {question}")
        object.__setattr__(self, "columns", {role: name for role, name in self.columns.items() if name})
        given = checked_variables(self.chat_template_kwargs, "chat_template_kwargs")
        object.__setattr__(self, "chat_template_kwargs", given)

    @classmethod
    def of(cls, keys: Mapping[str, Any]) -> "RowOptions":
        """Builds the options from a mapping such as a config's `data`, ignoring other keys and None."""
        names = (field.name for field in dataclasses.fields(cls))
        return cls(**{name: keys[name] for name in names if keys.get(name) is not None})


def checked_variables(given: Any, where: str) -> dict[str, Any]:
    """Checks a template's variables, and converts text from flags and tables: to Jinja, "false" is true."""
    if not (isinstance(given, Mapping) and all(isinstance(name, str) for name in given)):
        raise UserError(f'{where} is {given!r:.60}; write it as {{"enable_thinking": false}}')
    if taken := [name for name in OUR_VARIABLES if name in given]:
        raise UserError(f"{where} has {taken[0]!r}, which follows from the row; remove it")
    return {name: _meant(value) if isinstance(value, str) else value for name, value in given.items()}


def _meant(text: str) -> Any:
    # Templates compare with the word "none", as in reasoning_effort, so that one stays text.
    if (word := text.strip().lower()) in ("true", "false"):
        return word == "true"
    return int(word) if re.fullmatch(r"0|-?[1-9][0-9]{0,8}", word) else text
