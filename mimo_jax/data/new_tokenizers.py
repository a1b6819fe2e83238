"""The files of a tokenizer for a model that starts from random weights. Digits stay single, as in MiMo."""

import json
import re
from collections.abc import Iterable, Sequence
from typing import Any

import tokenizers
from tokenizers import pre_tokenizers

from mimo_jax.data import model_files

_SPECIALS = ("<|endoftext|>", "<|im_start|>", "<|im_end|>")
MIN_VOCAB_SIZE = 256 + len(_SPECIALS)
_WORD = r"[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]{1,64}|\p{N}| ?[^\s\p{L}\p{N}]{1,64}|\s{1,64}(?!\S)|\s"
_TOOLS_TEMPLATE = """\
{% if tools %}
  {{- '<|im_start|>system\\nTools:\\n<tools>\\n' -}}
  {{- tools | map('tojson') | join('\\n') + '\\n</tools><|im_end|>' -}}
{% endif %}
{% for message in messages %}
  {{- '<|im_start|>' + message.role + '\\n' -}}
  {{- '<think>' + message.reasoning_content + '</think>' if message.reasoning_content else '' -}}
  {{- message.content -}}
  {% for call in message.tool_calls or [] %}
    {{- '<tool_call><function=' + call.function.name + '>' -}}
    {% for key, value in call.function.arguments.items() %}
      {{- '<parameter=' + key + '>' + (value if value is string else value | tojson) + '</parameter>' -}}
    {% endfor %}
    {{- '</function></tool_call>' -}}
  {% endfor %}
  {{- '<|im_end|>' -}}
{% endfor %}
{{- '<|im_start|>assistant\\n' if add_generation_prompt else '' -}}
"""

_CHARACTER_SPECIALS = ("<|unk|>", "<|end|>", "<|system|>", "<|user|>", "<|assistant|>")
_PIECE = r"(?:<[^<>\s\p{N}]+>)+|\p{L}+|\p{N}|[^\p{L}\p{N}<]+"
_CHARACTER_TEMPLATE = """\
{% for message in messages %}
  {% if message.role not in ['system', 'user', 'assistant'] %}
    {{- raise_exception('the roles are system, user and assistant, not ' ~ message.role) -}}
  {% endif %}
  {{- '<|' + message.role + '|>' + message.content + ('<|end|>' if message.role == 'assistant' else '') -}}
{% endfor %}
{{- '<|assistant|>' if add_generation_prompt else '' -}}
"""


def byte_pair_files(texts: Iterable[str], vocab_size: int, specials: Sequence[str]) -> dict[str, bytes]:
    """Byte-level BPE with up to `vocab_size` tokens, and a chat template with tools."""
    learner: Any = tokenizers.Tokenizer(tokenizers.models.BPE())
    words = pre_tokenizers.Split(tokenizers.Regex(_WORD), "isolated")
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    learner.pre_tokenizer = pre_tokenizers.Sequence([words, to_bytes])
    learner.decoder = tokenizers.decoders.ByteLevel()
    _train(learner, texts, vocab_size, [*_SPECIALS, *specials], pre_tokenizers.ByteLevel.alphabet())
    return _files(learner.to_str().encode(), _TOOLS_TEMPLATE, eos_token=_SPECIALS[2], pad_token=_SPECIALS[0])


def character_files(
    alphabet: str, merges: int, texts: Iterable[str], specials: Sequence[str]
) -> dict[str, bytes]:
    """A token for each character, and up to `merges` more from `texts`."""
    specials = (*_CHARACTER_SPECIALS, *specials)
    ids = {token: id for id, token in enumerate(dict.fromkeys([*specials, *alphabet]))}
    flags = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False, "special": True}
    spec = {
        "version": "1.0",
        "added_tokens": [{"id": ids[token], "content": token, **flags} for token in specials],
        "model": {"type": "BPE", "vocab": ids, "merges": [], "unk_token": "<|unk|>", "fuse_unk": False},
        "decoder": {"type": "Fuse"},
    }
    if merges:
        spec = _with_merges(spec, alphabet, merges, texts)
    named = {"unk_token": "<|unk|>", "eos_token": "<|end|>", "pad_token": "<|end|>"}
    return _files(model_files.json_bytes(spec), _CHARACTER_TEMPLATE, **named)


def _with_merges(spec: dict[str, Any], alphabet: str, merges: int, texts: Iterable[str]) -> dict[str, Any]:
    """Byte-pair encoding within words, and within runs of tags or punctuation."""
    pieces = {"type": "Split", "pattern": {"Regex": _PIECE}, "behavior": "Isolated", "invert": False}
    learner: Any = tokenizers.Tokenizer.from_str(json.dumps(spec | {"pre_tokenizer": pieces}))
    specials = [token["content"] for token in spec["added_tokens"]]
    known = re.compile(f"[{re.escape(alphabet)}]+")
    parts = (part for text in texts for part in re.split("|".join(map(re.escape, specials)), text))
    runs = (run for part in parts for run in known.findall(part))
    _train(learner, runs, len(spec["model"]["vocab"]) + merges, specials, list(alphabet))
    return json.loads(learner.to_str())


def _train(learner: Any, texts: Iterable[str], size: int, specials: list[str], alphabet: list[str]) -> None:
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=size,
        min_frequency=2,
        show_progress=False,
        special_tokens=specials,
        initial_alphabet=alphabet,
    )
    learner.train_from_iterator(list(texts), trainer)  # A list, so that a reader's error stays its own.


def _files(spec: bytes, template: str, **named_tokens: str) -> dict[str, bytes]:
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", **named_tokens}
    return {
        "tokenizer.json": spec,
        "tokenizer_config.json": model_files.json_bytes(settings),
        "chat_template.jinja": template.encode(),
    }
