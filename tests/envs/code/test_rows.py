import csv
import json
import pathlib
import random
import re

import pyarrow
import pytest
from pyarrow import parquet

from mimo_jax.data.rows import Row
from mimo_jax.envs import registry
from mimo_jax.envs.code.environment import CodeEnvironment
from mimo_jax.envs.code.function_rows import read_function_task
from mimo_jax.envs.code.repair_rows import RepairTask, read_repair_task, repair_row
from mimo_jax.errors import UserError

PAGE = pathlib.Path(__file__).parents[3] / "docs/environments/code.md"
FUNCTION, REPAIR = map(json.loads, re.findall(r"```json\n(.*?)```", PAGE.read_text(), re.DOTALL))
BINARY = RepairTask(
    "Fix it.",
    {"a.py": b"x\r\n", "empty": b"", "logo.png": b"\x89\0", "gone.py": b"\xc3\xa9"},
    {"test_a.py": b""},
    ("test_a.py::test_a",),
    reference={"gone.py": None, "logo.png": b"text"},
    seconds=5.0,
)


@pytest.mark.parametrize("values", [FUNCTION, REPAIR], ids=["function", "repair"])
def test_the_pages_examples_pass(grade, values):
    assert grade(values).reward == 1


def as_parquet(path, rows):
    names = dict.fromkeys(name for values in rows for name in values)
    parquet.write_table(pyarrow.table({name: [values.get(name) for values in rows] for name in names}), path)


def as_csv(spell):
    def write(path, rows):
        with path.open("w", newline="") as file:
            writer = csv.DictWriter(file, dict.fromkeys(name for values in rows for name in values))
            writer.writeheader()
            writer.writerows(
                {k: spell(v) if isinstance(v, list | dict) else v for k, v in r.items()} for r in rows
            )

    return write


@pytest.mark.parametrize(
    "write", [as_parquet, as_csv(json.dumps), as_csv(repr)], ids=["parquet", "csv", "pandas"]
)
def test_rows_read_alike_from_any_file(tmp_path, write):
    write(tmp_path / "repairs", [repair_row("binary", BINARY), REPAIR])
    read = list(map(read_repair_task, registry.read_task_rows(tmp_path / "repairs")))
    assert read == [BINARY, read_repair_task(Row(REPAIR, ""))]
    write(tmp_path / "functions", [FUNCTION])
    [row] = registry.read_task_rows(tmp_path / "functions")
    assert read_function_task(row) == read_function_task(Row(FUNCTION, ""))


@pytest.mark.parametrize(
    ("values", "message"),
    [
        (FUNCTION | {"tests": []}, "'tests' .* one at least"),
        (FUNCTION | {"tests": ["assert f("]}, "test 1 is not Python"),
        (FUNCTION | {"tests": "['assert f(1)' 'assert f(2)']"}, "not valid JSON"),
        (FUNCTION | {"tests": ["double(2) == 4"]}, "test 1 compares without assert"),
        (FUNCTION | {"entry_point": None}, "has no 'entry_point'"),
        (FUNCTION | {"entry_point": "f()"}, "not a Python name"),
        (FUNCTION | {"seconds": float("nan")}, "number of seconds"),
        (FUNCTION | {"format_version": 2}, "upgrade"),
        ({"text": "Do it.", "test_list": ["assert 1"]}, "use nothing of the solution"),
        ({"name": "f", "buggy": "x", "tests": [{"args": 1}]}, "expected"),
        (REPAIR | {"files": {"../a.py": ""}}, "'../a.py' is no path"),
        (REPAIR | {"files": {"a.py": 1}}, "an object such as"),
        (REPAIR | {"fail_to_pass": ["test_add"]}, "is in no file"),
        (REPAIR | {"pass_to_pass": REPAIR["fail_to_pass"]}, "keep one"),
        (REPAIR | {"runner": "unitest"}, "did you mean 'unittest'"),
        (REPAIR | {"base64": ["calc.py"]}, "listed under 'base64'"),
    ],
)
def test_a_bad_row_is_named_with_its_remedy(values, message):
    with pytest.raises(UserError, match=f"^row 7.*{message}"):
        registry.task_of(CodeEnvironment(None, None), Row(values, "row 7"))


@pytest.mark.parametrize("options", [{"workspace": "no"}, {"seconds": 0}])
def test_a_bad_option_is_refused(options):
    with pytest.raises(UserError, match=next(iter(options))):
        registry.load_environment("code", None, None, options)


@pytest.mark.parametrize("name", CodeEnvironment.generators)
def test_generated_tasks_are_distinct_repeatable_and_solved_only_by_work(code, grade, name):
    generate = CodeEnvironment.generators[name]
    train, test = generate("train"), generate("test")
    assert (len(test), len(train) > 2000, test) == (256, True, generate("test"))
    asked = [values.get("prompt") or values["fail_to_pass"][0].split("::")[-1] for values in train + test]
    assert len({text.partition("For example")[0] for text in asked}) == len(asked)
    assert len({values["id"] for values in train + test}) == len(asked)
    for values in random.Random(0).sample(train + test, 1):
        assert (grade(values).reward, grade(values, "I have done it.").reward) == (1, 0)
        assert code.audit(code.task(Row(values, name))) == []


def test_tiny_functions_are_tiny(code):
    for values in CodeEnvironment.generators["tiny_functions"]("train")[:500]:
        task = code.task(Row(values, "tiny"))
        assert len(task.prompt[0]["content"]) < 60
        assert re.fullmatch(".{1,39}", code.solution(task).answer)
