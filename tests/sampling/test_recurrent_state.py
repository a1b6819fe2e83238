"""DeltaNet's state in the engine: whatever befalls a sequence, its records are those of one forward pass."""

import dataclasses
import functools

import jax
import numpy as np
import pytest
from scipy import special
from support.engines import offloaded_bytes
from support.models import QWEN3_5, engine_for, logits, random_params

from mimo_jax.errors import UserError
from mimo_jax.mesh import MeshConfig, make_mesh
from mimo_jax.model.drafter import DrafterConfig
from mimo_jax.model.execution import Execution
from mimo_jax.model.parameters import Precision, parameter_shardings, publish
from mimo_jax.sampling.engine import Engine
from mimo_jax.sampling.requests import Request, Sampling
from mimo_jax.sampling.state import Spec, Weights

PROMPT, NEW = 150, 60
PLAIN = Spec(QWEN3_5, Execution())


def loaded(engine, seed=0):
    """A new engine on the same programs, and on whatever the last one left in their rows."""
    spec, params = engine.spec, random_params(QWEN3_5, seed)
    if spec.execution.mesh is not None:
        params = jax.device_put(params, parameter_shardings(params, spec.execution.mesh))
    engine.replica.load(Weights(publish(params, spec.precision, spec.execution)))
    return Engine(engine.replica)


@pytest.fixture(scope="module")
def plain():
    """Its pool holds two long sequences."""
    return engine_for(PLAIN, 4, PROMPT, NEW, cache_tokens=288, min_slots=2)


@pytest.fixture(scope="module")
def sharded():
    execution = Execution(make_mesh(MeshConfig(data=2, fsdp=2, tensor=2)))
    return engine_for(Spec(QWEN3_5, execution), 8, PROMPT, NEW, cache_tokens=4 * 240)


@pytest.fixture(params=["plain", pytest.param("sharded", marks=pytest.mark.slow)])
def engine(request):
    return loaded(request.getfixturevalue(request.param))


def prompt(length):
    return np.random.default_rng(length).integers(QWEN3_5.vocab_size, size=length)


@functools.cache
def published(seed, spec):
    return publish(random_params(QWEN3_5, seed), spec.precision, spec.execution)


def gaps(context, seed=0, spec=PLAIN):
    """Between each sampled token's log-probability and the trainer's."""
    tokens = np.pad(context.tokens, (0, PROMPT + NEW - len(context.tokens)))
    (full,) = special.log_softmax(logits(QWEN3_5, published(seed, spec), tokens[None], spec.execution), -1)
    places = np.flatnonzero(
        np.concatenate([[s.logprobs is not None] * len(s.tokens) for s in context.segments])
    )
    return np.abs(full[places - 1, tokens[places]] - np.concatenate([s.logprobs for s in context.generated]))


def mixed_requests():
    """Prompts of no chunk, of less than the taps, and of several chunks; groups end at different times."""
    sizes = [(PROMPT, 30, 3), (1, 5, 2), (65, NEW, 3), (2, 9, 1), (3, 17, 5), (1, 40, 1)]
    return [Request(prompt(length), Sampling(new), n, (i,)) for i, (length, new, n) in enumerate(sizes)]


def test_chunked_prefill_forks_and_used_rows(engine):
    for group in engine.generate(mixed_requests()):
        assert len({tuple(context.tokens) for context in group}) == len(group)
        assert max(gaps(context).max() for context in group) < 1e-4


def test_pauses_and_narrower_batches(plain, monkeypatch):
    engine, calls = loaded(plain), []
    for name in ("move", "land"):
        call = getattr(engine.replica, name)
        monkeypatch.setattr(engine.replica, name, lambda *x, n=name, call=call: (calls.append(n), call(*x)))
    sizes = [(40, NEW), (41, NEW), (42, NEW), (43, NEW), (4, 3), (5, 3), (6, 3), (7, NEW)]
    for some in (sizes[:4], sizes[4:]):
        for (context,) in engine.generate([Request(prompt(n), Sampling(new), seed=(n,)) for n, new in some]):
            assert gaps(context).max() < 1e-4
    assert set(calls) == {"move", "land"}
    assert engine.prefilled == sum(
        length - 1 for length, _ in sizes
    )  # A paused state came back from the host.


def test_dialogues_go_on_from_states_on_the_host(engine):
    turn, said = Sampling(7), 0
    first = [Request(prompt(70 + i), turn, seed=(i,), keep=True) for i in range(6)]
    contexts = [context for (context,) in engine.generate(first)]
    for number in range(1, 5):
        requests = [Request(prompt(number), turn, history=context, keep=True) for context in contexts]
        contexts, said = [context for (context,) in engine.generate(requests)], said + 6 * number
    assert engine.prefilled == sum(len(request.prompt) - 1 for request in first) + said
    assert offloaded_bytes(engine) >= 5 * engine.capacity.ring_bytes > 0
    assert max(gaps(context).max() for context in contexts) < 1e-4


def test_a_policy_update_builds_the_state_again(plain):
    engine = loaded(plain)
    engine.submit(Request(prompt(20), Sampling(16)))
    engine.tick(steps=6)
    engine.replica.load(Weights(random_params(QWEN3_5, seed=1)))
    engine.restart(1)
    (update,) = engine.tick()
    assert gaps(update.context)[:6].max() < 1e-4 and gaps(update.context, seed=1)[6:].max() < 1e-4


@pytest.mark.parametrize("kernels", ["auto", pytest.param("xla", marks=pytest.mark.slow)])
def test_in_bfloat16_sampler_and_trainer_agree_better_than_either_does_with_float32(kernels):
    spec = Spec(QWEN3_5, Execution(kernels=kernels), precision=Precision("bfloat16"))
    groups = list(loaded(engine_for(spec, 4, PROMPT, NEW)).generate(mixed_requests()))
    alike, apart = (
        np.concatenate([gaps(context, spec=trainer) for group in groups for context in group]).mean()
        for trainer in (spec, PLAIN)
    )
    assert 5 * alike < apart < 0.1


def test_speculation_is_refused():
    with pytest.raises(UserError, match="speculative decoding is not supported for a model with DeltaNet"):
        dataclasses.replace(PLAIN, drafter=DrafterConfig(layers=1, taps=1), block=2)
