"""Pre-training and mid-training (report, section 3): next-token prediction on a mixture of corpora."""

import dataclasses
import itertools
import math
from collections.abc import Iterable, Mapping
from typing import Any, ClassVar

import numpy as np

from mimo_jax.data.corpus import Corpus, mixture, open_corpus
from mimo_jax.data.documents import find_files
from mimo_jax.data.held_rows import DataKeys, HeldRows
from mimo_jax.data.packing import HeldExamples
from mimo_jax.errors import UserError, about, at_least
from mimo_jax.losses.drafts import next_token_examples
from mimo_jax.model.backbone import Backbone
from mimo_jax.model.config import ModelConfig
from mimo_jax.model.drafter import DrafterConfig
from mimo_jax.model.parameters import ENCODERS
from mimo_jax.optim import OptimizerConfig
from mimo_jax.rl.media import within
from mimo_jax.rl.types import Context, Sample, Segment
from mimo_jax.stages.base import Stage
from mimo_jax.stages.draft import Draft
from mimo_jax.stages.feed import Feed, Lengths, Models, Purpose, StepBatch
from mimo_jax.stages.goals import AUDIO_TOKENIZER, Goal, next_token_goal
from mimo_jax.stages.inputs import RunInputs

_MOST_HELD_OUT = 0.1  # Of a text.
_MTP_WINDOW = 128  # For a backbone without window layers.


@dataclasses.dataclass(frozen=True)
class PretrainConfig:
    """Report, section 3. The optimizer and the three weights are MiMo-V2-Flash's."""

    steps: int = 0
    text: DataKeys = ()
    weights: tuple[float, ...] = ()  # Of each text in the mixture; by default, its size.
    column: str | None = None
    batch: int = 32  # Windows of text in a step.
    length: int = 512  # The tokens of a window.
    eval_every: int = 0
    eval_tokens: int = 32_768  # Held out from the end of each text.
    mtp_weight: float = 0.3
    balance_weight: float = 1e-5
    bias_step: float = 1e-3
    softmax_balance_weight: float = 1e-3  # Qwen3-MoE's. Its router has no bias, so this loss works alone.
    optimizer: OptimizerConfig = dataclasses.field(
        default_factory=lambda: OptimizerConfig("adamw", 3.2e-4, warmup=100, weight_decay=0.1, b1=0.9)
    )

    def __post_init__(self) -> None:
        at_least(self, 0, "steps", "eval_every", "eval_tokens", "mtp_weight", "balance_weight", "bias_step")
        at_least(self, 0, "softmax_balance_weight")
        at_least(self, 1, "batch", "length")
        if self.weights and (
            len(self.weights) != len(self.text) or not all(0 < w < math.inf for w in self.weights)
        ):
            raise UserError(
                f"weights is {self.weights}; give a number above 0 for each of the {len(self.text)} texts"
            )


