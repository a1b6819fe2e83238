import re

import matplotlib
import numpy as np

from mimo_jax.report import plots


def curve(values, first_step=1):
    return plots.Curve(0, np.arange(len(values), dtype=float) + first_step, np.array(values, float))


def labels(svg):
    return [float(text.replace("−", "-")) for text in re.findall(r">([^<>]+)</text>", svg)]


def test_thinning_gives_means_and_keeps_a_spike_in_the_band():
    values = np.ones(400 * plots.MAX_POINTS)
    values[500] = 401
    thinned = plots.thin(curve(values))
    assert len(thinned.steps) == plots.MAX_POINTS
    np.testing.assert_allclose(thinned.steps[:2], [200.5, 600.5])
    np.testing.assert_allclose(thinned.values[:3], [1, 2, 1])
    np.testing.assert_array_equal([thinned.low[:3], thinned.high[:3]], [[1, 1, 1], [1, 401, 1]])


def test_a_plot_owes_nothing_to_the_one_before_or_to_the_users_settings():
    small, large = (
        plots.Plot([curve([0.1, 0.2, 0.3])]),
        plots.Plot([curve(np.arange(1000) + 5000, 9000)], [9500]),
    )
    (alone,) = plots.draw([small])
    with matplotlib.rc_context({"text.usetex": True, "svg.fonttype": "path"}):
        before, after = plots.draw([large, small])
    assert min(labels(before)) > 4000
    assert labels(after) == labels(alone) and max(labels(alone)) == 3


def test_extreme_values_and_single_points_are_drawn():
    for svg in plots.draw([plots.Plot([curve(x)]) for x in ([-1.7e308, 1.7e308], [0.0], [1e-320, 2e-320])]):
        assert plots.COLORS[0] in svg and "nan" not in svg
