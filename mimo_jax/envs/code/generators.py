"""Generates small code tasks that need no download. No task occurs twice, within or across splits."""

import itertools
import random
from typing import Any

from mimo_jax.envs.code.pipelines import Pipeline, pipelines, split_of
from mimo_jax.envs.code.repair_rows import RepairTask, repair_row
from mimo_jax.envs.registry import row_head

_CPU_SECONDS = 1  # For each test, which needs only microseconds.
_OPERATORS = {"+": "plus", "-": "minus", "*": "times"}
_PACKAGES = ("ledger", "sensors", "scores", "survey", "tally", "gauges")
_MODULES = ("summaries", "series", "totals", "filters")


def tiny_functions(split: str) -> list[dict[str, Any]]:
    """Generates two-step arithmetic tasks, in which a model copies two numbers and picks two operators."""
    orders = ("*+", "*-", "+*", "-*")
    everything = list(itertools.product(orders, range(2, 50), range(2, 50)))
    rows = []
    for number, ((first, second), a, b) in enumerate(split_of(everything, split, train_rows=6_000)):
        tests = [f"assert f({x}) == {_apply(_apply(x, first, a), second, b)}" for x in (0, 1, 7)]
        row = row_head("code", f"tiny_functions-{split}-{number}") | {"entry_point": "f", "tests": tests}
        row["prompt"] = f"Write f(x): x {_OPERATORS[first]} {a}, then {_OPERATORS[second]} {b}"
        row["reference"] = f"def f(x): return (x{first}{a}){second}{b}"
        rows.append(row | {"seconds": _CPU_SECONDS})
    return rows


def _apply(left: int, operator: str, right: int) -> int:
    return {"+": left + right, "-": left - right, "*": left * right}[operator]


def functions(split: str) -> list[dict[str, Any]]:
    rng, rows = random.Random(split), []
    for number, pipeline in enumerate(pipelines(split)):
        name = pipeline.name
        example, *hidden = [f"{name}({numbers}) == {pipeline(numbers)!r}" for numbers in pipeline.inputs(rng)]
        row = row_head("code", f"functions-{split}-{number}") | {"entry_point": name, "seconds": _CPU_SECONDS}
        row["prompt"] = f"Write a Python function `{name}` that {pipeline.words}. For example, `{example}`."
        row["tests"] = [f"assert {case}" for case in (example, *hidden)]
        rows.append(row | {"reference": f"def {name}(numbers):\n{pipeline.body}"})
    return rows


def repairs(split: str) -> list[dict[str, Any]]:
    """Generates packages of three functions, one of which does not do what its docstring says."""
    rng, pool = random.Random(split), pipelines(split)
    tasks = (_repair(rng, broken, [pool[place - 1], pool[place - 2]]) for place, broken in enumerate(pool))
    return [repair_row(f"repairs-{split}-{number}", task) for number, task in enumerate(tasks)]


def _repair(rng: random.Random, broken: Pipeline, sound: list[Pipeline]) -> RepairTask:
    inputs = broken.inputs(rng)
    while True:
        wrong = broken.mistaken(rng)
        # At least two tests must fail, so that special-casing the statement's example is not enough.
        if len(failing := [numbers for numbers in inputs if wrong(numbers) != broken(numbers)]) > 1:
            break
    package, module = rng.choice(_PACKAGES), rng.choice(_MODULES)
    order, path = rng.sample([broken, *sound], 3), f"{package}/{module}.py"
    cases = {pipeline.name: (pipeline, pipeline.inputs(rng)[:3]) for pipeline in sound}
    hidden = cases | {broken.name: (broken, inputs)}
    test_path = f"tests/test_{module}.py"

    def source(written: Pipeline) -> bytes:
        head = 'def {0.name}(numbers):\n    """It {0.words}."""\n'
        return "\n\n".join(head.format(p) + (written if p is broken else p).body for p in order).encode()

    return RepairTask(
        statement=f"`{broken.name}({failing[0]})` in the package `{package}` returns {wrong(failing[0])!r}, "
        f"but by its docstring it should return {broken(failing[0])!r}. Find the bug and fix it.",
        files={f"{package}/__init__.py": b"", path: source(wrong), test_path: _tests(package, module, cases)},
        tests={test_path: _tests(package, module, hidden)},
        fail_to_pass=(f"{test_path}::Tests::test_{broken.name}",),
        pass_to_pass=tuple(f"{test_path}::Tests::test_{name}" for name in cases),
        reference={path: source(broken)},
        runner="unittest",
    )


def _tests(package: str, module: str, cases: dict[str, tuple[Pipeline, list[list[int]]]]) -> bytes:
    lines = [f"import unittest\n\nfrom {package} import {module}\n\n\nclass Tests(unittest.TestCase):"]
    for name, (pipeline, inputs) in cases.items():
        lines.append(f"    def test_{name}(self):")
        lines += [f"        self.assertEqual({module}.{name}({each}), {pipeline(each)!r})" for each in inputs]
        lines.append("")
    return "\n".join(lines).encode()
