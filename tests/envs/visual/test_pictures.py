import io
import itertools

import numpy as np
import pytest
from PIL import Image
from support.pictures import png_of

from mimo_jax.envs.visual.pictures import contrast, decode, similarity


def scene(rng, side):
    picture = np.full((side, side + 3, 3), rng.integers(170, 256, 3), np.uint8)
    for _ in range(rng.integers(1, 5)):
        (y, x), (height, width) = rng.integers(side * 3 // 4, size=2), rng.integers(3, side // 2, 2)
        picture[y : y + height, x : x + width] = rng.integers(0, 140, 3)
    return picture


def square(x=40, colour=(255, 0, 0), background=255):
    picture = np.full((128, 128, 3), background, np.uint8)
    picture[40:72, x : x + 32] = colour
    return picture


@pytest.mark.parametrize("side", [16, 40, 130])
def test_the_target_earns_one_and_what_knows_nothing_of_places_earns_none(side):
    rng = np.random.default_rng(side)
    for _ in range(12):
        target = scene(rng, side)
        pixels = target.reshape(-1, 3)
        fills = [255, 0, pixels.mean(0), np.median(pixels, 0), rng.integers(256, size=3)]
        lazy = [np.full_like(target, fill) for fill in fills]
        lazy += [rng.permutation(pixels).reshape(target.shape), 255 - target]
        assert [similarity(picture, target) for picture in lazy] == [0] * len(lazy)
        if side < 100:  # Noise of all colours is the slowest picture to compare.
            assert similarity(rng.integers(256, size=target.shape, dtype=np.uint8), target) == 0
        assert similarity(target, target) == 1


def test_two_colours_give_the_kappa_of_their_table():
    picture, target = np.zeros((2, 50, 50, 3), np.uint8)
    picture[:25], target[:20], target[25:35] = 255, 255, 255
    # They agree on 0.7 of the pixels, and would on 0.5 by chance: κ = 0.4, of which luck could reach 0.08.
    assert similarity(picture, target) == pytest.approx((0.4 - 0.08) / 0.92)


def test_the_score_falls_smoothly_with_distance_and_with_colour():
    shifted = [similarity(square(40 + shift), square()) for shift in range(0, 26, 2)]
    tinted = [similarity(square(colour=(255, 0, blue)), square()) for blue in range(0, 160, 10)]
    for scores in shifted, tinted:
        assert all(0 < before - after < 0.1 for before, after in itertools.pairwise(scores))
    assert similarity(square(80), square()) == 0
    assert 0.3 < similarity(square(colour=(0, 0, 255)), square()) < 0.5
    assert similarity(square(background=252), square()) > 0.95


def test_a_fine_pattern_is_no_match_for_the_grey_that_it_blurs_to():
    board = np.repeat(np.indices((128, 128)).sum(0)[..., None] % 2 * 255, 3, 2).astype(np.uint8)
    assert (similarity(np.full_like(board, 128), board), similarity(board, board)) == (0, 1)


def test_every_kind_of_png_reads_alike():
    grey = np.tile(np.uint8([0, 100, 255]), (8, 3))
    clear = np.stack([grey * (grey < 255), 255 * (grey < 255)], -1).astype(np.uint8)
    Image.fromarray(grey).convert("P").save(indexed := io.BytesIO(), "PNG")
    for png in png_of(grey), png_of(clear), png_of(grey.astype(np.uint16) * 257), indexed.getvalue():
        np.testing.assert_array_equal(decode(png), np.stack([grey] * 3, -1))
    for png in b"GIF89a", png_of(grey)[:50], png_of(np.zeros((1, 3000), np.uint8)):
        with pytest.raises(ValueError, match=r"PNG|over 2048"):
            decode(png)


def test_contrast_is_wcags():
    greys = np.array([[0] * 3, [0x76] * 3, [255] * 3])
    np.testing.assert_allclose(contrast(greys, np.full(3, 255)), [21, 4.54, 1], atol=0.005)
