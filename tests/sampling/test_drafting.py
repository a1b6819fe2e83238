"""The drafters in the engine: against a float64 reference, and against what they were trained on."""

import collections
import dataclasses
import functools
import types

import jax
import numpy as np
import optax
import pytest
from scipy import stats
from support import reference
from support.drafters import mtp_hidden, pointer_probs, random_drafter
from support.models import MIMO, engine_for, random_params

from mimo_jax.data.packing import BatchShape, pack
from mimo_jax.losses.drafts import DraftLoss, draft_examples
from mimo_jax.model.backbone import Backbone
from mimo_jax.model.cache import Cursor
from mimo_jax.model.drafter import DrafterConfig, Tail, make_drafter
from mimo_jax.model.execution import Execution
from mimo_jax.model.fp8 import widened
from mimo_jax.model.parameters import Precision, publish
from mimo_jax.rl.types import Context, Segment
from mimo_jax.sampling.drafting import propose
from mimo_jax.sampling.engine import Counts, Engine
from mimo_jax.sampling.feeding import commit, feed
from mimo_jax.sampling.requests import Request, Sampling
from mimo_jax.sampling.slots import Slots
from mimo_jax.sampling.state import SEEN, Spec, Weights, allocate
from mimo_jax.sampling.tuning import Tuner

MODEL = dataclasses.replace(MIMO, vocab_size=7, layers=("window_dense",), moe=None)
DFLASH = DrafterConfig(layers=1, block=4, window=6, taps=1)
MTP = DrafterConfig("mtp", block=4, window=5, vocabulary=6, temperature=0.8)
POINTER = DrafterConfig("pointer", block=4, window=5, vocabulary=6, temperature=0.8, tap_layers=(0,))
TOKENS = [0, 1, 2, 4, 5, 6]  # Only a pointer can draft 3, from the context.
PROMPT = [5, 1, 1, 6, 0, 2]
IN_TURN = pytest.mark.parametrize("config", [MTP, POINTER], ids=["mtp", "pointer"])


def spec_of(drafter, dtype="float32"):
    return Spec(MODEL, Execution(), (), drafter, drafter.block, Precision(dtype))


@functools.cache
def engine_of(drafter, dtype):
    return engine_for(spec_of(drafter, dtype), 32, 8, 24)


def in_fp8(drafter):
    return publish(drafter, Precision(fp8=True), Execution())


def generate(drafter, weights, request, dtype="float32"):
    engine = engine_of(drafter, dtype)
    engine.replica.load(weights)
    engine.counts = Counts()
    (group,) = engine.generate([request])
    return [tuple(context.segments[1].tokens.tolist()) for context in group], engine.counts.steps


def expected_draft(config, weights, tokens, anchor):
    if config is POINTER:
        odds = pointer_probs(config, MODEL, weights, tokens, anchor) ** (1 / config.temperature)
        return odds / odds.sum()
    states = reference.forward(MODEL, weights.backbone, tokens).streams[:anchor, -1]
    inputs, probs = (len(tokens) - anchor - 1, weights.backbone["embedding"][tokens], states), np.zeros(7)
    hidden = mtp_hidden(config, MODEL, weights.drafter, *inputs)[-1]
    probs[TOKENS] = reference.softmax(weights.drafter["head"] @ hidden / config.temperature)
    return probs


@IN_TURN
def test_drafts_in_turn_have_the_references_probabilities(config):
    """Rows are fed in uneven chunks over stale caches, and are the first of more."""
    spec, rng = spec_of(config), np.random.default_rng(0)
    weights = Weights(random_params(MODEL), in_fp8(random_drafter(config, MODEL, tokens=TOKENS)))
    chunks = np.array([[0, 0, 0], [1, 0, 0], [1, 0, 1], [4, 1, 2], [4, 4, 4]])
    lengths, tokens = chunks.sum(axis=1), rng.integers(7, size=(5, 16))
    tokens[4] = [3, 1] * 8  # Its repeats are longer than a pointer counts.
    slots = Slots.idle(5, 1)
    slots = slots._replace(anchors=tokens[range(5), lengths], cursor=Cursor(lengths, slots.cursor.pages))

    @jax.jit
    def run(weights, uniforms):
        def step(state, chunk):
            fed, cursor = (
                jax.vmap(lambda x, i: jax.lax.dynamic_slice(x, (i,), (4,)))(tokens, chunk[0]),
                Cursor(chunk[0], None),
            )
            return commit(
                spec, state, feed(spec, weights, state, fed, cursor, chunk[1]), cursor, chunk[1]
            ), None

        stale = jax.tree.map(lambda x: x + 3, allocate(spec, 7, 1, 1, 16)[0])
        state, _ = jax.lax.scan(step, stale, ((chunks.cumsum(axis=1) - chunks).T, chunks.T))
        return propose(spec, weights, state, slots, uniforms)

    q, drafts = jax.device_get(run(weights, rng.random((5, 3, 2), np.float32)))
    weights = weights._replace(drafter=jax.device_get(jax.jit(widened)(weights.drafter)))
    for row, length in enumerate(lengths):
        for depth in range(3):
            expected = expected_draft(
                config, weights, [*tokens[row, : length + 1], *drafts[row, :depth]], length
            )
            np.testing.assert_allclose(q[row, depth], expected, atol=1e-5)


