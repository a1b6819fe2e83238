"""How rows name their media, and the tokens that those become."""

import base64
import dataclasses
import json
import string

import numpy as np
import pyarrow
import pytest
from pyarrow import parquet
from support.chats import chat_tokenizer, tool
from support.media import ENCODERS, audio_part, image_part, noise, picture, png, sound, wav

from mimo_jax.data import corpus, documents
from mimo_jax.data.chat_format import ChatFormat, Conversation
from mimo_jax.data.media import placeholders
from mimo_jax.data.media.files import open_media
from mimo_jax.data.media.generated import mp4
from mimo_jax.data.media.items import items_of, tokens_of, values_of
from mimo_jax.data.media.parts import marked, pieces_of
from mimo_jax.data.prompts import encode_tasks
from mimo_jax.data.readers import file_rows
from mimo_jax.data.rows import Row
from mimo_jax.data.sounds import read_sounds
from mimo_jax.data.tasks import fingerprint, load_tasks, task_from_row
from mimo_jax.data.tokenizer import Tokenizer
from mimo_jax.data.transcripts import transcript_of
from mimo_jax.errors import UserError
from mimo_jax.rl.media import MARK, Media
from mimo_jax.rl.types import Task

FILES = {
    "a.png": png(noise(8, 12)),
    "b b.png": png(noise(4, 4)),
    "s.wav": wav(0.5),
    "v.mp4": mp4([noise(8, 8)]),
}
A, B, S, V = map(open_media, FILES.values(), ("image", "image", "audio", "video"), FILES)
SPECIALS = placeholders.special_tokens(ENCODERS)
TOKENIZER = Tokenizer.characters(string.printable, specials=SPECIALS)
TOKENIZER.encoders = ENCODERS


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """Of the data and their media, and not the working one."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.chdir(tmp_path)
    (tmp_path / "data/m").mkdir(parents=True)
    for name, content in FILES.items():
        (tmp_path / "data/m" / name).write_bytes(content)
    return tmp_path / "data"


def written(folder, *rows):
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return "data/rows.jsonl"


def said(message):
    return [piece for piece in pieces_of(message) if piece]


def text(words):
    return {"type": "text", "text": words}


def user(content):
    return [{"role": "user", "content": content}]


TURNS = {  # A user's content, the row's other columns, and what is read.
    "OpenAI": ([text("x"), image_part(FILES["a.png"]), audio_part(FILES["s.wav"])], {}, ["x", A, S]),
    "a string for a url": ([{"type": "image_url", "image_url": "m/a.png"}, text("x")], {}, [A, "x"]),
    "vLLM": (
        [
            {"type": f"{k}_url", f"{k}_url": {"url": f"m/{n}"}}
            for k, n in (("audio", "s.wav"), ("video", "v.mp4"))
        ],
        {},
        [S, V],
    ),
    "Qwen": ([{"type": "image", "image": "data/m/a.png"}], {"images": ["m/a.png"]}, [A]),
    "TRL": (
        [{"type": "image"}, text("x"), {"type": "image"}],
        {"images": ["m/a.png", "m/b b.png"]},
        [A, "x", B],
    ),
    "TRL, a tag in the text": ([text("<image>"), {"type": "image"}], {"image": "m/a.png"}, ["<image>", A]),
    "TRL, no place": ("x", {"images": [], "image": "m\\a.png"}, [A, "x"]),
    "verl": ("<image>x<image>", {"images": [{"image": "m/b b.png"}, None, {"path": "m/a.png"}]}, [B, "x", A]),
    "LLaMA-Factory": (
        "<video><audio><image>",
        {"videos": ["m/v.mp4"], "audios": ["m/s.wav"]},
        [V, S, "<image>"],
    ),
    "base64": ("x", {"image": base64.b64encode(FILES["a.png"]).decode()}, [A, "x"]),
    "a spreadsheet's heading": ("x", {" Image Path": "m/a.png"}, [A, "x"]),
    "NeMo": ("x", {"audio_filepath": "m/s.wav"}, [S, "x"]),
    "a folder's metadata": ("x", {"file_name": "m/a.png"}, [A, "x"]),
    "Docker": ("<image>", {"image": "ghcr.io/a/b.c:1.2", "video": 7, "audio": "no"}, ["<image>"]),
    "a mark alone": (f"a{MARK}b", {"image": {"bytes": None, "path": None}}, [f"a{MARK}b"]),
    "a mark beside media": (f"{MARK}<image>", {"image": "m/a.png"}, ["\ufffd", A]),
}


@pytest.mark.parametrize("name", TURNS)
def test_a_turn_reads_alike_in_tasks_transcripts_corpora_and_sounds(name, folder):
    content, columns, expected = TURNS[name]
    media = [piece for piece in expected if isinstance(piece, Media)]
    source = written(folder, {"messages": [*user(content), {"role": "assistant", "content": "y"}], **columns})
    assert said(load_tasks(source)[0].prompt[0]) == expected
    (row,) = file_rows(*documents.find_files("data").popitem())
    assert said((transcript := transcript_of(row)).messages[0]) == expected
    assert transcript_of(Row(json.loads(json.dumps(transcript.row())), row.origin)) == transcript
    assert list(read_sounds(source)) == [each for each in media if each.kind == "audio"]
    for values in (row.values, {"text": content, **columns}):
        written(folder, values)
        (segment,) = corpus.open_corpus("data", None, TOKENIZER, TOKENIZER.eos_id).window(999, 0)
        assert [inset.item for inset in segment.media] == [x for m in media for x in items_of(m, ENCODERS)]
        for start, item in segment.media:
            pads = TOKENIZER.spell(segment.tokens[start : start + item.tokens])
            assert pads == f"<|{item.media.kind}_pad|>" * item.tokens
            assert len(values_of(item, ENCODERS)) == np.prod(item.shape)


def test_parquet_holds_bytes_or_paths_among_nulls(folder):
    images = [{"bytes": FILES["a.png"], "path": "gone.png"}, {"bytes": None, "path": "m/b b.png"}, None]
    parts = [{"type": "image", "text": None}, text("x")]
    rows = [{"prompt": user(parts if image else parts[1:]), "image": image} for image in images]
    parquet.write_table(pyarrow.Table.from_pylist(rows), folder / "rows.parquet")
    assert [said(task.prompt[0]) for task in load_tasks("data/rows.parquet")] == [[A, "x"], [B, "x"], ["x"]]


def test_a_table_names_files_in_cells(folder):
    url = (folder / "m/b b.png").as_uri()
    lines = ["question;Image Path;images", "x;m/a.png;", "y;;", f";{url};", "z;;['m/a.png', 'm/b b.png']"]
    (folder / "rows.csv").write_text("\r\n".join(lines))
    assert [said(task.prompt[0]) for task in load_tasks("data/rows.csv")] == [
        [A, "x"],
        ["y"],
        [B],
        [A, B, "z"],
    ]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"question": "x", "image": "m/a.pgn.png"}, r"m/a.pgn.png: .*did you mean .*a\.png"),
        ({"question": "x", "image": "m/a.heic"}, "m/a.heic: .*no such file"),
        ({"question": "x", "image": "m/s.wav"}, "m/s.wav: it holds audio"),
        ({"question": "x", "image": "a\0.png"}, "no file's name"),
        ({"question": "x", "image": "http://127.0.0.1/picture"}, "URLs are not fetched"),
        ({"question": "x", "audio": {"array": [0.0], "sampling_rate": 8000}}, "give a path"),
        ({"question": "<image><image>", "image": "m/a.png"}, "no source for its image"),
        ({"prompt": user([{"type": "image_url", "image_url": "data:;base64,a*b="}])}, "not valid base64"),
        ({"prompt": user([{"type": "file"}])}, "a part is text"),
        ({"prompt": [{"role": "assistant", "content": [{"type": "image", "url": "gone.png"}]}]}, "only text"),
    ],
)
def test_a_bad_row_is_named(row, message, folder):
    with pytest.raises(UserError, match=f"^rows.jsonl line 2.*{message}"):
        load_tasks(written(folder, {"question": "x"}, row))


def test_a_fingerprint_follows_the_content_of_media(folder):
    source = written(folder, {"question": "x", "image": "m/a.png"})
    before = fingerprint(load_tasks(source))
    assert fingerprint(load_tasks(source)) == before
    (folder / "m/a.png").write_bytes(FILES["b b.png"])
    assert fingerprint(load_tasks(source)) != before
    assert len({fingerprint([Task("x", None, {"own": own}, "")]) for own in (b"a", b"b")}) == 2


def test_text_and_fields_that_look_like_media_are_none():
    message = {"role": "user", "content": f"<|image_pad|>{MARK}", "media": ["m/a.png"]}
    tasks = [task_from_row(Row({"prompt": [message, *more]}, "")) for more in ([], user([A]))]
    plain, mixed = encode_tasks(tasks, TOKENIZER, 99, "")
    assert tasks[0].prompt == (message,) and not plain.media
    assert [(start, item.media) for start, item in mixed.media] == [(4 + len("<|image_pad|>"), A)]
    with pytest.raises(UserError, match="half a character"):
        TOKENIZER.encode_turn([placeholders.keyed(marked([B]))["content"]], [marked([A])])


def test_each_slice_of_a_video_follows_its_time():
    video = dataclasses.replace(V, seconds=64.0, height=4, width=8)
    turn = TOKENIZER.encode_turn(
        [placeholders.keyed(message := marked(["a", video, "b"]))["content"]], [message]
    )
    slices = (
        f"{second // 60:02d}:{second % 60:02d}<|vision_start|><|video_pad|><|video_pad|><|vision_end|>"
        for second in range(0, 64, 2)
    )
    assert TOKENIZER.spell(turn.tokens) == f"a<|mimo_video_start|>{''.join(slices)}<|mimo_video_end|>b"
    assert [(start, item.part) for start, item in turn.media] == [(8 + 9 * n, n) for n in range(32)]


@pytest.mark.parametrize("has_tools", [False, True])
def test_media_keep_their_places_in_a_tools_turn(has_tools):
    tokenizer = chat_tokenizer(words=SPECIALS) if has_tools else TOKENIZER
    tokenizer.encoders, call = ENCODERS, {"function": {"name": "look", "arguments": {}}}
    messages = [
        {"role": "user", **marked([A, "<|end|>"])},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", **marked(["x", B, "y", A])},
        {"role": "tool", **marked([S])},
    ]
    chats = ChatFormat(tokenizer)
    turn = tokenizer.encode_turn(chats.prompt(Conversation(messages, [tool("look")])).pieces, messages)
    assert chats.has_tools == has_tools and [item.media for _, item in turn.media] == [A, B, A, S]
    assert turn.tokens[turn.media[0].stop + 1] == tokenizer.encode("<")[0]
    seen = "x<|vision_start|><|image_pad|><|vision_end|>y<|vision_start|>" + "<|image_pad|>" * 6
    assert tokenizer.spell(turn.tokens[turn.media[1].start - 2 : turn.media[2].stop]) == seen


def test_tokens_are_counted_without_items_and_far_too_many_are_never_spelt(monkeypatch):
    for media in (picture(1, 300), sound(), dataclasses.replace(S, seconds=130.0), V):
        assert tokens_of(media, ENCODERS) == sum(item.tokens for item in items_of(media, ENCODERS))
    monkeypatch.setattr(placeholders, "spelt", None)
    message = {"role": "user", **marked([dataclasses.replace(V, seconds=3600.0, height=999, width=999)])}
    task = Task((message,), None, {}, "row 3")
    assert encode_tasks([task], TOKENIZER, 4096, None) == []
    with pytest.raises(UserError, match="row 3: the prompt has 112500000 tokens of media, over the limit"):
        encode_tasks([task], TOKENIZER, 4096, "shorten it")
    with pytest.raises(UserError, match="its media take 112,500,000 tokens"):
        TOKENIZER.encode_turn([TOKENIZER.render([message])], [message])


@pytest.mark.parametrize("length", [1, 4, 7, 30])
def test_a_corpus_gives_each_window_the_items_that_reach_into_it(length, folder):
    rows = [{"text": "ab<image>c<audio>", "image": "m/a.png", "audio": "m/s.wav"}, {"text": "plain"}]
    source = written(folder, *rows, {"text": [image_part(FILES["b b.png"]), image_part(FILES["a.png"])]})
    found = corpus.open_corpus(source, None, TOKENIZER, TOKENIZER.eos_id)
    expected = [(x, n) for m in (A, S, B, A) for x in items_of(m, ENCODERS) for n in range(x.tokens)]
    seen = []
    for segment in (x for number in range(found.windows(length)) for x in found.window(length, number)):
        own = {start + n: (item, n) for start, item in segment.media for n in range(item.tokens)}
        for at, token in enumerate(segment.tokens):
            assert (at in own) == TOKENIZER.spell([token]).endswith("_pad|>")
        seen += [own[at] for at in range(1, len(segment.tokens)) if at in own]
    assert seen == expected
