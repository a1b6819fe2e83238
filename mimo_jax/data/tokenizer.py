"""A model's tokenizer and chat template, read from and saved as Hugging Face files."""

import datetime
import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Self

import tokenizers
from etils import epath

from mimo_jax import storage
from mimo_jax.data import model_files
from mimo_jax.data.chat_template import render_chat
from mimo_jax.errors import UserError
from mimo_jax.rl.types import Message

Prompt = str | Sequence[Message]

_OLDER_FORMS = ("tokenizer.model", "vocab.json", "merges.txt")  # Unused here, but kept for other tools.
_TEMPLATE_FOLDER = "additional_chat_templates"
TOKENIZER_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    f"{_TEMPLATE_FOLDER}/tool_use.jinja",
    *_OLDER_FORMS,
)

_TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
_CHARACTER_SPECIALS = ("<|unk|>", "<|end|>", "<|system|>", "<|user|>", "<|assistant|>")
_CHARACTER_TEMPLATE = """\
{% for message in messages %}
  {% if message.role not in ['system', 'user', 'assistant'] %}
    {{- raise_exception('the roles are system, user and assistant, not ' ~ message.role) -}}
  {% endif %}
  {{- '<|' + message.role + '|>' + message.content + ('<|end|>' if message.role == 'assistant' else '') -}}
{% endfor %}
{{- '<|assistant|>' if add_generation_prompt else '' -}}
"""


class Tokenizer:
    """Text and chats to token ids, and back. Two tokenizers are equal when their files are.

    Attributes:
        eos_id: The end-of-sequence token, if the files name one. A model may stop at others too.
        vocab_size: One more than the largest id. A model's embedding may have more rows.
    """

    def __init__(self, files: Mapping[str, bytes], folder: epath.PathLike = "") -> None:
        """Builds from the contents of `TOKENIZER_FILES`. `folder` is for error messages."""
        self.date = datetime.date.today()  # What a chat template takes for today.
        self._files = dict(files)

        def parsed(name: str) -> dict[str, Any]:
            return model_files.parse_json(files.get(name, b"{}"), epath.Path(folder) / name)

        spec, settings = parsed("tokenizer.json"), parsed("tokenizer_config.json")
        if "added_tokens_decoder" not in settings:  # The older layout, in which this file has the say.
            settings |= parsed("special_tokens_map.json")
        try:
            self._special_tokens = _named_tokens(settings)
            self._templates = _chat_templates(files, settings)
            self._backend = _backend(spec, settings, self._special_tokens.values())
        except Exception as error:  # `tokenizers` raises plain Exception.
            raise UserError(
                f"cannot use the tokenizer in {folder} ({error}): download its files again"
            ) from error
        vocabulary: dict[str, int] = self._backend.get_vocab()
        self.vocab_size: int = max(vocabulary.values(), default=-1) + 1
        eos = self._special_tokens.get("eos_token")
        self.eos_id: int | None = None if eos is None else vocabulary.get(eos)

    @classmethod
    def load(cls, folder: epath.PathLike) -> Self | None:
        """The tokenizer of a model folder, or None if the folder has none."""
        folder = epath.Path(folder)
        names = [name for name in TOKENIZER_FILES if (folder / name).exists()]
        if not names:
            return None
        if "tokenizer.json" not in names:
            remedy = "copy it from the original model"
            if set(names) & set(_OLDER_FORMS):
                remedy = "write it with transformers' AutoTokenizer.from_pretrained(DIR).save_pretrained(DIR)"
            raise UserError(f"{folder} has {', '.join(names)} but no tokenizer.json: {remedy}")
        return cls({name: model_files.read_bytes(folder / name) for name in names}, folder)

    @classmethod
    def characters(cls, alphabet: str) -> Self:
        """One token a character, for models trained from scratch.

        A chat reads `<|user|>question<|assistant|>answer<|end|>`. Other characters become `<|unk|>`.
        """
        ids = {token: id for id, token in enumerate(dict.fromkeys([*_CHARACTER_SPECIALS, *alphabet]))}
        flags = dict.fromkeys(_TOKEN_FLAGS, False) | {"special": True}
        spec = {
            "version": "1.0",
            "added_tokens": [{"id": ids[token], "content": token, **flags} for token in _CHARACTER_SPECIALS],
            "model": {"type": "BPE", "vocab": ids, "merges": [], "unk_token": "<|unk|>", "fuse_unk": False},
            "decoder": {"type": "Fuse"},
        }
        settings = {
            "tokenizer_class": "PreTrainedTokenizerFast",
            "unk_token": "<|unk|>",
            "eos_token": "<|end|>",
            "pad_token": "<|end|>",
        }
        return cls(
            {
                "tokenizer.json": model_files.json_bytes(spec),
                "tokenizer_config.json": model_files.json_bytes(settings),
                "chat_template.jinja": _CHARACTER_TEMPLATE.encode(),
            }
        )

    def save(self, folder: epath.PathLike) -> None:
        """Writes back the files that were read."""
        for name, content in self._files.items():
            storage.write_whole(epath.Path(folder) / name, content)

    @property
    def has_chat_template(self) -> bool:
        return "default" in self._templates

    def render(self, prompt: Prompt, **variables: Any) -> str:
        """The text that the model continues: raw text as it is, a chat through the template.

        `variables`, such as `enable_thinking` or `tools`, go to the template.
        """
        if isinstance(prompt, str):
            return prompt
        if not self.has_chat_template:
            raise UserError(
                "the prompt is a chat, but this model has no chat template: "
                "set data.prompt_format=text, or use an instruct model"
            )
        with_tools = variables.get("tools") is not None and "tool_use" in self._templates
        template = self._templates["tool_use" if with_tools else "default"]
        clock = {"strftime_now": self.date.strftime}
        return render_chat(template, prompt, **(self._special_tokens | clock | variables))

    def encode_prompts(self, prompts: Sequence[Prompt], **variables: Any) -> list[list[int]]:
        """Each prompt's ids. Raw text gets the tokenizer's own BOS, if any; a template writes its own."""
        texts = [prompt for prompt in prompts if isinstance(prompt, str)]
        chats = [self.render(prompt, **variables) for prompt in prompts if not isinstance(prompt, str)]
        text_ids = iter(self._encode(texts, add_special_tokens=True))
        chat_ids = iter(self._encode(chats, add_special_tokens=False))
        return [next(text_ids if isinstance(prompt, str) else chat_ids) for prompt in prompts]

    def encode(self, text: str) -> list[int]:
        """The ids of `text` alone, with no BOS or EOS added."""
        return self._encode([text], add_special_tokens=False)[0]

    def decode(self, ids: Iterable[int]) -> str:
        """The text, without special tokens and the embedding's spare rows, which have none."""
        known = [int(id) for id in ids if 0 <= id < self.vocab_size]
        return self._backend.decode(known, skip_special_tokens=True)

    def _encode(self, texts: list[str], add_special_tokens: bool) -> list[list[int]]:
        try:
            for text in texts:
                text.encode()
        except UnicodeEncodeError as error:  # JSON can spell half of a surrogate pair.
            around = error.object[max(error.start - 20, 0) : error.end]
            raise UserError(f"the text {around!a} ends in a broken Unicode character: remove it") from error
        encodings = self._backend.encode_batch(texts, add_special_tokens=add_special_tokens)
        return [encoding.ids for encoding in encodings]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Tokenizer) and self._files == other._files

    def __hash__(self) -> int:
        return hash(self._files["tokenizer.json"])


