import codecs
import datetime
import json
import random

import numpy as np
import pytest
import tokenizers
from support.chats import chat_ids

from mimo_jax.data.prompts import encode_tasks
from mimo_jax.data.tokenizer import Tokenizer
from mimo_jax.errors import UserError
from mimo_jax.rl.types import Task

ALPHABET = "abc 123\né<|>"
USER = [{"role": "user", "content": "ab 1"}]
CHAT = [
    {"role": "system", "content": "c"},
    {"role": "user", "content": "a <é> & 'b'\n"},
    {"role": "assistant", "content": " 12 ", "reasoning": "3", "tool_calls": None},
    {"role": "user", "content": "日本 🙂 1234"},
]
TOOLS = [{"type": "function", "function": {"name": "f", "description": "<é> & b"}}]
EVERY_FEATURE = """\
{{ bos_token }}{{ strftime_now('%Y') }}
{% set seen = namespace(turns=0) %}
{% for message in messages %}
    {% if message.role == 'system' %}{% continue %}{% endif %}
    {% set seen.turns = seen.turns + 1 %}
    {% if message.role == 'assistant' %}
        {% generation %}{{ message.reasoning_content }}{{ message.content | trim }}{% endgeneration %}
        {{ message.tool_calls is defined }}{{ eos_token }}
    {% else %}
        {{ message | tojson }}{{ message | tojson(indent=2, sort_keys=true) }}
    {% endif %}
    {% if seen.turns == 3 %}{% break %}{% endif %}
{% endfor %}
{{ tools | tojson }}{{ documents is none }}{{ pad_token }}{{ sep_token }}
{% if add_generation_prompt and enable_thinking is false %}<think></think>{% endif %}
"""


@pytest.fixture
def folder(tmp_path):
    Tokenizer.characters(ALPHABET).save(tmp_path)
    return tmp_path


def update(path, **fields):
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


def add_bos_truncation_and_padding(folder):
    """Makes `<|system|>` (2) a BOS that the tokenizer adds itself, as Llama's does."""
    bos, text = {"SpecialToken": {"id": "<|system|>", "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}
    update(
        folder / "tokenizer.json",
        post_processor={
            "type": "TemplateProcessing",
            "single": [bos, text],
            "pair": [bos, text, {"Sequence": {"id": "B", "type_id": 0}}],
            "special_tokens": {"<|system|>": {"id": "<|system|>", "ids": [2], "tokens": ["<|system|>"]}},
        },
        truncation={"direction": "Right", "max_length": 2, "strategy": "LongestFirst", "stride": 0},
        padding={
            "strategy": {"Fixed": 16},
            "direction": "Right",
            "pad_to_multiple_of": None,
            "pad_id": 1,
            "pad_type_id": 0,
            "pad_token": "<|end|>",
        },
    )
    update(folder / "tokenizer_config.json", bos_token={"__type": "AddedToken", "content": "<|system|>"})


def test_characters_spend_one_token_a_character_and_one_a_turn():
    tokenizer = Tokenizer.characters("abba 1")
    chat = [*USER, {"role": "assistant", "content": "b"}]
    assert tokenizer.vocab_size == 5 + 4
    assert tokenizer.render(USER) == "<|user|>ab 1<|assistant|>"
    assert chat_ids(tokenizer, USER) == [3, 5, 6, 7, 8, 4]
    assert chat_ids(tokenizer, chat, add_generation_prompt=False) == [3, 5, 6, 7, 8, 4, 6, tokenizer.eos_id]
    assert tokenizer.encode("a??b") == [5, 0, 0, 6]


def test_decode_inverts_encode():
    tokenizer, rng = Tokenizer.characters(ALPHABET), random.Random(0)
    for length in range(50):
        text = "".join(rng.choices(ALPHABET, k=length))
        ids = tokenizer.encode(text)
        assert (len(ids), tokenizer.decode(ids)) == (length, text)


def test_decode_skips_special_tokens_and_ids_without_text():
    assert Tokenizer.characters("ab").decode(np.array([3, 5, 7, 10**6, -1, 6, 1])) == "ab"


@pytest.mark.parametrize("kind", ["byte level", "byte fallback"])
def test_the_tokens_bytes_spell_the_text_wherever_it_is_cut(kind):
    text = "a b 日本 🙂\n\té<|end|> a"
    if kind == "byte level":
        backend = tokenizers.Tokenizer(tokenizers.models.BPE())
        backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
        backend.decoder, lead = tokenizers.decoders.ByteLevel(), ""
        backend.train_from_iterator([text], tokenizers.trainers.BpeTrainer(show_progress=False))
    else:  # As Llama 2's, which puts a space before a text.
        names = ["▁", "a", "b", "▁a", *(f"<0x{byte:02X}>" for byte in range(256))]
        vocabulary = {name: id for id, name in enumerate(names)}
        backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [("▁", "a")], byte_fallback=True))
        backend.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme="first")
        parts = tokenizers.decoders
        steps = [parts.Replace("▁", " "), parts.ByteFallback(), parts.Fuse(), parts.Strip(" ", 1, 0)]
        backend.decoder, lead = parts.Sequence(steps), " "
    backend.add_special_tokens(["<|end|>"])
    tokenizer = Tokenizer({"tokenizer.json": backend.to_str().encode()})
    for cut in range(1, len(text)):
        ids = tokenizer.encode_pieces([text[:cut], text[cut:]])
        assert b"".join(map(tokenizer.token_bytes, ids)).decode() == lead + text