@dataclasses.dataclass(frozen=True)
class MidtrainConfig(PretrainConfig):
    """Without a `text`, it goes on with that of the stage before."""

    length: int = 2048
    rope_theta: float | None = None  # Of the global layers, from this stage on.
    mtp_weight: float = 0.1
    bias_step: float = 1e-5
    optimizer: OptimizerConfig = dataclasses.field(
        default_factory=lambda: OptimizerConfig(learning_rate=3e-5, warmup=100)
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        at_least(self, 1, "rope_theta")


class TextStage(Stage[PretrainConfig]):
    fixed_length = True
    stream: ClassVar[int]  # Goes into the seed of the order of its windows.

    def feed(self, run: RunInputs) -> Feed:
        return TextFeed(self, run)

    def goal(self, backbone: Backbone, drafter: DrafterConfig | None) -> Goal:
        options, moe = self.options, backbone.config.moe
        if moe is None or not backbone.config.moe_layers:
            return next_token_goal(backbone, drafter, options.mtp_weight)
        if not moe.biased:
            return next_token_goal(backbone, drafter, options.mtp_weight, options.softmax_balance_weight)
        goal = next_token_goal(backbone, drafter, options.mtp_weight, options.balance_weight)
        return dataclasses.replace(goal, bias_step=options.bias_step)

    def trained_drafter(self, model: ModelConfig, own: DrafterConfig | None) -> DrafterConfig | None:
        if not self.options.mtp_weight:
            return None
        if own is not None and own.kind == "mtp":
            return own
        window = model.window_attention and model.window_attention.window
        return DrafterConfig("mtp", block=2, window=max(window or _MTP_WINDOW, 2))

    def texts(self) -> list[tuple[str, str | None]]:
        return [(text, self.options.column) for text in self.options.text]

    def key_beyond_lora(self) -> str:
        return self.key("steps")

    def check_keys(self) -> None:
        super().check_keys()
        model = self.config.model
        if self.steps and model.alphabet and not (model.source or model.tokenizer):
            raise UserError(
                "model.alphabet would lose the text's other characters; set it to '' to train a tokenizer"
            )

    def check_inputs(self) -> None:
        key = self.key("text")
        if not self.options.text:
            raise UserError(f"{key} is not set; pass --config.{key}=FILE")
        with about(key):
            for text in self.options.text:
                if not isinstance(text, HeldRows):
                    find_files(text)

    def open_data(self, run: RunInputs) -> None:
        options, card = self.options, run.model.card
        if options.length > (positions := self.changed_backbone(card.config).max_positions):
            raise UserError(
                f"{self.key('length')} is over the model's {positions} positions; only midtrain.length may be"
            )
        ends = [id for id in (run.tokenizer.eos_id, *card.stop_tokens) if id is not None]
        if not ends:
            raise UserError(
                "the model has no end-of-sequence token to close documents with; name its eos_token"
            )
        with about(self.key("text")):
            corpora = [open_corpus(text, options.column, run.tokenizer, ends[0]) for text in options.text]
        if self.documents_only and any(corpus.media for corpus in corpora):
            raise UserError(
                f"{self.key('text')} has media, and this stage trains no encoder; give those as omni.text"
            )
        run.add_stage_data(self.key("text"), corpora)

    def check_start(self, step: int, drafter: DrafterConfig | None) -> None:
        if self.options.mtp_weight and drafter and drafter.kind != "mtp":
            raise UserError(
                f"{self.key('mtp_weight')} would replace the model's DFlash drafter with a new MTP; set it to"
                " 0, or remove dflash/ from a release's folder to train its own MTP layers"
            )


class Pretrain(TextStage):
    name, section, stream = "pretrain", PretrainConfig, 0
    rounds_experts, documents_only = False, True
    frozen_encoders = ENCODERS  # On text alone, they would only decay.

    def claims(self, key: str) -> bool:
        return super().claims(key) or key in (Draft.name, Draft.key("decay"))  # The MTP loss reads that.


class Omni(TextStage):
    """The second stage of pre-training, in which the encoders learn with the backbone."""

    name, section, stream = "omni", PretrainConfig, 2
    rounds_experts = False
    frozen_encoders = (AUDIO_TOKENIZER,)


class Midtrain(TextStage):
    """Extends the context, for itself and for all later stages."""

    name, section, stream = "midtrain", MidtrainConfig, 1

    @property
    def options(self) -> MidtrainConfig:
        if self._section.text:
            return self._section
        omni = Omni(self.config).options
        before = omni if omni.text else Pretrain(self.config).options
        return dataclasses.replace(
            self._section, text=before.text, weights=before.weights, column=before.column
        )

    def changed_backbone(self, model: ModelConfig) -> ModelConfig:
        rope_theta = self.options.rope_theta or model.global_attention.rope_theta
        return model.with_context(max(model.max_positions, self.options.length), rope_theta)


class TextFeed(Feed):
    samples = plays_held_out = False

    def __init__(self, stage: TextStage, run: RunInputs) -> None:
        super().__init__(run, stage.lengths_at_limits())
        self._options = options = stage.options
        self._key = stage.key("text")
        parts = [
            corpus.split(min(options.eval_tokens, int(corpus.size * _MOST_HELD_OUT)))
            for corpus in run.stage_data[self._key]
        ]
        train = [part for part, _ in parts]
        weights = options.weights or [corpus.size for corpus in train]
        seed = (self.config.seed, Purpose.TEXT, stage.stream)
        self._windows, self._taken = mixture(train, weights, options.length, seed), 0
        held_out = {place: _all_contexts(tail, options.length) for place, (_, tail) in enumerate(parts)}
        self._held_out = {place: contexts for place, contexts in held_out.items() if contexts}
        self._shares = [weight / sum(weights) for weight in weights]
        self._size = sum(corpus.size for corpus in train)
        self.scores_held_out = bool(self._held_out)
        self.lengths = Lengths(prompt=1, context=options.length, usual=options.length)

    @property
    def order(self) -> dict[str, list[Any]]:
        options = self._options
        return {"text": [self.config.seed, self.run.hashes[self._key], options.length, *self._shares]}

    def batch(self, step: int, models: Models) -> StepBatch:
        options, contexts = self._options, list[Context]()
        while not contexts:  # A window may hold only the edges of documents, or only media.
            for index in range(self._taken, self._taken + options.batch):
                contexts += _contexts(self._windows[index][1])
            self._taken += options.batch
        tokens = self._taken * options.length
        examples = next_token_examples(contexts, models.trained_drafter, Draft(self.config).options.decay)
        return StepBatch([HeldExamples(examples)], {"num_tokens": tokens, "epoch": tokens / self._size})

    def held_out_metrics(self, samples: list[Sample], models: Models) -> dict[str, float]:
        """Texts count by their shares of the mixture."""
        each = {place: models.policy.cross_entropy(contexts) for place, contexts in self._held_out.items()}
        mean = sum(self._shares[place] * x for place, x in each.items()) / sum(self._shares[p] for p in each)
        return {"loss": mean} | {
            f"text/{place + 1}/loss": x for place, x in each.items() if len(self._shares) > 1
        }

    def state(self) -> dict[str, Any]:
        return {"ledgers": {"text": self._taken}}

    def restore(self, state: Mapping[str, Any]) -> None:
        self._taken = state["ledgers"].get("text", 0)


def _contexts(parts: Iterable[Segment]) -> list[Context]:
    """Every token is learnt but the first, and the placeholders of media."""

    def context(part: Segment) -> Context:
        learnt = np.arange(len(part.tokens)) > 0
        for inset in part.media:
            learnt[max(inset.start, 0) : inset.stop] = False
        bounds = itertools.pairwise([0, *(np.flatnonzero(np.diff(learnt)) + 1).tolist(), len(learnt)])
        return Context(
            tuple(
                Segment(part.tokens[a:b], bool(learnt[a]), media=within(part.media, a, b)) for a, b in bounds
            )
        )

    return [own for own in map(context, parts) if own.generated]


def _all_contexts(corpus: Corpus, length: int) -> list[Context]:
    return _contexts(
        part for number in range(corpus.windows(length)) for part in corpus.window(length, number)
    )
