"""Builds a program with sanitizers and runs it on an input, each time in a fresh sandbox."""

import contextlib
import dataclasses
import functools
import secrets
import threading
import weakref
from collections.abc import Iterator

from mimo_jax.envs.crash.reports import Crash, parse_report
from mimo_jax.errors import InfrastructureError, UserError
from mimo_jax.sandbox.base import WORKDIR, Files, Sandboxes, Spec

BINARY, INPUT = "target", "input"
SANITIZERS = ("address", "undefined")
_KEPT_BUILDS = 4  # Idle builds to keep for later rollouts. Each takes about 1.5 MB.
_BUILD_SECONDS = 120.0
_NO_COMPILER = 127

# -O0 keeps every planted access and frame. Older runtimes fail at random to start a position-independent
# binary on newer kernels. gcc's two shared runtimes send half of a report to stderr, whatever `log_path` is.
# Its object-size check would give some of ASan's overflows another name than clang does.
_BUILD = f"""
compiler=$1; shift
version=$("$compiler" --version) || exit {_NO_COMPILER}
case $version in *clang*) ;; *) set -- -static-libasan -static-libubsan "$@" ;; esac
exec "$compiler" -g -O0 -fno-omit-frame-pointer -no-pie -fno-sanitize-recover=all -w \
  "-fdebug-prefix-map=$PWD={WORKDIR}" -o {BINARY} "$@" -fno-sanitize=object-size -lm
"""
# What the program prints may be the policy's text, so only the sanitizer's own log is read. The stack's size
# decides which inputs overflow it, and must not be the host's.
_RUN = f"""
ulimit -s 8192
./{BINARY} {INPUT} </dev/null >/dev/null 2>&1
status=$?
cat "$1".*
exit $status
"""


def _sanitizer_variables(log: str) -> dict[str, str]:
    """Returns the sanitizers' options. The agent's and the verifier's differ only in `log`."""
    common = f"log_path={log}:print_summary=1:color=never:allow_addr2line=1"
    return {
        "ASAN_OPTIONS": f"{common}:detect_leaks=0:handle_abort=1:detect_stack_use_after_return=1",
        "UBSAN_OPTIONS": f"{common}:print_stacktrace=1:report_error_type=1",
    }


@dataclasses.dataclass(frozen=True)
class Program:
    """Everything that a build depends on, so that equal programs share one build."""

    files: tuple[tuple[str, str], ...]
    sanitizers: tuple[str, ...] = SANITIZERS


_PROBE = Program((("probe.c", "int main(int count, char **words) { return 1 / (count - 2); }\n"),))


@dataclasses.dataclass(eq=False)
class _Build:
    lock: threading.Lock = dataclasses.field(default_factory=threading.Lock)
    binary: bytes | None = None


class Toolchain:
    def __init__(self, sandboxes: Sandboxes, compiler: str, image: str | None, seconds: float) -> None:
        self._sandboxes, self._compiler, self._image, self._seconds = sandboxes, compiler, image, seconds
        in_use = weakref.WeakValueDictionary[Program, _Build]()
        self._build_of = functools.lru_cache(_KEPT_BUILDS)(lambda x: in_use.setdefault(x, _Build()))
        self._lock, self._probing = threading.Lock(), threading.Lock()
        self._works = False

    def run(self, program: Program, data: bytes, origin: str) -> Crash | str:
        """Runs the program on an input, and returns the crash, or else a description of what happened."""
        with self.built(program, origin) as spec:
            return self._run(spec, data, self._seconds)

    def _probe(self) -> None:
        """Checks once that the sanitizers start and name functions, or every input would silently earn 0."""
        with self._probing:
            if self._works:
                return
            with self.built(_PROBE, "a test program") as spec:
                found = self._run(spec, b"", _BUILD_SECONDS)
            if found != Crash("integer-divide-by-zero", "main"):
                raise UserError(
                    f"the sanitizers of {self._compiler} do not work in the sandbox: a division by zero in "
                    f"main gave: {found}. Install llvm-symbolizer, or set env.options.compiler"
                )
            self._works = True

    @contextlib.contextmanager
    def built(self, program: Program, origin: str) -> Iterator[Spec]:
        """Yields a sandbox's spec with the source and the binary. The build stays cached during the block."""
        if program is not _PROBE:
            self._probe()
        with self._lock:
            build = self._build_of(program)
        with build.lock:  # The rollouts of a group start together: one builds, and the others wait.
            if build.binary is None:
                build.binary = self._compile(program, origin)
        files: Files = {**dict(program.files), BINARY: build.binary}
        yield Spec(files, frozenset([BINARY]), self._image, variables=_sanitizer_variables("stderr"))

    def _run(self, spec: Spec, data: bytes, seconds: float) -> Crash | str:
        log = f"./report-{secrets.token_hex(16)}"  # Random, so that an input cannot forge the report.
        with self._sandboxes(dataclasses.replace(spec, files={**spec.files, INPUT: data})) as sandbox:
            command = ["sh", "-c", _RUN, "sh", log]
            outcome = sandbox.run(command, seconds=seconds, variables=_sanitizer_variables(log))
        if outcome.limit:
            return f"the program passed its limit on {outcome.limit}"
        crash = parse_report(outcome.stdout.decode(errors="replace"), spec.files)
        return crash or f"the program ended with status {outcome.status} and no sanitizer report"

    def _compile(self, program: Program, origin: str) -> bytes:
        sources = [name for name, _ in program.files if name.endswith(".c")]
        flags = [f"-fsanitize={','.join(program.sanitizers)}", "-I."]
        with self._sandboxes(Spec(dict(program.files), image=self._image)) as sandbox:
            command = ["sh", "-c", _BUILD, "sh", self._compiler, *flags, *sources]
            outcome = sandbox.run(command, seconds=_BUILD_SECONDS)
            if outcome.limit:
                raise InfrastructureError(f"{origin}: the build passed its limit on {outcome.limit}")
            if outcome.status == _NO_COMPILER:
                raise UserError(
                    f"crash tasks need the C compiler {self._compiler!r} in the sandbox: install it, "
                    "or set env.options.compiler"
                )
            if outcome.status:
                cause = _first_error(outcome.stderr.decode(errors="replace"))
                raise UserError(f"{origin} does not build with {self._compiler} and sanitizers: {cause:.300}")
            try:
                return sandbox.read(BINARY)
            except OSError as error:
                raise InfrastructureError(f"{origin}: cannot read the built program: {error}") from error


def _first_error(messages: str) -> str:
    lines = messages.strip().splitlines() or ["the compiler gave no reason"]
    signs = ("error", "undefined reference", "cannot find")
    return next((line for line in lines if any(sign in line for sign in signs)), lines[0])
