"""Turns a source's tasks into prompts, and refuses those that would not fit the model or a micro-batch."""

from mimo_jax.data.prompts import Prompt, encode_tasks
from mimo_jax.errors import UserError
from mimo_jax.progress import say
from mimo_jax.rl.types import Task
from mimo_jax.rollout.sources import Source
from mimo_jax.stages.base import Need
from mimo_jax.stages.inputs import RunInputs
from mimo_jax.training.task_sources import learns_rows_answers
from mimo_jax.training.vocabulary import check_alphabet, task_texts


def prompts_of(run: RunInputs, source: Source, key: str, needs: Need, tasks: list[Task]) -> list[Prompt]:
    """`key` is "data.train", or that of a held-out set."""
    config, answer = run.config, learns_rows_answers(source.config, needs)
    check_alphabet(config.model, ((task.origin, "".join(task_texts(task, answer))) for task in tasks))
    limit = config.rollout.max_prompt_tokens
    remedy = "raise rollout.max_prompt_tokens, or leave such rows out with data.overlong=drop"
    drops = source.config.data.overlong == "drop"
    prompts = encode_tasks(tasks, run.tokenizer, limit, None if drops else remedy)
    if not prompts:
        raise UserError(f"every prompt of {key} is over {limit} tokens; raise rollout.max_prompt_tokens")
    if len(prompts) < len(tasks):
        say(
            f"{config.source_key(source.name, key)}: left out {len(tasks) - len(prompts)} of {len(tasks)}"
            f" rows, whose prompts are over {limit} tokens"
        )
    longest = max(prompts, key=lambda prompt: len(prompt.tokens))
    origin, length = longest.task.origin, len(longest.tokens)
    if source.agents:  # A dialogue may grow to the limit.
        origin, length = "rollout.max_prompt_tokens", limit
    check_room(run, origin, length, packed=key == "data.train" or Need.TEACHER_SCORES in needs)
    return prompts


def check_room(run: RunInputs, origin: str, prompt: int, packed: bool) -> None:
    """Refuses a prompt whose rollouts would not fit the model, or, if they are `packed`, a row."""
    new, positions = run.config.rollout.max_new_tokens, run.positions
    if (needed := prompt + new) > positions:
        raise UserError(
            f"{origin}: {prompt} prompt tokens and rollout.max_new_tokens={new}"
            f" exceed the model's {positions} positions; lower it"
        )
    if packed and (run.config.micro_batch.tokens or needed) < needed:
        raise UserError(f"micro_batch.tokens is too small for {origin}; raise it to {needed}")
