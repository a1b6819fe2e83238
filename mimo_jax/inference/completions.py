"""Samples completions of prompts."""

import dataclasses
from collections.abc import Iterator
from typing import Any

from mimo_jax import progress
from mimo_jax.data.inputs import Inputs, read_inputs
from mimo_jax.errors import require_at_least
from mimo_jax.inference.opened import Opened
from mimo_jax.inference.signatures import with_options_of
from mimo_jax.limits import MAX_COMPLETIONS, require_counts, require_product
from mimo_jax.rollout.rewards import completion_text
from mimo_jax.sampling.requests import Request, Sampling


@with_options_of(Opened.row_options)
def completions(
    model: Opened,
    inputs: Inputs,
    *,
    n: int = 1,
    temperature: float = Sampling.temperature,
    top_p: float = Sampling.top_p,
    top_k: int = Sampling.top_k,
    max_new_tokens: int = Sampling.max_new_tokens,
    seed: int = 0,
    **prompting: Any,
) -> Iterator[dict[str, Any]]:
    require_counts(1, n=n)
    require_at_least(0, seed=seed)
    sampling, options = Sampling(max_new_tokens, temperature, top_p, top_k), model.row_options(**prompting)
    card, positions = model.card, model.card.config.max_positions
    prompts = read_inputs(inputs, card.tokenizer, card.config.vocab_size, positions - 1, options)
    require_product(MAX_COMPLETIONS, "completions", {"n": n, "the prompts": len(prompts)})
    requests = [
        Request(
            prompt.tokens,
            dataclasses.replace(sampling, max_new_tokens=min(max_new_tokens, positions - len(prompt.tokens))),
            n,
            (seed, index),
            replay=False,
            media=prompt.media,
        )
        for index, prompt in enumerate(prompts)
    ]
    longest = max(len(prompt.tokens) for prompt in prompts)
    new = max(request.sampling.max_new_tokens for request in requests)
    with (
        model.engine(n * len(prompts), longest, new) as engine,
        progress.bar("sample", len(requests)) as advance,
    ):
        for group in engine.generate(requests):
            advance()
            for context in group:
                turn: Any = context.segments[-1]
                text = card.tokenizer and completion_text(context, card.tokenizer)
                yield {
                    "text": text,
                    "tokens": turn.tokens.tolist(),
                    "logprobs": turn.logprobs.tolist(),
                    "finish": turn.finish,
                }
