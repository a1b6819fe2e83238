"""Renders Hugging Face chat templates to the same text as transformers, in Jinja's sandbox."""

import functools
import json
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.nodes
import jinja2.parser
import jinja2.sandbox

from mimo_jax.errors import UserError
from mimo_jax.rl.types import Message


def render_chat(template: str, messages: Sequence[Message], **variables: Any) -> str:
    """The text of a chat, by default ending in the header of the assistant's next turn."""
    if not messages:
        raise UserError("a chat prompt needs at least one message")
    variables = {"add_generation_prompt": True, "tools": None, "documents": None, **variables}
    try:
        return _compile(template).render(messages=[_plain(message) for message in messages], **variables)
    except jinja2.TemplateSyntaxError as error:
        raise UserError(f"the model's chat template is broken at line {error.lineno}: {error}") from error
    except Exception as error:  # A template is a program, and can raise anything.
        raise UserError(f"the model's chat template rejects these messages: {error}") from error


def _plain(message: Message) -> dict[str, Any]:
    """Drops null fields, which templates would print, and gives reasoning the names that they read."""
    fields = {key: value for key, value in message.items() if value is not None}
    for name in ("reasoning_content", "thinking", "reasoning"):
        if name in fields:
            return {"thinking": fields[name], **fields, "reasoning_content": fields[name]}
    return fields


@functools.lru_cache(maxsize=16)
def _compile(template: str) -> jinja2.Template:
    environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, jinja2.ext.loopcontrols]
    )
    environment.filters["tojson"] = _to_json
    environment.globals["raise_exception"] = _raise_exception
    return environment.from_string(template)


class _GenerationTag(jinja2.ext.Extension):
    """`{% generation %}` marks the assistant's text for loss masks. Here it only prints its body."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: jinja2.parser.Parser) -> jinja2.nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return jinja2.nodes.CallBlock(self.call_method("_body"), [], [], body, lineno=line)

    def _body(self, caller: Callable[[], str]) -> str:
        return caller()


def _to_json(
    value: Any,
    ensure_ascii: bool = False,
    indent: Any = None,
    separators: Any = None,
    sort_keys: bool = False,
) -> str:
    """Jinja's own filter sorts keys and escapes HTML; models were trained on neither."""
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
