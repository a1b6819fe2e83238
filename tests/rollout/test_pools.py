"""What the back ends need that is not Ray."""

import asyncio

import pytest

import mimo_jax
from mimo_jax.agents.threads import Places
from mimo_jax.errors import UserError
from mimo_jax.rollout.pools.config import PoolConfig


@pytest.mark.parametrize(
    ("actors", "shares", "sizes"),
    [(3, {}, [1, 1, 1]), (8, {"a": 2}, [4, 2, 2]), (10, {"a": 100}, [8, 1, 1]), (7, {"c": 0.5}, [3, 3, 1])],
)
def test_pools_share_the_actors(actors, shares, sizes):
    assert PoolConfig("ray", actors=actors, shares=shares).sizes("abca") == dict(
        zip("abc", sizes, strict=True)
    )


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"pool.actors": "0"}, "pool.actors must be above 0"),
        ({"pool.shares.defualt": "2"}, "did you mean 'default'"),
        ({"pool.actors": "1", "sources.a.pool": "x", "sources.b.share": "1"}, "name 2 pools"),
        ({"pool.address": "ray://127.0.0.1:1"}, "pool.address must be auto or HOST:PORT"),
        ({"judge.name": "local", "judge.model": "m"}, "a local judge needs devices"),
    ],
)
def test_mistakes_are_refused_before_ray_starts(keys, message):
    with pytest.raises(UserError, match=message):
        mimo_jax.dry_run(mimo_jax.load_config("nano", {"pool.backend": "ray"} | keys))


def test_places_are_given_in_order_and_a_cancelled_wish_takes_none():
    async def main():
        places = Places(4)
        await places.take(3)
        wishes = [asyncio.ensure_future(places.take(count)) for count in (2, 9, 1)]

        async def granted():
            await asyncio.sleep(0.01)
            return [wish.done() and not wish.cancelled() for wish in wishes]

        assert await granted() == [False, False, False]
        wishes[0].cancel()
        places.give(3)
        assert await granted() == [False, True, False]
        places.give(6)
        assert await granted() == [False, True, True]

    asyncio.run(main())
