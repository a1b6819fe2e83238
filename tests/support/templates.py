"""Tokenizers and chat templates of the kinds that released models have."""

import functools
import importlib.util
import json
import pathlib
import string

import pytest
import tokenizers
from support.models import LLAMA
from tokenizers import decoders, normalizers, pre_tokenizers

from mimo_jax.checkpoint.huggingface import ModelCard
from mimo_jax.data.template_traits import end_of_turn_id
from mimo_jax.data.tokenizer import Tokenizer

MIMO = """\
{{- mood }}{% if tools %}<|im_start|>system{{ '\\n' }}<tools>{{ tools | tojson }}</tools><|im_end|>{% endif %}
{%- for m in messages %}<|im_start|>{{ m.role ~ '\\n' }}
  {%- if m.role == 'assistant' %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}
  {%- for call in m.tool_calls %}<tool_call><function={{ call.function.name }}>
    {%- for key, value in call.function.arguments.items() %}<parameter={{ key }}>{{ value }}</parameter>
    {%- endfor %}</function></tool_call>
  {%- endfor %}<|im_end|>
{%- endfor %}
{%- if add_generation_prompt %}<|im_start|>assistant{{ '\\n' }}
  {{- '<think></think>' if enable_thinking is false }}
{%- endif %}"""
LLAMA_2 = """\
{%- set own = messages | selectattr('role', 'eq', 'system') | map(attribute='content') | join %}
{%- for m in messages if m.role != 'system' %}
  {%- if m.role == 'assistant' %}{{ ' ' ~ m.content.strip() ~ ' ' ~ eos_token }}
  {%- else %}{{ bos_token }}[INST] {{ '<<SYS>>\\n' ~ own ~ '\\n<</SYS>>\\n\\n' if own and loop.first }}
    {{- m.content.strip() }} [/INST]
  {%- endif %}
{%- endfor %}"""
# The system prompt moves to the last message, if that is the user's.
MISTRAL = """\
{{- bos_token }}
{%- for m in messages if m.role != 'system' %}
  {%- if m.role == 'user' %}
    {%- if tools and messages[-1].role != 'user' or tools and loop.last -%}
      [AVAILABLE_TOOLS] {{ tools | tojson }}[/AVAILABLE_TOOLS]
    {%- endif -%}
    [INST] {{ messages[0].content ~ '\\n\\n' if loop.last and messages[0].role == 'system' }}
    {{- m.content }}[/INST]
  {%- elif m.role == 'tool' %}[TOOL_RESULTS] {{ m.content }}[/TOOL_RESULTS]
  {%- elif m.tool_calls %}[TOOL_CALLS] {{ m.tool_calls | map(attribute='function') | list | tojson }}</s>
  {%- else %}{{ ' ' ~ m.content | trim }}</s>
  {%- endif %}
{%- endfor %}"""
# It opens the reasoning in the prompt, and never writes any in a finished turn.
R1 = """\
{{- bos_token }}
{%- for m in messages %}
  {%- if m.role == 'assistant' %}<｜Assistant｜>{{ m.content.split('</think>') | last }}{{ eos_token }}
  {%- else %}{{ '<｜User｜>' if m.role == 'user' }}{{ m.content }}
  {%- endif %}
{%- endfor %}
{%- if add_generation_prompt %}<｜Assistant｜><think>{{ '\\n' }}{% endif %}"""

TAGS = ["<think>", "</think>", "<tool_call>", "</tool_call>"]
# The BOS, the EOS, the other special tokens, those that are added but not special, and how words are cut.
_QWEN = (
    None,
    "<|endoftext|>",
    ["<|im_start|>", "<|im_end|>"],
    [*TAGS, "<tool_response>", "</tool_response>"],
    "bytes",
)
_HEADERS = ["<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>", "<|python_tag|>"]
_BRACKETS = [f"[{end}{name}]" for name in ("INST", "AVAILABLE_TOOLS", "TOOL_RESULTS") for end in ("", "/")]
_VOCABULARIES = {
    "mimo": (None, "<|endoftext|>", ["<|im_start|>", "<|im_end|>", *TAGS, "<answer>"], [], "bytes"),
    "qwen": _QWEN,
    "llama3": ("<|begin_of_text|>", "<|end_of_text|>", _HEADERS, [], "bytes"),
    "llama2": ("<s>", "</s>", [], [], "space before each part"),
    "mistral": ("<s>", "</s>", [*_BRACKETS, "[TOOL_CALLS]"], [], "space before the text"),
    "deepseek": (
        "<｜begin｜>",
        "<｜end▁of▁sentence｜>",
        [],
        ["<｜User｜>", "<｜Assistant｜>", *TAGS],
        "bytes",
    ),
}
OWN = {"mimo": MIMO, "llama2": LLAMA_2, "mistral-v0.3": MISTRAL, "deepseek-like": R1}
_SHIPPED = ["qwen2_5", "qwen3", "qwen3_5_think", "qwen3_5_nothink", "qwen3_coder", "llama3", "llama3_1"]
_SHIPPED += ["mistral", "mistral_v3", "deepseek_r1_distill"]
KINDS = [*OWN, *(pytest.param(name, marks=pytest.mark.oracle) for name in _SHIPPED)]
_WORDS = "The answer is Paris.\n\nAdd two. user assistant system\nI think <b> a<\n Four Thanks Hm 2+2= Done"


def template_of(kind):
    if kind in OWN:
        return OWN[kind]
    if not (trl := importlib.util.find_spec("trl")):
        pytest.skip("TRL, which ships these templates, is not installed")
    return (pathlib.Path(trl.origin).with_name("chat_templates") / f"{kind}.jinja").read_text()


def _backend(words):
    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    if words == "bytes":
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        backend.decoder, alphabet = decoders.ByteLevel(), pre_tokenizers.ByteLevel.alphabet()
    else:
        backend.pre_tokenizer, alphabet = (
            pre_tokenizers.Metaspace(prepend_scheme="first"),
            [*string.printable],
        )
        backend.decoder = decoders.Metaspace()
    trainer = tokenizers.trainers.BpeTrainer(show_progress=False, initial_alphabet=alphabet)
    backend.train_from_iterator(_WORDS.split("\n") if words != "bytes" else [_WORDS + "\n\n"], trainer)
    if words == "space before each part":
        backend.pre_tokenizer = None
        backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    return backend


@functools.cache
def tokenizer_of(kind, template=None):
    """Its EOS is a base model's, where the family has one."""
    bos, eos, specials, plain, words = next(x for name, x in _VOCABULARIES.items() if kind.startswith(name))
    backend = _backend(words)
    backend.add_special_tokens([*filter(None, [bos]), eos, *specials])
    backend.add_tokens([tokenizers.AddedToken(token, normalized=False) for token in plain])
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": bos, "eos_token": eos}
    files = {
        "tokenizer.json": backend.to_str(),
        "tokenizer_config.json": json.dumps(settings),
        "chat_template.jinja": template or template_of(kind),
    }
    return Tokenizer({name: text.encode() for name, text in files.items()})


def card_of(tokenizer):
    return ModelCard(LLAMA, tokenizer, tuple(dict.fromkeys([tokenizer.eos_id, end_of_turn_id(tokenizer)])))
