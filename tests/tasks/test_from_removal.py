import shutil
import subprocess

import pytest

from mimo_jax.data.rows import Row
from mimo_jax.envs.code.environment import CodeEnvironment
from mimo_jax.errors import UserError
from mimo_jax.tasks.check import reward_faults
from mimo_jax.tasks.from_removal import build_by_removal
from mimo_jax.tasks.workbench import Workbench

HEAD = '''\
class Text:
    @staticmethod
    def initials(
        name,
    ):
        """The first letter of each word, é too."""
'''
BODY = """\
        # Words may be apart by more than a space.
        return "".join(word[0].upper() for word in name.split() if word)
        # That is all.
"""
REST = '''\

# The others.
def bare(): return 1

def untested():
    """Gives 2."""
    return 2

def named():
    """Gives 3."""
    return 3

def copied(text):
    """Turns the words around."""
    return " ".join(reversed([word for word in text.split()]))
'''
TESTS = """\
import unittest
from words import Text, bare, copied, named
class Tests(unittest.TestCase):
    def test_initials(self): self.assertEqual(Text.initials("a  b"), "AB")
    def test_others(self): self.assertEqual((bare(), copied("a b")), (1, "b a"))
"""
FILES = {
    "words.py": HEAD + BODY + REST,
    "tests/test_words.py": TESTS,
    "notes.txt": 'return " ".join(reversed([word for word in text.split()]))',
    "broken.py": "def (",
    "build/lib/words.py": BODY,
    "__pycache__/words.pyc": BODY,
    ".env": "KEY=1",
    "venv/pyvenv.cfg": "",
}


def write(folder, files, newline="\n"):
    for path, text in files.items():
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).write_text(text, encoding="utf-8", newline=newline)
    return folder


def build(folder, **options):
    """The rows, and the reasons of the others by id."""
    with Workbench() as bench:
        results = list(build_by_removal(bench, folder, runner="unittest", **options))
    return [x["row"] for x in results if "row" in x], {x["id"]: x["reason"] for x in results if "reason" in x}


def test_a_tested_function_loses_its_body_and_each_other_gets_its_reason(tmp_path, sandboxes):
    [row], left_out = build(write(tmp_path / "app", FILES))
    assert left_out == {
        "app/broken.py": "it is not Python in UTF-8",
        "app/words.py::bare": "it has no docstring to say what it should do",
        "app/words.py::untested": "no test module names it",
        "app/words.py::named": "every test that passes with the reference passes without it",
        "app/words.py::copied": "its body is also in notes.txt",
    }
    assert row["id"] == "app/words.py::Text.initials"
    assert sorted(row["files"]) == ["broken.py", "notes.txt", "words.py"]
    assert row["files"]["words.py"] == f"{HEAD}        raise NotImplementedError\n{REST}"
    assert row["fail_to_pass"] == ["tests/test_words.py::Tests::test_initials"]
    environment = CodeEnvironment(sandboxes, None)
    assert reward_faults(environment, environment.task(Row(row, "row")), reruns=1) == []


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("git"), reason="git is not installed")
def test_what_git_ignores_stays_out_and_windows_files_keep_their_form(tmp_path, sandboxes):
    files = FILES | {"words.py": "\ufeff" + FILES["words.py"], ".gitignore": "build\nvenv\n*.txt\n"}
    subprocess.run(["git", "init", "-q", write(tmp_path, files, "\r\n")], check=True)
    [row], _ = build(tmp_path, limit=1)
    assert sorted(row["files"]) == ["broken.py", "words.py"]
    assert row["files"]["words.py"] == f"\ufeff{HEAD}        raise NotImplementedError\n{REST}".replace(
        "\n", "\r\n"
    )


def test_a_folder_without_tests_is_refused(tmp_path):
    with pytest.raises(UserError, match="is not a folder"):
        build(tmp_path / "none")
    with pytest.raises(UserError, match="has no test module"):
        build(write(tmp_path, {"words.py": REST}))
