"""Mirrors the rows of metrics.jsonl to Weights & Biases, as one run however often training restarts."""

from etils import epath

from mimo_jax import storage
from mimo_jax.errors import UserError
from mimo_jax.plugins import describe_error
from mimo_jax.report.sink import Row, Sink


class WandbSink(Sink):
    """Each stage's metrics are named STAGE/…, and drawn against STAGE/step.

    W&B's own step cannot go back, so the steps that a restart repeats are there twice.
    """

    def __init__(self, workdir: epath.Path, project: str) -> None:
        """`project` is PROJECT or ENTITY/PROJECT."""
        import wandb

        run = storage.read_run(workdir)
        entity, _, project = project.rpartition("/")
        try:
            self._run = wandb.init(
                entity=entity or None,
                project=project,
                id=run["id"],
                name=workdir.name,
                resume="allow",
                reinit="create_new",
                dir=str(workdir) if storage.is_local(workdir) else None,
                settings=wandb.Settings(console="off", quiet=True),
            )
            self._run.config.update(run["config"], allow_val_change=True)
        except Exception as error:
            raise UserError(
                f"log.wandb: {describe_error(error)}; run `wandb login`, or set WANDB_MODE=offline"
            ) from error
        self._stages: set[str] = set()

    def write(self, row: Row) -> None:
        if (stage := row["stage"]) not in self._stages:
            self._run.define_metric(f"{stage}/*", step_metric=f"{stage}/step")
            self._stages.add(stage)
        self._run.log({f"{stage}/{name}": x for name, x in row.items() if isinstance(x, int | float)})

    def close(self, failed: bool) -> None:
        self._run.finish(exit_code=int(failed))
