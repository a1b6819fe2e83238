"""Rows in memory read as the same rows do from a file."""

import copy
import datetime
import io
import pickle

import numpy as np
import pyarrow
import pytest
import soundfile
from PIL import Image
from support import runs

import mimo_jax
from mimo_jax import UserError
from mimo_jax.data import corpus
from mimo_jax.data.documents import read_transcripts
from mimo_jax.data.held_rows import is_in_memory, without_rows
from mimo_jax.data.inputs import read_inputs
from mimo_jax.data.readers import read_rows
from mimo_jax.data.sounds import read_sounds
from mimo_jax.data.tasks import fingerprint, load_tasks
from mimo_jax.data.tokenizer import Tokenizer
from mimo_jax.sections import to_json

TOKENIZER = Tokenizer.characters("abc ")


def call(name, **arguments):
    function = {"name": name, "arguments": arguments}
    return {"role": "assistant", "content": "", "tool_calls": [{"type": "function", "function": function}]}


def chats(count=12):
    """The two tools take different arguments, so Arrow pads each call with the other's."""
    rng = np.random.default_rng(0)
    return [
        {
            "prompt": [
                {"role": "user", "content": f"Question {at}"},
                call("add", x=str(at)) if at % 2 else call("find", word="é"),
                {"role": "tool", "content": "done"},
            ],
            "answer": str(rng.integers(99)),
            "weights": rng.integers(0, 9, 3).tolist(),
        }
        | ({"hint": "think"} if at % 3 == 0 else {})
        for at in range(count)
    ]


def held(data, key="data.train"):
    return getattr(mimo_jax.load_config({}, {key: data}).data, key.removeprefix("data."))


def assert_reads_as(data, rows, tmp_path):
    runs.write_jsonl(tmp_path / "rows.jsonl", rows)
    expected = load_tasks(tmp_path / "rows.jsonl")
    for found in (load_tasks(data), load_tasks(held(data))):
        assert [(x.prompt, x.answer) for x in found] == [(x.prompt, x.answer) for x in expected]
        assert fingerprint(found) == fingerprint(expected)


def test_a_list_and_an_arrow_table_read_as_the_file(tmp_path):
    assert_reads_as(chats(), chats(), tmp_path)
    assert_reads_as(pyarrow.Table.from_pylist(chats()), chats(), tmp_path)
    arrays = [
        row | {"weights": np.array(row["weights"]), "answer": np.str_(row["answer"])} for row in chats()
    ]
    assert_reads_as(arrays, chats(), tmp_path)


@pytest.mark.oracle
def test_a_data_frame_reads_as_the_file(tmp_path):
    pandas, rows = pytest.importorskip("pandas"), chats()
    table = pyarrow.Table.from_pylist(rows)
    for frame in (pandas.DataFrame(rows), table.to_pandas(), table.to_pandas(types_mapper=pandas.ArrowDtype)):
        assert_reads_as(frame, rows, tmp_path)
        assert_reads_as(frame.iloc[::-2], rows[::-2], tmp_path)
        assert_reads_as(frame.set_index("answer"), rows, tmp_path)
        assert_reads_as(frame.set_index("answer", drop=False), rows, tmp_path)
    columns = {
        "n": pandas.array([1, None]),
        "x": [0.5, np.nan],
        "day": pandas.to_datetime(["2020-01-02", None]),
    }
    first, second = (row.values for row in read_rows(held(pandas.DataFrame(columns))))
    assert first == {"n": 1, "x": 0.5, "day": datetime.datetime(2020, 1, 2)} and type(first["n"]) is int
    assert second == dict.fromkeys(columns)
    with pytest.raises(UserError, match=r"data\.train has 2 columns called 'a'"):
        held(pandas.DataFrame([[1, 2]], columns=["a", "a"]))
    assert len(read_inputs(pandas.Series(["a", "b"]), TOKENIZER, 99, 99)) == 2


