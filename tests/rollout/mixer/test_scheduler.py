"""The mixer's behaviour, one promise at a time."""

import collections
import json
import random

import pytest

from mimo_jax.errors import UserError
from mimo_jax.rollout.mixer import Mixer, MixerConfig, Outcome, Ranks, SourceTerms

ROOMY = Ranks(1, 10**6, 10**12)


def source(name, share=1, staleness=4, group_size=2, max_groups=None, tokens=100):
    return SourceTerms(name, share, staleness, group_size, max_groups, tokens)


def make(*sources, groups=8, ranks=ROOMY, version=0, **config):
    return Mixer(sources, groups, 4, MixerConfig(**config), ranks, version)


def counts(tickets):
    return collections.Counter(ticket.source for ticket in tickets)


def outcome(accepted=True, tokens=100, environment_share=0.0):
    return Outcome(accepted, tokens, environment_share)


class Driver:
    """Runs whole steps. A source's groups take its `seconds`, and `accept(ticket)` judges them."""

    def __init__(self, mixer, accept=lambda ticket: True, **seconds):
        self.mixer, self.accept, self.seconds = mixer, accept, seconds
        self.now, self.ends, self.started = 0.0, {}, []

    def step(self):
        self.started = []
        self.mixer.open()
        for _ in range(10_000):
            for ticket in self.mixer.dispatch(self.now, self.mixer.version):
                self.ends[ticket] = self.now + self.seconds.get(ticket.source, 1)
                self.started.append(ticket)
            if self.mixer.ready:
                break
            ticket = min(self.ends, key=self.ends.get)
            self.now = self.ends.pop(ticket)
            self.mixer.finish(ticket, outcome(self.accept(ticket)), self.now)
        taken = self.mixer.take(self.now)
        for ticket in taken.expired:
            self.ends.pop(ticket, None)
        return taken

    def steps(self, count):
        return [self.step() for _ in range(count)]


@pytest.mark.parametrize("staleness", [0, 4])
def test_small_shares_come_out_exact(staleness):
    shares = {"code": 68, "general": 12, "visual": 13, "cyber": 4, "chat": 3}
    driver = Driver(make(*(source(name, share, staleness) for name, share in shares.items()), groups=16))
    steps = driver.steps(25)

    assert {len(taken.trained) for taken in steps} == {16}
    assert counts(t for taken in steps for t in taken.trained) == {k: 4 * v for k, v in shares.items()}
    assert not any(taken.expired for taken in steps)


def test_occupancy_and_balance_by_hand():
    loose = {"oversampling": 0, "min_oversampling": 0, "max_oversampling": 0}
    taken = Driver(make(source("fast"), source("slow"), groups=4, **loose), fast=1, slow=4).step()
    # `fast` has two groups in flight for a quarter of the time, and `slow` has two throughout.
    assert taken.metrics["mixer/occupancy_swing"] == pytest.approx(2 * (1 / 4 * 3 / 4) ** 0.5 / 2.5)
    assert taken.metrics["mixer/imbalance"] == 0

    ahead = {name: 1 for name in loose}
    taken = Driver(make(source("fast"), source("slow"), groups=4, **ahead), fast=1, slow=4).step()
    assert taken.metrics["mixer/imbalance"] == pytest.approx(1 / 3)  # Twice its target, and once.
    assert "mixer/imbalance" not in Driver(make(source("alone"))).step().metrics


@pytest.mark.parametrize("alpha", [0, 0.5, 1])
def test_a_start_counts_as_changed_by_alpha_only_if_alpha_is_read(alpha, monkeypatch):
    def changed():
        loose = {"oversampling": 3, "min_oversampling": 3, "concurrency": 16}
        mixer, rng = make(source("a", 3), source("b", 2), alpha=alpha, **loose), random.Random(0)
        steps = Driver(mixer, lambda ticket: rng.random() < 0.7, b=5).steps(10)
        return sum(taken.metrics.get("mixer/changed_by_alpha", 0) for taken in steps)

    assert (changed() > 0) == (alpha != 0.5)
    monkeypatch.setattr("mimo_jax.rl.mixing.weight", lambda target, deficit, rate, alpha: target / rate)
    assert changed() == 0


def test_a_rare_source_starts_no_group_that_would_expire_before_its_turn():
    steps = Driver(make(source("common", 99), source("rare", 1))).steps(50)
    assert counts(t for taken in steps for t in taken.trained)["rare"] == 4
    assert not any(taken.expired for taken in steps)


def test_staleness_0_runs_in_rounds_whatever_the_limits():
    mixer = make(source("a", staleness=0, max_groups=1), ranks=Ranks(1, 1, 1), concurrency=1)
    assert mixer.dispatch(0, 0) == []
    mixer.open()
    assert mixer.dispatch(0, -1) == []
    rounds = []
    while tickets := mixer.dispatch(0, 0):
        rounds.append(len(tickets))
        for ticket in reversed(tickets):
            assert ticket.rank is None and not mixer.ready and mixer.dispatch(0, 0) == []
            mixer.finish(ticket, outcome(ticket is tickets[0]), 0)
    taken = mixer.take(0)

    assert rounds == [8, 7, 6, 5]
    assert [ticket.number for ticket in taken.trained] == [0, 8, 15, 21]
    assert (taken.short, len(taken.rejected), taken.expired) == ({"a": 4}, 22, [])
    assert mixer.version == 1 and mixer.dispatch(0, 1) == []


