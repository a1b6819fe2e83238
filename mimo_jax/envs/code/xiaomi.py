"""Xiaomi's `opensource-code` rows, graded by a command's exit status in a fresh container."""

import contextlib
import dataclasses
import re
from collections.abc import Iterator, Mapping, Sequence

from mimo_jax.data.rows import Row
from mimo_jax.envs import fields, xiaomi
from mimo_jax.envs.base import Episode, Verdict, all_or_nothing
from mimo_jax.envs.code.changes import is_product, is_setting, is_test_module
from mimo_jax.envs.code.controls import failing_copies
from mimo_jax.envs.code.repair_grading import MOST_CHANGED_BYTES
from mimo_jax.errors import InfrastructureError
from mimo_jax.judges.base import Candidate
from mimo_jax.sandbox.base import Outcome, Sandbox, Sandboxes, Spec, last_words

_GIT_SECONDS = 300.0
# Makes a repository if the image has none. Prints the base commit, then any commit outside its history.
_PREPARE = """
git config --global --add safe.directory "$PWD" 2>/dev/null
git rev-parse --git-dir >/dev/null 2>&1 || { git init -q && git add -A &&
  git -c user.name=task -c user.email=task@localhost commit -q --allow-empty -m Start; } || exit
git rev-parse HEAD && git rev-list --max-count=1 --all --not HEAD
"""
# Runs commands without touching the repository's index.
_WITH_SPARE_INDEX = """
folder=$(mktemp -d) || exit
export GIT_INDEX_FILE="$folder/index"
{}
status=$?; rm -rf "$folder"; exit $status
"""
# Tries the patch on the base commit, without writing a Git object that the agent could read.
_TRY_PATCH = _WITH_SPARE_INDEX.format("git read-tree HEAD && git apply --cached --check -")
_TREE = _WITH_SPARE_INDEX.format('git read-tree "$1" && git add -A && git write-tree')  # Of the files now.
_CHANGES = "/tmp/changes.patch"  # A file, since the patch may pass the limit on output.
_DIFF = f'git diff-tree -p --binary --no-renames "$1" "$2" > {_CHANGES}'
_SHOWN_BYTES = 200_000  # How much of the patch a judge sees.
_RESTORE = """
base=$1; shift
git cat-file -e "$base^{commit}" || exit
for path; do
  rm -rf "./$path" || exit
  if git cat-file -e "$base:$path" 2>/dev/null; then
    git --literal-pathspecs checkout -q "$base" -- "$path" || exit
  fi
done
"""
# Only the end of the output is kept, so that a talkative suite is not stopped at the limit on output.
_RUN = """
log=$(mktemp) || exit
(eval "$TEST_COMMAND") >"$log" 2>&1 </dev/null
status=$?; tail -c 300 "$log"; exit $status
"""


class _Refused(InfrastructureError):
    """A step failed. Once the agent's changes are involved, the agent is at fault."""


@dataclasses.dataclass(frozen=True)
class ImageTask:
    statement: str
    image: str
    folder: str
    test_patch: bytes
    test_command: str
    seconds: float


def read_image_task(row: Row) -> ImageTask:
    """Reads the instance that `xiaomi.instance_of` found."""
    folder = xiaomi.working_folder(row)
    if (seconds := fields.seconds(row, "verifier_timeout_sec")) is None:
        raise fields.mistake(row, "verifier_timeout_sec", "a number of seconds")
    statement, image = fields.text(row, "problem_statement"), fields.text(row, "docker_image")
    patch, command = fields.text(row, "test_patch"), fields.text(row, "test_command")
    whole = patch.encode(errors="replace").removesuffix(b"\n") + b"\n"
    return ImageTask(statement, image, folder, whole, command, seconds)


@contextlib.contextmanager
def image_episode(sandboxes: Sandboxes, task: ImageTask, controls: Mapping[str, str]) -> Iterator[Episode]:
    with _container(sandboxes, task) as (sandbox, base, _):
        start = _tree(sandbox, base)
        yield Episode(lambda answer: _grade(sandboxes, task, controls, sandbox, start), workspace=sandbox)


def controls_of(sandboxes: Sandboxes, task: ImageTask) -> dict[str, str]:
    """Makes copies of the tests that must fail, in a container that the agent has not touched."""
    with _container(sandboxes, task) as (sandbox, base, paths):
        before = _texts(sandbox, paths)
        _lay_tests(sandbox, task, base, paths)
        if not (controls := failing_copies(before, _texts(sandbox, paths))):
            raise InfrastructureError(
                f"no test of the patch for {task.image} can be made to fail, so an early exit would pass;"
                " drop the rows that `mimo-jax tasks check` reports"
            )
    return controls


