"""A leader and two followers as threads. tests/training/test_hosts.py has real processes."""

import concurrent.futures
import multiprocessing
import os
import queue
import signal
import socket
import threading
import time

import numpy as np
import pytest

from mimo_jax.cluster import link, pieces, preemption, roles
from mimo_jax.errors import UserError

SEEN = {}  # By thread.
STUCK = threading.Event()


def leads():
    return threading.current_thread() is threading.main_thread()


class Target:
    name = "a target"

    def __init__(self):
        self.seen = SEEN[threading.current_thread().name] = []

    def note(self, value):
        self.seen.append(value)
        return len(self.seen)

    def read(self, items):
        self.seen.extend(items)

    def fail(self, where):
        """The others wait, as they would in a collective."""
        if where in ("all", "leader" if leads() else "followers"):
            raise UserError("no room")
        STUCK.wait(60)


class Halves:
    """A layout that gives half of the rows to each of processes 1 and 2."""

    def devices_indices_map(self, shape):
        devices = [type("Device", (), {"process_index": index})() for index in (1, 1, 2)]
        half = shape[0] // 2
        parts = (slice(None, half), slice(None, half), slice(half, None))
        return {device: (part, slice(None)) for device, part in zip(devices, parts, strict=True)}


class Team:
    def __init__(self, pool):
        self.pool, self.aborts = pool, queue.SimpleQueue()
        self.pipes = {process: multiprocessing.Pipe() for process in (1, 2)}
        self.leader = roles.Leader({p: link.Link(ends[0], p) for p, ends in self.pipes.items()})
        self.followers = [roles.Follower(link.Link(ends[1])) for ends in self.pipes.values()]

    def follow(self):
        return [self.pool.submit(follower.run) for follower in self.followers]


@pytest.fixture
def team(monkeypatch):
    SEEN.clear()
    STUCK.clear()
    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        team = Team(pool)
        monkeypatch.setattr(roles, "_abort", lambda links, reason: (team.aborts.put(reason), STUCK.set()))
        yield team
        for role in (team.leader, *team.followers):
            role.leave()


def test_followers_repeat_calls_in_order_and_get_only_their_own_rows(team):
    rows = np.arange(2**20).reshape(4, -1)  # More than a socket buffers.
    runs = team.follow()
    with team.leader.run():
        target = team.leader.create(Target)
        assert (target.name, target.note("first")) == ("a target", 1)
        target.read(roles.Stream([{"x": rows}, {"x": rows[:2]}], lambda _: Halves()))
        target.note("last")
    assert [run.result() for run in runs] == [None, None]
    assert SEEN.pop("MainThread")[1]["x"] is rows
    held = []
    for first, large, small, last in SEEN.values():
        assert (first, large["x"].shape, small["x"].shape, last) == (
            "first",
            rows.shape,
            rows[:2].shape,
            "last",
        )
        held += large["x"].held.values()
    np.testing.assert_array_equal(np.concatenate(sorted(held, key=np.sum)), rows)
    assert team.aborts.empty()


class Whole:
    def __init__(self):
        self.parts = roles.Parts(unused=None, own=Target())


def test_followers_repeat_the_calls_of_an_objects_parts(team):
    runs = team.follow()
    with team.leader.run():
        part = team.leader.create(Whole).parts["own"]
        assert (part.name, part.note("first")) == ("a target", 1)
    assert [run.result() for run in runs] == [None, None]
    assert [*SEEN.values()] == [["first"]] * 3


def test_an_error_ends_the_run_on_all_and_another_run_can_follow(team):
    runs = team.follow()
    with pytest.raises(ZeroDivisionError), team.leader.run():
        team.leader.create(Target).note(1 / 0)
    assert {str(run.exception()) for run in runs} == {
        "process 0 stopped: ZeroDivisionError: division by zero"
    }

    runs = team.follow()
    with pytest.raises(UserError, match="no room"), team.leader.run():
        team.leader.create(Target).fail("all")
    assert {str(run.exception()) for run in runs} == {"no room"}

    runs = team.follow()
    with pytest.raises(UserError, match=r"process [12] failed: no room"), team.leader.run():
        team.leader.ask_followers(Target().fail, "followers")
        pytest.fail("the leader went on")
    assert {str(run.exception()) for run in runs} == {"no room"}

    runs = team.follow()
    with team.leader.run():
        team.leader.ask_followers(int)
    assert [run.result() for run in runs] == [None, None] and team.aborts.empty()