def test_at_staleness_0_the_state_does_not_depend_on_timing():
    def state(**seconds):
        mixer = make(source("a", 2, 0), source("b", 1, 0))
        Driver(mixer, lambda ticket: ticket.number % 3 > 0, **seconds).steps(4)
        return mixer.state()

    assert state(a=1, b=50) == state(a=7, b=2)


def test_the_oldest_are_trained_first_and_the_surplus_carries_over_until_it_expires():
    mixer = make(source("a", staleness=1), groups=2, oversampling=1)
    old = mixer.dispatch(0, 0)
    assert len(old) == 4
    for ticket in old[:0:-1]:
        mixer.finish(ticket, outcome(), 1)
    assert mixer.take(1).trained == old[1:3]
    new = mixer.dispatch(1, 1)
    for ticket in new:
        mixer.finish(ticket, outcome(), 2)
    taken = mixer.take(2)
    assert (taken.trained, taken.expired) == ([old[3], new[0]], [old[0]])

    mixer.finish(old[0], outcome(), 3)
    assert not mixer.ready
    with pytest.raises(RuntimeError, match="not ready"):
        mixer.take(3)


def test_a_sampler_that_is_behind_works_only_for_the_steps_that_its_groups_can_reach():
    mixer = make(source("a", staleness=1), version=5)
    assert [ticket.version for ticket in mixer.dispatch(0, 4)] == [4] * 8
    assert [ticket.version for ticket in mixer.dispatch(0, 5)] == [5] * 8


def test_budgets_follow_durations_and_acceptance():
    rng = random.Random(0)
    mixer = make(source("fast"), source("slow"), source("picky"), groups=60)
    driver = Driver(mixer, lambda t: t.source != "picky" or rng.random() < 0.25, fast=1, slow=20, picky=1)
    metrics = driver.steps(12)[-1].metrics

    assert metrics["source/slow/estimated_seconds"] == pytest.approx(20, rel=0.3)  # They end in waves.
    assert metrics["source/picky/estimated_acceptance"] == pytest.approx(0.25, abs=0.06)
    assert metrics["source/slow/budget"] == (1 + 3) * 20
    assert metrics["source/picky/budget"] / metrics["source/fast/budget"] == pytest.approx(4, rel=0.3)


def test_the_first_groups_to_finish_do_not_speak_for_those_still_running():
    mixer = make(source("a"), groups=20)
    tickets = mixer.dispatch(0, 0)
    for ticket in tickets[:5]:
        mixer.finish(ticket, outcome(False, tokens=1), 1)
    assert len(tickets) == 50
    assert len(mixer.dispatch(1, 0)) == 11  # At r = 45/50, and not at 0/5.


def test_the_start_shares_the_concurrency_by_duration_times_demand():
    fresh = make(source("a", tokens=100), source("b", tokens=300), groups=40, concurrency=44)
    assert counts(fresh.dispatch(0, 0)) == {"a": 1 + 5, "b": 1 + 15}  # One each comes first.

    sources = source("a"), source("b")
    driver = Driver(make(*sources, groups=40, concurrency=40), a=9, b=1)
    driver.steps(10)
    resumed = make(*sources, groups=40, concurrency=44)
    resumed.restore(json.loads(json.dumps(driver.mixer.state())))
    assert counts(resumed.dispatch(0, 0)) == {"a": 1 + 18, "b": 1 + 2}


def test_groups_go_to_the_roomiest_rank_while_slots_and_kv_last():
    def ranks(slots, kv):
        return [t.rank for t in make(source("a"), groups=50, ranks=Ranks(2, slots, kv)).dispatch(0, 0)]

    assert ranks(slots=6, kv=10**6) == [0, 1] * 3
    assert ranks(slots=100, kv=699) == [0, 1] * 2  # The third needs 1.5 × 200 beside 400.
    assert ranks(slots=100, kv=700) == [0, 1] * 3
    assert ranks(slots=1, kv=1) == [0, 1]


def test_time_in_the_environment_frees_slots():
    mixer = make(source("a"), groups=200, ranks=Ranks(1, 20, 10**9))
    flying = mixer.dispatch(0, 0)
    assert len(flying) == 10
    for now in range(300):
        mixer.finish(flying.pop(0), outcome(environment_share=0.5), now)
        flying += mixer.dispatch(now, 0)
    assert len(flying) in (18, 19, 20)


