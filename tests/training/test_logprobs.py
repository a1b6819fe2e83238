import jax
import jax.numpy as jnp
import numpy as np
import pytest

from mimo_jax.data.packing import BatchShape, Example, pack, vocabulary_chunk
from mimo_jax.rl.types import CandidateSets
from mimo_jax.training.logprobs import token_logprobs


def packed(rows, vocabulary, targets):
    """The candidates of a batch with one list of sets for each row."""
    examples = [
        Example(
            np.zeros(targets, np.int32),
            np.arange(len(sets)),
            {},
            candidates=CandidateSets.from_sizes(np.concatenate(sets), [len(ids) for ids in sets]),
        )
        for sets in rows
    ]
    (batch,) = pack(examples, BatchShape(len(rows), targets, targets, vocabulary, False))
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
    candidates = kept and packed([[kept]], len(logits), 1)

    def logprob(logits):
        head, target = jnp.eye(len(logits)), jnp.array([[token]])
        return token_logprobs(logits[None, None], head, target, temperature, candidates)[0, 0]

    value, gradient = jax.jit(jax.value_and_grad(logprob))(np.float32(logits))
    np.testing.assert_allclose(value, expected, atol=2e-6)
    np.testing.assert_allclose(gradient, slopes, atol=2e-6)


@pytest.mark.parametrize("largest_set", [None, 3, 1500], ids=["no sets", "one chunk", "several chunks"])
def test_values_and_gradients_equal_a_masked_softmax(largest_set):
    vocabulary, counts, rng = 2 * vocabulary_chunk(10**6) + 13, (5, 3), np.random.default_rng(0)
    hidden, head = (jnp.array(rng.normal(size=shape)) for shape in ((2, 5, 8), (vocabulary, 8)))
    real = np.arange(5) < np.array(counts)[:, None]
    targets, allowed, candidates = (
        rng.integers(0, vocabulary, (2, 5)),
        np.ones((2, 5, vocabulary), bool),
        None,
    )
    targets[0, :2] = 0, vocabulary - 1
    if largest_set:
        rows = [[], []]
        for row, place in zip(*np.nonzero(real), strict=True):
            ids = np.union1d(rng.choice(vocabulary, rng.integers(largest_set)), targets[row, place])
            rows[row].append(ids)
            allowed[row, place] = np.isin(np.arange(vocabulary), ids)
        candidates = packed(rows, vocabulary, 5)

    def ours(hidden, head):
        return token_logprobs(hidden, head, targets, 0.7, candidates)

    def plain(hidden, head):
        logprobs = jax.nn.log_softmax(jnp.where(allowed, hidden @ head.T / 0.7, -1e9))
        return jnp.take_along_axis(logprobs, targets[..., None], -1)[..., 0]

    cotangent = np.float32(rng.normal(size=real.shape) * real)

    def results(function):
        values, backward = jax.vjp(function, hidden, head)
        return values * real, *backward(cotangent)

    for found, expected in zip(*jax.jit(lambda: (results(ours), results(plain)))(), strict=True):
        np.testing.assert_allclose(found, expected, atol=2e-5, equal_nan=False)
