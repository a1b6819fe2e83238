"""Reads a crash's bug type and function from a sanitizer's report (report, section 4.2.4)."""

import dataclasses
import posixpath
import re
from collections.abc import Collection

from mimo_jax.sandbox.base import WORKDIR

_SUMMARY = re.compile(r"SUMMARY: \w+Sanitizer: ([\w-]+)")
_FRAME = re.compile(r" *#(\d+) 0x[0-9a-f]+ (?:in (\S+) ([^\s:]+))?")


@dataclasses.dataclass(frozen=True)
class Crash:
    bug_type: str  # As the report's summary names it, such as "heap-buffer-overflow".
    function: str | None  # That of the top frame in the project's own files, if there is one.

    def __str__(self) -> str:
        return f"{self.bug_type} in {self.function or 'no function of the project'}"


def parse_report(report: str, files: Collection[str]) -> Crash | None:
    """The first crash in a report of ASan or UBSan, from gcc or clang; None if there is none.

    A frame is the project's if its file is, which passes over interceptors and libc whatever their names.
    """
    function, stacks = None, 0
    for line in report.split("\n"):
        if summary := _SUMMARY.match(line):
            return Crash(summary[1], function)
        if frame := _FRAME.match(line):
            stacks += frame[1] == "0"  # Later stacks tell where the memory was allocated or freed.
            path = posixpath.normpath(frame[3] or "").removeprefix(f"{WORKDIR}/")
            if stacks == 1 and function is None and path in files:
                function = frame[2].partition(".")[0]  # A compiler's clone, "f.part.0", is still f.
    return None
