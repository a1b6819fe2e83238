"""Each mask, against the keys that are found by listing every token's context."""

import jax
import numpy as np
import pytest

from mimo_jax.model import visibility
from mimo_jax.model.layout import Layout

in_rows = jax.jit(visibility.in_rows, static_argnums=2)
in_spans = jax.jit(visibility.in_spans, static_argnums=2)
in_ring = jax.jit(visibility.in_ring, static_argnums=(1, 2))
row_spans, in_band, in_pages = map(jax.jit, (visibility.row_spans, visibility.in_band, visibility.in_pages))
before_anchors = jax.jit(visibility.before_anchors)


def random_row(seed, shared):
    """A layout, and for each token the indices of its context up to itself."""
    rng, paths = np.random.default_rng(seed), [[0]]
    for index in range(1, 24):
        kept = len(paths[-1]) if rng.random() < 0.8 else rng.integers(len(paths[-1])) * shared
        paths.append([*paths[-1][:kept], index])
    reach = [1 + max(path[-1] for path in paths if key in path) for key in range(24)]
    return Layout(np.array([[len(path) - 1 for path in paths]]), np.array([reach]), shared), paths


def listed(masks, offset=0):
    (mask,) = np.asarray(masks)
    return [(np.flatnonzero(row) + offset).tolist() for row in mask]


@pytest.mark.parametrize("shared", [False, True])
@pytest.mark.parametrize("seed", range(4))
def test_a_token_sees_its_own_context_in_packed_rows(seed, shared):
    (layout, paths), indices = random_row(seed, shared), np.arange(24)
    assert listed(in_rows(layout, indices[None], 24, None)) == paths
    assert listed(in_rows(layout, indices[None], 24, 3)) == [path[-3:] for path in paths]
    later = in_spans(row_spans(layout), 8, 16)
    assert listed(later, 8) == [[key for key in path if key >= 8] for path in paths]

    positions = layout.positions[..., None] + np.arange(2)
    drafts = before_anchors(layout, indices, indices[None], positions, 4)
    assert listed(drafts) == [path[-4 + rank : -1] for path in paths for rank in range(2)]


@pytest.mark.parametrize("seed", range(4))
def test_a_band_holds_the_window_on_one_side_or_both(seed):
    layout, paths = random_row(seed, shared=False)
    behind = in_band(layout.reach[:, 8:16], layout.reach[:, :16], 5, two_sided=False)
    assert listed(behind) == [path[-5:] for path in paths[8:16]]
    around = in_band(layout.reach[:, 8:16], layout.reach, 5, two_sided=True)
    near = [[j for j in range(i - 4, i + 5) if paths[j][0] == paths[i][0]] for i in range(8, 16)]
    assert listed(around) == near


@pytest.mark.parametrize("length", [0, 1, 5, 6, 17])
def test_new_tokens_see_the_cached_ones_within_their_window(length):
    ring = in_ring(np.array([length]), 6, 3, 5)
    windows = [range(max(length + step - 4, 0), length) for step in range(3)]
    assert listed(ring) == [sorted(position % 6 for position in window) for window in windows]
    assert listed(in_pages(np.array([length]), np.arange(32)[None])) == [list(range(length))]


@pytest.mark.parametrize("shared", [False, True])
def test_padding_has_an_empty_span_so_that_long_rows_skip_its_keys(shared):
    layout = Layout(np.array([[0, 1, -1, -1]]), np.array([[2, 2, 4, 4]]), shared)
    assert listed(in_spans(row_spans(layout), 0, 4)) == [[0], [0, 1], [], []]


def test_an_encoders_local_layer_sees_the_keys_of_its_item_within_the_radius():
    items = visibility.Spans(np.array([[0, 0, 0, 0, 4]]), np.array([[3, 3, 3, 3, 4]]))
    near = jax.jit(visibility.near)(items, 1)
    assert listed(in_spans(near, 0, 5)) == [[0, 1], [0, 1, 2], [1, 2, 3], [2, 3], [4]]
