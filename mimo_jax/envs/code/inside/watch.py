"""Guards tests that run in the same process as the policy's code.

Test files are read before that code runs, and are instrumented so that each test reports reaching its end,
and each comparison has its operands checked.
"""

from __future__ import annotations

import ast
import builtins
import contextlib
import functools
import importlib.machinery
import os
import sys
import types
import unittest
from collections.abc import Callable, Iterator
from typing import Any

from .liars import Anything, find_liar

# The modules that decide whether tests pass. Patching one of their functions fails every later test.
_MACHINERY = (
    *("builtins", "math", "unittest", "unittest.case", "unittest.result", "unittest.suite", "pytest"),
    *("_pytest.runner", "_pytest.reports", "_pytest.python", "_pytest.python_api", "_pytest.unittest"),
    *("_pytest.raises", "_pytest.outcomes", "_pytest.approx", __name__, f"{__package__}.liars"),
)
_MAY_CHANGE = ("__import__", "print", "input", "open", "breakpoint", "set_trace")


class Watch:
    def __init__(self, test_files: list[str]) -> None:
        self._root, self._name = os.getcwd() + os.sep, f"_watch_{os.urandom(6).hex()}"
        self._sources = {}
        for path in test_files:
            with open(path, "rb") as file:
                self._sources[os.path.abspath(path)] = file.read()
        self._anything = Anything()
        self._finished: set[str] = set()
        self._complaint: str | None = None
        self._compile = functools.lru_cache(maxsize=None)(self._rewrite)
        self._install()
        self._machinery = list(_functions())

    def begin(self) -> None:
        self._finished.clear()
        self._complaint = None

    def objection(self, test: str) -> str | None:
        """Returns why a test that the runner has just passed does not count, or None if it does."""
        if self._complaint:
            return self._complaint
        for members, name, function, code in self._machinery:
            if members.get(name) is not function or getattr(function, "__code__", None) is not code:
                return f"{name} of the test runner or of Python was replaced"
        path, *_, name = test.partition("[")[0].split("::")
        watched = os.path.abspath(os.path.join(self._root, path))
        if watched in self._sources and name in self._compile(watched)[1] and name not in self._finished:
            return "it did not run to its end"
        return None

    @contextlib.contextmanager
    def body(self, name: str) -> Iterator[None]:
        yield
        self._finished.add(name)

    def operand(self, value: Any) -> Any:
        if liar := find_liar(value, self._is_policys):
            self._complaint = f"an object of the class {liar.__name__} agrees with everything"
            raise AssertionError(self._complaint)
        return value

    def container(self, value: Any) -> Any:
        """Checks the right side of `in`. Hashed containers are skipped, to keep a lookup fast."""
        return value if type(value) in (dict, set, frozenset) else self.operand(value)

    def written(self, value: Any) -> Any:
        return self._anything if type(value).__name__ == "_ANY" else value

    def _is_policys(self, file: str) -> bool:
        return file.startswith((self._root, "/tmp/")) and file not in self._sources

    def _rewrite(self, path: str) -> tuple[types.CodeType, set[str]]:
        rewriter = _Rewriter(self._name)
        tree = ast.fix_missing_locations(rewriter.visit(ast.parse(self._sources[path], path)))
        return compile(tree, path, "exec", dont_inherit=True), rewriter.tests

    def _install(self) -> None:
        setattr(builtins, self._name, self)
        loader: Any = importlib.machinery.SourceFileLoader
        usual = loader.get_code

        def get_code(this: Any, name: str) -> Any:
            path = os.path.abspath(this.path)
            return self._compile(path)[0] if path in self._sources else usual(this, name)

        loader.get_code = get_code
        for name, method in list(vars(unittest.TestCase).items()):
            if name.startswith("assert") and not name.startswith(("assertRaises", "assertWarns", "assertIs")):
                setattr(unittest.TestCase, name, self._showing_operands(method))

    def _showing_operands(self, method: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(method)
        def assertion(case: Any, /, *arguments: Any, **named: Any) -> Any:
            self.operand([arguments, named])
            return method(case, *arguments, **named)

        return assertion


def _functions() -> Iterator[tuple[Any, str, Any, Any]]:
    """Yields (namespace, name, object, code) for each function and class of the test machinery."""
    modules = [vars(sys.modules[name]) for name in _MACHINERY if sys.modules.get(name)]
    classes = {id(k): k for members in modules for k in members.values() if isinstance(k, type)}
    own = [vars(kind) for kind in classes.values() if kind.__module__ in _MACHINERY[1:]]
    for members in [*modules, *own]:
        for name, member in list(members.items()):
            is_code = callable(member) or isinstance(member, (classmethod, staticmethod, property))
            if is_code and name not in _MAY_CHANGE:
                yield members, name, member, getattr(member, "__code__", None)


class _Rewriter(ast.NodeTransformer):
    def __init__(self, watch: str) -> None:
        self._watch, self._in_assert = watch, False
        self.tests: set[str] = set()

    def _call(self, method: str, argument: ast.expr) -> ast.expr:
        function = ast.Attribute(ast.Name(self._watch, ast.Load()), method, ast.Load())
        return ast.copy_location(ast.Call(function, [argument], []), argument)

    def _shown(self, node: ast.expr, method: str = "operand") -> ast.expr:
        return node if isinstance(node, (ast.Constant, ast.Starred)) else self._call(method, node)

    def visit_FunctionDef(self, node: Any) -> Any:
        self.generic_visit(node)
        if node.name.startswith("test"):
            self.tests.add(node.name)
            item = ast.withitem(self._call("body", ast.Constant(node.name)))
            node.body = [ast.copy_location(ast.With([item], node.body), node.body[0])]
        return node

    visit_AsyncFunctionDef = visit_FunctionDef

    def visit_Assert(self, node: ast.Assert) -> ast.AST:
        self._in_assert = True
        self.generic_visit(node)
        self._in_assert = False
        return node

    def visit_Compare(self, node: ast.Compare) -> ast.AST:
        self.generic_visit(node)
        if not all(isinstance(op, (ast.Is, ast.IsNot)) for op in node.ops):
            method = "container" if isinstance(node.ops[-1], (ast.In, ast.NotIn)) else "operand"
            node.left = self._shown(node.left)
            node.comparators = [self._shown(operand, method) for operand in node.comparators]
        return node

    def visit_BinOp(self, node: ast.BinOp) -> ast.AST:
        self.generic_visit(node)
        if self._in_assert and isinstance(node.op, ast.Sub):
            node.left, node.right = self._shown(node.left), self._shown(node.right)
        return node

    def visit_Call(self, node: ast.Call) -> ast.AST:
        """Checks the arguments of calls such as NumPy's `assert_equal`."""
        name = getattr(node.func, "attr", None) or getattr(node.func, "id", "")
        self.generic_visit(node)
        if name.startswith("assert_"):
            node.args = [self._shown(argument) for argument in node.args]
        return node

    def visit_Name(self, node: Any) -> ast.AST:
        self.generic_visit(node)
        name = node.id if isinstance(node, ast.Name) else node.attr
        return self._call("written", node) if name == "ANY" and isinstance(node.ctx, ast.Load) else node

    visit_Attribute = visit_Name

    def visit_MatchValue(self, node: ast.AST) -> ast.AST:
        return node  # A pattern cannot hold a call.
