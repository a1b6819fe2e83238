import jax
import numpy as np
import pytest
from support import reference

from mimo_jax.sampling import filters
from mimo_jax.sampling.filters import Filters
from mimo_jax.sampling.jobs import from_bitmaps

ROWS, VOCABULARY = 64, 301
draw, to_bitmap = jax.jit(filters.draw), jax.jit(filters.to_bitmap)


def filtered(logits, temperature=1.0, top_k=0, top_p=1.0):
    """Settings are scalars or have one value a row."""
    settings = zip((temperature, top_k, top_p), (np.float32, np.int32, np.float32), strict=True)
    rows = Filters(*(np.broadcast_to(x, len(logits)).astype(dtype) for x, dtype in settings))
    return jax.device_get(filters.filtered(np.float32(logits), rows))


def one_row(logits, **settings):
    row = np.pad(logits, (0, 5 - len(logits)), constant_values=-np.inf)
    return jax.tree.map(lambda x: x[0], filtered(row[None], **settings))


def random_case(seed):
    rng = np.random.default_rng(seed)
    logits = rng.standard_normal((ROWS, VOCABULARY), np.float32) * rng.choice([0.1, 1, 2], (ROWS, 1))
    temperature = rng.choice([0.3, 1, 1.7], ROWS)
    top_k = rng.choice([0, 0, 1, 7, VOCABULARY - 1, VOCABULARY, 5000], ROWS)
    return np.float32(logits), temperature, top_k, rng.choice([1e-30, 0.013, 0.51, 0.97, 1], ROWS)


@pytest.mark.parametrize("ties", [False, True])
@pytest.mark.parametrize("seed", range(4))
def test_filters_equal_sorting(seed, ties):
    logits, *settings = random_case(seed)
    logits = logits.round() if ties else logits
    ours = filtered(logits, *settings)
    expected = np.stack([reference.filtered(*row) for row in zip(logits, *settings, strict=True)])
    kept = expected > 0
    np.testing.assert_array_equal(ours.probs > 0, kept)
    np.testing.assert_allclose(ours.probs, expected, atol=1e-6)
    np.testing.assert_allclose(ours.logprobs[kept], np.log(expected[kept]), atol=2e-5)
    unfiltered = reference.softmax(logits / settings[0][:, None])
    np.testing.assert_allclose(ours.entropy, -(unfiltered * np.log(unfiltered)).sum(-1), atol=1e-5)


@pytest.mark.oracle
def test_filters_equal_transformers_warpers():
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    case = random_case(0)
    for probs, logits, temperature, top_k, top_p in zip(filtered(*case).probs, *case, strict=True):
        scores = transformers.TemperatureLogitsWarper(float(temperature))(None, torch.tensor(logits[None]))
        scores = transformers.TopKLogitsWarper(int(top_k) or VOCABULARY)(None, scores)
        if top_p < 1:
            scores = transformers.TopPLogitsWarper(float(top_p))(None, scores)
        np.testing.assert_array_equal(probs > 0, scores[0].isfinite().numpy())
        np.testing.assert_allclose(probs, scores[0].softmax(-1).numpy(), atol=1e-6)


def test_logprobs_include_the_temperature():
    assert one_row([2.0, 0.0], temperature=0.5).logprobs[0] == pytest.approx(-0.01815, abs=1e-5)


def test_logprobs_are_normalised_over_the_candidate_set():
    logits = np.log([0.5, 0.3, 0.15, 0.05])
    assert one_row(logits, top_p=0.75).logprobs[0] == pytest.approx(np.log(0.625), abs=1e-6)
    assert one_row(logits, top_p=0.4).logprobs[0] == 0
    worked = one_row([2.0, 1, 0, -1, -3], top_p=0.9)
    assert np.flatnonzero(worked.probs).tolist() == [0, 1, 2]
    assert worked.logprobs[1] == pytest.approx(-1.407606, abs=1e-6)


def test_top_p_counts_the_mass_that_top_k_left():
    assert np.flatnonzero(one_row(np.log([0.5, 0.3, 0.15, 0.05]), top_k=2, top_p=0.6).probs).tolist() == [0]


@pytest.mark.parametrize("temperature", [1e-6, 1, 1e30])
@pytest.mark.parametrize("top_p", [1e-60, 0.9, 1])
def test_extreme_logits_and_settings_stay_finite(temperature, top_p):
    out = one_row([3e4, -3e4, 0.0, 2.9e4], temperature=temperature, top_p=top_p)
    assert out.probs.sum() == pytest.approx(1) and out.probs[0] > 0 and out.probs[4] == 0
    assert np.isfinite(out.logprobs[out.probs > 0]).all() and np.isfinite(out.entropy)


def test_greedy_rows_take_the_first_best_token_and_report_the_models_own_logprobs():
    logits, greedy = random_case(0)[0].round(), np.arange(ROWS) % 2 == 0
    out, probs = filtered(logits, np.where(greedy, 0, 1)), reference.softmax(logits)
    expected = np.where(greedy[:, None], np.eye(VOCABULARY)[logits.argmax(-1)], probs)
    np.testing.assert_allclose(out.probs, expected, atol=1e-6)
    np.testing.assert_allclose(out.logprobs, np.log(probs), atol=1e-5)
    np.testing.assert_allclose(jax.jit(filters.tempered)(logits, np.float32(~greedy)), expected, atol=1e-6)


def test_draw_gives_each_token_its_share_of_the_unit_square():
    weights = np.zeros(700, np.float32)
    weights[[3, 255, 256, 300, 699]] = [1, 3, 2, 6, 4]
    grid = (np.stack(np.mgrid[:32, :32], -1).reshape(-1, 2) + np.float32(0.5)) / 32
    tokens = draw(np.tile(weights, (len(grid), 1)), grid)
    np.testing.assert_array_equal(np.bincount(tokens, minlength=700) / len(grid), weights / 16)


@pytest.mark.parametrize("uniform", [0, 0.5, np.nextafter(np.float32(1), 0)])
def test_draw_never_leaves_the_candidate_set(uniform):
    rng = np.random.default_rng(0)
    weights = np.float32(np.exp(8 * rng.normal(size=(1024, 700))) * (rng.random((1024, 700)) < 0.03))
    tokens = draw(weights, np.full((1024, 2), uniform, np.float32))
    assert (weights[np.arange(1024), tokens] > 0).all()


@pytest.mark.parametrize("vocabulary", [5, 64, 49_153])
@pytest.mark.parametrize("shares", [[0.001, 1, 0, 0.5, 0], [0, 0.1, 0.1], [0, 0], [0.1], [1, 0.5, 0.9]])
def test_sets_of_any_size_survive_the_bitmaps(vocabulary, shares):
    members = np.random.default_rng(0).random((len(shares), vocabulary)) < np.array(shares)[:, None]
    sets = from_bitmaps(np.asarray(to_bitmap(members)))
    np.testing.assert_array_equal(sets.sizes, members.sum(1))
    np.testing.assert_array_equal(sets.ids, np.nonzero(members)[1].astype(np.int32), strict=True)
