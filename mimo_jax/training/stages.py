"""The stages of a recipe. Each says what its examples and its loss are; the one loop does the rest."""

import abc
import dataclasses
import enum
import math
import time
from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple

import numpy as np

from mimo_jax import optim
from mimo_jax.data.packing import BatchShape, Example
from mimo_jax.data.prompts import Prompt
from mimo_jax.data.stream import TaskStream
from mimo_jax.errors import UserError
from mimo_jax.model.backbone import Backbone
from mimo_jax.model.drafter import Drafter, DrafterConfig
from mimo_jax.rl.entropy_control import clip_bounds, update_shift
from mimo_jax.rl.types import Context, Sample, Segment
from mimo_jax.rollout import dynamic
from mimo_jax.rollout.groups import GroupSampler
from mimo_jax.rollout.statistics import rollout_metrics
from mimo_jax.sampling.engine import Engine
from mimo_jax.sampling.programs import Spec, Weights
from mimo_jax.sampling.requests import Request
from mimo_jax.shapes import round_up
from mimo_jax.training import losses
from mimo_jax.training.setup import Setup
from mimo_jax.training.step import Objective

_ROW_TOKENS = (512, 1024)  # Shorter rows starve the matrix units; in longer ones attention dominates.


class Purpose(enum.IntEnum):
    """Keeps apart the random numbers of things that share a seed and an index."""

    ROLLOUT = 1
    EVALUATION = 2
    DRAFT_ROLLOUT = 3
    DRAFT_ANCHORS = 4


class Work(NamedTuple):
    """One step's examples. With none, the step makes no update."""

    examples: list[Example]
    fixed: Any = None  # What the loss needs beside the weights that it trains.
    metrics: Mapping[str, float] = {}
    samples: list[Sample] | None = None


