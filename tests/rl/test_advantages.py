import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from mimo_jax.errors import UserError
from mimo_jax.rl.advantages import ADVANTAGES, GROUP_FILTERS

group_centered, informative = ADVANTAGES["group_centered"], GROUP_FILTERS["informative"]
NAN = float("nan")


def test_a_failed_reward_does_not_shift_the_baseline():
    assert_allclose(group_centered([1, 0, NAN, 1]), [1 / 3, -2 / 3, 0, 1 / 3], rtol=1e-12)


@pytest.mark.parametrize(
    ("rewards", "reason"),
    [
        (np.full(7, 0.35, np.float32), "all rewards equal"),
        ([0.1, 0.1, NAN, 0.1], "all rewards equal"),
        ([0, 0], "all rewards equal"),
        ([-0.1 - 0.2, -0.3], "all rewards equal"),
        ([1, NAN], "fewer than two valid rewards"),
        ([NAN, NAN], "fewer than two valid rewards"),
        ([], "fewer than two valid rewards"),
    ],
)
def test_groups_without_signal_get_exact_zeros_and_a_reason(rewards, reason):
    assert_array_equal(group_centered(rewards), np.zeros(len(rewards)), strict=True)
    assert informative(rewards) == reason
    assert GROUP_FILTERS["none"](rewards) is None


def test_the_smallest_bfloat16_difference_is_kept_and_not_amplified():
    rewards = np.array([1, 1, 1, 1.0078125], jnp.bfloat16)
    assert_array_equal(group_centered(rewards), np.array([-1, -1, -1, 3]) / 512)


def test_an_infinite_reward_is_refused():
    with pytest.raises(UserError, match="finite"):
        group_centered([0, np.inf])


def test_properties_of_random_groups():
    rng = np.random.default_rng(0)
    for _ in range(100):
        size = rng.integers(2, 17)
        rewards = rng.normal(size=size)
        rewards[2:][rng.random(size - 2) < 0.3] = NAN
        advantages, valid, order = group_centered(rewards), ~np.isnan(rewards), rng.permutation(size)
        assert informative(rewards) is None
        assert abs(advantages.sum()) < 1e-12 and not advantages[~valid].any()
        assert_allclose(advantages[valid], group_centered(rewards[valid]), atol=1e-12)
        assert_allclose(group_centered(3 * rewards[order] + 7), 3 * advantages[order], atol=1e-12)
        assert_allclose(group_centered(1e-20 * rewards), 1e-20 * advantages, atol=1e-32)
