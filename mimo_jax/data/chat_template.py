"""Renders Hugging Face chat templates to the same text as transformers, in Jinja's sandbox."""

import functools
import json
from collections.abc import Sequence
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.nodes
import jinja2.parser

from mimo_jax.data.template_limits import LimitedEnvironment, TemplateOverrun, concatenated, render
from mimo_jax.errors import UserError
from mimo_jax.rl.types import Message

_MAX_INDENT = 64


def render_chat(template: str, messages: Sequence[Message], /, **variables: Any) -> str:
    """The text of a chat, by default ending in the header of the assistant's next turn."""
    if not messages:
        raise UserError("a chat prompt needs at least one message")
    defaults = {"add_generation_prompt": True, "tools": None, "documents": None}
    try:
        return render(_compile(template), {**defaults, **variables, "messages": [*map(_plain, messages)]})
    except TemplateOverrun as error:
        raise TemplateOverrun(
            f"the model's chat template {error}: mend its chat_template.jinja, or use another model's"
        ) from error
    except jinja2.TemplateSyntaxError as error:
        raise UserError(f"the model's chat template is broken at line {error.lineno}: {error}") from error
    except Exception as error:  # A template is a program, and can raise anything.
        raise UserError(f"the model's chat template rejects these messages: {error}") from error


def _plain(message: Message) -> dict[str, Any]:
    """Drops SFT's weight and null fields, which templates would print, and adds aliases for reasoning."""
    fields = {key: value for key, value in message.items() if value is not None and key != "weight"}
    for name in ("reasoning_content", "thinking", "reasoning"):
        if name in fields:
            return {"thinking": fields[name], **fields, "reasoning_content": fields[name]}
    return fields


@functools.lru_cache(maxsize=16)
def _compile(template: str) -> jinja2.Template:
    extensions = [_GenerationTag, jinja2.ext.loopcontrols]
    environment = LimitedEnvironment(
        {"tojson": _to_json}, trim_blocks=True, lstrip_blocks=True, extensions=extensions
    )
    environment.globals["raise_exception"] = _raise_exception
    return environment.load(template)


class _GenerationTag(jinja2.ext.Extension):
    """`{% generation %}` marks the assistant's text for loss masks. Here it only prints its body."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: jinja2.parser.Parser) -> jinja2.nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return jinja2.nodes.Scope(body, lineno=line)


def _to_json(
    value: Any,
    ensure_ascii: bool = False,
    indent: Any = None,
    separators: Any = None,
    sort_keys: bool = False,
) -> str:
    """Jinja's own filter sorts keys and escapes HTML; models were trained on neither."""
    widths = [indent if isinstance(indent, int) else len(indent or ""), *map(len, separators or ())]
    if max(widths) > _MAX_INDENT:
        raise TemplateOverrun(f"pads JSON with more than {_MAX_INDENT} characters")
    encoder = json.JSONEncoder(
        ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )
    # Indentation grows with the square of the depth, so it is metered as it is written.
    return encoder.encode(value) if indent is None else concatenated(encoder.iterencode(value))


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
