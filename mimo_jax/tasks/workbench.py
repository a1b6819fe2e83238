"""What every `tasks` command works with: sandboxes, a judge, environments, and perhaps a model."""

import contextlib
import dataclasses
import os
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from multiprocessing.pool import ThreadPool
from typing import Any, Self, TypeVar

from mimo_jax import progress
from mimo_jax.agents.client import ChatClient, EndpointConfig, TooLong
from mimo_jax.agents.threads import cores
from mimo_jax.data.in_memory import Data, copied_rows
from mimo_jax.data.readers import read_each_line
from mimo_jax.data.rows import Row
from mimo_jax.envs import registry
from mimo_jax.envs.base import Environment
from mimo_jax.errors import InfrastructureError, UserError, require_at_least
from mimo_jax.judges.base import Judge
from mimo_jax.judges.load import JudgeConfig, load_judge
from mimo_jax.limits import check_sizes, require_counts
from mimo_jax.rl.types import Message, Task
from mimo_jax.sandbox.base import Sandbox, Spec
from mimo_jax.sandbox.load import SandboxConfig, load_sandboxes
from mimo_jax.tasks.reasons import Unusable, fatal

Item = TypeVar("Item")
Result = TypeVar("Result")
Source = Data

_GRACE_SECONDS = 5.0  # For interrupted work to clean up. A thread that waits on an endpoint is left behind.


@dataclasses.dataclass(frozen=True)
class _Unreadable(Row):
    problem: str = ""


def rows_of(
    source: Source, split: str = "train", limit: int | None = None, kind: type[Environment] | None = None
) -> list[Row]:
    require_at_least(1, limit=limit)
    if isinstance(source, str | os.PathLike):
        return registry.read_task_rows(source, split, kind)[:limit]
    return copied_rows(source)[:limit]


class _Client(ChatClient):
    """An endpoint that has never answered is a mistake in the set-up, not one task's bad luck."""

    def choice(self, messages: Sequence[Message], **parameters: Any) -> dict[str, Any]:
        try:
            with fatal():
                return super().choice(messages, **parameters)
        except InfrastructureError as error:
            if self._has_answered or isinstance(error, TooLong):
                raise
            raise Unusable(f"{error}; check --endpoint and --model") from error


class Workbench:
    """Holds what the `tasks` functions share. Leaving its `with` block, even by Ctrl-C, ends its sandboxes.

    Args:
      env: An environment's name, or `file.py:name`. By default each row's own built-in one.
      env_options: As `env.options` in training.
      sandbox: Where tasks' code runs.
      judge: The judge that environments and reviews ask. By default, the rules.
      endpoint: A model, for the steps that can use one.
      workers: Tasks that are worked on at once. By default, one a core.

    Raises:
      UserError: If the environment, the sandbox or the judge cannot be loaded.
    """

    def __init__(
        self,
        env: str | None = None,
        env_options: Mapping[str, Any] | None = None,
        sandbox: SandboxConfig | None = None,
        judge: JudgeConfig | None = None,
        endpoint: EndpointConfig | None = None,
        workers: int | None = None,
    ) -> None:
        require_counts(1, workers=workers)
        for name, section in {"sandbox": sandbox, "judge": judge, "endpoint": endpoint}.items():
            if section is not None:
                check_sizes(section, f"{name}.")
        self.env, self.workers, self._options = env, workers or cores(), env_options
        self._kind = registry.environment_class(env) if env else None
        self._make_sandbox = load_sandboxes(sandbox or SandboxConfig())
        self._open: weakref.WeakSet[Sandbox] = weakref.WeakSet()
        self._environments: dict[str, Environment] = {}
        self._changed, self._working, self._closed = threading.Condition(), 0, False
        self.judge: Judge = load_judge(judge or JudgeConfig(), self.sandboxes)
        self.client: ChatClient | None = _Client(endpoint) if endpoint else None
        # Who reviews rollouts: a judge that reads, or else the endpoint's model, or else the rules.
        self.reviewer = self.judge
        if endpoint and not self.judge.reads:
            shared: dict[str, Any] = dataclasses.asdict(endpoint) | {"temperature": 0.0}
            self.reviewer = load_judge(JudgeConfig("endpoint", images=False, **shared), self.sandboxes)

    def sandboxes(self, spec: Spec) -> Sandbox:
        try:
            sandbox = self._make_sandbox(spec)
        except UserError:
            if not (spec.image or spec.image_if_any):
                with fatal():  # Is the fault this task's, or can no sandbox be made?
                    self._make_sandbox(Spec()).close()
            raise
        with self._changed:
            if not self._closed:
                self._open.add(sandbox)
                return sandbox
        sandbox.close()
        raise InfrastructureError("the work was interrupted")

    def model(self, purpose: str) -> ChatClient:
        if self.client is None:
            raise UserError(
                f"{purpose} needs a model: give --endpoint=URL with --model=NAME, or a local --model"
            )
        return self.client

    def environment(self, name: str) -> Environment:
        with self._changed, fatal():
            if name not in self._environments:
                loaded = registry.load_environment(name, self.sandboxes, self.judge, self._options)
                self._environments[name] = loaded
            return self._environments[name]

    def open_task(self, row: Row) -> tuple[Environment, Task]:
        if isinstance(row, _Unreadable):
            raise UserError(row.problem)
        environment = self.environment(self.env or registry.environment_of(row))
        return environment, registry.task_of(environment, row)

    def rows(self, source: Source, split: str = "train", limit: int | None = None) -> list[Row]:
        return rows_of(source, split, limit, self._kind)

    def rows_to_audit(self, source: Source, split: str, limit: int | None) -> list[Row]:
        """A broken line of JSONL is a row too, which `open_task` refuses."""
        require_at_least(1, limit=limit)
        try:
            return self.rows(source, split, limit)
        except UserError:
            if not (str(source).lower().endswith((".jsonl", ".ndjson")) and os.path.isfile(str(source))):
                raise
            lines = list(read_each_line(str(source)))
            readable = sum(isinstance(row, Row) for _, row in lines)
            if not readable or 2 * readable < len(lines):  # It is not a row a line.
                raise
        return [
            row if isinstance(row, Row) else _Unreadable({}, origin, problem=str(row))
            for origin, row in lines[:limit]
        ]

    def each(self, title: str, work: Callable[[Item], Result], items: Sequence[Item]) -> Iterator[Result]:
        """Works on several at once, and yields in their order."""

        def counted(item: Item) -> Result:
            with self._changed:
                self._working += 1
            try:
                return work(item)
            except SystemExit as error:  # A plug-in's. The pool would wait for its thread for ever.
                raise Unusable(f"{title}: a plug-in called sys.exit({error.code!r})") from error
            finally:
                with self._changed:
                    self._working -= 1
                    self._changed.notify_all()

        # Unlike an executor's, this pool's threads do not hold up the process's exit.
        with ThreadPool(self.workers) as pool, progress.bar(title, len(items), transient=True) as advance:
            for result in pool.imap(counted, items):
                advance()
                yield result

    def close(self) -> None:
        with self._changed:
            self._closed, running = True, list(self._open)
        with contextlib.ExitStack() as stack:  # Last in, first out; and each even if another fails.
            stack.callback(self.judge.close)
            if self.reviewer is not self.judge:
                stack.callback(self.reviewer.close)
            for environment in list(self._environments.values()):
                stack.callback(environment.close)
            stack.callback(self._wait)
            for sandbox in running:
                stack.callback(sandbox.close)
            if self.client:
                stack.callback(self.client.close)

    def _wait(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: not self._working, _GRACE_SECONDS)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
