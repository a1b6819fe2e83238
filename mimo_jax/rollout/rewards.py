"""Gives each rollout its reward: from the reward functions, or from its environment's verdict."""

import dataclasses
from collections.abc import Callable, Sequence

import jax

from mimo_jax.data.prompts import render_task
from mimo_jax.data.tokenizer import Tokenizer
from mimo_jax.envs import Reward, Rollout, Score
from mimo_jax.rl import types
from mimo_jax.rollout.agent_loop import Ending


@dataclasses.dataclass(frozen=True)
class Progress:
    """How far the run was when a group was dispatched. Reward functions can read it."""

    step: int = 0
    max_steps: int = 1  # Never 0, even outside training, since reward functions divide by it.
    epoch: float = 0.0


def completion_text(context: types.Context, tokenizer: Tokenizer) -> str:
    """Decodes the last turn without its stop token, even if the tokenizer does not mark that as special."""
    turn = context.segments[-1]
    return tokenizer.decode((turn.tokens[:-1] if turn.finish == "stop" else turn.tokens).tolist())


def try_reward(
    reward: Reward, task: types.Task, tokenizer: Tokenizer, n: int, max_steps: int = 1
) -> tuple[str, Score]:
    """Scores a task's own answer as a group of `n`, so that a broken reward fails before any sampling."""
    text = "An answer." if task.answer is None else str(task.answer)
    rollout = Rollout(
        task, text, tokenizer.encode(text), render_task(task, tokenizer), without_reasoning=True
    )
    return text, reward.score([rollout] * n, step=0, max_steps=max_steps, epoch=0.0)[0]


def needs_reward(sequence: types.Sequence) -> bool:
    return sequence.reward is None and sequence.failure is None


def apply_reward_functions(
    samples: Sequence[types.Sample], reward: Reward, progress: Progress, of_agents: bool
) -> list[types.Sample]:
    """Scores the rollouts that have no reward yet, in one call of each reward function."""
    rollouts = [
        Rollout(
            sample.task, s.text, s.generated[-1].tokens.tolist(), sample.prompt, without_reasoning=of_agents
        )
        for sample in samples
        for s in filter(needs_reward, sample.sequences)
    ]
    if of_agents:  # Only now is it known that the agents gave no reward, so the rows are checked late.
        reward.check([rollout.task for rollout in rollouts])
    with jax.profiler.TraceAnnotation("reward"):
        scores = iter(reward.score(rollouts, **dataclasses.asdict(progress)))

    def with_score(sequence: types.Sequence) -> types.Sequence:
        if not needs_reward(sequence):
            return sequence
        score = next(scores)
        own = {**sequence.scores, **score.scores}
        return dataclasses.replace(sequence, reward=score.reward, scores=own, passed=score.passed)

    return [dataclasses.replace(each, sequences=tuple(map(with_score, each.sequences))) for each in samples]


def apply_verdict(contexts: tuple[types.Context, ...], ending: Ending, pass_reward: float) -> types.Sequence:
    """Returns an agent's rollout with the reward that its environment, or the agent itself, gave it."""
    sequence = types.Sequence(contexts, ending.answer, failure=ending.failure)
    scores = {f"agent/{name}": score for name, score in ending.scores.items()}
    if (verdict := ending.verdict) is None:
        return dataclasses.replace(sequence, scores=scores)
    scores |= {f"env/{name}": float(score) for name, score in verdict.scores.items()}
    reward, passed = float(verdict.reward), verdict.passes(pass_reward)
    return dataclasses.replace(sequence, reward=reward, passed=passed, scores=scores, reasons=verdict.reasons)


def failed(
    sample: types.Sample, cause: str, affected: Callable[[types.Sequence], bool] = lambda _: True
) -> types.Sample:
    sequences = (s.failed(cause) if affected(s) else s for s in sample.sequences)
    return dataclasses.replace(sample, sequences=tuple(sequences))
