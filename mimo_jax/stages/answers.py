"""What SFT learns: transcripts, the rows' answers, or an environment's reference solutions."""

from collections.abc import Mapping, Sequence

import numpy as np

from mimo_jax.data.chat_format import ChatFormat
from mimo_jax.data.prompts import Prompt
from mimo_jax.errors import UserError
from mimo_jax.rl.types import Context
from mimo_jax.rollout.demonstrations import demonstrate
from mimo_jax.stages.demonstrations import Demonstration, Demonstrator, transcript_for
from mimo_jax.stages.inputs import RunInputs

_COUNTED = 16  # A refusal gives a row's length if that is at most this many times the limit.


class Answers:
    """The contexts of every source's rows.

    Attributes:
      rows: How many each source has.
      lengths: The fields of `Lengths` that the answers decide.
    """

    def __init__(self, run: RunInputs, transcripts: Mapping[str, Sequence[Demonstration]]) -> None:
        """A source without `transcripts` learns from its tasks."""
        self._run, self._written = run, dict(transcripts)
        for name, source in run.sources.items():
            if name not in transcripts and source.config.env.name is None:
                if name not in run.answers:  # Each stage is built twice, and many rows take seconds.
                    run.answers[name] = _answered(run, run.train[name])
                self._written[name] = run.answers[name]
        self.rows = {name: len(self._written.get(name) or run.train[name]) for name in run.sources}
        lengths = [len(c.tokens) for own in self._written.values() for each in own for c in each.contexts]
        if len(self._written) == len(run.sources):
            self.lengths = {"context": max(lengths), "usual": int(np.mean(lengths))}
        else:
            self._format, rollout = ChatFormat(run.tokenizer), run.config.rollout
            self._limit = rollout.max_prompt_tokens + rollout.max_new_tokens
            self.lengths = {"context": max([self._limit, *lengths])}

    def of(self, taken: Mapping[str, Sequence[tuple[int, int]]]) -> list[Context]:
        """The contexts of the (position, row) pairs that were drawn from each source."""
        run, contexts = self._run, []
        for name, places in taken.items():
            if name in self._written:
                contexts += [context for _, row in places for context in self._written[name][row].contexts]
                continue
            agents = run.sources[name].agents
            assert agents is not None
            tasks = [(position, run.train[name][row].task) for position, row in places]
            stops = run.model.card.stop_tokens
            contexts += demonstrate(agents, tasks, self._format, run.tokenizer, stops, self._limit)
        return contexts


def _answered(run: RunInputs, prompts: Sequence[Prompt]) -> list[Demonstration]:
    demonstrator, shown = Demonstrator(run.model.card), []
    limit = run.longest_context
    for prompt in prompts:
        contexts = demonstrator.contexts(transcript_for(prompt.task), _COUNTED * limit, prompt)
        if not contexts or (length := max(len(context.tokens) for context in contexts)) > limit:
            size = length if contexts else f"over {_COUNTED * limit}"
            raise UserError(
                f"{prompt.task.origin}: prompt and answer have {size} tokens, over the {limit} that"
                " micro_batch.tokens and the model's positions allow; shorten it, or raise that key if set"
            )
        shown.append(Demonstration(prompt.task.origin, contexts))
    demonstrator.say_what_is_unlearnt("data.train")
    return shown
