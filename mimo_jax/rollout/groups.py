"""Samples a group of rollouts for each prompt, and scores them."""

import dataclasses
import time
from collections.abc import Callable, Sequence

import numpy as np
from jaxtyping import Float

from mimo_jax.data.prompts import Prompt
from mimo_jax.data.tokenizer import Tokenizer
from mimo_jax.envs import Reward, Rollout, Score
from mimo_jax.rl import types
from mimo_jax.sampling.engine import Engine
from mimo_jax.sampling.requests import Request, Sampling


def completion_text(context: types.Context, tokenizer: Tokenizer) -> str:
    """Without the stop token, even one that the tokenizer does not call special."""
    turn = context.segments[-1]
    return tokenizer.decode((turn.tokens[:-1] if turn.finish == "stop" else turn.tokens).tolist())


def rewards_of(sample: types.Sample) -> Float[np.ndarray, "rollouts"]:
    """NaN stands for a rollout without a reward."""
    return np.array([np.nan if s.reward is None else s.reward for s in sample.sequences])


def try_reward(
    reward: Reward, task: types.Task, tokenizer: Tokenizer, n: int, max_steps: int = 0
) -> tuple[str, Score]:
    """Scores a task's own answer as a group of `n`, so that a broken reward fails before any sampling."""
    text = "An answer." if task.answer is None else str(task.answer)
    rollout = Rollout(task, text, tokenizer.encode(text), tokenizer.render(task.prompt))
    return text, reward.score([rollout] * n, step=0, max_steps=max_steps, epoch=0.0)[0]


@dataclasses.dataclass
class GroupSampler:
    engine: Engine
    tokenizer: Tokenizer
    reward: Reward
    max_steps: int = 0
    epoch: float = 0.0  # Passes over the training data so far; reward functions may ask.
    reward_seconds: float = 0.0  # Spent in reward functions so far.

    def __call__(
        self,
        prompts: Sequence[tuple[int, Prompt]],
        n: int,
        sampling: Sampling,
        seed: tuple[int, ...],
        step: int = 0,
        on_group: Callable[[], None] = lambda: None,
        replay: bool = True,
    ) -> list[types.Sample]:
        """`n` scored rollouts of each (index, prompt). Their randomness comes from `seed` and the index."""
        rendered = [self.tokenizer.render(prompt.task.prompt) for _, prompt in prompts]
        requests = [Request(prompt.tokens, sampling, n, (*seed, index), replay) for index, prompt in prompts]
        contexts, rollouts = [], []
        for (_, prompt), text, group in zip(prompts, rendered, self.engine.generate(requests), strict=True):
            for context in group:
                answer = completion_text(context, self.tokenizer)
                rollouts.append(Rollout(prompt.task, answer, context.segments[-1].tokens.tolist(), text))
            contexts += group
            on_group()

        start = time.perf_counter()
        scores = self.reward.score(rollouts, step=step, max_steps=self.max_steps, epoch=self.epoch)
        self.reward_seconds += time.perf_counter() - start
        sequences = [
            types.Sequence((context,), rollout.text, score.reward, score.scores)
            for context, rollout, score in zip(contexts, rollouts, scores, strict=True)
        ]
        return [
            types.Sample(index, prompt.task, text, tuple(sequences[place * n : (place + 1) * n]))
            for place, ((index, prompt), text) in enumerate(zip(prompts, rendered, strict=True))
        ]