@pytest.mark.parametrize(("where", "reason"), [("leader", "process 0 stopped"), ("followers", "failed")])
def test_a_failure_on_one_side_ends_the_side_that_waits_for_it(team, monkeypatch, where, reason):
    monkeypatch.setattr(roles, "_GRACE_SECONDS", 0.05)
    team.follow()
    with pytest.raises(UserError), team.leader.run():
        team.leader.create(Target).fail(where)
    assert team.aborts.get_nowait().endswith(f"{reason}: no room")


def test_a_process_that_exits_between_runs_is_reported(team):
    runs = team.follow()
    team.leader.leave()
    assert all("process 0 has exited" in str(run.exception()) for run in runs)
    for follower in team.followers:
        follower.leave()
    with pytest.raises(UserError, match=r"process [12] has exited"), team.leader.run():
        team.leader.ask_followers(int)


def test_a_closed_link_is_a_lost_process_on_both_sides(team):
    with socket.socket(fileno=os.dup(team.pipes[2][0].fileno())) as end:
        end.shutdown(socket.SHUT_RDWR)
    reasons = sorted(team.aborts.get(timeout=60).partition(";")[0] for _ in range(2))
    assert reasons == ["process 0 was lost", "process 2 was lost"]


def test_only_a_peer_with_the_secret_is_admitted():
    door = link.Door("127.0.0.1")
    socket.create_connection(("127.0.0.1", door.port)).close()
    stranger = link.knock("127.0.0.1", door.port, bytes(link.SECRET_BYTES), 1, 5)
    link.knock("127.0.0.1", door.port, door.secret, 1, 7).send(b"hello")
    admitted = door.admit(1)[1]
    assert (admitted.index, admitted.receive(), admitted.receive()) == (7, b"hello", None)
    assert stranger.receive() is None


def test_a_follower_that_never_comes_is_named(monkeypatch):
    monkeypatch.setattr(link, "_JOIN_SECONDS", 0.01)
    with pytest.raises(UserError, match="process 1 did not reach process 0"):
        link.Door("127.0.0.1").admit(1)


def test_pieces_answer_to_any_spelling_of_their_index():
    rows = np.arange(8).reshape(4, 2)
    np.testing.assert_array_equal(pieces.cut(rows, Halves())[2][slice(2, 4), slice(0, None)], rows[2:])


def test_sigterm_waits_for_a_safe_point_but_cuts_host_work_short():
    before = signal.getsignal(signal.SIGTERM)
    with preemption.watch():
        preemption.check()
        signal.raise_signal(signal.SIGTERM)
        with pytest.raises(preemption.Preempted):
            preemption.check()
    with preemption.watch(), pytest.raises(preemption.Preempted), preemption.interruptible():
        threading.Timer(0.01, preemption.request).start()
        time.sleep(60)
    assert signal.getsignal(signal.SIGTERM) == before and not preemption.requested()


def test_an_ignored_ctrl_c_stays_ignored_and_an_echo_is_no_second_one(monkeypatch):
    monkeypatch.setattr(preemption, "_ECHO_SECONDS", 600)
    before = signal.getsignal(signal.SIGINT)
    try:
        for handler, expected in ((signal.SIG_IGN, 0), (signal.default_int_handler, signal.SIGINT)):
            signal.signal(signal.SIGINT, handler)
            with preemption.watch():
                signal.raise_signal(signal.SIGINT)
                signal.raise_signal(signal.SIGINT)
                assert preemption.requested() == expected
    finally:
        signal.signal(signal.SIGINT, before)


@pytest.mark.parametrize(
    ("cause", "error"), [(signal.SIGINT, KeyboardInterrupt), (signal.SIGTERM, SystemExit)]
)
def test_a_followers_signal_ends_every_run_alike(team, cause, error):
    following = team.follow()
    with pytest.raises(error), team.leader.run(), preemption.interruptible():
        team.followers[0]._link.send(link.encode(roles._SIGNAL, cause))
        time.sleep(60)
    assert all(isinstance(follower.exception(60), error) for follower in following)