@contextlib.contextmanager
def _container(sandboxes: Sandboxes, task: ImageTask) -> Iterator[tuple[Sandbox, str, list[str]]]:
    """Yields a fresh, checked container, its base commit, and the paths that the test patch touches."""
    with sandboxes(Spec(image=task.image, workdir=task.folder)) as sandbox:
        try:
            base, *later = _must(sandbox, "find the base commit", ["sh", "-c", _PREPARE]).split()
            paths = _patched_paths(sandbox, task.test_patch)
            _must(sandbox, "apply the test patch", ["sh", "-c", _TRY_PATCH], task.test_patch)
        except _Refused as error:  # No agent has been here, so grading must not blame one.
            raise InfrastructureError(str(error)) from error
        if later:
            raise InfrastructureError(
                f"{task.image} has the commit {later[0][:12]} after its base, which may hold the fix"
            )
        yield sandbox, base, paths


def _patched_paths(sandbox: Sandbox, patch: bytes, what: str = "the test patch") -> list[str]:
    # The patch is also read in reverse, since a renamed file is listed under one name only.
    listings = [["git", "apply", "--numstat", "-z", *way, "-"] for way in ([], ["-R"])]
    listed = "".join(_must(sandbox, f"read {what}", listing, patch) for listing in listings)
    paths = sorted(set(re.findall(r"[-\d]+\t[-\d]+\t([^\0]+)\0", listed)))
    if outside := [path for path in paths if not fields.is_path(path)]:
        raise _Refused(f"{what} touches {outside[0]!r:.80}, which is not in the repository")
    return paths


def _tree(sandbox: Sandbox, since: str) -> str:
    return _must(sandbox, "read the changes", ["sh", "-c", _TREE, "sh", since]).strip()


def _changes(workspace: Sandbox, start: str) -> bytes:
    """Returns the agent's changes as a patch. Nothing else leaves its container."""
    _must(workspace, "read the changes", ["sh", "-c", _DIFF, "sh", start, _tree(workspace, start)])
    if len(changes := workspace.read(_CHANGES)) > MOST_CHANGED_BYTES:
        raise _Refused(f"over {MOST_CHANGED_BYTES >> 20} MiB changed")
    return changes


def _lay_tests(sandbox: Sandbox, task: ImageTask, base: str, restored: Sequence[str]) -> None:
    _must(sandbox, "restore the tests", ["sh", "-c", _RESTORE, "sh", base, *restored])
    _must(sandbox, "apply the test patch", ["git", "apply", "-"], task.test_patch)


def _is_protected(path: str) -> bool:
    return is_test_module(path) or is_setting(path) or is_product(path) or path.endswith("conftest.py")


def _texts(sandbox: Sandbox, paths: Sequence[str]) -> dict[str, str]:
    texts = {}
    for path in paths:
        with contextlib.suppress(OSError):
            texts[path] = sandbox.read(path).decode(errors="replace")
    return texts


def _grade(
    sandboxes: Sandboxes, task: ImageTask, controls: Mapping[str, str], workspace: Sandbox, start: str
) -> Verdict:
    changes = b""
    try:
        changes = _changes(workspace, start)
        fault = _fault(sandboxes, task, controls, changes)
    except (_Refused, OSError) as error:
        fault = str(error)
    work = Candidate(changes[:_SHOWN_BYTES].decode(errors="replace"), is_patch=True)
    return all_or_nothing([fault] if fault else [], work)


def _fault(sandboxes: Sandboxes, task: ImageTask, controls: Mapping[str, str], changes: bytes) -> str | None:
    """Returns why the changes fail. Code can forge an exit status, so the failing copies must fail too."""
    outcome = _run_tests(sandboxes, task, changes, {})
    if outcome.limit:
        return f"the tests went over the limit on {outcome.limit}"
    if outcome.status:
        return f"the tests ended with status {outcome.status}: {last_words(outcome.stdout)}"
    forged = _run_tests(sandboxes, task, changes, controls).status == 0
    return "tests that must fail ended with status 0 too" if forged else None


def _run_tests(sandboxes: Sandboxes, task: ImageTask, changes: bytes, controls: Mapping[str, str]) -> Outcome:
    """Runs the command in a fresh container, with the changes, the tests and the controls laid over it."""
    with _container(sandboxes, task) as (sandbox, base, paths):
        if changes:
            paths += filter(_is_protected, _patched_paths(sandbox, changes, "the agent's patch"))
            _must(sandbox, "apply the changes", ["git", "apply", "--whitespace=nowarn", "-"], changes)
        _lay_tests(sandbox, task, base, paths)
        for path, text in controls.items():
            sandbox.write(path, text)
        return sandbox.run(_RUN, seconds=task.seconds, variables={"TEST_COMMAND": task.test_command})


def _must(sandbox: Sandbox, what: str, command: Sequence[str], stdin: bytes = b"") -> str:
    outcome = sandbox.run(command, stdin, _GIT_SECONDS)
    if outcome.status:
        raise _Refused(
            f"cannot {what} in {sandbox.spec.image}: {last_words(outcome.stderr) or outcome.limit}"
        )
    return outcome.stdout.decode(errors="replace")
