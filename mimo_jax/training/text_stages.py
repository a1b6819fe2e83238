"""Pre-training and mid-training (report, section 3): next-token prediction on a mixture of corpora."""

import itertools
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from mimo_jax.data.corpus import Corpus, mixture
from mimo_jax.rl.media import within
from mimo_jax.rl.types import Context, Sample, Segment
from mimo_jax.rollout.sampler import GroupSampler
from mimo_jax.training.batch_shapes import Lengths
from mimo_jax.training.setup import Setup
from mimo_jax.training.stages import Purpose, Stage, Work

_MOST_HELD_OUT = 0.1  # Of a text.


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


class Pretrain(Stage):
    name = "pretrain"
    samples = plays_held_out = False

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self._options = options = self.config.options(self.name)
        parts = [
            corpus.split(min(options.eval_tokens, int(corpus.size * _MOST_HELD_OUT)))
            for corpus in setup.corpora[self.name]
        ]
        train = [part for part, _ in parts]
        weights = options.weights or [corpus.size for corpus in train]
        seed = (self.config.seed, Purpose.TEXT, ("pretrain", "midtrain", "omni").index(self.name))
        self._windows, self._taken = mixture(train, weights, options.length, seed), 0
        held_out = {place: _all_contexts(tail, options.length) for place, (_, tail) in enumerate(parts)}
        self._held_out = {place: contexts for place, contexts in held_out.items() if contexts}
        self._shares = [weight / sum(weights) for weight in weights]
        self._size = sum(corpus.size for corpus in train)
        self.eval_every, self.scores_held_out = options.eval_every, bool(self._held_out)
        self.lengths = Lengths(prompt=1, context=options.length, usual=options.length)

    @property
    def rows(self) -> dict[str, int]:
        return {}

    @property
    def order(self) -> dict[str, list[Any]]:
        options = self._options
        return {
            "text": [self.config.seed, self.setup.hashes[f"{self.name}.text"], options.length, *self._shares]
        }

    def work(self, step: int, sampler: GroupSampler) -> Work:
        options, contexts = self._options, list[Context]()
        while not contexts:  # A window may hold only the edges of documents, or only media.
            for index in range(self._taken, self._taken + options.batch):
                contexts += _contexts(self._windows[index][1])
            self._taken += options.batch
        tokens = self._taken * options.length
        return Work(self._next_token_examples(contexts), {"num_tokens": tokens, "epoch": tokens / self._size})

    def held_out_metrics(self, samples: list[Sample], sampler: GroupSampler) -> dict[str, float]:
        """Texts count by their shares of the mixture."""
        each = {place: self.scorer.cross_entropy(contexts) for place, contexts in self._held_out.items()}
        mean = sum(self._shares[place] * x for place, x in each.items()) / sum(self._shares[p] for p in each)
        return {"loss": mean} | {
            f"text/{place + 1}/loss": x for place, x in each.items() if len(self._shares) > 1
        }

    def state(self) -> dict[str, Any]:
        return {"ledgers": {"text": self._taken}}

    def restore(self, state: Mapping[str, Any]) -> None:
        self._taken = state["ledgers"].get("text", 0)


class Omni(Pretrain):
    """The second stage of pre-training, in which the encoders learn with the backbone."""

    name = "omni"


class Midtrain(Pretrain):
    """From here on, experts are rounded and the context is the extended one: see `Programs`."""

    name = "midtrain"
