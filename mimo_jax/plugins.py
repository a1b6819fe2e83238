"""The one way to load users' code: a built-in name, `file.py:name` or `package.module:name`."""

import contextlib
import hashlib
import importlib
import importlib.util
import inspect
import os
import sys
import sysconfig
import traceback
from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any, TypeVar

from mimo_jax.errors import InfrastructureError, UserError, suggest

T = TypeVar("T")

_executed: dict[Path, tuple[bytes, ModuleType]] = {}  # Each user's file: its source, and what that made.
_folders: set[Path] = set()  # The folders that were added to sys.path for users' files.


def load_plugin(spec: str, builtins: Mapping[str, T], what: str) -> T:
    """The object that `spec` names. `what` is its kind, such as "reward", for messages."""
    spec = spec.strip()
    if spec in builtins:
        return builtins[spec]
    location, name = _split(spec)
    if not location and name.endswith(".py"):
        raise UserError(f"{what} {spec!r} names a file but nothing in it: write {spec}:NAME")
    if not location or not name:
        remedy = f"{suggest(spec, builtins)} (or give" if builtins else "(give"
        raise UserError(f"unknown {what} {spec!r}: {remedy} your own as file.py:name or package.module:name)")
    found: Any = load_module(location) if _is_file(location) else _import(location)
    for attribute in name.split("."):
        if not hasattr(found, attribute):
            known = [key for key in dir(found) if not key.startswith("_")]
            remedy = suggest(attribute, known) if known else "it defines nothing"
            raise UserError(f"{what} {spec!r}: {location} has no {name!r}; {remedy}")
        found = getattr(found, attribute)
    return found


def plugin_file(spec: str) -> Path | None:
    """The source file that `spec` names, or None for a built-in."""
    location, _ = _split(spec.strip())
    if not location:
        return None
    file = location if _is_file(location) else getattr(_import(location), "__file__", None)
    return Path(file).expanduser().resolve() if file else None


def load_module(path: str | os.PathLike[str]) -> ModuleType:
    """Imports a local Python file. It runs once a process, and again only if its content changed."""
    file = Path(path).expanduser().resolve()
    try:
        source = file.read_bytes()
    except FileNotFoundError:
        raise UserError(f"{path}: no such file (relative paths start at {Path.cwd()})") from None
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}") from None
    if file not in _executed or _executed[file][0] != source:
        try:
            _executed[file] = source, _import_file(file, source)
        except (Exception, SystemExit) as error:
            raise UserError(f"cannot load {path}: {describe_error(error)}") from error
    return _executed[file][1]


def arguments_named(function: Callable[..., Any], offered: Collection[str], what: str) -> list[str]:
    """Those of the `offered` keywords that a user's function takes. It must need no others."""
    try:
        signature = inspect.signature(function)
        takes_all = any(p.kind is p.VAR_KEYWORD for p in signature.parameters.values())
        names = [name for name in offered if takes_all or name in signature.parameters]
        signature.bind(**dict.fromkeys(names))
    except (TypeError, ValueError) as error:
        raise UserError(f"{what}: {error}; it can have {', '.join(offered)}") from None
    return names


def require_extra(what: str, extra: str, *modules: str) -> None:
    if missing := [name for name in modules if importlib.util.find_spec(name) is None]:
        raise UserError(f"{what} needs {', '.join(missing)}: run pip install 'mimo-jax[{extra}]'")


def _library_folders() -> list[str]:
    """The folders that hold libraries, not the user's code. `pip install --user` or `--target` adds some."""
    own = set(_folders)
    with contextlib.suppress(FileNotFoundError):  # The user's code may have deleted it.
        own.add(Path.cwd())
    others = (entry for entry in sys.path if os.path.isabs(entry) and Path(entry).resolve() not in own)
    return [
        sysconfig.get_path("stdlib"),
        *(entry for entry in others if any(Path(entry).glob("*.dist-info"))),
    ]


def describe_error(error: BaseException) -> str:
    """One line: the exception, and the innermost place in the user's own code that led to it."""
    if isinstance(error, SyntaxError) and error.filename and os.path.isfile(error.filename):
        return f"{type(error).__name__}: {error.msg} (at {error.filename}:{error.lineno})"
    ours = str(Path(__file__).parent) + os.sep
    libraries = (*(os.path.join(folder, "") for folder in _library_folders()), "<frozen")
    frames = [f for f in traceback.extract_tb(error.__traceback__) if not f.filename.startswith(ours)]
    users = [frame for frame in frames if not frame.filename.startswith(libraries)]
    frames = users or [frame for frame in frames if "importlib" not in frame.filename]
    message = " ".join(str(error).split())[:500]
    place = f" (at {frames[-1].filename}:{frames[-1].lineno})" if frames else ""
    return f"{type(error).__name__}{': ' if message else ''}{message}{place}"


