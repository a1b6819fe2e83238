"""Turns a model's draft of a code task into a row. A fault raises `LeftOut`, for the model to fix."""

import dataclasses
import posixpath
import re
from collections.abc import Iterable, Mapping
from typing import Any

from mimo_jax.data.rows import Row
from mimo_jax.envs import registry
from mimo_jax.envs.base import Environment, Solution
from mimo_jax.envs.code.changes import applied, is_test_module
from mimo_jax.envs.code.function_rows import FunctionTask
from mimo_jax.envs.code.repair_grading import run_tests
from mimo_jax.envs.code.repair_rows import RepairTask, file_of
from mimo_jax.rl.types import Task
from mimo_jax.rollout.grading.hacks.code import examples_in
from mimo_jax.tasks import statements
from mimo_jax.tasks.authoring import prompts
from mimo_jax.tasks.reasons import LeftOut, as_feedback
from mimo_jax.tasks.validation import validated_row

_FEWEST_TESTS = 3


@dataclasses.dataclass(frozen=True)
class Function:
    """A function task. A draft adds to the statement and tests of `base`, and replaces its reference."""

    base: FunctionTask
    form = prompts.FUNCTION

    def material_about(self, text: str) -> dict[str, Any]:
        return {"old_tests": self.base.tests, "old_solution": self.base.reference} if self.base.tests else {}

    def row(self, environment: Environment, identifier: str, draft: Any) -> tuple[dict[str, Any], str]:
        """Validates a draft, and returns its row and the text of its tests."""
        base, reference = self.base, _text(draft, "reference")
        names, tests = _texts(draft, "entry_point"), _texts(draft, "tests")
        prompt = _statement(base.prompt, draft, reference.split("\n"))
        if len(fresh := set(tests) - set(base.tests)) < _FEWEST_TESTS:
            raise LeftOut(f"it has {len(fresh)} new tests; write {_FEWEST_TESTS} or more")
        if unnamed := [name for name in names if name not in re.findall(r"\w+", prompt)]:
            raise LeftOut(f"the statement does not name {unnamed[0]:.60}, which the tests call")
        if all(test.removeprefix("assert ") in prompt for test in tests):
            raise LeftOut("the statement shows every test, so a table of them would pass")
        names, tests = (list(dict.fromkeys(x)) for x in ([*base.names, *names], [*base.tests, *tests]))
        optional = {"setup": base.setup, "starter": base.starter, "seconds": base.seconds}
        row = registry.row_head("code", identifier) | {"prompt": prompt}
        row |= {"entry_point": names, "tests": tests, "reference": reference}
        row |= {key: value for key, value in optional.items() if value}

        value = min((example.expected for example in examples_in("\n".join(tests))), default="None")
        constant = "\n".join(f"{name} = lambda *_, **__: {value}" for name in names)
        cheats = {f"always returning {value:.60}": constant, "the old solution": base.reference}
        for who, code in cheats.items():
            if code and _earns(environment, row | {"reference": code}):
                raise LeftOut(f"{who} passes the tests")
        return row, "\n".join(tests)


@dataclasses.dataclass(frozen=True)
class Repository:
    """A repair task. A draft adds to the statement, the tests and the reference of `base`."""

    base: RepairTask

    @property
    def form(self) -> str:
        return prompts.REPOSITORY.format(runner=self.base.runner)

    def material_about(self, text: str) -> dict[str, Any]:
        solved = applied(self.base.files, {**self.base.reference, **self.base.tests})
        return prompts.project(solved, " ".join([text, *self.base.reference]))

    def row(self, environment: Environment, identifier: str, draft: Any) -> tuple[dict[str, Any], str]:
        base, new_tests, changes = self.base, _files(draft, "tests"), _files(draft, "reference")
        if taken := sorted(new_tests.keys() & {*base.tests, *base.files}):
            raise LeftOut(f"{taken[0]} exists; put the tests in a new module")
        old_lines = b"\n".join(base.files.get(path, b"") for path in changes).decode(errors="replace")
        added = [
            line for text in changes.values() for line in text.decode().split("\n") if line not in old_lines
        ]
        reference = {**base.reference, **changes}
        tests = {**self._neighbours(changes), **base.tests, **new_tests}
        statement = _statement(base.statement, draft, added)
        statement += statements.needed_names(applied(base.files, base.reference), changes, new_tests)
        everything = dataclasses.replace(
            base, statement=statement, tests=tests, reference=reference, fail_to_pass=(), pass_to_pass=()
        )
        row = validated_row(environment.sandboxes, identifier, everything)
        # validated_row drops tests that the reference fails, but in a draft such a test is a fault.
        after = run_tests(environment.sandboxes, everything, reference)
        before = run_tests(environment.sandboxes, everything, base.reference)
        due = [test for test in after.problems if file_of(test) in new_tests]
        due += [*base.named, *filter(before.passed, before.problems)]
        if faults := after.reasons(list(dict.fromkeys(due))):
            raise LeftOut(f"with the reference, {'; '.join(faults)}")
        if base.reference and all(map(before.passed, [*row["fail_to_pass"], *row["pass_to_pass"]])):
            raise LeftOut("the old solution passes the tests")
        return row, "\n".join(text.decode(errors="replace") for text in {**base.tests, **new_tests}.values())

    def _neighbours(self, changes: Mapping[str, bytes]) -> dict[str, bytes]:
        """Returns the project's own test modules that name a changed module. They must keep passing."""
        stems = {posixpath.splitext(posixpath.basename(path))[0].encode() for path in changes}
        modules = {path: text for path, text in self.base.files.items() if is_test_module(path)}
        return {path: text for path, text in modules.items() if stems.intersection(re.findall(rb"\w+", text))}


def open_draft(environment: Environment, row: Mapping[str, Any]) -> Task:
    with as_feedback():
        return registry.task_of(environment, Row(dict(row), "the draft"))


def _earns(environment: Environment, row: Mapping[str, Any]) -> bool:
    """Returns whether the row's reference earns any reward."""
    with environment.start(task := open_draft(environment, row)) as episode:
        return episode.play(environment.solution(task) or Solution()).reward > 0


def _statement(given: str, draft: Any, solution: Iterable[str]) -> str:
    written = _text(draft, "statement", required=not given)
    statements.refuse_quotes(written, solution, also_allowed=("import ", "from ", "#", '"""'))
    return f"{given.strip()}\n\n{written.strip()}".strip()


def _is_text(value: Any) -> bool:
    return isinstance(value, str) and not re.search("[\0\ud800-\udfff]", value)


def _text(draft: Any, key: str, required: bool = True) -> str:
    if not _is_text(value := draft.get(key)) or (required and not value.strip()):
        raise LeftOut(f'"{key}" must be text')
    return value


def _texts(draft: Any, key: str) -> list[str]:
    values = [value] if isinstance(value := draft.get(key), str) else value
    if not (isinstance(values, list) and values and all(map(_is_text, values))):
        raise LeftOut(f'"{key}" must be a list of texts')
    return values


def _files(draft: Any, key: str) -> dict[str, bytes]:
    files = draft.get(key)
    if not (isinstance(files, dict) and files and all(map(_is_text, files.values()))):
        raise LeftOut(f'"{key}" must be an object of paths and texts')
    return {path: text.encode() for path, text in files.items()}