def test_only_raw_prompts_get_a_bos_and_nothing_is_cut_or_padded(folder):
    add_bos_truncation_and_padding(folder)
    tokenizer = Tokenizer.load(folder)
    assert tokenizer.encode("abc") == [5, 6, 7]
    assert tokenizer.encode_prompts(["abc"])[0] == [2, 5, 6, 7]
    tasks = [Task(prompt, None, {}, "") for prompt in (USER, "abc", USER, "a")]
    found = [prompt.tokens.tolist() for prompt in encode_tasks(tasks, tokenizer, 99, None)]
    assert found == [[3, 5, 6, 8, 9, 4], [2, 5, 6, 7], [3, 5, 6, 8, 9, 4], [2, 5]]


def test_save_writes_the_same_files_back(folder, tmp_path_factory):
    (folder / "merges.txt").write_text("#version: 0.2\n")
    copy = tmp_path_factory.mktemp("copy")
    Tokenizer.load(folder).save(copy)
    assert {p.name: p.read_bytes() for p in copy.iterdir()} == {
        p.name: p.read_bytes() for p in folder.iterdir()
    }
    assert Tokenizer.load(copy) == Tokenizer.load(folder) != Tokenizer.characters("x")


def test_files_saved_on_windows_read_like_clean_ones(folder):
    clean = chat_ids(Tokenizer.load(folder), CHAT)
    for path in folder.iterdir():
        path.write_bytes(codecs.BOM_UTF8 + path.read_bytes().replace(b"\n", b"\r\n"))
    assert chat_ids(Tokenizer.load(folder), CHAT) == clean


def test_a_folder_without_tokenizer_files_has_none(tmp_path):
    assert Tokenizer.load(tmp_path) is None


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("tokenizer.model", "\n", "tokenizer.model but no tokenizer.json: write it with transformers"),
        ("vocab.json", "{}", "vocab.json but no tokenizer.json"),
        ("tokenizer.json", '{"model": ', "tokenizer.json is not valid JSON"),
        ("tokenizer.json", "{}", "cannot use the tokenizer"),
        ("tokenizer.json", "version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    ],
)
def test_unusable_files_are_named(tmp_path, name, content, message):
    (tmp_path / name).write_text(content)
    with pytest.raises(UserError, match=message):
        Tokenizer.load(tmp_path)


def test_a_chat_needs_a_template(folder):
    (folder / "chat_template.jinja").unlink()
    tokenizer = Tokenizer.load(folder)
    assert not tokenizer.has_chat_template
    assert tokenizer.encode_prompts(["a"])[0] == [5]
    with pytest.raises(UserError, match=r"no chat template: set data\.prompt_format=text"):
        chat_ids(tokenizer, USER)


@pytest.mark.parametrize(
    ("prompt", "message"),
    [
        ([{"role": "tool", "content": "a"}], "rejects these messages: the roles are .* not tool"),
        ([{"role": "user", "content": 7}], "rejects these messages"),
        ([], "at least one message"),
        ("a\ud83d", "broken Unicode character"),
    ],
)
def test_bad_prompts_get_a_message(prompt, message):
    tokenizer = Tokenizer.characters(ALPHABET)
    with pytest.raises(UserError, match=message):
        tokenizer.encode_prompts([prompt]) if isinstance(prompt, str) else chat_ids(tokenizer, prompt)


