"""Tokenizers whose chat templates know tools and reasoning."""

import json
import string

from mimo_jax.data.tokenizer import Tokenizer

# MiMo-V2.6's turns, with the special tokens of `Tokenizer.characters`.
MIMO_TEMPLATE = """\
{%- if tools %}<|system|><tools>{% for tool in tools %}{{ tool | tojson }}{% endfor %}</tools><|end|>
{%- endif %}
{%- for m in messages %}
  {%- if m.role == 'assistant' %}<|assistant|><think>{{ m.reasoning_content }}</think>{{ m.content }}
    {%- for call in m.tool_calls %}<tool_call><function={{ call.function.name }}>
      {%- for key, value in call.function.arguments.items() -%}
        <parameter={{ key }}>{{ value if value is string else value | tojson }}</parameter>
      {%- endfor %}</function></tool_call>
    {%- endfor %}<|end|>
  {%- else %}<|user|>{{ m.role }}:{{ m.content }}<|end|>
  {%- endif %}
{%- endfor %}
{%- if add_generation_prompt %}<|assistant|>{{ '<think></think>' if enable_thinking is false }}{% endif %}"""


def tool(name, **types):
    properties = {key: {"type": kind} for key, kind in types.items()}
    return {"type": "function", "function": {"name": name, "parameters": {"properties": properties}}}


def chat_tokenizer(template=MIMO_TEMPLATE, words=(), specials=()):
    """A token for each ASCII character, and for each of `words`."""
    plain = Tokenizer.characters(string.printable, specials=specials)
    added = {plain.vocab_size + i: {"content": word, "special": False} for i, word in enumerate(words)}
    settings = json.loads(plain._files["tokenizer_config.json"]) | {"added_tokens_decoder": added}
    files = {"tokenizer_config.json": json.dumps(settings), "chat_template.jinja": template}
    return Tokenizer(plain._files | {name: text.encode() for name, text in files.items()})


def chat_ids(tokenizer, chat, **variables):
    return tokenizer.encode_pieces(tokenizer.render_pieces(chat, **variables))