@pytest.mark.oracle
def test_a_dataset_reads_as_the_file(tmp_path):
    datasets, rows = pytest.importorskip("datasets"), chats()
    dataset = datasets.Dataset.from_list(rows)
    assert_reads_as(dataset, rows, tmp_path)
    assert_reads_as(dataset.with_format("numpy"), rows, tmp_path)
    mixed = dataset.shuffle(seed=0).filter(lambda row: row["hint"] is None)
    by_question = {row["prompt"][0]["content"]: row for row in rows}
    assert_reads_as(mixed, [by_question[row["prompt"][0]["content"]] for row in mixed], tmp_path)
    some = [{"prompt": row["prompt"], "answer": row["answer"]} for row in rows]
    assert_reads_as(dataset.with_format("pandas", columns=["prompt", "answer"]), some, tmp_path)
    asked = dataset.with_transform(lambda batch: {"question": [f"{x}?" for x in batch["answer"]]})
    assert_reads_as(asked, [{"question": f"{row['answer']}?"} for row in rows], tmp_path)
    for key in ("data.train", "pretrain.text"):
        with pytest.raises(
            UserError, match=r"has the splits train, test; pick one, as in dataset\['train'\]"
        ):
            mimo_jax.load_config({}, {key: dataset.train_test_split(2)})
    with pytest.raises(UserError, match=r"data.train is a stream.*list\(dataset.take"):
        held(dataset.to_iterable_dataset())


@pytest.mark.oracle
def test_what_pandas_makes_of_a_csv_file_poses_the_files_tasks(tmp_path, capsys):
    pandas, datasets = pytest.importorskip("pandas"), pytest.importorskip("datasets")
    (gaps := tmp_path / "gaps.csv").write_text("question,A,B,C,D,answer\na,1,2,3,4,4\nb,0.5,6,7,,\n")
    verl = [{"prompt": [{"role": "user", "content": "2+2?"}], "reward_model": {"ground_truth": "4"}}]
    pandas.DataFrame(verl).to_csv(saved := tmp_path / "verl.csv")

    def posed(data):
        task = load_tasks(held(data))[0]
        return task.prompt[0]["content"].replace("1.0", "1"), str(task.answer)  # A does have a fraction.

    for file in (gaps, saved):
        frame = pandas.read_csv(file)
        dataset = datasets.Dataset.from_pandas(frame.iloc[[0, -1, 0]])
        for data in (frame, frame.dropna(), frame.to_dict("records"), dataset, dataset.data):
            assert posed(data) == posed(file)
    assert "does not see" not in capsys.readouterr().err  # Of the index that was saved.
    assert repr(read_rows([{"x": 2.0}])[0].values["x"]) == "2.0"
    frame = pandas.DataFrame({"x": [1.0, 2.5], "large": [1e30, 1.0], "counts": [{np.int64(7): 1}, None]})
    first = read_rows(held(frame.assign(level=pandas.cut(frame.x, [0, 2, 4]))))[0].values
    assert repr(first) == repr({"x": 1.0, "large": 1e30, "counts": {7: 1}, "level": "(0, 2]"})


@pytest.mark.oracle
def test_a_datasets_images_keep_their_pixels():
    datasets = pytest.importorskip("datasets")
    pixels = np.random.default_rng(0).integers(0, 256, (6, 9, 3), np.uint8)
    dataset = datasets.Dataset.from_dict({"question": ["What?"], "image": [Image.fromarray(pixels)]})
    for data in (dataset, list(dataset), dataset.to_pandas()):
        (media,) = load_tasks(held(data))[0].media
        np.testing.assert_array_equal(Image.open(io.BytesIO(media.content)), pixels)


def circular():
    row = {"prompt": "a"}
    row["self"] = row
    return row


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ([{"prompt": "a"}, "b.jsonl"], "data.train row 2 is 'b.jsonl', not an object"),
        ([{"prompt": "a"}, {"answer": "b"}], "data.train row 2"),
        ([{"prompt": "a", "f": object()}], r"data.train row 1 is not data .* holds a object"),
        ([circular()], "data.train row 1 is nested over the limit"),
        ([], "data.train has no rows"),
        (7, "data.train is 7; give a file's path, a list of rows"),
        ({"prompt": ["a"]}, "data.train is one mapping"),
    ],
)
def test_bad_data_is_refused_by_its_key_and_row(data, message):
    with pytest.raises(UserError, match=message):
        load_tasks(held(data))


