"""Checks a pool's config, and opens the back end that it names."""

import contextlib
from collections.abc import Iterator, Mapping

from mimo_jax.errors import UserError
from mimo_jax.plugins import require_extra
from mimo_jax.rollout.config import SourceConfig
from mimo_jax.rollout.host import Model
from mimo_jax.rollout.pools.base import EmbeddedPool, Pool
from mimo_jax.rollout.pools.config import PoolConfig
from mimo_jax.rollout.pools.on_ray.cluster import connected
from mimo_jax.rollout.sources import Source
from mimo_jax.serving.driver import Driver


def check_pool(config: PoolConfig, sources: Mapping[str, SourceConfig]) -> None:
    if config.backend == "embedded":
        return
    config.sizes(source.pool for source in sources.values())
    if any(source.judge.name == "local" for source in sources.values()):
        raise UserError(
            "a local judge needs devices, which Ray's actors do not have;"
            " run `mimo-jax serve` on its model, and set judge.name to endpoint"
        )
    require_extra("pool.backend=ray", "ray", "ray")


@contextlib.contextmanager
def open_pool(
    config: PoolConfig, sources: Mapping[str, Source], model: Model, driver: Driver, slots: int
) -> Iterator[Pool]:
    """`slots` is how many sequences the driver's engine decodes at once."""
    if config.backend == "embedded":
        yield EmbeddedPool(sources, model, driver, driver.lend)
        return
    with connected(config.address):
        from mimo_jax.rollout.pools.on_ray.pool import RayPool  # It needs an extra.

        yield RayPool(config, {name: source.config for name, source in sources.items()}, model, driver, slots)
