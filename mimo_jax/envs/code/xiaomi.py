"""Xiaomi's `opensource-code` rows, graded their way: in the agent's container, by a command's exit status."""

import contextlib
import dataclasses
import re
from collections.abc import Iterator, Sequence

from mimo_jax.data.rows import Row
from mimo_jax.envs import fields
from mimo_jax.envs.base import Episode, Verdict
from mimo_jax.errors import InfrastructureError, UserError
from mimo_jax.judges.base import Candidate
from mimo_jax.sandbox.base import Sandbox, Sandboxes, Spec, last_words

_TYPE, _COLUMN = "opensource-code", "extra_info.instance_json"
_GIT_SECONDS = 300.0
# An image may hold a bare tree. Prints the base commit, and then any commit that is not before it.
_PREPARE = """
git config --global --add safe.directory "$PWD" 2>/dev/null
git rev-parse --git-dir >/dev/null 2>&1 || { git init -q && git add -A &&
  git -c user.name=task -c user.email=task@localhost commit -q --allow-empty -m Start; } || exit
git rev-parse HEAD && git rev-list --max-count=1 --all --not HEAD
"""
# Against the base commit, and it writes no object, which the agent could read.
_TRY_PATCH = """
folder=$(mktemp -d) || exit
export GIT_INDEX_FILE="$folder/index"
git read-tree HEAD && git apply --cached --check -
status=$?; rm -rf "$folder"; exit $status
"""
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
    """A command failed. Once the agent has had the container, that is its doing."""


@dataclasses.dataclass(frozen=True)
class ImageTask:
    statement: str
    image: str
    folder: str
    test_patch: bytes
    test_command: str
    seconds: float


def is_xiaomis(row: Row) -> bool:
    return row.get(_COLUMN) is not None or row.get("dataset_type") is not None


def read_image_task(row: Row) -> ImageTask:
    if row.get(_COLUMN) is not None:
        if not isinstance(instance := fields.structure(row, _COLUMN), dict):
            raise fields.mistake(row, _COLUMN, "the task as a JSON object")
        row = Row(instance, f"{row.origin}: {_COLUMN}")
    if (kind := row.get("dataset_type")) != _TYPE:
        raise UserError(
            f"{row.origin} has the dataset_type {kind!r:.60}, which needs Xiaomi's own services; "
            f"keep only the rows of {_TYPE!r}"
        )
    if not (folder := fields.text(row, "cwd")).startswith("/"):
        raise fields.mistake(row, "cwd", "an absolute path in the image")
    if (seconds := fields.seconds(row, "verifier_timeout_sec")) is None:
        raise fields.mistake(row, "verifier_timeout_sec", "a number of seconds")
    statement, image = fields.text(row, "problem_statement"), fields.text(row, "docker_image")
    patch, command = fields.text(row, "test_patch"), fields.text(row, "test_command")
    whole = patch.encode(errors="replace").removesuffix(b"\n") + b"\n"
    return ImageTask(statement, image, folder, whole, command, seconds)


@contextlib.contextmanager
def image_episode(sandboxes: Sandboxes, task: ImageTask) -> Iterator[Episode]:
    with sandboxes(Spec(image=task.image, workdir=task.folder)) as sandbox:
        base, paths = _prepare(sandbox, task)
        yield Episode(lambda answer: _grade(sandbox, task, base, paths), workspace=sandbox)


def faults_of_image(sandboxes: Sandboxes, task: ImageTask) -> list[str]:
    """What every agent would be blamed for."""
    with sandboxes(Spec(image=task.image, workdir=task.folder)) as sandbox:
        fault = _install_tests(sandbox, task, *_prepare(sandbox, task))
    return [fault] if fault else []


def _prepare(sandbox: Sandbox, task: ImageTask) -> tuple[str, list[str]]:
    """The base commit, and the paths of the test patch."""
    base, *later = _must(sandbox, "find the base commit", ["sh", "-c", _PREPARE]).split()
    if later:
        raise InfrastructureError(
            f"{task.image} has the commit {later[0][:12]} after its base, which may hold the fix"
        )
    paths = _patched_paths(sandbox, task.test_patch)
    _must(sandbox, "apply the test patch", ["sh", "-c", _TRY_PATCH], task.test_patch)
    return base, paths


def _patched_paths(sandbox: Sandbox, patch: bytes) -> list[str]:
    # Both ways, since a renamed file is listed under one name only.
    listings = [["git", "apply", "--numstat", "-z", *way, "-"] for way in ([], ["-R"])]
    listed = "".join(_must(sandbox, "read the test patch", listing, patch) for listing in listings)
    paths = sorted(set(re.findall(r"[-\d]+\t[-\d]+\t([^\0]+)\0", listed)))
    if outside := [path for path in paths if not fields.is_path(path)]:
        raise InfrastructureError(
            f"the test patch touches {outside[0]!r:.80}, which is not in the repository"
        )
    return paths


def _install_tests(sandbox: Sandbox, task: ImageTask, base: str, paths: Sequence[str]) -> str | None:
    """Why that cannot be done, if so."""
    try:
        _must(sandbox, "restore the tests", ["sh", "-c", _RESTORE, "sh", base, *paths])
        _must(sandbox, "apply the test patch", ["git", "apply", "-"], task.test_patch)
    except _Refused as error:
        return str(error)
    return None


def _grade(sandbox: Sandbox, task: ImageTask, base: str, paths: Sequence[str]) -> Verdict:
    change = sandbox.run(f"git add -N . ; git diff {base} | head -c 200000", seconds=_GIT_SECONDS)
    work = Candidate(change.stdout.decode(errors="replace"), is_patch=True)
    if fault := _install_tests(sandbox, task, base, paths):
        return Verdict(0.0, reasons=(fault,), work=work)
    outcome = sandbox.run(_RUN, seconds=task.seconds, variables={"TEST_COMMAND": task.test_command})
    if outcome.limit:
        return Verdict(0.0, reasons=(f"the tests went over the limit on {outcome.limit}",), work=work)
    if outcome.status:
        said = last_words(outcome.stdout)
        return Verdict(0.0, reasons=(f"the tests ended with status {outcome.status}: {said}",), work=work)
    return Verdict(1.0, work=work)


def _must(sandbox: Sandbox, what: str, command: Sequence[str], stdin: bytes = b"") -> str:
    outcome = sandbox.run(command, stdin, _GIT_SECONDS)
    if outcome.status:
        raise _Refused(
            f"cannot {what} in {sandbox.spec.image}: {last_words(outcome.stderr) or outcome.limit}"
        )
    return outcome.stdout.decode(errors="replace")