@pytest.mark.parametrize(
    ("template", "message"), [("\n{% if %}", "broken at line 2"), ("{{ messages.pop() }}", "unsafe")]
)
def test_broken_and_unsafe_templates_get_a_message(folder, template, message):
    (folder / "chat_template.jinja").write_text(template)
    with pytest.raises(UserError, match=message):
        Tokenizer.load(folder).render(USER)


def test_message_text_is_never_read_as_a_template():
    text = "{{ 1 + 1 }}{% if %}"
    assert text in Tokenizer.characters("a").render([{"role": "user", "content": text}])


def assert_same_as_transformers(source, tokenizer, loader="AutoTokenizer", chats=(USER, CHAT), **variables):
    theirs = getattr(pytest.importorskip("transformers"), loader).from_pretrained(source)
    assert (tokenizer.eos_id, tokenizer.vocab_size) == (theirs.eos_token_id, len(theirs))
    for chat in chats:
        expected = theirs.apply_chat_template(chat, add_generation_prompt=True, tokenize=False, **variables)
        assert tokenizer.render(chat, **variables) == expected
        ids = theirs.apply_chat_template(chat, add_generation_prompt=True, **variables)["input_ids"]
        assert chat_ids(tokenizer, chat, **variables) == ids
        assert tokenizer.decode(ids) == theirs.decode(ids, skip_special_tokens=True)
    for text in ["", " a  b\n\n<think>", *(message["content"] for message in CHAT)]:
        assert tokenizer.encode_prompts([text])[0] == theirs(text)["input_ids"]
        assert tokenizer.encode(text) == theirs(text, add_special_tokens=False)["input_ids"]


@pytest.mark.oracle
@pytest.mark.parametrize("model_type", [None, "mimo_v2_flash", "llama", "qwen3"])
def test_characters_load_in_transformers(folder, model_type):
    if model_type:
        (folder / "config.json").write_text(json.dumps({"model_type": model_type}))
    assert_same_as_transformers(folder, Tokenizer.characters(ALPHABET))


@pytest.mark.oracle
@pytest.mark.parametrize("variables", [{}, {"enable_thinking": False, "tools": TOOLS}])
@pytest.mark.parametrize("place", ["file", "config", "list"])
def test_templates_render_as_in_transformers(folder, place, variables):
    add_bos_truncation_and_padding(folder)
    named = [
        {"name": "tool_use", "template": "tools" + EVERY_FEATURE},
        {"name": "default", "template": EVERY_FEATURE},
    ]
    stored = {"file": "outranked", "config": EVERY_FEATURE, "list": named}
    update(folder / "tokenizer_config.json", chat_template=stored[place])
    (folder / "chat_template.jinja").write_text(EVERY_FEATURE)
    if place != "file":
        (folder / "chat_template.jinja").unlink()
    tokenizer = Tokenizer.load(folder)
    assert f"<|system|>{datetime.date.today().year}" in tokenizer.render(USER, **variables)
    assert_same_as_transformers(folder, tokenizer, **variables)


@pytest.mark.oracle
@pytest.mark.parametrize("declares_tokens", [False, True])
def test_tokens_from_the_other_files_count_as_in_transformers(folder, declares_tokens):
    (folder / "special_tokens_map.json").write_text(json.dumps({"eos_token": {"content": "c"}}))
    if declares_tokens:
        think = {"content": "<think>", "special": False, "normalized": False}
        update(folder / "tokenizer_config.json", added_tokens_decoder={str(5 + len(ALPHABET)): think})
    tokenizer = Tokenizer.load(folder)
    assert tokenizer.eos_id == (1 if declares_tokens else 7)
    assert_same_as_transformers(folder, tokenizer)


@pytest.mark.oracle
def test_smollm2_matches_transformers():
    pytest.importorskip("transformers")
    from mimo_jax.checkpoint.huggingface import locate

    source = "HuggingFaceTB/SmolLM2-135M-Instruct"
    tokenizer = Tokenizer.load(locate(source))
    assert_same_as_transformers(source, tokenizer, loader="PreTrainedTokenizerFast")
    # AutoTokenizer drops the file's digit splitting, which shows where two blanks precede a digit.
    assert_same_as_transformers(source, tokenizer, chats=(USER, CHAT[:2], CHAT[3:]))
