"""Reads function tasks from our own rows, and from those of MBPP, HumanEval and QuixBugs."""

import ast
import builtins
import dataclasses
import functools
import keyword
import sys
from collections.abc import Callable, Mapping

from mimo_jax.data.python_text import parse_python
from mimo_jax.data.rows import Row
from mimo_jax.envs import fields
from mimo_jax.errors import UserError

# QuixBugs' cases are JSON, which has neither tuples nor generators.
_AS_LISTS = """\
def as_lists(value):
    nested = hasattr(value, "__iter__") and not isinstance(value, (str, dict))
    return [as_lists(item) for item in value] if nested else value
"""


@dataclasses.dataclass(frozen=True)
class FunctionTask:
    prompt: str
    names: tuple[str, ...]  # The only names that the tests take from the policy's code.
    tests: tuple[str, ...]
    setup: str = ""  # Runs before the tests, in their sandbox.
    preamble: str = ""  # Runs before the policy's code, which may continue its last function.
    starter: str = ""  # Buggy code for the policy to fix. It must fail the tests.
    reference: str = ""
    seconds: float | None = None


def function_reader(row: Row) -> Callable[[Row], FunctionTask] | None:
    """Returns the reader of the published format that the row's columns indicate, if any."""
    marks = {("test_list",): _mbpp, ("entry_point", "test"): _human_eval, ("buggy", "tests"): _quixbugs}
    return next((read for names, read in marks.items() if all(row.get(n) is not None for n in names)), None)


def read_function_task(row: Row) -> FunctionTask:
    task = (function_reader(row) or _own)(row)
    for place, source in enumerate((task.setup, *task.tests)):
        if problem := _syntax_error(source):
            what = f"test {place}" if place else "the set-up"
            raise UserError(f"{row.origin}: {what} is not Python ({problem}); mend it")
        if place and _lacks_assert(source):
            raise UserError(f"{row.origin}: test {place} compares without assert, so it cannot fail; add it")
    for name in task.names:
        if not name.isidentifier() or keyword.iskeyword(name):
            raise UserError(f"{row.origin}: {name!r:.60} is not a Python name; give the function's name")
    if not task.names:
        raise UserError(f"{row.origin}: the tests use nothing of the solution; make them call it")
    return dataclasses.replace(task, seconds=fields.seconds(row, "seconds"))


def _own(row: Row) -> FunctionTask:
    return FunctionTask(
        prompt=fields.text(row, "prompt"),
        names=fields.texts(row, "entry_point"),
        tests=fields.texts(row, "tests"),
        setup=fields.text(row, "setup", required=False),
        starter=fields.text(row, "starter", required=False),
        reference=fields.text(row, "reference", required=False),
    )


def _mbpp(row: Row) -> FunctionTask:
    """The prompt shows one test, for the function's signature. With all three, a lookup table would pass."""
    statement = fields.text(row, "text" if row.get("prompt") is None else "prompt")
    tests, reference = fields.texts(row, "test_list"), fields.text(row, "code", required=False)
    setup = fields.text(row, "test_setup_code", required=False).replace("\r\n", "\n").strip()
    setup = "\n".join(filter(None, [*fields.texts(row, "test_imports", required=False), setup]))
    names, modules = _free_names((setup, *tests), reference)
    example = f"{setup}\n{tests[0]}".strip()
    prompt = f"{statement.strip()}\nYour code should pass tests like this one:\n\n{_fenced(example)}"
    imports = "".join(f"import {module}\n" for module in modules)
    return FunctionTask(prompt, names, tests, imports + setup, reference=reference)


def _human_eval(row: Row) -> FunctionTask:
    """The tests use helpers from the prompt and may draw random inputs, so the set-up has both."""
    head, name = fields.text(row, "prompt").rstrip() + "\n", fields.text(row, "entry_point")
    body = fields.text(row, "canonical_solution", required=False)
    return FunctionTask(
        prompt=f"Complete this Python function.\n\n{_fenced(head)}",
        names=(name,),
        tests=(f"{fields.text(row, 'test')}\ncheck({name})",),
        setup=f"{head}\nimport random\nrandom.seed(0)",
        preamble=head,
        reference=body and head + (body if body.lstrip("\r\n")[:1].isspace() else f"    {body}"),
    )


def _quixbugs(row: Row) -> FunctionTask:
    name, buggy = fields.text(row, "name"), fields.text(row, "buggy")
    cases = fields.structure(row, "tests")
    if not (isinstance(cases, list) and cases and all(map(_is_case, cases))):
        raise fields.mistake(row, "tests", 'a list such as [{"args": [1, 2], "expected": 3}]')

    def test(arguments: list[object], expected: object) -> str:
        call = f"{name}({', '.join(map(repr, arguments))})"
        if name == "sqrt":  # Its last argument is the tolerance.
            return f"assert abs({call} - {expected!r}) <= {arguments[-1]!r}"
        return f"assert as_lists({call}) == {expected!r}"

    return FunctionTask(
        prompt=f"This Python function has a bug. Give the whole function, mended.\n\n{_fenced(buggy)}",
        names=(name,),
        tests=tuple(test(case["args"], case["expected"]) for case in cases),
        setup=_AS_LISTS,
        starter=buggy,
        reference=fields.text(row, "correct", required=False),
    )


def _is_case(case: object) -> bool:
    return isinstance(case, Mapping) and isinstance(case.get("args"), list) and "expected" in case


def _fenced(code: str) -> str:
    return f"```python\n{code.strip()}\n```"


@functools.lru_cache(maxsize=4096)
def _syntax_error(source: str) -> str | None:
    try:
        parse_python(source)
    except SyntaxError as error:
        return f"{error.msg}, on line {error.lineno or 1}"
    return None


def _lacks_assert(test: str) -> bool:
    body = [] if "assert" in test else parse_python(test).body
    return any(isinstance(node, ast.Expr) and isinstance(node.value, ast.Compare) for node in body)


@functools.lru_cache(maxsize=4096)
def _free_names(tests: tuple[str, ...], reference: str) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """Returns the names that the tests need from the solution, and the modules they use unimported."""

    def parse(source: str) -> ast.Module:
        return parse_python("" if _syntax_error(source) else source)

    nodes = [node for test in tests for node in ast.walk(parse(test))]
    used = {node.id for node in nodes if isinstance(node, ast.Name)} - set(map(_bound_name, nodes))
    called = {
        node.func.id for node in nodes if isinstance(node, ast.Call) and isinstance(node.func, ast.Name)
    }
    defined = {
        node.name for node in parse(reference).body if isinstance(node, ast.FunctionDef | ast.ClassDef)
    }
    modules = (used & sys.stdlib_module_names) - called - defined
    # A solution may be named `sum`, but its helper named `max` must not replace the built-in.
    names = (used - modules - set(vars(builtins))) or used & defined
    return tuple(sorted(names)), tuple(sorted(modules))


def _bound_name(node: ast.AST) -> str | None:
    match node:
        case ast.Name(id=name, ctx=ast.Store()) | ast.arg(arg=name) | ast.ExceptHandler(name=str(name)):
            return name
        case ast.FunctionDef(name=name) | ast.ClassDef(name=name):
            return name
        case ast.alias():
            return node.asname or node.name.partition(".")[0]
    return None
