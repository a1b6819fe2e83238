"""A stage's goal: its loss, and the weights that the loss trains."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from mimo_jax.data.packing import Example
from mimo_jax.losses.drafts import JointLoss, apart, joined, next_token_examples
from mimo_jax.losses.supervised import SupervisedLoss
from mimo_jax.losses.targets import Objective
from mimo_jax.model.backbone import Backbone, Params
from mimo_jax.model.drafter import DrafterConfig, make_drafter
from mimo_jax.rl.types import CandidateSets, Context, Segment
from mimo_jax.sampling.state import Weights

AUDIO_TOKENIZER = "audio_tokenizer"  # Its key in the backbone's tree. Only its own stage trains it.


class Trained(NamedTuple):
    """Which weights a loss trains."""

    parts: tuple[str, ...]  # The fields of `Weights` that an update changes.
    select: Callable[[Weights], Params]  # Gives the one tree that the optimizer takes.
    merge: Callable[[Weights, Params], Weights]  # Puts the updated tree back.


BACKBONE = Trained(("backbone",), lambda old: old.backbone, lambda old, new: old._replace(backbone=new))
DRAFTER = Trained(("drafter",), lambda old: old.drafter, lambda old, new: old._replace(drafter=new))
BOTH = Trained(("backbone", "drafter"), joined, lambda old, new: apart(new))


@dataclasses.dataclass(frozen=True)
class Goal:
    """What the trainer needs to know of a stage.

    Attributes:
      loss: A function of the trained weights, of what is `fixed`, and of a micro-batch.
      example: Any example with the fields that the loss reads. It gives a micro-batch its shapes.
      fixed: From the compute weights and the clip shift, makes the loss's inputs that take no gradient.
      bias_step: How far an update moves the routers' biases, if the loss counts the experts' loads.
    """

    loss: Objective
    example: Example
    trained: Trained = BACKBONE
    fixed: Callable[[Weights, float], Any] = lambda weights, clip_shift: None
    bias_step: float | None = None


def next_token_goal(
    backbone: Backbone,
    drafter: DrafterConfig | None,
    draft_weight: float,
    balance_weight: float | None = None,
) -> Goal:
    """Cross-entropy. With a `drafter`, that learns too, and `draft_weight` weighs its loss."""
    (example,) = next_token_examples([tiny_context()], drafter, decay=1)
    if drafter is None:
        return Goal(SupervisedLoss(backbone, balance_weight), example)
    module = make_drafter(drafter, backbone.config, backbone.execution)
    return Goal(JointLoss(backbone, module, draft_weight, balance_weight), example, BOTH)


def tiny_context(routes: np.ndarray | None = None, with_candidates: bool = False) -> Context:
    """One token of prompt, and one generated token with the sampler's records."""
    token, number = np.zeros(1, np.int32), np.zeros(1, np.float32)
    sets = CandidateSets.from_sizes(token, token + 1) if with_candidates else None
    return Context((Segment(token), Segment(token, True, number, number, token, sets)), routes)
