"""The fused loss in Pallas's interpreter against its twin, and the twin against NumPy."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels.fused_loss import EXCLUDED, fused_loss, fused_loss_reference

kernel = functools.partial(fused_loss, interpret=True)


def bitmaps(allowed):
    padded = np.pad(allowed, [(0, 0), (0, -allowed.shape[1] % 32)])
    return np.packbits(padded, axis=1, bitorder="little").view(np.uint32)


def random_case(tokens, vocabulary, labels, dtype="float32"):
    """Sets of every density. The first is empty, and the second holds its first label alone."""
    rng = np.random.default_rng([tokens, vocabulary])
    hidden, head = (rng.normal(size=(n, 8)).astype(jnp.dtype(dtype)) for n in (tokens, vocabulary))
    ids = rng.integers(0, vocabulary, (tokens, labels))
    ids[2:4, 0] = 0, vocabulary - 1
    allowed = rng.random((tokens, vocabulary)) < rng.random((tokens, 1)) ** 4
    allowed[1] = False
    allowed[np.arange(tokens), ids[:, 0]] = True
    allowed[0] = False
    return hidden, head, ids, allowed


def test_the_twin_follows_the_formulas():
    hidden, head, ids, allowed = random_case(9, 45, 2)
    twin = jax.jit(functools.partial(fused_loss_reference, temperature=0.5))
    found = jax.device_get(twin(hidden, head, ids, bitmaps(allowed)))
    for n in range(1, 9):
        logits = head.astype(float) @ hidden[n] / 0.5
        total = np.exp(logits[allowed[n]]).sum()
        probs = np.exp(logits[allowed[n]]) / total
        expected = np.where(allowed[n, ids[n]], logits[ids[n]] - np.log(total), EXCLUDED)
        np.testing.assert_allclose(found.logprobs[n], expected, rtol=1e-6, atol=1e-5)
        np.testing.assert_allclose(found.entropy[n], -(probs * np.log(probs)).sum(), atol=1e-5)


@pytest.mark.parametrize(
    ("tokens", "vocabulary", "labels", "sets", "dtype"),
    [
        pytest.param(5, 16, 1, False, "float32", id="under one tile"),
        pytest.param(1100, 600, 1, False, "float32", id="ragged tiles"),
        pytest.param(7, 2 * 4096 + 45, 3, True, "float32", id="slabs, sets and several labels"),
        pytest.param(130, 1024, 1, True, "bfloat16", id="bfloat16"),
    ],
)
def test_the_kernel_equals_its_twin(tokens, vocabulary, labels, sets, dtype):
    hidden, head, ids, allowed = random_case(tokens, vocabulary, labels, dtype)
    ids[4, -1] = vocabulary  # In a tile, but past the head's end.
    members, rng = bitmaps(allowed) if sets else None, np.random.default_rng(0)
    cotangents = [rng.normal(size=shape).astype(np.float32) for shape in (ids.shape, tokens, tokens)]

    def results(function, hidden, head, ids, members, cotangents):
        out, pullback = jax.vjp(lambda *x: function(*x, ids, members, temperature=0.7), hidden, head)
        return *out, *pullback(type(out)(*cotangents))

    both = jax.jit(lambda *inputs: (results(kernel, *inputs), results(fused_loss_reference, *inputs)))
    found, expected = jax.device_get(both(hidden, head, ids, members, cotangents))
    for x, y in zip(found, expected, strict=True):
        assert x.dtype == y.dtype
        tolerance = 1e-2 if x.dtype == jnp.bfloat16 else 1e-5
        scale = np.abs(y[y != EXCLUDED]).max()
        np.testing.assert_allclose(np.float32(x), np.float32(y), atol=tolerance * scale, equal_nan=False)


def test_empty_sets_and_sets_of_one_are_exactly_inert():
    hidden, head, ids, allowed = (x[:2] if len(x) == 4 else x for x in random_case(4, 600, 1))

    def total(hidden, head):
        out = kernel(hidden, head, ids, bitmaps(allowed))
        return out.logprobs.sum(), (out.logprobs, out.entropy)

    for x in jax.tree.leaves(jax.jit(jax.grad(total, (0, 1), has_aux=True))(hidden, head)):
        np.testing.assert_array_equal(x, 0)


@pytest.mark.parametrize("function", [kernel, fused_loss_reference])
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"temperature": 0}, "temperature"),
        ({"head": np.zeros((40, 8), np.float16)}, "float32 or bfloat16"),
        ({"head": np.zeros((8, 40), np.float32)}, r"\[V, D\]"),
        ({"ids": np.zeros(4, int)}, r"\[N, K\]"),
        ({"members": np.zeros((4, 5), np.uint8)}, r"uint32 of shape \(4, 2\)"),
    ],
)
def test_bad_arguments_are_refused(function, change, message):
    hidden, head, ids, _ = random_case(4, 40, 1)
    with pytest.raises(ValueError, match=message):
        function(**{"hidden": hidden, "head": head, "ids": ids, **change})
