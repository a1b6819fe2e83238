"""A model's tokenizer and chat template, read from and saved as Hugging Face files."""

import datetime
import hashlib
import json
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Self

import numpy as np
import tokenizers
from etils import epath

from mimo_jax import storage
from mimo_jax.data import model_files, new_tokenizers
from mimo_jax.data.chat_template import render_chat
from mimo_jax.data.media import placeholders
from mimo_jax.data.media.items import Encoders
from mimo_jax.data.reserved import ReservedTokens, is_tag, marks_turns
from mimo_jax.errors import UserError
from mimo_jax.rl.media import Inset, Kind
from mimo_jax.rl.types import Message, Segment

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

# A byte-level vocabulary writes a visible Latin-1 byte as itself, and the others as characters from 256 on.
_VISIBLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_OF = {chr(byte): byte for byte in _VISIBLE} | {
    chr(0x100 + place): byte for place, byte in enumerate(sorted(set(range(256)) - set(_VISIBLE)))
}
_TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
_FEW_CHARACTERS = 2048  # Quicker to encode than to hand to other threads.
_LEAD = 48  # The characters before a text that may decide its first tokens.


class Tokenizer:
    """Text and chats to token ids, and back. Two tokenizers are equal when their files are.

    Attributes:
        eos_id: The end-of-sequence token, if the files name one. A model may stop at others too.
        vocab_size: One more than the largest id. A model's embedding may have more rows.
        special_tokens: The text of each special token, by id.
        hidden_tokens: Those that `decode` leaves out: all but the tags of reasoning, answers and calls.
        added_tokens: The id of each token that is matched whole, special or not, by its text.
        named_tokens: `bos_token` and the like, which templates read.
        reserved: The tokens that no text in a chat becomes.
        longest_token: The most characters that one token stands for, or more.
        encoders: The model's media encoders, which decide how many placeholders a picture or a sound takes.
    """

    encoders = Encoders()

    def __init__(self, files: Mapping[str, bytes], folder: epath.PathLike = "") -> None:
        """Builds from the contents of `TOKENIZER_FILES`. `folder` is for error messages."""
        self.date = datetime.date.today()  # What a chat template takes for today.
        self._files = dict(files)

        def parsed(name: str) -> dict[str, Any]:
            return model_files.parse_json(files.get(name, b"{}"), epath.Path(folder) / name)

        spec, settings = parsed("tokenizer.json"), parsed("tokenizer_config.json")
        if "added_tokens_decoder" not in settings:  # In the older layout, this other file takes precedence.
            settings |= parsed("special_tokens_map.json")
        try:
            self.named_tokens = _named_tokens(settings)
            self._templates = _chat_templates(files, settings)
            self._backend = _backend(spec, settings, self.named_tokens.values())
        except Exception as error:  # `tokenizers` raises plain Exception.
            raise UserError(
                f"cannot use the tokenizer in {folder} ({error}): download its files again"
            ) from error
        vocabulary: dict[str, int] = self._backend.get_vocab()
        self.vocab_size: int = max(vocabulary.values(), default=-1) + 1
        self.longest_token: int = max(map(len, vocabulary), default=1)
        added = self._backend.get_added_tokens_decoder()
        self.special_tokens: dict[int, str] = {id: t.content for id, t in added.items() if t.special}
        self._added = {id: token.content for id, token in added.items()}
        self.added_tokens: dict[str, int] = {token: id for id, token in self._added.items()}
        self.hidden_tokens = frozenset(id for id, token in self.special_tokens.items() if not is_tag(token))
        flagged = {*self.special_tokens.values(), *self.named_tokens.values()}
        self.reserved = ReservedTokens(
            t for t in self.added_tokens if t in flagged or marks_turns(t, self._templates.values())
        )
        decoder = spec.get("decoder") or {}
        self._decoders = {part.get("type") for part in decoder.get("decoders", [decoder])}
        self._bytes: dict[int, bytes] = {}
        eos = self.named_tokens.get("eos_token")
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
    def characters(
        cls, alphabet: str, merges: int = 0, texts: Iterable[str] = (), specials: Sequence[str] = ()
    ) -> Self:
        """Makes a character tokenizer, for models trained from scratch.

        Args:
          alphabet: The characters that get a token. Others become `<|unk|>`.
          merges: The most byte-pair merges to learn in addition.
          texts: What the merges are learnt from.
          specials: Further special tokens.

        Returns:
          A tokenizer whose chats read `<|user|>question<|assistant|>answer<|end|>`.
        """
        return cls(new_tokenizers.character_files(alphabet, merges, texts, specials))

    @classmethod
    def byte_pairs(cls, texts: Iterable[str], vocab_size: int, specials: Sequence[str] = ()) -> Self:
        """Trains a byte-level BPE tokenizer like MiMo's on `texts`. It encodes any text without loss."""
        return cls(new_tokenizers.byte_pair_files(texts, vocab_size, specials))

    def save(self, folder: epath.PathLike) -> None:
        """Writes back the files that were read."""
        for name, content in self._files.items():
            storage.write_whole(epath.Path(folder) / name, content)

    @property
    def digest(self) -> str:
        return hashlib.sha256(repr(sorted(self._files.items())).encode()).hexdigest()

    def differs_from(self, other: Self) -> str | None:
        """Describes the first id that is another token, or unused, in `other`. None if all agree."""
        for token, id in sorted(self._backend.get_vocab().items(), key=lambda pair: pair[1]):
            if (theirs := other._backend.id_to_token(id)) != token:
                other_meaning = "unused" if theirs is None else f"{theirs!r:.40}"
                return f"id {id} is {token!r:.40} in one and {other_meaning} in the other"
        return None

    @property
    def has_chat_template(self) -> bool:
        return "default" in self._templates

    def render(self, messages: Sequence[Message], /, **variables: Any) -> str:
        """A chat as the template writes it with these `variables`. Media are keys; see `placeholders`."""
        if not self.has_chat_template:
            raise UserError(
                "the prompt is a chat, but this model has no chat template: "
                "set data.prompt_format=text, or use an instruct model"
            )
        with_tools = variables.get("tools") is not None and "tool_use" in self._templates
        template = self._templates["tool_use" if with_tools else "default"]
        clock = {"strftime_now": lambda form: self.date.strftime(form[:256])}  # A field may be padded a lot.
        return render_chat(
            template, [*map(placeholders.keyed, messages)], **(self.named_tokens | clock | variables)
        )

    def render_pieces(self, messages: Sequence[Message], /, **variables: Any) -> list[str]:
        """Renders for `encode_turn`, split inside each reserved token that the arguments spell out."""
        return self.reserved.pieces(self.render, messages, variables)

    def encode(self, text: str) -> list[int]:
        """The ids of `text` alone, with no BOS or EOS added."""
        return self.encode_texts([text])[0]

    def encode_prompts(self, texts: Sequence[str]) -> list[list[int]]:
        """The ids of raw prompts, which get the tokenizer's own BOS, if any. A template writes its own."""
        return self.encode_texts(texts, add_special_tokens=True)

    def encode_texts(self, texts: Sequence[str], add_special_tokens: bool = False) -> list[list[int]]:
        try:
            for text in texts:
                text.encode()
        except UnicodeEncodeError as error:  # JSON can spell half of a surrogate pair.
            around = error.object[max(error.start - 20, 0) : error.end]
            raise UserError(f"the text {around!a} ends in a broken Unicode character: remove it") from error
        if sum(map(len, texts)) < _FEW_CHARACTERS:
            return [self._backend.encode(text, add_special_tokens=add_special_tokens).ids for text in texts]
        encodings = self._backend.encode_batch_fast(texts, add_special_tokens=add_special_tokens)
        return [encoding.ids for encoding in encodings]

    def encode_cut(self, texts: Sequence[Sequence[str]]) -> list[list[int]]:
        """`encode_pieces` for many at once."""
        firsts = self.encode_texts([pieces[0] for pieces in texts])
        return [ids + self._encode_inner(pieces[1:]) for ids, pieces in zip(firsts, texts, strict=True)]

    def encode_pieces(self, pieces: Sequence[str], after: str = "") -> list[int]:
        """The ids of the joined text, with no token across a cut.

        They go on from the ids of the text `after`, as the model would have to write them.
        """
        if not after:
            return self.encode_cut([pieces])[0]
        # A key for media, or a cut, is no text.
        end = re.split("[\ud800-\udfff]", after[-_LEAD:])[-1]
        lead, both = self.encode_texts([end, end + pieces[0]])
        if lead and both[: len(lead)] == lead:
            return both[len(lead) :] + self._encode_inner(pieces[1:])
        return self._encode_inner(pieces)

    def _encode_inner(self, pieces: Sequence[str]) -> list[int]:
        if not pieces:
            return []
        # Some tokenizers put a space before a text. Encoding after a line break avoids that.
        lead, *rest = self.encode_texts(["\n", *(f"\n{piece}" for piece in pieces)])
        joined = []
        for piece, ids in zip(pieces, rest, strict=True):
            joined += ids[len(lead) :] if ids[: len(lead)] == lead else self.encode(piece)
        return joined

    def encode_turn(self, pieces: Sequence[str], messages: Iterable[Message], after: str = "") -> Segment:
        """`encode_pieces`, with placeholders where keys stand for the media of these messages."""
        if not (media := placeholders.by_key(messages)):
            return Segment(np.array(self.encode_pieces(pieces, after), np.int32))
        texts, items = placeholders.around_items(pieces, media, self.encoders)
        ids, insets = self.encode_pieces(texts[0], after), []
        for item, text in zip(items, texts[1:], strict=True):
            insets.append(Inset(len(ids), item))
            ids += [self._placeholder(item.media.kind)] * item.tokens + self.encode_pieces(text)
        return Segment(np.array(ids, np.int32), media=tuple(insets))

    def _placeholder(self, kind: Kind) -> int:
        for token in (tokens := placeholders.tokens_for(kind)):
            if self._backend.token_to_id(token) is None:
                raise UserError(f"the tokenizer has no {token} to mark {kind} with; use the model's own")
        return self._backend.token_to_id(tokens[1])

    def token_bytes(self, id: int) -> bytes:
        """What a token adds to a text, which may be part of a character. Special tokens are spelt out."""
        if id not in self._bytes:
            self._bytes[id] = self._spell(id)
        return self._bytes[id]

    def _spell(self, id: int) -> bytes:
        token = self._backend.id_to_token(id)
        if token is None or id in self._added:
            return self._added.get(id, "").encode()
        if "ByteLevel" in self._decoders and set(token) <= _BYTE_OF.keys():
            return bytes(_BYTE_OF[character] for character in token)
        if "ByteFallback" in self._decoders and re.fullmatch("<0x[0-9A-F]{2}>", token):
            return bytes.fromhex(token[3:5])
        once, twice = (self._backend.decode([id] * count) for count in (1, 2))  # The first may lose a space.
        return twice[len(once) :].encode()

    def spell(self, ids: Iterable[int]) -> str:
        """The text, with its special tokens."""
        return b"".join(self.token_bytes(int(id)) for id in ids).decode(errors="replace")

    def decode(self, ids: Iterable[int]) -> str:
        """The text, without `hidden_tokens` and the embedding's spare rows, which have none."""
        shown = [id for id in map(int, ids) if 0 <= id < self.vocab_size and id not in self.hidden_tokens]
        return self._backend.decode(shown, skip_special_tokens=False)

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
    return backend
