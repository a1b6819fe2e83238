import json
import threading

import pytest

from mimo_jax.data.stream import TaskStream
from mimo_jax.errors import UserError


def order(stream, n):
    return [row for _, row in stream.take(n)]


@pytest.mark.parametrize("size", [1, 2, 7, 64])
def test_each_epoch_holds_every_row_once(size):
    positions, rows = zip(*TaskStream(size, seed=0).take(3 * size), strict=True)
    assert positions == tuple(range(3 * size))
    for epoch in range(3):
        assert sorted(rows[epoch * size : (epoch + 1) * size]) == list(range(size))


def test_no_two_epochs_or_neighbouring_seeds_share_an_order():
    streams = [TaskStream(50, seed) for seed in (0, 1, 2**40)]
    assert len({tuple(order(stream, 50)) for stream in streams for _ in range(3)}) == 9


@pytest.mark.parametrize("taken", [0, 3, 10, 25])
def test_a_restored_stream_goes_on_where_it_was_saved(taken):
    threads = set(threading.enumerate())
    saved, restored = TaskStream(10, seed=5), TaskStream(10, seed=5)
    saved.take(taken)
    restored.take(4)
    restored.restore(json.loads(json.dumps(saved.state())))
    assert restored.take(12) == saved.take(12)
    assert set(threading.enumerate()) <= threads


def test_another_streams_state_is_refused():
    with pytest.raises(UserError, match="has size 10, but this run has 11"):
        TaskStream(11, seed=0).restore(TaskStream(10, seed=0).state())