def test_a_config_holds_its_own_copy_and_stores_a_description():
    rows = chats()
    config = mimo_jax.read_config("grpo")
    config.data.train = rows
    config = mimo_jax.load_config(config)
    before = fingerprint(load_tasks(chats()))
    rows[0]["prompt"][0]["content"] = "Changed"
    read_rows(config.data.train)[1].values["weights"].clear()
    for each in (
        config,
        mimo_jax.load_config(config),
        copy.deepcopy(config),
        pickle.loads(pickle.dumps(config)),
    ):
        assert each == config and fingerprint(load_tasks(each.data.train)) == before
    assert held(rows) != config.data.train == held(chats())
    assert read_rows(held(config.data.train, "data.eval"))[6].origin == "data.eval row 7"
    stored = to_json(config)["data"]["train"]
    assert stored.startswith("<12 rows in memory") and is_in_memory(stored) and not is_in_memory("a.jsonl")
    assert b"Question" in pickle.dumps(config) and b"Question" not in pickle.dumps(without_rows(config))
    for read in (read_rows, lambda source: read_transcripts(source, "train")):
        with pytest.raises(UserError, match="was given from Python, as <12 rows in memory"):
            list(read(held(stored)))


def test_sources_and_later_runs_inherit_an_iterators_rows():
    keys = {"data.train": iter(chats()), "sources": {"a": {}, "b": {}}, "then.next": {"steps": 1}}
    config = mimo_jax.load_config({}, keys)
    for own in (*config.sources.values(), config.then["next"]):
        assert len(read_rows(own.data.train)) == 12


def test_text_in_memory_gives_the_files_corpus(tmp_path, monkeypatch):
    monkeypatch.setattr(corpus, "cache_folder", lambda: tmp_path / "cache")
    runs.write_jsonl(file := tmp_path / "a.jsonl", rows := [{"text": "a b"}, {"text": "c"}])

    def digests(text):
        texts = mimo_jax.load_config({}, {"pretrain.text": text}).pretrain.text
        return [corpus.open_corpus(each, None, TOKENIZER, TOKENIZER.eos_id).digest for each in texts]

    (expected,) = digests([str(file)])
    assert digests(rows) == digests(pyarrow.Table.from_pylist(rows)) == [expected]
    assert digests([["a b", "c"], file, rows]) == [expected] * 3
    assert digests([["a b", "b"]]) != [expected]
    with pytest.raises(UserError, match=r"pretrain.text\[1\] row 2 holds 5"):
        digests([rows, ["a", {"text": 5}]])


def test_sounds_are_read_from_rows():
    soundfile.write(file := io.BytesIO(), np.zeros(8000), 16000, format="WAV")
    rows = [{"audio": {"bytes": file.getvalue(), "path": "a.wav"}}]
    config = mimo_jax.load_config({}, {"audio_tokenizer.sounds": pyarrow.Table.from_pylist(rows)})
    assert [sound.seconds for sound in read_sounds(*config.audio_tokenizer.sounds)] == [0.5]


def test_the_tasks_functions_take_a_table():
    rows = mimo_jax.generate_tasks("repairs", limit=1)
    assert mimo_jax.clean_tasks(pyarrow.Table.from_pylist(rows)) == mimo_jax.clean_tasks(rows)


def test_a_bare_chat_is_one_prompt_and_a_list_of_chats_several():
    def tokens(inputs):
        return [each.tokens.tolist() for each in read_inputs(inputs, TOKENIZER, 99, 99)]

    short = [{"role": "user", "content": "a b"}]
    long = [*short, {"role": "assistant", "content": "b"}, {"role": "user", "content": "a"}]
    expected = tokens([{"messages": short}, {"messages": long}])
    assert tokens([short, long]) == expected and tokens(long) == expected[1:]


def test_bare_strings_are_prompts_and_a_lone_one_is_a_path():
    found, expected = (read_inputs(x, TOKENIZER, 99, 99) for x in (["a b"], [{"question": "a b"}]))
    assert found[0].tokens.tolist() == expected[0].tokens.tolist()
    for prompt in ("What is 2+2?", "Add 1/2 and 1/4.\nBe brief.", "long " * 2000):
        with pytest.raises(UserError, match="to give one prompt, pass the list"):
            read_inputs(prompt, TOKENIZER, 99, 99)