class Stage(abc.ABC):
    name: ClassVar[str]
    trains: ClassVar[str] = "backbone"  # Which of the `Weights`.
    objective: Objective
    optimizer: optim.OptimizerConfig
    build_optimizer: optim.OptimizerBuilder
    shape: BatchShape
    eval_every: int | None = None  # None: never; 0: only at the end.
    freeze_router = False

    def __init__(self, setup: Setup, drafter: DrafterConfig | None, block: int = 1) -> None:
        self.setup, self.config, card = setup, setup.config, setup.model.card
        self.steps = self.config.stages[self.name]
        self.backbone = Backbone(card.config, setup.execution)
        self.stream = TaskStream(len(setup.train), self.config.seed)
        rollout = self.config.rollout
        spec = Spec(card.config, setup.execution, card.stop_tokens, drafter if block > 1 else None, block)
        longest = max(len(prompt.tokens) for prompt in setup.train + setup.held_out)
        slots = min(rollout.slots, rollout.prompts * rollout.group_size)
        self.engine = Engine(spec, slots, longest, rollout.max_new_tokens)
        self.sampler = GroupSampler(self.engine, setup.tokenizer, setup.reward, self.config.steps)

    @abc.abstractmethod
    def work(self, step: int, weights: Weights) -> Work:
        """The examples of a step, counted from 1. The engine holds `weights`."""

    def summarize(self, work: Work, stats: dict[str, float]) -> dict[str, float]:
        """The metrics of an update, from the sums that the loss returned."""
        return stats

    def good_enough(self, pass_rate: float) -> bool:
        """Whether an evaluation ends the stage early."""
        return False

    def state(self) -> dict[str, Any]:
        """All that the stage remembers between steps, as JSON."""
        return {"stream": self.stream.state()}

    def restore(self, state: Mapping[str, Any]) -> None:
        if "stream" in state:
            self.stream.restore(state["stream"])

    def _take(self, count: int) -> list[tuple[int, Prompt]]:
        return [(position, self.setup.train[row]) for position, row in self.stream.take(count)]

    def _shape(self, longest: int, usual: int, batch: int) -> BatchShape:
        """Rows for contexts of up to `longest` tokens, in groups of `usual`, with `batch` in a step."""
        options, execution, model = self.config.micro_batch, self.setup.execution, self.backbone.config
        rows = options.rows * execution.shards("batch")
        wanted = min(max(usual, _ROW_TOKENS[0]), _ROW_TOKENS[1], batch // rows)
        tokens = options.tokens or round_up(max(longest, wanted), 64)
        # The window kernel, and XLA's banded attention in long rows, need each context in one piece.
        in_one_piece = model.window_attention is not None and (execution.pallas or tokens > _ROW_TOKENS[1])
        return BatchShape(rows, tokens, tokens, model.vocab_size, options.share_prefixes and not in_one_piece)

    def _rollout_shape(self, prompts: int, group_size: int) -> BatchShape:
        lengths, new = [len(prompt.tokens) for prompt in self.setup.train], self.config.rollout.max_new_tokens
        group = int(np.quantile(lengths, 0.75)) + group_size * new
        return self._shape(max(lengths) + new, group, prompts * group)


class Sft(Stage):
    """Learns each row's answer, followed by the stop token."""

    name = "sft"

    def __init__(self, setup: Setup, drafter: DrafterConfig | None) -> None:
        super().__init__(setup, drafter)
        options, card = self.config.sft, setup.model.card
        self.objective = losses.SupervisedLoss(self.backbone)
        self.optimizer, self.build_optimizer = options.optimizer, setup.plugins["sft.optimizer.name"]
        self.eval_every = options.eval_every
        stop = [*card.stop_tokens[:1]] if setup.tokenizer.eos_id is None else [setup.tokenizer.eos_id]
        self._answers = [
            np.array(setup.tokenizer.encode(str(p.task.answer)) + stop, np.int32) for p in setup.train
        ]
        lengths = [len(p.tokens) + len(answer) for p, answer in zip(setup.train, self._answers, strict=True)]
        self.shape = self._shape(max(lengths), 0, options.batch * int(np.mean(lengths)))
        if max(lengths) > (limit := min(self.shape.tokens, card.config.max_positions)):
            raise UserError(
                f"{setup.train[np.argmax(lengths)].task.origin}: prompt and answer have {max(lengths)}"
                f" tokens, over the {limit} that micro_batch.tokens and the model's positions allow;"
                " shorten it, or raise that key"
            )

    def work(self, step: int, weights: Weights) -> Work:
        rows = [row for _, row in self.stream.take(self.config.sft.batch)]
        turns = [
            (Segment(self.setup.train[row].tokens), Segment(self._answers[row], generated=True))
            for row in rows
        ]
        return Work(losses.supervised_examples([Context(pair) for pair in turns]))

    def good_enough(self, pass_rate: float) -> bool:
        return self.config.sft.until_pass_rate is not None and pass_rate >= self.config.sft.until_pass_rate


class Draft(Stage):
    """Trains the drafter on fresh rollouts of the policy, which stays as it is (report, section 6.4)."""

    name = "draft"
    trains = "drafter"

    def __init__(self, setup: Setup, drafter: DrafterConfig | None) -> None:
        super().__init__(setup, drafter)
        options = self.config.draft
        self.objective = losses.DraftLoss(
            self.backbone, Drafter(options.model, self.backbone.config, setup.execution)
        )
        self.optimizer, self.build_optimizer = options.optimizer, setup.plugins["draft.optimizer.name"]
        shape = self._rollout_shape(options.batch, 1)
        # Each anchor brings a block of rows, so few fit beside a row of context.
        anchors = max(options.anchors, 2 * shape.tokens // options.model.block)
        self.shape = dataclasses.replace(shape, targets=min(anchors, shape.tokens))

    def work(self, step: int, weights: Weights) -> Work:
        options, seed, sampling = self.config.draft, self.config.seed, self.config.rollout.sampling
        prompts = self._take(options.batch)
        requests = [
            Request(prompt.tokens, sampling, 1, (seed, Purpose.DRAFT_ROLLOUT, i), replay=False)
            for i, prompt in prompts
        ]
        contexts = [context for (context,) in self.engine.generate(requests)]
        rng = np.random.default_rng((seed, Purpose.DRAFT_ANCHORS, step))
        examples = losses.draft_examples(contexts, options.model.block, options.anchors, options.decay, rng)
        return Work(examples, weights.backbone)


class Rl(Stage):
    """GRPO: one update for each batch of groups (report, sections 4.1 and 5.1)."""

    name = "rl"

    def __init__(self, setup: Setup, drafter: DrafterConfig | None) -> None:
        rollout = setup.config.rollout
        super().__init__(
            setup, drafter, block=1 if drafter is None else max(1, min(rollout.draft_block, drafter.block))
        )
        self.objective = losses.PolicyLoss(self.backbone, setup.plugins["loss"], rollout.temperature)
        self.optimizer, self.build_optimizer = self.config.optimizer, setup.plugins["optimizer.name"]
        self.eval_every, self.freeze_router = self.config.eval.every, self.config.freeze_router
        self.shape = self._rollout_shape(rollout.prompts, rollout.group_size)
        self._shift = 0.0  # Of the clip bounds.

    def work(self, step: int, weights: Weights) -> Work:
        config, plugins, rollout = self.config, self.setup.plugins, self.config.rollout

        def sample_groups(count: int) -> list[Sample]:
            seed = (config.seed, Purpose.ROLLOUT)
            prompts = self._take(count)
            self.sampler.epoch = prompts[0][0] / len(self.setup.train)
            groups = self.sampler(prompts, rollout.group_size, rollout.sampling, seed, step - 1)
            return [dynamic.judge(group, plugins["rollout.filter"], plugins["advantage"]) for group in groups]

        self.engine.steps, self.engine.emitted, self.sampler.reward_seconds = 0, 0, 0.0
        start = time.perf_counter()
        samples = dynamic.collect(sample_groups, rollout.prompts, rollout.max_rounds)
        metrics = rollout_metrics(samples) | {
            "clip_shift": self._shift,
            "time/reward": self.sampler.reward_seconds,
        }
        metrics["time/rollout"] = time.perf_counter() - start - self.sampler.reward_seconds
        if self.engine.spec.drafter is not None:
            metrics["draft/accepted_length"] = self.engine.emitted / self.engine.steps

        accepted = [sample for sample in samples if sample.rejection is None]
        token_weights = plugins["aggregation"](
            np.array([sum(s.length for s in g.sequences) for g in accepted])
        )
        examples = losses.policy_examples(
            accepted, token_weights, step - 1, config.replay.routes, config.replay.candidates
        )
        bounds = clip_bounds(self._shift, config.clip)
        self._shift = update_shift(self._shift, metrics["entropy"], config.clip)
        return Work(examples, bounds, metrics, samples)

    def summarize(self, work: Work, stats: dict[str, float]) -> dict[str, float]:
        tokens = sum(len(example.index) for example in work.examples)
        means = {name.removesuffix("/sum"): x / tokens for name, x in stats.items() if name.endswith("/sum")}
        means = {f"loss/{name}" if name in work.metrics else name: x for name, x in means.items()}
        gap = stats["gap"] / stats["compared"] if stats["compared"] else math.nan
        kept = {name: stats[name] for name in ("loss", "micro_batches")}
        return {**means, **kept, "logprob_gap": gap, "logprob_gap_max": stats["gap_max"]}

    def state(self) -> dict[str, Any]:
        return {**super().state(), "shift": self._shift}

    def restore(self, state: Mapping[str, Any]) -> None:
        super().restore(state)
        self._shift = state["shift"]


STAGES: dict[str, Any] = {stage.name: stage for stage in (Sft, Draft, Rl)}
