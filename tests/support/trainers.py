"""Lets the runs of one process share their trainers' programs, as they share the sampler's.

JAX traces and lowers each new `Trainer`'s functions again, which takes longer than a tiny run's steps.
"""

import jax

from mimo_jax.training import programs
from mimo_jax.training.step import Trainer

_FIRST = {}  # By all that some programs depend on, the first trainer that had them.


class SharingTrainer(Trainer):
    def __init__(self, objective, params, builder, config, steps, mesh, *, model, **options):
        super().__init__(objective, params, builder, config, steps, mesh, model=model, **options)
        common = (jax.tree.structure(params), *jax.tree.leaves(params), mesh, *options.items())
        first = _FIRST.setdefault((objective, model, common), self)
        self.accumulate, self.accumulate_round = first.accumulate, first.accumulate_round
        first = _FIRST.setdefault((builder, config, config.schedule != "constant" and steps, common), self)
        self.init_optimizer, self.zero_grads, self.apply = first.init_optimizer, first.zero_grads, first.apply


def share(monkeypatch):
    monkeypatch.setattr(programs, "Trainer", SharingTrainer)


def forget():
    """For a test of what a run compiles."""
    _FIRST.clear()
