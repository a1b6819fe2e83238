import json

import pyarrow
import pytest
from pyarrow import parquet

from mimo_jax.data.rows import Row
from mimo_jax.data.tasks import fingerprint, load_tasks, task_from_row
from mimo_jax.errors import UserError

SYSTEM = {"role": "system", "content": "S"}
USER = {"role": "user", "content": "Q"}
REPLY = {"role": "assistant", "content": "A"}


@pytest.mark.parametrize(
    ("values", "options", "prompt", "answer"),
    [
        ({"prompt": [USER], "answer": 0}, {}, (USER,), 0),
        ({"prompt": "Q "}, {}, "Q ", None),
        ({"Prompt": "Q", "completion": "A"}, {}, "Q", "A"),
        ({"prompt": [USER], "completion": [REPLY]}, {}, (USER,), "A"),
        ({"prompt": [USER, REPLY]}, {}, (USER, REPLY), None),
        ({"prompt": "Q"}, {"system_prompt": "S"}, (SYSTEM, USER), None),
        ({"prompt": [SYSTEM | {"content": "old"}, USER]}, {"system_prompt": "S"}, (SYSTEM, USER), None),
        ({"prompt": "Q"}, {"prompt_format": "chat"}, (USER,), None),
        ({"question": "Q"}, {"prompt_format": "text"}, "Q", None),
        ({"prompt": [USER], "reward_model": {"ground_truth": "A"}, "answer": "B"}, {}, (USER,), "A"),
        ({"QUESTION": "Q", "Ground Truth": "A"}, {}, (USER,), "A"),
        ({"problem": "Q", "solution": "worked", "answer": "A"}, {}, (USER,), "A"),
        ({"question": "Q", "answer": float("nan")}, {}, (USER,), None),
        ({"messages": [SYSTEM, USER, REPLY]}, {}, (SYSTEM, USER), "A"),
        ({"messages": [USER, REPLY], "x": "B"}, {"columns": {"answer": "x"}}, (USER,), "B"),
        ({"a": {"b": "Q"}, "c.d": "A"}, {"columns": {"prompt": "A.b", "answer": "c.d"}}, (USER,), "A"),
        ({"prompt": "Q", "answer": "A"}, {"columns": {"prompt": "prompt", "answer": ""}}, "Q", "A"),
        ({"instruction": "Q", "input": "I", "output": "A"}, {}, (USER | {"content": "Q\n\nI"},), "A"),
        ({"prompt": [{"Role": "User", "content": [{"text": "Q"}], "name": None}]}, {}, (USER,), None),
    ],
)
def test_row_layouts(values, options, prompt, answer):
    task = task_from_row(Row(values, "here"), **options)
    assert (task.prompt, task.answer, task.columns, task.origin) == (prompt, answer, values, "here")


@pytest.mark.parametrize(
    ("values", "options", "message"),
    [
        ({"body": "Q"}, {}, "here has no prompt column, only 'body'"),
        ({"question": "Q"}, {"columns": {"prompt": "questoin"}}, "here has no .*did you mean 'question'"),
        ({"prompt": "Q", "a": {"gold": 1}}, {"columns": {"answer": "a.gld"}}, "did you mean 'a.gold'"),
        ({"prompt": "Q"}, {"columns": {"promt": "x"}}, "did you mean 'prompt'"),
        ({"prompt": " "}, {}, "here: column 'prompt' is empty"),
        ({"prompt": []}, {}, "is empty"),
        ({"prompt": 5}, {}, "must be text or a list of messages"),
        ({"prompt": "\ud83d"}, {}, "half a character"),
        ({"prompt": [USER, "Q"]}, {}, "message 2 is 'Q'"),
        ({"prompt": [{"role": "user"}]}, {}, "message 1"),
        ({"prompt": [USER | {"role": "usr"}]}, {}, "did you mean 'user'"),
        ({"prompt": [USER | {"content": [{"type": "image"}]}]}, {}, "no source for its image"),
        ({"messages": [REPLY]}, {}, "no message to answer"),
        ({"prompt": [USER]}, {"prompt_format": "text"}, "does not hold text"),
        ({"prompt": "Q"}, {"prompt_format": "text", "system_prompt": "S"}, "no place for a system prompt"),
        ({"prompt": "Q"}, {"prompt_format": "caht"}, "did you mean 'chat'"),
    ],
)
def test_mistakes(values, options, message):
    with pytest.raises(UserError, match=message):
        task_from_row(Row(values, "here"), **options)


def test_every_task_gets_every_column_and_keeps_its_own_spelling(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"question": "Q", "hint": 1}\n{"Question": "Q", "answer": 2}')
    first, second = load_tasks(tmp_path / "a.jsonl")
    assert first.prompt == second.prompt == (USER,)
    assert (first.columns["answer"], second.columns["hint"], second.answer) == (None, None, 2)


def test_the_fingerprint_follows_content_alone(tmp_path):
    rows = [{"question": "Q\nR", "answer": "1", "hint": "x"}, {"question": "S", "answer": "2", "hint": "y"}]

    def of(rows, **options):
        (tmp_path / "a.json").write_text(json.dumps(rows))
        return fingerprint(load_tasks(tmp_path / "a.json", **options))

    (tmp_path / "b.csv").write_bytes(b'hint;answer;question\r\nx;1;"Q\r\nR"\r\ny;2;S\r\n')
    parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "c.parquet")
    assert {fingerprint(load_tasks(tmp_path / name)) for name in ("b.csv", "c.parquet")} == {of(rows)}
    changed = [of([rows[0] | {key: "z"}, rows[1]]) for key in rows[0]]
    assert len({of(rows), of(rows[::-1]), of(rows, system_prompt="S"), *changed}) == 6
