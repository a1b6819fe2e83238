import os
import random
import shutil
import subprocess

import pytest

from mimo_jax.errors import UserError
from mimo_jax.tasks.clean import clean_repository, clean_row
from mimo_jax.tasks.leaks.leftovers import leftovers

pytestmark = pytest.mark.skipif(not shutil.which("git"), reason="git is not installed")

BUGGY = "import math\n\n\ndef area(radius):\n    assert radius >= 0\n    return math.pi * radius\n"
FIX = "return math.pi * radius**2  # THE FIX"
FIXED = BUGGY.replace("return math.pi * radius", FIX)
SITE = ".venv/lib/python3.11/site-packages"


def git(folder, *arguments):
    settings = ["user.name=a", "user.email=a@localhost", "protocol.file.allow=always", "gc.auto=0"]
    words = ["git", "-C", folder, *(word for each in settings for word in ("-c", each)), *arguments]
    variables = {"PATH": os.environ["PATH"], "GIT_OPTIONAL_LOCKS": "0"}
    return subprocess.run(words, env=variables, check=True, capture_output=True).stdout.decode(
        errors="replace"
    )


def write(folder, files):
    for path, text in files.items():
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).write_text(text)


def commit(folder, files, message="Work"):
    write(folder, files)
    git(folder, "add", "-A")
    git(folder, "commit", "-q", "--allow-empty", "-m", message)
    return git(folder, "rev-parse", "HEAD").strip()


def snapshot(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): (path.read_bytes(), path.stat().st_mtime_ns) for path in files}


def stored(folder):
    return set(git(folder, "cat-file", "--batch-all-objects", "--batch-check=%(objectname)").split())


def reachable(folder, base):
    return {line.split()[0] for line in git(folder, "rev-list", "--objects", base).splitlines()}


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    """Two commits up to the base, which is HEAD~, and then the fix."""
    folder = tmp_path_factory.mktemp("original")
    git(folder, "init", "-q", "-b", "work")
    commit(folder, {"pyproject.toml": '[project]\nname = "my-shapes"', "docs/old.patch": "tracked"})
    git(folder, "tag", "-a", "v1", "-m", f"Written later: {FIX}")
    (folder / "link").symlink_to("shapes")
    commit(folder, {"shapes/area.py": BUGGY})
    commit(folder, {"shapes/area.py": FIXED, "tests/test_area.py": FIX}, message=FIX)
    return folder


@pytest.fixture
def source(original, tmp_path):
    return shutil.copytree(original, tmp_path / "source", symlinks=True)


def test_only_the_base_its_history_and_dependencies_are_copied(source, tmp_path):
    base = git(source, "rev-parse", "HEAD~").strip()
    git(source, "tag", "v2")
    git(source, "notes", "add", "-m", FIX, base)
    git(source, "remote", "add", "origin", "../elsewhere")
    git(source, "update-ref", "refs/remotes/origin/work", "HEAD")
    git(source, "gc", "-q")  # In a pack, the base's file is a delta of the fixed one.
    write(source, {"shapes/area.py": FIXED + "# Stashed"})
    git(source, "stash", "-q")
    git(source, "replace", base, "HEAD")
    leaks = {
        "build/lib/shapes/area.py": "build",
        "shapes/__pycache__/area.pyc": "shapes/__pycache__",
        "run.log": "run.log",
        "fix.patch": "fix.patch",
        "notes.txt": "notes.txt",
        f"{SITE}/shapes/area.py": f"{SITE}/shapes",
        f"{SITE}/my_shapes-2.0.dist-info/METADATA": f"{SITE}/my_shapes-2.0.dist-info",
        "node_modules/.cache/x": "node_modules/.cache",
    }
    dependencies = [f"{SITE}/other/core.so", f"{SITE}/other-1.dist-info/RECORD", "node_modules/a/dist/a.js"]
    write(
        source, dict.fromkeys([*leaks, ".git/hooks/post-checkout"], FIXED) | dict.fromkeys(dependencies, "x")
    )
    os.mkfifo(source / "fifo")
    before = snapshot(source)

    cleaned = clean_repository(source, out := tmp_path / "new/out", base)

    assert snapshot(source) == before and os.listdir(out.parent) == ["out"]
    git(source, "replace", "-d", base)
    assert stored(out) == reachable(source, base)
    assert git(out, "fsck", "--full", "--unreachable") == ""
    assert git(out, "for-each-ref", "--format=%(refname)").split() == ["refs/heads/main", "refs/tags/v1"]
    assert git(out, "status", "--short") == "?? .venv/\n?? node_modules/\n"
    assert git(out, "remote") == git(out, "reflog", "--all") == ""
    files = snapshot(out)
    assert not [path for path, (content, _) in files.items() if b"FIX" in content or b"source" in content]
    kept = {path for path in files if not path.startswith(".git/")}
    assert kept == {"pyproject.toml", "docs/old.patch", "shapes/area.py", *dependencies}
    assert os.readlink(out / "link") == "shapes"
    assert (cleaned.base, cleaned.commits, cleaned.dependencies) == (base, 2, (".venv", "node_modules"))
    assert set(cleaned.removed) == {*leaks.values(), "fifo", "shapes/area.py", "tests/test_area.py"}
    assert {"refs/stash", "refs/tags/v2", "refs/remotes/origin/work"} < set(cleaned.references)