def _named_tokens(settings: Mapping[str, Any]) -> dict[str, str]:
    """`bos_token`, `eos_token` and the like, which templates read as variables."""
    extra = settings.get("extra_special_tokens")
    named = {key: value for key, value in settings.items() if key.endswith("_token")}
    named |= extra if isinstance(extra, dict) else {}
    texts = {key: value.get("content") if isinstance(value, dict) else value for key, value in named.items()}
    return {key: text for key, text in texts.items() if isinstance(text, str)}


def _chat_templates(files: Mapping[str, bytes], settings: Mapping[str, Any]) -> dict[str, str]:
    """Templates by name. Files of their own replace those in `tokenizer_config.json`."""
    names = {"chat_template.jinja": "default", f"{_TEMPLATE_FOLDER}/tool_use.jinja": "tool_use"}
    if from_files := {name: files[file].decode() for file, name in names.items() if file in files}:
        return from_files
    stored = settings.get("chat_template") or {}
    if isinstance(stored, list):
        return {entry["name"]: entry["template"] for entry in stored}
    return {"default": stored} if isinstance(stored, str) else dict(stored)


def _backend(spec: Mapping[str, Any], settings: Mapping[str, Any], named: Iterable[str]) -> Any:
    """The `tokenizers` object, with the added tokens that only `tokenizer_config.json` declares."""
    # Truncation and padding in the file are left over from someone's training run.
    backend: Any = tokenizers.Tokenizer.from_str(json.dumps({**spec, "truncation": None, "padding": None}))
    added = {token["content"] for token in spec.get("added_tokens", ())}
    declared = settings.get("added_tokens_decoder", {})
    for id in sorted(declared, key=int):
        token = declared[id]
        flags = {flag: token[flag] for flag in _TOKEN_FLAGS if flag in token}
        backend.add_tokens([tokenizers.AddedToken(token["content"], **flags)])
        added.add(token["content"])
    vocabulary = spec["model"]["vocab"]
    backend.add_special_tokens([token for token in named if token not in added and token in vocabulary])
    return backend.compile() if hasattr(backend, "compile") else backend  # Needed from tokenizers 1.0.