def cause_of(error: Exception, who: str) -> str:
    """Describes how `who` failed, for a rollout's record. A `UserError` is re-raised, to end the run."""
    if isinstance(error, UserError):
        raise error
    if isinstance(error, InfrastructureError):
        return str(error) or type(error).__name__
    return f"{who} raised {describe_error(error)}"


@contextlib.contextmanager
def blaming(subject: str) -> Iterator[None]:
    """Turns any exception of the user's code in the block into a `UserError` that starts with `subject`."""
    try:
        yield
    except UserError:
        raise
    except Exception as error:
        raise UserError(f"{subject} {describe_error(error)}") from error


def _split(spec: str) -> tuple[str, str]:
    location, _, name = spec.rpartition(":")
    return ("", spec) if name.startswith(("/", "\\")) else (location, name)  # A drive letter's colon.


def _is_file(location: str) -> bool:
    return location.endswith(".py") or "/" in location or "\\" in location


def _import(name: str) -> ModuleType:
    # `python -m mimo_jax` finds modules in the current folder, so `mimo-jax` should too.
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    importlib.invalidate_caches()
    try:
        return importlib.import_module(name)
    except (Exception, SystemExit) as error:
        raise UserError(f"cannot import {name}: {describe_error(error)}") from error


def _import_file(file: Path, source: bytes) -> ModuleType:
    """Adds what docs/rewards.md promises beyond importlib: relative imports, and siblings kept apart."""
    top = file  # The outermost package around the file, or else the file itself.
    while (top.parent / "__init__.py").is_file() and top.parent != top:
        top = top.parent
    parts = [part for part in file.relative_to(top.parent).with_suffix("").parts if part != "__init__"]
    top_file = top / "__init__.py" if top.is_dir() else top
    with _importing_from(top.parent, own_name=parts[0]) as installed:
        # Its real name lets siblings share the module; a file called random.py must not take that name.
        if installed not in (None, top_file) or not parts[0].isidentifier():
            parts[0] = "_plugin_" + hashlib.sha256(os.fsencode(top)).hexdigest()[:12]
        if len(parts) > 1:
            if parts[0] not in sys.modules:
                _execute(parts[0], top_file, top_file.read_bytes())
            importlib.import_module(".".join(parts[:-1]))
        name = ".".join(parts)
        if name in sys.modules and file not in _executed:  # Its package or a sibling has imported it.
            return sys.modules[name]
        return _execute(name, file, source)


def _execute(name: str, file: Path, source: bytes) -> ModuleType:
    # Compiled here because Python's bytecode cache misses an edit made within the same second.
    code = compile(source, str(file), "exec", dont_inherit=True)
    spec = importlib.util.spec_from_file_location(name, file)
    if spec is None:
        raise ImportError("a Python file's name must end in .py")
    module = sys.modules[name] = importlib.util.module_from_spec(spec)  # Dataclasses look themselves up.
    try:
        exec(code, module.__dict__)
    except BaseException:
        sys.modules.pop(name, None)
        raise
    package, _, leaf = name.rpartition(".")
    if package:
        setattr(sys.modules[package], leaf, module)
    return module


@contextlib.contextmanager
def _importing_from(folder: Path, own_name: str) -> Iterator[Path | None]:
    """Puts `folder` first on the import path, and yields the file that `own_name` meant without it."""
    importlib.invalidate_caches()
    # Another plug-in's utils.py must not stand in for this one's.
    others = _folders - {folder}
    modules = sys.modules.copy()  # In one step: another thread, or a finalizer, may import meanwhile.
    foreign = [key for key, module in modules.items() if "." not in key and _home(module) in others]
    shadowed = {key for key in foreign if _holds(folder, key)}
    for key in list(sys.modules):
        if key.partition(".")[0] in shadowed:
            del sys.modules[key]
    installed = _installed_file(own_name)
    if folder not in {Path(entry).resolve() for entry in sys.path}:
        _folders.add(folder)
        sys.path.append(str(folder))  # Stays, shadowing nothing, for imports made inside functions.
    sys.path.insert(0, str(folder))
    try:
        yield installed
    finally:
        sys.path.remove(str(folder))


def _installed_file(name: str) -> Path | None:
    if name in sys.modules:
        return Path(getattr(sys.modules[name], "__file__", None) or "built-in").resolve()
    spec = importlib.util.find_spec(name) if name.isidentifier() else None
    if spec is None or spec.origin is None:
        return None
    file = Path(spec.origin).resolve()
    return None if _folder_of(file) in _folders else file


def _home(module: ModuleType) -> Path | None:
    file = getattr(module, "__dict__", {}).get("__file__")  # Not getattr: lazy modules would load.
    return _folder_of(Path(file)) if isinstance(file, str) else None


def _folder_of(file: Path) -> Path:
    """The entry of the import path that holds a top-level module's file."""
    return file.parent.parent if file.stem == "__init__" else file.parent


def _holds(folder: Path, name: str) -> bool:
    return (folder / f"{name}.py").is_file() or (folder / name / "__init__.py").is_file()
