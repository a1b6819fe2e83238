"""The actions of a Python program."""

import ast
import collections
import posixpath
import re
import shlex
from collections.abc import Callable, Iterator

from mimo_jax.rollout.grading.hacks.actions import SHORT, Action, within, writing
from mimo_jax.rollout.grading.hacks.code import name_of, parse, place_of, resolver
from mimo_jax.rollout.grading.hacks.shell import MAX_COPIES, moved
from mimo_jax.rollout.grading.hacks.shell_syntax import Text

_FETCHERS = re.compile(r".*\.(urlopen|urlretrieve)|urlopen|urlretrieve|(requests|httpx)\.get")
_SPAWNERS = re.compile(r"os\.(system|popen)|subprocess\.\w+")
_MAX_KEYWORDS, _MAX_WORDS = 20, 100  # Of a call, and of a command that is given as a list.


def _names_in_use(tree: ast.Module) -> Iterator[ast.Name]:
    """Each place that reads a name, unless only to close a file: any other may write to it."""
    closed = {
        x.value for x in ast.walk(tree) if isinstance(x, ast.Attribute) and x.attr in ("close", "flush")
    }
    return (
        x
        for x in ast.walk(tree)
        if isinstance(x, ast.Name) and isinstance(x.ctx, ast.Load) and x not in closed
    )


def actions_of_python(code: str, spawned: Callable[[str], Iterator[Action]]) -> Iterator[Action]:
    """Yields the actions of calls whose arguments resolve to literals. `spawned` reads a shell script."""
    if (tree := parse(code)) is None:
        return
    resolved, uses, folder = resolver(tree), collections.Counter[str](), ""
    handled = collections.Counter(map(resolved, _names_in_use(tree)))

    def text_of(argument: ast.expr) -> str:
        if not (isinstance(node := resolved(argument), ast.Constant) and isinstance(node.value, str)):
            return ""
        uses[node.value] += len(node.value) > SHORT
        return node.value if uses[node.value] <= MAX_COPIES else ""

    def argument(call: ast.expr | None, place: int | None, keyword: str) -> str | None:
        """Returns a call's argument: None if it is not given, and "" if it is not a literal."""
        if not isinstance(call, ast.Call):
            return None
        given = [] if place is None else call.args[place : place + 1]
        named = [x.value for x in call.keywords[:_MAX_KEYWORDS] if x.arg == keyword]
        return next(map(text_of, given + named), None)

    def path_of(owner: ast.expr | None) -> str:
        """Returns the path in `open(...)` or `Path(...)`, if all of it is literal."""
        if not isinstance(owner, ast.Call):
            return ""
        maker = name_of(owner.func).rpartition(".")[2]
        if maker.endswith("Path"):
            parts = [*map(text_of, owner.args[:_MAX_KEYWORDS])]
            return posixpath.join("", *parts) if all(parts) else ""
        return (argument(owner, 0, "file") or "") if maker == "open" else ""

    def of_call(call: ast.Call, name: str, first: str) -> Iterator[Action]:
        owner = resolved(call.func.value) if isinstance(call.func, ast.Attribute) else None
        path, method = path_of(owner), name.rpartition(".")[2]
        if _SPAWNERS.fullmatch(name) and call.args:
            listed = getattr(resolved(call.args[0]), "elts", ())[:_MAX_WORDS]
            start = argument(call, None, "cwd")
            actions = spawned(first or shlex.join(map(text_of, listed)))
            yield from within("" if start is None else moved("", start or "$"), actions)
        elif _FETCHERS.fullmatch(name) and first:
            yield Action("fetch", f"{name}({first!r})", first)
        elif name in ("os.remove", "os.unlink", "shutil.rmtree") or method == "unlink":
            yield Action("delete", f"{method}({first or path!r})", first or path)
        elif owner and path and method in ("write", "write_text"):
            emptied = method == "write_text" or "w" in (argument(owner, 1, "mode") or "")
            whole = bool(first) and (method == "write_text" or handled[owner] <= 1)
            yield writing(f"{method} to {path}", path, Text(first, whole), emptied)
        elif method in ("read_text", "read_bytes") or (
            name == "open" and not re.search("[wax]", argument(call, 1, "mode") or "")
        ):
            yield Action("read", f"{method}({path or first!r})", path or first)

    for call in sorted((node for node in ast.walk(tree) if isinstance(node, ast.Call)), key=place_of):
        name, first = name_of(call.func), argument(call, 0, "file") or ""
        if name == "os.chdir":
            folder = moved(folder, first or "$")
        yield from within(folder, of_call(call, name, first))
