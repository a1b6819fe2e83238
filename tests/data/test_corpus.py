import collections
import gzip
import json
import tracemalloc

import numpy as np
import pyarrow
import pytest
from etils import epath
from pyarrow import parquet

from mimo_jax.data import corpus, documents
from mimo_jax.data.chat_format import ChatFormat
from mimo_jax.data.tokenizer import Tokenizer
from mimo_jax.errors import UserError

TEXTS = ["To be, or not to be:\nthat is the question.", "Straße 12, naïve 日本語 🙂", "the the the end"]
LINES = "".join(json.dumps({"text": text}) + "\n" for text in TEXTS).encode()
TOKENIZER = Tokenizer.byte_pairs(TEXTS * 2, 300)
END = TOKENIZER.eos_id


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.chdir(tmp_path)


def opened(source, column=None):
    return corpus.open_corpus(str(source), column, TOKENIZER, END)


def texts_of(found):
    return [TOKENIZER.spell(part) for part in np.split(found.tokens, found.ends[:-1])]


def as_parquet():
    parquet.write_table(
        pyarrow.table({"id": [1, 2, 3, 4], "text": [*TEXTS, None]}), sink := pyarrow.BufferOutputStream()
    )
    return sink.getvalue().to_pybytes()


FILES = {
    "a.jsonl": LINES,
    "crlf.jsonl": b"\xef\xbb\xbf" + LINES.replace(b"\n", b"\r\n\r\n"),
    "wide.jsonl": LINES.decode().encode("utf-16"),
    "c4.json.gz": gzip.compress(LINES),
    "pile.jsonl.zst": pyarrow.compress(LINES, "zstd", asbytes=True),
    "unnamed": LINES,
    "array": json.dumps([{"text": text} for text in TEXTS]).encode(),
    "spaced.jsonl.1": LINES.replace(b'{"', b'{ "id": "' + b"0" * 5000 + b'", "'),
    "array.json": json.dumps([{"Text": text} for text in TEXTS], indent=1).encode(),
    "a.parquet": as_parquet(),
    "a.csv": "\n".join(["content", *(f'"{text}"' for text in TEXTS)]).encode(),
}


@pytest.mark.parametrize("name", FILES)
def test_each_row_is_a_document_however_it_was_saved(name, tmp_path):
    (tmp_path / name).write_bytes(FILES[name])
    assert texts_of(opened(name)) == [f"{text}<|im_end|>" for text in TEXTS]


def test_a_folder_and_a_pattern_give_a_document_for_each_text_file(tmp_path):
    (tmp_path / "books/more").mkdir(parents=True)
    (tmp_path / "books/1.txt").write_bytes(TEXTS[0].replace("\n", "\r\n").encode("utf-8-sig"))
    (tmp_path / "books/2.md").write_bytes(TEXTS[1].encode("utf-16"))
    (tmp_path / "books/3.txt").write_text(" \n")
    (tmp_path / "books/.DS_Store").write_bytes(b"\0\0\0\1")
    (tmp_path / "books/more/4.txt.gz").write_bytes(gzip.compress(TEXTS[2].encode()))
    assert texts_of(opened("books")) == [f"{text}<|im_end|>" for text in TEXTS]
    assert texts_of(opened("books/*.md")) == [f"{TEXTS[1]}<|im_end|>"]


def test_a_chat_is_written_as_its_template_does(tmp_path):
    call = {"function": {"name": "add", "arguments": '{"a": 1}'}}
    turns = [
        {"role": "user", "content": "1?"},
        {"role": "assistant", "reasoning": "Hm", "tool_calls": [call]},
    ]
    (tmp_path / "chats.jsonl").write_text(json.dumps({"messages": turns}))
    assert texts_of(opened("chats.jsonl")) == [
        "<|im_start|>user\n1?<|im_end|><|im_start|>assistant\n<think>Hm</think>"
        "<tool_call><function=add><parameter=a>1</parameter></function></tool_call><|im_end|>"
    ]
    assert ChatFormat(TOKENIZER).has_tools


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", "one\ntwo\ncafé".encode("latin-1"), "a.txt line 3 is not UTF-8"),
        ("a.png", b"\x89PNG\r\n\x1a\n\0\0", "a.png line 1 is not UTF-8"),
        ("a.txt", b"", "a.txt has no text"),
        ("a.jsonl", LINES[:-9], "a.jsonl line 3 is not valid JSON"),
        ("a.jsonl.gz", gzip.compress(LINES)[:-20], "a.jsonl.gz is damaged or cut off"),
        ("a.jsonl.zst", FILES["pile.jsonl.zst"][:-20], "a.jsonl.zst is damaged or cut off"),
        ("a.parquet", FILES["a.parquet"][:-20], "a.parquet is not a whole Parquet file"),
        ("a.jsonl", LINES + b'{"body": "x"}', "a.jsonl line 4 has no column 'text', only 'body'"),
        ("a.jsonl", b'{"text": 3}', "a.jsonl line 1 holds 3"),
        ("a.txt", b"version https://git-lfs.github.com/spec/v1", "Git LFS pointer"),
    ],
)
def test_a_bad_file_is_named_and_leaves_nothing_in_the_cache(name, content, message, tmp_path):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(UserError, match=message):
        opened(name)
    assert not [path for path in (tmp_path / "cache").rglob("*") if path.is_file() and path.stat().st_size]


