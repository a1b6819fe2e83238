import numpy as np

from mimo_jax.rl.types import Context, Sample, Segment, Sequence
from mimo_jax.rollout.statistics import expert_loads, expert_metrics, load_statistics


def test_the_groups_loads_add_up_to_a_count_of_every_routed_token():
    rng, counted, samples = np.random.default_rng(0), np.zeros((3, 8), int), [Sample(0, None, "", ())]
    for highest in (2, 7, 4):  # No group uses the last expert.
        routes = rng.integers(highest, size=(20, 3, 2), dtype=np.int16)
        routes[-1] = -1
        for (_, layer, _), expert in np.ndenumerate(routes[:-1]):
            counted[layer, expert] += 2
        sequence = Sequence((Context((Segment(np.arange(20)),), routes),), "")
        samples.append(Sample(0, None, "", (sequence, sequence)))
    expected = {f"experts/{name}": value for name, value in load_statistics(counted).items()}
    assert expert_metrics(map(expert_loads, samples), 8) == expected
    assert expert_metrics(map(expert_loads, samples[:1]), 8) == {}
