"""Makes tasks of Xiaomi's `general_agent` rows, and refuses those whose needs cannot be met."""

import dataclasses
import functools
from pathlib import Path

from mimo_jax.data.rows import Row
from mimo_jax.envs import xiaomi
from mimo_jax.envs.fields import row_of
from mimo_jax.envs.general import sidecar, verifier
from mimo_jax.envs.general.task_folder import TaskFolder, locate, read_task_folder
from mimo_jax.errors import about
from mimo_jax.judges.base import Judge
from mimo_jax.rl.types import Task
from mimo_jax.sandbox.base import Sandboxes


@dataclasses.dataclass(frozen=True)
class FolderTask(Task):
    """The folder is not among the columns, so that a run resumes after its data has moved."""

    folder: str = ""

    def read(self) -> TaskFolder:
        instance = xiaomi.instance_of(row_of(self), "general")
        assert instance is not None
        return read_task_folder(instance, Path(self.folder))


class Needs:
    """Checks that what a row needs is there. Each image, set of packages and judge is tried only once."""

    def __init__(self, sandboxes: Sandboxes, judge: Judge) -> None:
        self._check_programs = functools.cache(functools.partial(sidecar.check_programs, sandboxes))
        self._check_judge = functools.cache(lambda: verifier.check_judge(judge))

    def checked(self, row: Row, instance: Row, root: str | None) -> tuple[FolderTask, TaskFolder]:
        folder = locate(instance, root)
        read = read_task_folder(instance, Path(folder))
        packages, needs_judge = read.packages(), read.needs_judge()
        with about(row.origin):
            if needs_judge:
                self._check_judge()
            self._check_programs(read.image, packages)
        chat = ({"role": "user", "content": read.statement},)
        return FolderTask(chat, None, row.values, row.origin, folder=folder), read