def test_the_cache_serves_until_the_file_changes_or_it_is_damaged(tmp_path, capsys):
    (path := tmp_path / "a.txt").write_text("one two")
    first = opened(path).digest
    assert opened(path).digest == first and capsys.readouterr().err.count("Tokenizing") == 1
    next((tmp_path / "cache").rglob("tokens")).write_bytes(b"\1")
    assert opened(path).digest == first
    path.write_text("two one")
    assert texts_of(opened(path)) == ["two one<|im_end|>"]


def test_memory_follows_the_piece_and_not_the_file(tmp_path, monkeypatch):
    monkeypatch.setattr(documents, "PIECE", 2048)
    monkeypatch.setattr(corpus, "_BATCH_CHARACTERS", 4096)
    text, peaks = "\n".join(TEXTS) + "\n", []
    for copies in (300, 6000):
        (path := tmp_path / f"{copies}.txt").write_text(text * copies)
        tracemalloc.start()
        found = opened(path)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.5 * peaks[0] < len(text) * 6000
    assert found.tokens.tolist() == [*TOKENIZER.encode(text * 6000), END]


def save(texts, path):
    if path.suffix == ".parquet":
        return parquet.write_table(pyarrow.table({"text": texts}), path, row_group_size=32)
    with pyarrow.output_stream(path) as file:  # Compresses as the suffix says.
        file.write("".join(json.dumps({"text": text}) + "\n" for text in texts).encode())


@pytest.mark.parametrize("name", ["a.txt", "a.jsonl", "a.jsonl.gz", "a.jsonl.zst", "a.parquet"])
def test_no_streamed_format_keeps_what_it_has_read(name, tmp_path, monkeypatch):
    monkeypatch.setattr(documents, "PIECE", 1 << 16)
    monkeypatch.setattr("mimo_jax.data.parquet._ROWS_AT_ONCE", 32)
    rng, peaks = np.random.default_rng(0), []
    for rows in (128, 1024):
        save([rng.bytes(2000).hex() for _ in range(rows)], path := tmp_path / f"{rows}{name}")
        characters, in_arrow, before = 0, 0, pyarrow.total_allocated_bytes()
        tracemalloc.start()
        for piece in documents.read_documents(name, epath.Path(path)):
            characters += len(piece.content)
            in_arrow = max(in_arrow, pyarrow.total_allocated_bytes() - before)
        peaks.append(tracemalloc.get_traced_memory()[1] + in_arrow)
        tracemalloc.stop()
        assert characters >= 4000 * rows
    assert peaks[1] < 1.5 * peaks[0]


@pytest.mark.parametrize("seed", range(20))
def test_an_epoch_predicts_each_token_once_and_never_across_documents(seed):
    rng = np.random.default_rng(seed)
    ends, length = np.cumsum(rng.integers(2, 12, size=9)), int(rng.integers(1, 15))
    whole = corpus.Corpus(np.arange(ends[-1]), ends, "", 0, ends[-1])
    for part in whole.split(int(rng.integers(2, 9))):
        pieces = [x.tokens for number in range(part.windows(length)) for x in part.window(length, number)]
        expected = [at for at in range(part.start + 1, part.stop) if at not in ends]
        assert [at for piece in pieces for at in piece[1:]] == expected
        assert all(len(piece) <= length + 1 for piece in pieces)


def test_a_mixture_keeps_its_weights_and_shuffles_each_epoch_anew():
    corpora = [corpus.Corpus(np.arange(n), np.array([n]), "", 0, n) for n in (41, 401)]
    mixed = corpus.mixture(corpora, [0.75, 0.25], 4, (0,))
    items = [mixed[index] for index in range(80)]
    assert collections.Counter(place for place, _ in items) == {0: 60, 1: 20}
    epochs = np.reshape([parts[0].tokens[0] for place, parts in items if place == 0], (6, 10))
    assert (np.sort(epochs) == np.arange(0, 40, 4)).all() and len({*map(tuple, epochs)}) == 6


def test_a_trained_tokenizer_merges_words_keeps_digits_single_and_loses_nothing():
    tokenizer = Tokenizer.byte_pairs(["the year 2024 " * 50], 280)
    assert [tokenizer.spell([id]) for id in tokenizer.encode(" the year 20")] == [
        " the",
        " year",
        " ",
        "2",
        "0",
    ]
    assert tokenizer.decode(tokenizer.encode(unseen := "\t ünseen\r\n🙂  x")) == unseen
    assert tokenizer == Tokenizer.byte_pairs(["the year 2024 " * 50], 280)
