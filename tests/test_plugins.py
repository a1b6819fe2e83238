import pickle
import random
import sys

import pytest

from mimo_jax import plugins
from mimo_jax.errors import UserError
from mimo_jax.plugins import load_module, load_plugin, plugin_file


@pytest.fixture
def write(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))

    def write(name, text=""):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text, encoding="utf-8", newline="")
        return path

    yield write
    for name, module in list(sys.modules.items()):
        if str(getattr(module, "__dict__", {}).get("__file__")).startswith(str(tmp_path)):
            del sys.modules[name]


def load(spec):
    return load_plugin(spec, {"number": 7}, "reward")


def test_the_three_forms(write):
    file = write("my reward-v1.2.py", "\ufeffclass A:\r\n    b = 1\r\n")
    module = write("pack/part.py", "c = 2")
    assert [load("number"), load("my reward-v1.2.py:A.b"), load("pack.part:c")] == [7, 1, 2]
    assert [plugin_file(s) for s in ("number", f"{file}:A", "pack.part:c")] == [None, file, module]


def test_a_drive_letter_is_part_of_the_path():
    assert plugins._split(r"C:\code\r.py:f") == (r"C:\code\r.py", "f")
    with pytest.raises(UserError, match="names a file but nothing in it"):
        load(r"C:\code\r.py")


def test_siblings_dataclasses_and_pickling(write):
    write("a/early.py", "x = 1")
    write("a/late.py", "y = 2")
    write(
        "a/shapes.py",
        "from __future__ import annotations\nimport dataclasses\nfrom early import x\n"
        "@dataclasses.dataclass\nclass Point:\n    n: int = x\n"
        "def f():\n    import late\n    return Point(x + late.y)\n",
    )
    assert pickle.loads(pickle.dumps(load("a/shapes.py:f")())).n == 3


@pytest.mark.parametrize("package", ["scorers", "json", "with-dash"])
def test_relative_imports_inside_a_package(write, package):
    write(f"src/{package}/__init__.py", "base = 1")
    write(f"src/{package}/music/__init__.py")
    write(f"src/{package}/music/notes.py", "more = 2")
    write(f"src/{package}/music/score.py", "from .. import base\nfrom .notes import more\nn = base + more")
    assert load(f"src/{package}/music/score.py:n") == 3
    assert load(f"src/{package}/__init__.py:base") == 1
    assert hasattr(sys.modules["json"], "dumps")


def test_files_of_one_name_stay_apart_and_so_do_their_siblings(write):
    for folder in "ab":
        write(f"{folder}/utils.py", f"name = {folder!r}")
        write(f"{folder}/reward.py", f"import utils\nname = {folder!r} + utils.name")
    assert [load(f"{folder}/reward.py:name") for folder in "aba"] == ["aa", "bb", "aa"]


def test_a_file_named_after_a_library_does_not_replace_it(write):
    write("a/random.py", "n = 4")
    assert load("a/random.py:n") == 4
    assert sys.modules["random"] is random


def test_a_file_runs_once_until_it_changes(write):
    write("first.py", "from counted import token")
    write("last.py", "from counted import token")
    path = write("counted.py", "token = [1]")
    assert (
        load("first.py:token") is load("counted.py:token") is load(f"{path}:token") is load("last.py:token")
    )
    write("counted.py", "token = [2]")
    assert load_module(path).token == [2]


@pytest.mark.parametrize(
    ("source", "spec", "message"),
    [
        ("", "numbr", "unknown reward 'numbr': did you mean 'number'"),
        ("", "r.py", r"write r\.py:NAME"),
        ("", "gone.py:f", r"gone\.py: no such file"),
        ("", "no_such_package.m:f", "cannot import no_such_package.m: .*No module named 'no_such_package'$"),
        ("style = 1", "r.py:styl", "has no 'styl'; did you mean 'style'"),
        ("x = 1\ndef f(:", "r.py:f", r"SyntaxError.*r\.py:2"),
        ("\nimport no_such_package", "r.py:f", r"No module named 'no_such_package' \(at .*r\.py:2"),
        ("import json\njson.loads('{')", "r.py:f", r"JSONDecodeError.*r\.py:2"),
        ("raise ValueError('a\\nb')", "r.py:f", "ValueError: a b"),
        ("raise SystemExit(2)", "r.py:f", "SystemExit"),
    ],
)
def test_mistakes_are_one_line(write, source, spec, message):
    write("r.py", source)
    with pytest.raises(UserError, match=message) as caught:
        load(spec)
    assert "\n" not in str(caught.value)


def test_an_error_inside_a_library_names_the_users_line_wherever_that_is_installed(write):
    write("target/strict-1.0.dist-info/METADATA")
    sys.path.append(str(write("target/strict.py", "def check():\n    raise KeyError(3)\n").parent))
    write("own/vendored-1.0.dist-info/METADATA")  # The user's folder stays the user's.
    write("own/r.py", "import strict\n\nstrict.check()\n")
    with pytest.raises(UserError, match=r"KeyError: 3 \(at .*r\.py:3"):
        load("own/r.py:f")


def test_an_error_is_described_though_the_current_folder_is_gone(tmp_path, monkeypatch):
    (gone := tmp_path / "gone").mkdir()
    monkeypatch.chdir(gone)
    monkeypatch.setattr(sys, "path", ["", *sys.path])
    gone.rmdir()
    assert plugins.describe_error(KeyError(3)) == "KeyError: 3"


def test_a_mended_file_loads(write):
    write("r.py", "x = 1\n1 / 0")
    with pytest.raises(UserError):
        load("r.py:x")
    write("r.py", "x = 2")
    assert load("r.py:x") == 2
