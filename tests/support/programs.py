"""The programs of an RL step, with the shapes of their arguments, for any devices."""

from mimo_jax.mesh import make_mesh
from mimo_jax.model.execution import Execution
from mimo_jax.training.programs import Programs


class OnGpu(Execution):
    platform = "gpu"


def rl_programs(config, devices=None, drafter=None):
    return Programs(config, config.model.architecture, (1, 2), drafter, make_mesh(config.mesh, devices), "rl")


def traced_accumulate(programs):
    weights, grads = programs.published, programs.trainer.abstract_grads
    return programs.trainer.accumulate.trace(
        weights.backbone, grads, programs.fixed(weights), programs.largest_batch
    )
