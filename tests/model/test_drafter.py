import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support.drafters import mtp_hidden, random_drafter
from support.models import MIMO, randomized

from mimo_jax.errors import UserError
from mimo_jax.model.cache import Cursor, Ring
from mimo_jax.model.drafter import DFlash, DrafterConfig, Mtp, dflash, init_drafter
from mimo_jax.model.execution import Execution
from mimo_jax.model.layout import Layout

CONFIG = DrafterConfig(layers=2, block=3, window=5, taps=2)
DRAFTER = DFlash(CONFIG, MIMO)
# One row: a context of 3 tokens; then a prompt of 4 with continuations of 3 and of 6; then padding.
LAYOUT = Layout(
    positions=np.array([[0, 1, 2, 0, 1, 2, 3, 4, 5, 6, 4, 5, 6, 7, 8, 9, -1]]),
    reach=np.array([[3] * 3 + [16] * 4 + [10] * 3 + [16] * 6 + [17]]),
    shared=True,
)
BEFORE = {  # Each anchor's context.
    0: [],
    2: [0, 1],
    9: [3, 4, 5, 6, 7, 8],
    10: [3, 4, 5, 6],
    15: [3, 4, 5, 6, 10, 11, 12, 13, 14],
}


@pytest.fixture(scope="module")
def inputs():
    rng = np.random.default_rng(0)
    params = randomized(init_drafter.eval_shape(CONFIG, MIMO, jax.random.key(0)))
    embedded = rng.standard_normal((1, len(BEFORE), MIMO.width), np.float32)
    return {"params": params}, embedded, rng.standard_normal((1, 17, 2, MIMO.width), np.float32)


@jax.jit
def training_pass(variables, embedded, taps):
    anchors = np.array([list(BEFORE)])
    embedded = jnp.zeros((1, 17, MIMO.width)).at[:, anchors[0]].set(embedded)
    return DRAFTER.apply(variables, None, embedded, anchors, taps, LAYOUT, method=DFlash.over_packed_rows)[0]


@jax.jit
def decoding_pass(variables, embedded, taps, lengths):
    """Each anchor has a row, whose context goes through a ring."""
    rows = len(taps)
    context = DRAFTER.apply(variables, taps, Layout.causal(taps.shape[:2]).positions, method=DFlash.context)
    ring = Ring.empty(CONFIG.attention(MIMO), CONFIG.layers, rows, 99, jnp.float32, Execution())
    ring = ring.commit(context, Cursor(jnp.zeros(rows, int), None), lengths)
    options = {"cursor": Cursor(lengths, None), "window": CONFIG.window, "execution": Execution()}
    attend = functools.partial(ring.attend, **options)
    return DRAFTER.apply(variables, embedded, lengths[:, None], CONFIG.block, attend)[:, 0]


def test_the_training_pass_equals_the_cached_decoding_pass(inputs):
    variables, embedded, taps = inputs
    contexts = np.stack([taps[0, before + [16] * (9 - len(before))] for before in BEFORE.values()])
    lengths = np.array([len(before) for before in BEFORE.values()])
    decoded = decoding_pass(variables, embedded.swapaxes(0, 1), contexts, lengths)
    np.testing.assert_allclose(training_pass(*inputs), decoded, atol=1e-5)


def test_long_rows_take_a_few_anchors_at_a_time(inputs, monkeypatch):
    def traced_afresh():
        gradient = jax.value_and_grad(lambda *xs: jnp.sum(training_pass.__wrapped__(*xs) ** 3), (0, 2))
        return jax.jit(gradient).trace(*inputs)

    whole = traced_afresh()
    monkeypatch.setattr(dflash, "_HELD_LOGITS", 0)
    monkeypatch.setattr(dflash, "_ANCHORS_AT_A_TIME", 1)
    parts, logits = traced_afresh(), f"{len(BEFORE) * CONFIG.block},17]"
    assert logits in str(whole.jaxpr) and logits not in str(parts.jaxpr)
    results = [traced.lower().compile()(*inputs) for traced in (parts, whole)]
    jax.tree.map(functools.partial(np.testing.assert_allclose, rtol=1e-4, atol=1e-3), *results)


def test_a_block_sees_the_window_before_its_anchor_and_nothing_else(inputs):
    variables, embedded, taps = inputs
    usual = np.asarray(training_pass(*inputs))

    def moved(embedded, taps):
        return (np.asarray(training_pass(variables, embedded, taps)) != usual).any(axis=(1, 2)).tolist()

    for token in range(17):
        expected = [token in before[-(CONFIG.window - 1) :] for before in BEFORE.values()]
        assert moved(embedded, taps + (np.arange(17) == token)[:, None, None].astype(np.float32)) == expected
    for own in np.eye(len(BEFORE), dtype=np.float32):
        assert moved(embedded + own[:, None], taps) == own.tolist()


def test_mtp_over_packed_rows_is_the_reference_on_each_context():
    config, rng = DrafterConfig("mtp", block=4, window=5), np.random.default_rng(0)
    params, spans = random_drafter(config, MIMO), [(0, 2), (2, 11), (11, 15)]
    positions = np.concatenate([*(np.arange(end - start) for start, end in spans), [-1]])
    reach = np.concatenate([*([end] * (end - start) for start, end in spans), [16]])
    embedded, states = rng.standard_normal((2, 16, MIMO.width), np.float32)
    inputs = (
        None,
        embedded[None],
        np.arange(15)[None],
        states[None, :, None],
        Layout(positions[None], reach[None]),
    )
    run = functools.partial(Mtp(config, MIMO).apply, method=Mtp.over_packed_rows)
    (hidden,) = np.asarray(jax.jit(run)({"params": params}, *inputs))
    for depth in range(3):
        expected = [mtp_hidden(config, MIMO, params, depth, embedded[a:b], states[a:b]) for a, b in spans]
        np.testing.assert_allclose(hidden[:, depth], np.concatenate(expected), atol=2e-5)


def test_taps_spread_from_the_first_layer_to_the_last():
    taps = [DrafterConfig(taps=count).tapped(MIMO) for count in (1, 2, 3, 9)]
    assert taps == [(4,), (0, 4), (0, 2, 4), (0, 1, 2, 3, 4)]
    assert DrafterConfig("mtp", block=2).tapped(MIMO) == (4,)


def test_a_block_without_a_draft_is_refused():
    with pytest.raises(UserError, match="block must be at least 2"):
        DrafterConfig(block=1)
