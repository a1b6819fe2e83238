"""What SFT learns: transcripts, the rows' answers, or an environment's reference solutions."""

from collections.abc import Mapping, Sequence

import numpy as np

from mimo_jax.data.chat_format import ChatFormat
from mimo_jax.data.prompts import Prompt
from mimo_jax.errors import UserError
from mimo_jax.rl.types import Context
from mimo_jax.rollout.demonstrations import demonstrate
from mimo_jax.training.demonstrations import Demonstration, Demonstrator, transcript_for
from mimo_jax.training.setup import Setup

_COUNTED = 16  # A refusal gives a row's length if that is at most this many times the limit.


class Answers:
    """The contexts of every source's rows.

    Attributes:
      rows: How many each source has.
      lengths: The fields of `Lengths` that the answers decide.
    """

    def __init__(self, setup: Setup, transcripts: Mapping[str, Sequence[Demonstration]]) -> None:
        """A source without `transcripts` learns from its tasks."""
        self._setup, self._written = setup, dict(transcripts)
        for name, source in setup.sources.items():
            if name not in transcripts and source.config.env.name is None:
                self._written[name] = _answered(setup, setup.train[name])
        self.rows = {name: len(self._written.get(name) or setup.train[name]) for name in setup.sources}
        lengths = [len(c.tokens) for own in self._written.values() for each in own for c in each.contexts]
        if len(self._written) == len(setup.sources):
            self.lengths = {"context": max(lengths), "usual": int(np.mean(lengths))}
        else:
            self._format, rollout = ChatFormat(setup.tokenizer), setup.config.rollout
            self._limit = rollout.max_prompt_tokens + rollout.max_new_tokens
            self.lengths = {"context": max([self._limit, *lengths])}

    def of(self, taken: Mapping[str, Sequence[tuple[int, int]]]) -> list[Context]:
        """From each source's positions and rows."""
        setup, contexts = self._setup, []
        for name, places in taken.items():
            if name in self._written:
                contexts += [context for _, row in places for context in self._written[name][row].contexts]
                continue
            agents = setup.sources[name].agents
            assert agents is not None
            tasks = [(position, setup.train[name][row].task) for position, row in places]
            stops = setup.model.card.stop_tokens
            contexts += demonstrate(agents, tasks, self._format, setup.tokenizer, stops, self._limit)
        return contexts


def _answered(setup: Setup, prompts: Sequence[Prompt]) -> list[Demonstration]:
    demonstrator, shown = Demonstrator(setup.model.card), []
    limit = setup.config.longest_context(setup.model.card.config)
    for prompt in prompts:
        contexts = demonstrator.contexts(transcript_for(prompt.task), _COUNTED * limit, prompt)
        if not contexts or (length := max(len(context.tokens) for context in contexts)) > limit:
            size = length if contexts else f"over {_COUNTED * limit}"
            raise UserError(
                f"{prompt.task.origin}: prompt and answer have {size} tokens, over the {limit} that"
                " micro_batch.tokens and the model's positions allow; shorten it, or raise that key"
            )
        shown.append(Demonstration(prompt.task.origin, contexts))
    demonstrator.say_what_is_unlearnt("data.train")
    return shown
