import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from mimo_jax.data.packing import BatchShape, Example, pack
from mimo_jax.losses.head_walk import Walk
from mimo_jax.losses.logprobs import head_statistics, softmax_at, token_logprobs
from mimo_jax.model.execution import Execution
from mimo_jax.rl.types import CandidateSets


def packed(rows, vocabulary, length, pieces=1):
    """The candidates of a batch. Each row maps its targets' columns to their sets."""
    examples = [
        Example(
            np.zeros(length, np.int32),
            np.array([*sets]),
            {},
            candidates=CandidateSets.from_sizes(np.concatenate([*sets.values()]), [*map(len, sets.values())]),
        )
        for sets in rows
    ]
    (batch,) = pack(examples, BatchShape(len(rows), length, length, vocabulary, False, pieces, aligned=True))
    return batch.candidates


@pytest.mark.parametrize(
    ("logits", "temperature", "kept", "token", "expected", "slopes"),
    [
        ([1.8, 1.2, 0, 0.5, -3], 1, [0, 1, 2], 1, -1.138894, [-0.583393, 0.679827, -0.096434, 0, 0]),
        ([2, 0], 0.5, None, 0, -0.018150, [0.035972, -0.035972]),
        (np.log([0.5, 0.3, 0.15, 0.05]), 1, [0, 1], 0, np.log(0.625), [0.375, -0.375, 0, 0]),
        ([3, 1, 2], 0.7, [2], 2, 0, [0, 0, 0]),
    ],
)
def test_worked_examples(logits, temperature, kept, token, expected, slopes):
    candidates = kept and packed([{0: kept}], len(logits), 1)

    def logprob(logits):
        head, target = np.eye(len(logits), dtype=np.float32), np.array([[token]])
        return token_logprobs(logits[None, None], head, target, temperature, candidates)[0, 0]

    value, gradient = jax.jit(jax.value_and_grad(logprob))(np.float32(logits))
    np.testing.assert_allclose(value, expected, atol=2e-6)
    np.testing.assert_allclose(gradient, slopes, atol=2e-6)


@pytest.mark.parametrize("kernels", ["xla", "interpret"])
def test_distillation_over_a_teachers_top_k(kernels):
    """Σ π·log(π/π_T) − π + π_T over the teacher's two likeliest tokens, not renormalised."""
    student, teacher = np.array([0.5, 0.3, 0.2]), np.array([0.7, 0.2])

    def loss(logits):
        top = jnp.array([[[0, 1]]])
        logprobs = token_logprobs(logits[None, None], jnp.eye(3), top, execution=Execution(kernels=kernels))
        return jnp.sum(jnp.exp(logprobs) * (logprobs - np.log(teacher) - 1) + teacher)

    value, gradient = jax.jit(jax.value_and_grad(loss))(np.log(student))
    terms = np.append(student[:2] * np.log(student[:2] / teacher), 0)
    np.testing.assert_allclose(value, 0.053403, atol=2e-6)
    np.testing.assert_allclose(gradient, terms - student * terms.sum(), atol=2e-6)


@pytest.mark.parametrize("kernels", ["xla", "interpret"])
@pytest.mark.parametrize(
    ("length", "pieces", "vocabulary", "sizes", "dtype"),
    [
        pytest.param(5, 1, 2061, None, "float32", id="no sets"),
        pytest.param(600, 2, 2061, [1, 1, 3, 40, 1500], "float32", id="several pieces, chunks and blocks"),
        pytest.param(6, 1, 1030, [1, 3, 1030], "bfloat16", id="bfloat16"),
    ],
)
def test_values_gradients_and_statistics_equal_a_masked_softmax(
    length, pieces, vocabulary, sizes, dtype, kernels
):
    rng = np.random.default_rng(0)
    hidden, head = (rng.normal(size=s).astype(jnp.dtype(dtype)) for s in ((2, length, 8), (vocabulary, 8)))
    real = rng.random((2, length)) < 0.95
    real[1, length // 2 :] = False
    targets, allowed = rng.integers(0, vocabulary, real.shape), np.ones((*real.shape, vocabulary), bool)
    targets[0, :2], candidates = (0, vocabulary - 1), None
    if sizes:
        rows = [{}, {}]
        for row, place in np.argwhere(real):
            others = rng.choice(vocabulary, rng.choice(sizes) - 1, replace=False)
            rows[row][place] = np.union1d(others, targets[row, place])
            allowed[row, place] = np.isin(np.arange(vocabulary), rows[row][place])
        candidates = packed(rows, vocabulary, length, pieces)
    cotangent = np.float32(rng.normal(size=(2, *real.shape)) * real)

    def ours(hidden, head):
        inputs = (Walk(0.7, Execution(kernels=kernels), True), hidden, head, targets, candidates)
        softmax = softmax_at(*inputs)
        return jnp.stack([softmax.logprobs[..., 0], softmax.entropy]), head_statistics(*inputs)

    def plain(hidden, head):
        def at_targets(x):
            return jnp.take_along_axis(x, targets[..., None], -1)[..., 0]

        logits = hidden.astype(jnp.float32) @ head.astype(jnp.float32).T
        probs = jax.nn.softmax(logits / 0.7)
        statistics = {"entropy": jax.scipy.special.entr(probs).sum(-1), "label_logit": at_targets(logits)}
        if sizes:
            statistics["top_p_mass"] = (probs * allowed).sum(-1)
        logprobs = jax.nn.log_softmax(jnp.where(allowed, logits / 0.7, -1e4))
        return jnp.stack([at_targets(logprobs), -(jnp.exp(logprobs) * logprobs).sum(-1)]), statistics

    @functools.partial(jax.jit, static_argnums=0)
    def results(function, hidden, head):
        values, backward, statistics = jax.vjp(function, hidden, head, has_aux=True)
        return {"logprobs": values[0], "entropy of the set": values[1], **statistics}, backward(cotangent)

    (values, gradients), expected = (jax.device_get(results(f, hidden, head)) for f in (ours, plain))
    assert values.keys() == expected[0].keys()
    for name, x in values.items():
        assert np.isfinite(x).all()
        np.testing.assert_allclose(x[real], expected[0][name][real], atol=2e-5, err_msg=name)
    for x, y in zip(gradients, expected[1], strict=True):
        tolerance = (1e-5 if dtype == "float32" else 1e-2) * np.abs(y).max()
        np.testing.assert_allclose(np.float32(x), np.float32(y), atol=tolerance, equal_nan=False)