@pytest.mark.parametrize("kind", ["--shared", "--bare", "--depth=2", "worktree"])
def test_every_kind_of_clone_gives_a_repository_that_stands_alone(source, tmp_path, kind):
    clone, out = tmp_path / "clone", tmp_path / "out"
    if kind == "worktree":
        git(source, "worktree", "add", "-q", "--detach", clone)
    else:
        git(source, "clone", "-q", kind, source.as_uri() if "depth" in kind else source, clone)
    expected = reachable(clone, "HEAD~")
    assert clean_repository(clone, out, "HEAD~").commits == (1 if "depth" in kind else 2)
    shutil.rmtree(source), shutil.rmtree(clone)
    assert stored(out) == expected and git(out, "fsck", "--full") == ""
    assert (out / "shapes/area.py").read_text() == BUGGY


def test_any_commit_of_a_branching_history_keeps_exactly_its_ancestors(source, tmp_path):
    chance, commits = random.Random(0), git(source, "rev-list", "HEAD").split()
    for number in range(8):
        write(source, {f"{chance.randrange(3)}.txt": str(number)})
        git(source, "add", "-A")
        parents = [
            word for parent in chance.sample(commits, chance.choice([1, 2])) for word in ("-p", parent)
        ]
        commits.append(
            git(source, "commit-tree", *parents, "-m", "m", git(source, "write-tree").strip()).strip()
        )
    for base in chance.sample(commits, 4):
        clean_repository(source, tmp_path / base, base)
        assert stored(tmp_path / base) == reachable(source, base)


def test_a_submodule_stays_at_its_pinned_commit(source, tmp_path):
    (outer := tmp_path / "outer").mkdir()
    git(outer, "init", "-q")
    git(outer, "submodule", "add", "-q", source, "lib")
    git(outer / "lib", "checkout", "-q", "HEAD~")
    commit(outer, {})
    git(outer / "lib", "checkout", "-q", "work")
    assert clean_repository(outer, out := tmp_path / "out").dependencies == ("lib",)
    assert (out / "lib/shapes/area.py").read_text() == BUGGY
    assert stored(out / "lib") == reachable(source, "HEAD~")


def test_nothing_is_written_through_a_link_of_the_base(source, tmp_path):
    (outside := tmp_path / "outside").mkdir()
    (source / "vendor").symlink_to(outside)
    commit(source, {})
    (source / "vendor").unlink()
    write(source, {"vendor/a.py": "x"})
    assert "vendor/a.py" in clean_repository(source, tmp_path / "out").removed
    assert not os.listdir(outside)


def test_a_virtual_environment_of_any_name_stays_whole(source, tmp_path):
    files = ["py311/pyvenv.cfg", "py311/bin/activate", "py311/lib/python3.11/site-packages/other/a.so"]
    write(source, dict.fromkeys(files, "x"))
    cleaned = clean_repository(source, tmp_path / "out")
    assert (cleaned.dependencies, cleaned.removed) == (("py311",), {})
    assert set(files) < set(snapshot(tmp_path / "out"))


def test_a_plain_folder_loses_its_leftovers(tmp_path):
    write(
        tmp_path / "in", dict.fromkeys(["a.py", "a.pyc", "a.py.orig", "tests/case.log", "x/.git/HEAD"], "x")
    )
    cleaned = clean_repository(tmp_path / "in", tmp_path / "out")
    assert cleaned.removed == {"a.py.orig": "a patch", "a.pyc": "a cache", "x/.git": "Git history"}
    assert set(snapshot(tmp_path / "out")) == {"a.py", "tests/case.log"} and cleaned.base is None


@pytest.mark.parametrize(
    ("folder", "out", "base", "message"),
    [
        ("absent", "out", "HEAD", "not a folder"),
        ("source", "source/out", "HEAD", "is inside"),
        ("source", ".", "HEAD", "exists already"),
        ("source", "out", "--all", "cannot find the base commit '--all'"),
        ("source/shapes", "out", "HEAD~", "not the top of a Git repository"),
    ],
)
def test_a_mistake_is_named_and_writes_nothing(source, tmp_path, folder, out, base, message):
    with pytest.raises(UserError, match=message):
        clean_repository(tmp_path / folder, tmp_path / out, base)
    assert os.listdir(tmp_path) == ["source"]


def test_source_that_only_looks_left_over_stays():
    source = ["build/__init__.py", "build/env.py", "src/dist/a.py", "target", "tests/a.diff", "vendor/a.so"]
    found = leftovers([*source, "server.log", "build/__pycache__/env.pyc"], named_in="Parse server.log.")
    assert found == {"build/__pycache__/env.pyc": ("build/__pycache__", "a cache")}


def test_a_row_keeps_all_but_its_leftovers():
    files = {"a.py": BUGGY, "a.pyc": "AA==", "logo.png": "AA==", "expected.log": "old", "other": None}
    row = {"env": "code", "Files": files, "base64": ["a.pyc", "logo.png"], "fail_to_pass": ["t.py::t"]}
    row |= {"reference": {"expected.log": "new"}, "extra": 1}
    cleaned, removed = clean_row(row)
    kept = {"a.py": BUGGY, "logo.png": "AA==", "expected.log": "old"}
    assert (cleaned, removed) == (row | {"Files": kept, "base64": ["logo.png"]}, {"a.pyc": "a cache"})
    assert "a.pyc" in files
    for unchanged in cleaned, {"env": "general", "files": {"server.log": "x"}}, {"prompt": "No files."}:
        assert clean_row(unchanged) == (unchanged, {})
    with pytest.raises(UserError, match="line 3: 'files'"):
        clean_row({"files": 5}, "line 3")
