import time

import numpy as np
import pytest

from mimo_jax.envs.delayed import Delayed
from mimo_jax.envs.registry import read_task_rows


def sleeps(split, monkeypatch, kind=float):
    environment, slept = Delayed(None, None, median_seconds=kind(3), sigma=kind(0.5)), []
    monkeypatch.setattr(time, "sleep", slept.append)
    for row in read_task_rows(f"generated:sort:{split}", kind=Delayed)[:250] * 2:
        with environment.start(task := environment.task(row)) as episode:
            assert episode.play(environment.solution(task)).reward == 1
    with environment.start(task) as episode:
        assert episode.verdict(task.answer + "0").reward == 0
    return slept


def test_training_rollouts_sleep_log_normally_and_alike_in_every_run(monkeypatch):
    slept = sleeps("train", monkeypatch)
    assert slept == sleeps("train", monkeypatch, str) and len(set(slept)) == len(slept)
    assert (np.median(slept), np.log(slept).std()) == pytest.approx((3, 0.5), rel=0.1)
    assert not any(sleeps("test", monkeypatch))