def test_expired_groups_give_their_room_back():
    mixer = make(source("a", staleness=1), groups=1, oversampling=1, ranks=Ranks(2, 2, 10**6))
    hung, ticket = mixer.dispatch(0, 0)
    mixer.finish(ticket, outcome(), 0)
    mixer.take(0)
    mixer.finish(*mixer.dispatch(0, 1), outcome(), 0)
    assert mixer.take(0).expired == [hung]
    assert [ticket.rank for ticket in mixer.dispatch(0, 2)] == [0, 1]


def test_small_groups_ahead_of_their_quota_do_not_shut_out_a_large_one():
    mixer = make(source("small", 50), source("large", 1, group_size=16), groups=51, concurrency=16, alpha=1)
    driver = Driver(mixer)
    assert counts(driver.step().trained) == {"small": 50, "large": 1}
    assert counts(driver.started)["small"] <= 50 + 8


@pytest.mark.parametrize("seconds", [0.1, 1, 100])
def test_a_source_that_yields_nothing_is_left_out_cheaply_and_comes_back(seconds):
    driver = Driver(
        make(source("live"), source("dead"), groups=16), lambda t: t.source == "live", dead=seconds
    )
    first = driver.step()
    assert first.short == {"dead": 8} and counts(first.trained) == {"live": 8}
    assert counts(first.rejected)["dead"] >= 40 and first.metrics["source/dead/starved"] == 1

    driver.steps(5)
    start = driver.now
    for _ in range(20):
        assert driver.step().short == {"dead": 8}
        assert counts(driver.started)["dead"] <= 2
    assert driver.now - start <= 20 + 4 * seconds

    driver.accept = lambda ticket: True
    later = driver.steps(15)[-5:]
    assert all(counts(taken.trained) == {"live": 8, "dead": 8} and not taken.expired for taken in later)


def test_a_source_that_yields_too_little_is_given_up_for_the_step():
    taken = Driver(make(source("a"), groups=20), lambda ticket: ticket.number % 60 == 0).step()
    assert len(taken.rejected) == 4 * 20 / 0.1
    assert taken.short == {"a": 6}


def test_the_only_source_gets_a_full_try_in_every_step():
    steps = Driver(make(source("a")), lambda ticket: False).steps(3)
    assert [(taken.short, len(taken.rejected)) for taken in steps] == [({"a": 8}, 40)] * 3


@pytest.mark.parametrize("staleness", [0, 4])
def test_the_stop_policy_names_the_source(staleness):
    mixer = make(source("live"), source("dead", staleness=staleness), starved="stop")
    with pytest.raises(UserError, match="source 'dead' gave 0 of its 4 groups"):
        Driver(mixer, lambda ticket: ticket.source == "live").step()


def test_replay_fills_the_first_batch_with_groups_that_are_fresh_enough():
    mixer = make(source("a", staleness=2), groups=2, version=10)
    assert [mixer.adopt(*group, True) for group in [("a", 7), ("a", 11), ("gone", 10)]] == [None] * 3
    rejected, *accepted = (mixer.adopt("a", *group) for group in [(9, False), (10, True), (8, True)])
    assert mixer.adopt("a", 10, True) is None
    taken = mixer.take(0)
    assert (taken.trained, taken.rejected) == (accepted, [rejected])


def test_a_resumed_mixer_goes_on_with_the_same_quotas():
    sources = source("a", 68, 0), source("b", 29, 0), source("c", 3, 0)
    driver = Driver(make(*sources))
    driver.steps(3)
    resumed = make(*sources, version=3)
    resumed.restore(json.loads(json.dumps(driver.mixer.state())))
    assert [counts(x.trained) for x in Driver(resumed).steps(9)] == [
        counts(x.trained) for x in driver.steps(9)
    ]


def test_a_fork_may_change_the_sources():
    driver = Driver(make(source("a", 5), source("b", 1), source("c", 1)), a=30)
    driver.steps(4)
    fork = make(source("a", 1), source("b", 1, staleness=0), source("new", 2))
    fork.restore(driver.mixer.state())

    assert fork.state()["estimates"]["a"] == driver.mixer.state()["estimates"]["a"]
    assert counts(Driver(fork).step().trained) == {"a": 2, "b": 2, "new": 4}
    with pytest.raises(UserError, match="has format_version 99"):
        fork.restore({"format_version": 99})


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("oversampling", 9),
        ("min_oversampling", -1),
        ("max_oversampling", 0),
        ("max_oversampling", float("inf")),
        ("alpha", float("nan")),
        ("min_acceptance", 0),
        ("kv_margin", 0.5),
        ("concurrency", 0),
        ("starved", "wait"),
    ],
)
def test_a_bad_key_is_named(field, value):
    with pytest.raises(UserError, match=f"^{field} must be"):
        MixerConfig(**{field: value})


def test_bad_sources_are_refused():
    for shares in ([], [0], [2, -1], [float("nan")]):
        with pytest.raises(UserError, match="shares must be"):
            make(*(source(str(i), share) for i, share in enumerate(shares)))
    with pytest.raises(UserError, match="two sources are named 'a'"):
        make(source("a"), source("a"))
