"""The threads for blocking work."""

import threading

from support.processes import wait_for

from mimo_jax.agents import threads


def test_the_threads_of_a_busy_moment_end_though_light_work_goes_on(monkeypatch):
    monkeypatch.setattr(threads, "_IDLE_SECONDS", 1.0)
    pool, together = threads.Threads(), threading.Barrier(8)

    def meet():
        together.wait(60)
        return threading.current_thread()

    crowd = [done.result() for done in [pool.submit(meet) for _ in range(8)]]

    def few_are_left():
        assert pool.submit(abs, -1).result(60) == 1
        return sum(thread.is_alive() for thread in crowd) <= 2

    wait_for(few_are_left, seconds=20)


def test_no_call_is_lost_to_a_thread_that_is_ending(monkeypatch):
    monkeypatch.setattr(threads, "_IDLE_SECONDS", 1e-5)
    pool = threads.Threads()
    assert [pool.submit(abs, -n).result(60) for n in range(500)] == [*range(500)]
