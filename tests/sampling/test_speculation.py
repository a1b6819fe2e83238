import itertools

import jax
import numpy as np
import pytest

from mimo_jax.sampling import speculation
from mimo_jax.sampling.filters import Filters, filtered

verify, residual = jax.jit(speculation.verify), jax.jit(speculation.residual)
truncate = jax.jit(speculation.truncate, static_argnums=3)


def test_worked_example():
    p, q = np.float32([0.5, 0.3, 0.2, 0]), np.float32([0.2, 0.5, 0.1, 0.2])
    accepted = jax.jit(speculation.acceptance)(np.tile(p, (4, 1)), np.tile(q, (4, 1)), np.arange(4))
    np.testing.assert_allclose(accepted, [1, 0.6, 1, 0], atol=1e-6)
    assert np.asarray(accepted) @ q == pytest.approx(0.6)
    excess = np.asarray(residual(p, q))
    np.testing.assert_allclose(excess / excess.sum(), [0.75, 0, 0.25, 0], atol=1e-6)
    np.testing.assert_array_equal(residual(p, p), p)


def midpoints(count):
    return (np.arange(count) + 0.5) / count


@pytest.mark.parametrize("greedy_drafter", [False, True])
@pytest.mark.parametrize("seed", range(3))
def test_exact_enumeration_gives_the_targets_joint_law(seed, greedy_drafter):
    """Three tokens, three drafts, top-p, and distributions that depend on the whole prefix.

    The probabilities put every threshold of acceptance on a multiple of 1/6 and every threshold of a
    draw on a multiple of 1/60, so the grids of uniforms below integrate exactly.
    """
    rng = np.random.default_rng(seed)
    prefixes = [prefix for length in range(4) for prefix in itertools.product(range(3), repeat=length)]
    raw = rng.permuted(np.array([[0.6, 0.3, 0.1], [1 / 2, 1 / 3, 1 / 6]])[rng.integers(2, size=40)], axis=1)
    settings = Filters(np.float32([1]), np.int32([0]), np.float32([0.85]))
    p = dict(zip(prefixes, np.asarray(filtered(np.log(raw), settings).probs), strict=True))
    assert {np.count_nonzero(probs) for probs in p.values()} == {2, 3}
    q = {prefix: rng.permutation([1, 0, 0] if greedy_drafter else [0.5, 0.25, 0.25]) for prefix in prefixes}

    grid = np.float32(list(itertools.product(*[midpoints(6)] * 3, midpoints(60))))
    # Three tokens make one block, so a draw's first uniform has no choice to make.
    accept_uniforms, draw_uniforms = grid[:, :3], np.tile(grid[:, 3, None, None], (1, 4, 2))
    law, lengths = np.zeros((3,) * 4), set()
    for drafts in itertools.product(range(3), repeat=3):
        chance = np.prod([q[drafts[:i]][drafts[i]] for i in range(3)])
        if chance == 0:
            continue
        block = (np.float32([table[drafts[:i]] for i in range(n)]) for table, n in ((p, 4), (q, 3)))
        rows = [np.broadcast_to(x, (len(grid), *x.shape)) for x in (*block, np.int32(drafts))]
        tokens, counts = jax.device_get(verify(*rows, accept_uniforms, draw_uniforms))
        for count in set(counts.tolist()):
            lengths.add(count)
            cells = np.ravel_multi_index(tokens[counts == count, :count].T, (3,) * count)
            emitted = np.bincount(cells, minlength=3**count).reshape((3,) * count) * chance / len(grid)
            law += continued(emitted, p)
    assert len(lengths) > 1 if greedy_drafter else lengths == {1, 2, 3, 4}
    np.testing.assert_allclose(law, continued(np.ones(()), p), atol=1e-6)


def continued(law, p):
    """The law of four tokens, when those after the first few come straight from the target."""
    while law.ndim < 4:
        law = law[..., None] * np.reshape([p[prefix] for prefix in np.ndindex(law.shape)], (*law.shape, 3))
    return law


def test_a_draft_outside_the_candidate_set_is_rejected_even_by_a_uniform_of_zero():
    p, q = np.float32([[[0, 1], [1, 0]]]), np.float32([[[0.5, 0.5]]])
    tokens, counts = verify(p, q, np.int32([[0]]), np.zeros((1, 1)), np.zeros((1, 2, 2)))
    assert (tokens[0, 0], counts[0]) == (1, 1)


@pytest.mark.parametrize(
    ("tokens", "accepted", "budget", "expected"),
    [
        ([5, 2, 9, 9], 4, 9, (2, True)),
        ([5, 3, 2, 9], 4, 9, (2, True)),
        ([5, 6, 9, 9], 4, 2, (2, False)),
        ([5, 6, 2, 9], 4, 2, (2, False)),  # The stop token is over the budget,
        ([5, 6, 2, 9], 2, 9, (2, False)),  # or was not accepted.
        ([5, 2, 9, 9], 4, 2, (2, True)),
        ([2, 2, 2, 2], 4, 0, (0, False)),
    ],
)
def test_a_block_ends_at_its_budget_or_first_stop_token(tokens, accepted, budget, expected):
    counts, stopped = truncate(np.array([tokens]), np.array([accepted]), np.array([budget]), (2, 3))
    assert (counts.item(), stopped.item()) == expected