def test_a_pointers_drafts_do_not_depend_on_what_the_slot_held_before():
    """Or a seed would not fix the samples, and a resumed run would go another way."""
    config, rows, rng = dataclasses.replace(POINTER, vocabulary=2), 64, np.random.default_rng(0)
    spec, slots = spec_of(config), Slots.idle(rows, 1)
    weights = Weights(random_params(MODEL), random_drafter(config, MODEL))
    own, uniforms = rng.integers(7, size=(4, rows, 1)), rng.random((rows, 3, 2), np.float32)
    slots = slots._replace(cursor=Cursor(np.full(rows, len(own)), slots.cursor.pages))

    @jax.jit
    def drafts(stale):
        state = allocate(spec, rows, 1, 1, 16)[0]
        state.rings[SEEN] = Tail(jax.numpy.concatenate([stale, own]))
        return propose(spec, weights, state, slots, uniforms)[1]

    # An engine for longer sequences has a longer ring.
    np.testing.assert_array_equal(*(drafts(rng.integers(7, size=(size, rows, 1))) for size in (6, 300)))


@pytest.mark.slow
@pytest.mark.parametrize("config", [DFLASH, MTP], ids=["dflash", "mtp"])
def test_a_drafter_that_has_learnt_the_answer_has_every_draft_accepted(config):
    """It learns from the trainer's examples, so the engine must show it the same states and positions."""
    backbone, drafter, tokens = (
        random_params(MODEL, 39),
        random_drafter(config, MODEL, tokens=TOKENS),
        [*PROMPT],
    )
    for _ in range(24):
        tokens.append(int(reference.forward(MODEL, backbone, tokens).logits[-1].argmax()))
    assert len(set(tokens[6:]) - {3}) == len(set(tokens[6:])) > 2
    context = Context((Segment(np.array(PROMPT)), Segment(np.array(tokens[6:]), generated=True)))
    examples = draft_examples([context], config, 24, 7.0, np.random.default_rng(0))
    (batch,) = pack(examples, BatchShape(1, 32, 24, MODEL.vocab_size, False))
    loss, optimizer = DraftLoss(Backbone(MODEL), make_drafter(config, MODEL, Execution())), optax.adam(0.01)

    @jax.jit
    def fit(params):
        def step(_, carry):
            updates, state = optimizer.update(
                jax.grad(lambda x: loss(x, backbone, batch)[0])(carry[0]), carry[1]
            )
            return optax.apply_updates(carry[0], updates), state

        return jax.lax.fori_loop(0, 150, step, (params, optimizer.init(params)))[0]

    drafter, request = fit(drafter), Request(PROMPT, Sampling(24, temperature=0))
    for dtype in ("float32", "bfloat16"):  # The second takes the C++ kernels, and their order of weights.
        weights = Weights(
            publish(backbone, Precision(dtype), Execution()),
            publish(drafter, Precision(dtype, fp8=config is MTP), Execution()),
        )
        assert generate(config, weights, request, dtype) == ([tuple(tokens[6:])], 6)


@pytest.mark.parametrize(
    "config", [MTP, pytest.param(POINTER, marks=pytest.mark.slow)], ids=["mtp", "pointer"]
)
def test_drafts_in_fp8_from_a_cut_vocabulary_leave_the_joint_distribution_unchanged(config):
    backbone, count = random_params(MODEL), 1500
    weights = Weights(backbone, in_fp8(random_drafter(config, MODEL, tokens=TOKENS)))
    request = Request(PROMPT, Sampling(4, top_k=2), count, replay=False)
    completions, steps = generate(config, weights, request)
    assert 1.5 < steps / count < 3.5  # Some drafts are accepted, and some are not.

    law = {(): 1.0}
    for _ in range(4):
        after = {p: reference.forward(MODEL, backbone, [*PROMPT, *p]).logits[-1] for p in law}
        after = {p: reference.filtered(logits, top_k=2) for p, logits in after.items()}
        law = {(*p, t): law[p] * after[p][t] for p in law for t in np.flatnonzero(after[p]).tolist()}
    seen = collections.Counter(completions)
    assert set(seen) <= set(law) and any(3 in tokens[:3] for tokens in seen)
    observed, exact = np.array([seen[tokens] for tokens in law]), np.array(list(law.values()))
    assert count * exact.min() > 5
    assert stats.chisquare(observed, count * exact).pvalue > 0.01
    colder = exact**1.4 / np.sum(exact**1.4)  # The test has the power to refuse this.
    assert stats.chisquare(observed, count * colder).pvalue < 1e-4


def test_the_tuner_is_not_misled_by_what_a_programs_first_steps_cost(monkeypatch):
    """On a simulated clock a step takes a second at any block, and a block's first run five more."""
    replica, clock, blocks = engine_of(MTP, "float32").replica, [0.0], []
    replica.load(Weights(random_params(MODEL), in_fp8(random_drafter(MTP, MODEL, tokens=TOKENS))))
    decode, record, step_seconds = replica.decode, Tuner.record, set()

    def slow_at_first(slots, block, steps, min_live):
        clock[0] += steps + 5 * (steps > 0 and block not in blocks)
        blocks.extend([block] * steps)
        return decode(slots, block, steps, min_live)

    def overhear(tuner, batch, block, seconds, counts):
        step_seconds.add((block, seconds / counts.any(axis=1).sum()))
        record(tuner, batch, block, seconds, counts)

    monkeypatch.setattr(replica, "decode", slow_at_first)
    monkeypatch.setattr(Tuner, "record", overhear)
    monkeypatch.setattr("mimo_jax.sampling.engine.time", types.SimpleNamespace(perf_counter=lambda: clock[0]))
    engine = Engine(replica, tune=True)
    engine.submit(Request(PROMPT, Sampling(24), 32, replay=False))
    while 2 not in dict(step_seconds) and engine.busy:
        engine.tick()
    assert step_seconds == {(1, 1.0), (2, 1.0)}
