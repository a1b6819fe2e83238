"""The mixer under random sources, limits and events."""

import collections
import json
import random

import pytest

from mimo_jax.rollout.mixer import Mixer, MixerConfig, Outcome, Ranks, SourceTerms


def random_setting(rng):
    sources = [
        SourceTerms(
            f"s{i}",
            share=rng.choice([0.03, 0.5, 1, 7] + [0] * (i > 0)),
            staleness=rng.choice([0, 1, 2, 4]),
            group_size=rng.choice([2, 4, 16]),
            max_groups=rng.choice([None, None, 1, 5]),
            tokens=rng.choice([0, 10, 1000]),
        )
        for i in range(rng.randint(1, 5))
    ]
    low, mean, high = sorted(rng.choice([0, 0.5, 1.5, 6]) for _ in range(3))
    concurrency = rng.choice([None, 1, 20, 200])
    config = MixerConfig(mean, low, high, alpha=rng.choice([0, 0.5, 1]), concurrency=concurrency)
    ranks = Ranks(rng.randint(1, 3), rng.choice([1, 16, 1000]), rng.choice([100, 10**4, 10**8]))
    return sources, rng.choice([1, 3, 16]), rng.randint(1, 3), config, ranks


def play(seed, steps=12):
    """Checks each call's promises, and returns every Taken."""
    rng = random.Random(seed)
    sources, groups, _, config, _ = setting = random_setting(rng)
    terms = {source.name: source for source in sources}
    rates = {name: rng.choice([0, 0.02, 0.3, 0.9, 1]) for name in terms}
    mixer = Mixer(*setting, version=7)
    issued, flying, cancelled, verdicts, history = [], [], [], {}, []
    for _ in range(rng.choice([0, 10])):
        accepted = rng.random() < 0.7
        if ticket := mixer.adopt(rng.choice(list(terms)), rng.randint(1, 8), accepted):
            issued.append(ticket)
            verdicts[ticket] = accepted
    now, lag, opened = 0.0, 0, False
    for _ in range(50_000):
        started = mixer.dispatch(now, mixer.version - lag)
        issued += started
        flying += started
        assert all(lag <= terms[t.source].staleness and t.version == mixer.version - lag for t in started)
        for ticket in (ticket for ticket in started if terms[ticket.source].staleness):
            rollouts = sum(terms[other.source].group_size for other in flying)
            assert config.concurrency is None or rollouts <= config.concurrency or len(flying) == 1
            cap = terms[ticket.source].max_groups
            assert cap is None or sum(other.source == ticket.source for other in flying) <= cap
        assert flying or mixer.ready or lag or not opened, "stuck"

        now += rng.choice([0, rng.lognormvariate(0, 2)])
        event = rng.random()
        if event < 0.1:
            lag = 0
        elif event < 0.2 and not opened:
            mixer.open()
            opened = True
        elif event < 0.25 and cancelled:
            mixer.finish(cancelled.pop(), Outcome(True, 5, 0), now)
        elif event < 0.6 and opened and mixer.ready:
            version, taken = mixer.version, mixer.take(now)
            history.append(taken)
            assert len(taken.trained) + sum(taken.short.values()) == groups
            assert all(
                verdicts[t] and version - t.version <= terms[t.source].staleness for t in taken.trained
            )
            assert not any(verdicts[t] for t in taken.rejected)
            assert all(version - t.version == terms[t.source].staleness for t in taken.expired)
            assert all(rates[name] < 1 for name in taken.short)
            assert all(fate == sorted(fate) for fate in (taken.trained, taken.rejected, taken.expired))
            json.dumps([taken.metrics, mixer.state()], allow_nan=False)
            cancelled += [ticket for ticket in flying if ticket in taken.expired]
            flying = [ticket for ticket in flying if ticket not in taken.expired]
            lag, opened = rng.randint(0, 1), False
            if len(history) == steps:
                break
        elif flying:
            ticket = flying.pop(rng.choice([-1, rng.randrange(len(flying))]))
            verdicts[ticket] = rng.random() < rates[ticket.source]
            tokens, share = rng.choice([0, 50, 5000, float("nan")]), rng.choice([0, 0.5, 1, float("nan")])
            mixer.finish(ticket, Outcome(verdicts[ticket], tokens, share), now)

    assert len(history) == steps, "no progress"
    assert [ticket.number for ticket in issued] == list(range(len(issued)))
    settled = collections.Counter(t for x in history for t in (*x.trained, *x.rejected, *x.expired))
    assert set(settled.values()) == {1} and set(settled) <= set(issued)
    assert all(mixer.version - t.version <= terms[t.source].staleness for t in set(issued) - set(settled))
    return history


@pytest.mark.parametrize("seed", range(60))
def test_every_ticket_ends_once_and_in_time_and_nothing_hangs(seed):
    play(seed)


def test_the_same_events_give_the_same_steps():
    assert play(3) == play(3)
