import numpy as np
import pytest
from numpy.testing import assert_allclose

from mimo_jax import load_config
from mimo_jax.errors import UserError
from mimo_jax.rl.entropy_control import ClipConfig, clip_bounds, excess, update_shift


def shifts(entropies, config):
    history = [0.0]
    for entropy in entropies:
        history.append(update_shift(history[-1], entropy, config))
    return history[1:]


def test_worked_example():
    config = ClipConfig()
    assert_allclose(shifts([0.2, 0.2, 0.45, 0.7], config), [0.1, 0.2, 0.2, 0.1])
    assert clip_bounds(0.0, config) == (0.2, 5.0, 0.2, 5.0)
    assert_allclose(clip_bounds(0.1, config), [0.170268, 5.873095, 0.234924, 4.256700], atol=1e-6)


def test_the_shift_stops_at_its_limit_and_turns_at_once():
    assert_allclose(
        shifts([0, 0, 0, 9, 9, 9, 9], ClipConfig(rate=0.3)), [0.3, 0.5, 0.5, 0.2, -0.1, -0.4, -0.5]
    )


@pytest.mark.parametrize("entropy", [0.3, 0.6, float("nan")])
def test_the_edges_of_the_band_and_nan_leave_the_shift(entropy):
    assert update_shift(0.2, entropy, ClipConfig()) == 0.2


def test_rate_zero_gives_the_configured_bounds():
    config = load_config(
        "nano", {"clip.positive": [0.5, 2], "clip.negative": (0, np.inf), "clip.rate": 0}
    ).clip
    assert config.positive == (0.5, 2.0)
    assert clip_bounds(update_shift(0.4, 0.0, config), config) == (0.5, 2, 0, float("inf"))


def test_low_entropy_widens_the_positive_band_and_narrows_the_negative():
    rng = np.random.default_rng(0)
    for _ in range(100):
        positive, negative = ((rng.uniform(0.01, 0.99), rng.uniform(1.01, 9)) for _ in range(2))
        config = ClipConfig(positive, negative, rate=rng.uniform(0.01, 2), limit=0.99)
        u = rng.uniform(-0.9, 0.9)
        for entropy, sign in ((0.0, 1), (1.0, -1)):
            after = clip_bounds(update_shift(u, entropy, config), config)
            assert (sign * np.sign(np.subtract(after, clip_bounds(u, config))) == [-1, 1, 1, -1]).all()
            assert (
                after.positive_low < 1 < after.positive_high and after.negative_low < 1 < after.negative_high
            )


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("positive", (0.2, 0.28)),
        ("positive", 0.2),
        ("positive", (0.2, 1, 5)),
        ("negative", (-0.2, 5)),
        ("negative", (1.2, 5)),
        ("negative", ("0.2", "5")),
        ("entropy_band", (0.6, 0.3)),
        ("entropy_band", (0.3, float("nan"))),
        ("rate", -0.1),
        ("rate", True),
        ("limit", 1),
    ],
)
def test_a_bad_value_names_its_field(field, value):
    with pytest.raises(UserError, match=rf"^clip\.{field}\b"):
        load_config("nano", {f"clip.{field}": value})


def test_the_excess_is_the_distance_to_the_band():
    assert [excess(entropy, ClipConfig()) for entropy in (0.1, 0.4, 1)] == pytest.approx([0.2, 0, 0.4])
