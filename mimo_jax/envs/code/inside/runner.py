"""Runs a repository's tests. Each line of its report starts with a secret word that the host chose."""

from __future__ import annotations

import importlib.util
import json
import os
import shutil
import sys
import tempfile
import unittest
from collections.abc import Callable, Iterator
from typing import Any

from . import apart, workspace
from .watch import Watch


class Report:
    def __init__(self, job: dict[str, Any]) -> None:
        self._word, self._output, self._process = job.pop("word"), os.dup(1), os.getpid()
        self.wanted = None if job["names"] is None else set(job["names"])
        self.problems: list[str] = []  # Of the test under way.
        self.watch: Watch

    def say(self, *words: str | None) -> None:
        if os.getpid() == self._process:
            os.write(self._output, f"\n{self._word}{json.dumps(words)}\n".encode())

    def begin(self) -> None:
        self.problems.clear()
        self.watch.begin()

    def end(self, test: str, ran: bool) -> None:
        problem: str | None = "it did not run"
        if self.problems:
            problem = self.problems[0]
        elif ran:
            problem = self.watch.objection(test)
        self.say("test", test, problem and problem[:200])


def main() -> None:
    job = json.loads(sys.stdin.readline())
    report = Report(job)
    shutil.rmtree(sys.path.pop(0))
    run: Callable[[list[str], Report], bool] = _run_unittest
    if job["runner"] == "pytest":
        sys.path += job["spare_packages"]
        if importlib.util.find_spec("pytest") is None:
            return report.say("no pytest")
        run = _pytest_runner()
    report.watch = Watch(job["test_files"])
    if job["apart"]:
        apart.import_from_afar(job["test_files"])
    workspace.put_on_path(job)
    with tempfile.TemporaryFile() as errors:
        for descriptor in 0, 1:
            os.dup2(os.open(os.devnull, os.O_RDWR), descriptor)
        os.dup2(errors.fileno(), 2)
        report.say("ready")
        try:
            finished = run(job["modules"], report)
        except BaseException as error:
            report.say("note", f"the run stopped: {_describe(error)}")
        else:
            size = os.fstat(2).st_size
            said = os.pread(2, 300, max(size - 300, 0)).decode(errors="replace")
            report.say(*(["end"] if finished else ["note", f"pytest stopped. {said}"]))
    os._exit(0)  # No thread or `atexit` handler may run after the tests.


def _describe(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}".strip().partition("\n")[0].rstrip(": ")[:200]


def _run_unittest(modules: list[str], report: Report) -> bool:
    for path in modules:
        try:
            suite = unittest.TestLoader().loadTestsFromModule(_import(path))
        except Exception as error:
            report.say("note", f"{path}: {_describe(error)}")
            continue
        result = _Result(report, path)
        cases = [
            case for case in _cases(suite) if report.wanted is None or result.name(case) in report.wanted
        ]
        unittest.TestSuite(cases).run(result)
    return True


def _import(path: str) -> Any:
    """Imports a test module as pytest does, from the nearest folder above that is not a package."""
    folder, name = os.path.split(os.path.abspath(path)[: -len(".py")])
    while os.path.exists(os.path.join(folder, "__init__.py")) and folder != os.getcwd():
        folder, package = os.path.split(folder)
        name = f"{package}.{name}"
    if folder not in sys.path:
        sys.path.insert(0, folder)
    if "." in name:
        return importlib.import_module(name)
    spec: Any = importlib.util.spec_from_file_location(name, os.path.abspath(path))
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _cases(suite: Any) -> Iterator[unittest.TestCase]:
    for item in suite:
        yield from _cases(item) if isinstance(item, unittest.TestSuite) else [item]


class _Result(unittest.TestResult):
    def __init__(self, report: Report, path: str) -> None:
        super().__init__()
        self._report, self._path, self._passed = report, path, False

    def name(self, test: Any) -> str:
        return f"{self._path}::{type(test).__name__}::{test._testMethodName}"

    def startTest(self, test: Any) -> None:
        self._passed = False
        self._report.begin()

    def stopTest(self, test: Any) -> None:
        self._report.end(self.name(test), self._passed)

    def addSuccess(self, test: Any) -> None:
        self._passed = True

    def addError(self, test: Any, err: Any) -> None:
        self._report.problems.append(_describe(err[1]))
        if not isinstance(test, unittest.TestCase):  # The set-up of a class or a module.
            self._report.say("note", f"{test}: {_describe(err[1])}")

    addFailure = addExpectedFailure = addError

    def addSubTest(self, test: Any, subtest: Any, err: Any) -> None:
        if err:
            self.addError(test, err)

    def addSkip(self, test: Any, reason: str) -> None:
        self._report.problems.append("it was skipped")


def _pytest_runner() -> Callable[[list[str], Report], bool]:
    import pytest

    class Plugin:
        def __init__(self, report: Report, last: str) -> None:
            self._report, self._last, self._passed = report, last, False

        @pytest.hookimpl(tryfirst=True)
        def pytest_cmdline_main(self, config: Any) -> None:
            vars(config.option).update(numprocesses=0, dist="no")  # A project may ask for xdist.

        def pytest_internalerror(self, excinfo: Any) -> None:
            self._report.say("note", f"pytest failed: {_describe(excinfo.value)}")

        def pytest_collectreport(self, report: Any) -> None:
            if report.failed:
                self._report.say("note", f"{report.nodeid}: {_last_error(report)}")

        @pytest.hookimpl(hookwrapper=True, tryfirst=True)
        def pytest_collection_modifyitems(self, items: list[Any]) -> Iterator[None]:
            """The canary comes last, whatever the project's settings select or shuffle."""
            canaries = [item for item in items if item.nodeid.startswith(self._last)]
            yield
            wanted = self._report.wanted
            others = [item for item in items if item not in canaries]
            items[:] = [item for item in others if wanted is None or item.nodeid in wanted] + canaries

        def pytest_runtest_logstart(self) -> None:
            self._passed = False
            self._report.begin()

        def pytest_runtest_logreport(self, report: Any) -> None:
            if report.outcome != "passed" or hasattr(report, "wasxfail"):
                self._report.problems.append(_last_error(report) if report.failed else "it was skipped")
            self._passed |= report.when == "call"

        def pytest_runtest_logfinish(self, nodeid: str) -> None:
            self._report.end(nodeid, self._passed)

    def run(modules: list[str], report: Report) -> bool:
        # pytest's rewriting of asserts would read the files again, and bypass the watch.
        options = ["--assert=plain", "--rootdir=.", "--maxfail=0", "--continue-on-collection-errors"]
        options += ["--tb=short", "-o", f"cache_dir={tempfile.mkdtemp()}"]
        status = pytest.main([*options, *(f"./{path}" for path in modules)], [Plugin(report, modules[-1])])
        return status in (0, 1)  # All passed, or some failed.

    return run


def _last_error(report: Any) -> str:
    lines = [line[1:].strip() for line in str(report.longrepr).splitlines() if line.startswith("E ")]
    return next(
        (line for line in lines if "Error" in line or "Failed" in line), lines[0] if lines else "it failed"
    )
