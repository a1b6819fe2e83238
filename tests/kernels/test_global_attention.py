"""Span attention and splash attention, in the interpreter, against the twin that they share."""

import functools
import itertools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.pallas import tpu as pltpu
from jax.sharding import PartitionSpec

from pallas_kernels import _flash, splash
from pallas_kernels.span_attention import _Spans, span_attention, span_attention_reference

kernel = functools.partial(span_attention, block=8, interpret=True)


def arrays_of(length, keys, *, heads=(4, 2), widths=(24, 16), sinks=True, dtype="float32", rows=2):
    rng = np.random.default_rng(length)
    shapes = {"q": (length, heads[0], widths[0]), "k": (keys, heads[1], widths[0])}
    shapes["v"] = (keys, heads[1], widths[1])
    arrays = {
        name: rng.normal(size=(rows, *shape)).astype(jnp.dtype(dtype)) for name, shape in shapes.items()
    }
    return arrays | ({"sinks": rng.normal(size=heads[0]).astype(np.float32)} if sinks else {})


def packed(rng, length, contexts=4):
    """Two rows of contexts, then padding."""
    index = np.broadcast_to(np.arange(length), (2, length))
    first = np.maximum.accumulate(np.where(rng.random((2, length)) < contexts / length, index, 0), axis=1)
    return {
        "first": first,
        "last": np.where(index < length - rng.integers(length // 2, size=(2, 1)), index, -1),
    }


def two_runs(rng, length, keys):
    """A context-parallel shard's queries: two runs of a packed row, in either order."""
    runs = rng.permutation(np.arange(keys).reshape(-1, length // 2))[:2].ravel()
    return {name: x[:, runs] for name, x in packed(rng, keys).items()}


def tries(rng, length):
    """Rows whose contexts share prefixes, depth first: a token reaches to the end of its subtree."""

    def reach(start, end):
        if start == end:
            return []
        stop = rng.integers(start, end) + 1
        own = rng.integers(start, min(stop, start + 10)) + 1
        return [stop] * (own - start) + reach(own, stop) + reach(stop, end)

    index = np.broadcast_to(np.arange(length), (2, length))
    return {"first": 0 * index, "last": index, "key_reach": np.int32([reach(0, length) for _ in range(2)])}


def anything(rng, length, keys):
    """Bounds that are out of order, out of range and often empty."""
    first, last = rng.integers(-keys // 2, 2 * keys, size=(2, 2, length))
    return {"first": first, "last": last, "key_reach": rng.integers(-1, 3 * keys, size=(2, keys))}


def output_and_gradients(attention):
    @jax.jit
    def run(arrays, bounds):
        out, pullback = jax.vjp(lambda arrays: attention(**arrays, **bounds), arrays)
        cotangent = np.random.default_rng(0).normal(size=out.shape).astype(out.dtype)
        return {"out": out, **pullback(cotangent)[0]}

    return run


def assert_close(actual, expected, tolerance=2e-5):
    for name in expected:
        assert actual[name].dtype == expected[name].dtype
        a, b = np.float32(actual[name]), np.float32(expected[name])
        np.testing.assert_allclose(a, b, atol=tolerance, rtol=tolerance, equal_nan=False, err_msg=name)


twin, interpreted = output_and_gradients(span_attention_reference), output_and_gradients(kernel)

CASES = {
    "packed rows": (arrays_of(37, 37, sinks=False), functools.partial(packed, length=37)),
    "two runs": (arrays_of(16, 64, heads=(18, 2)), functools.partial(two_runs, length=16, keys=64)),
    "tries": (arrays_of(43, 43), functools.partial(tries, length=43)),
    "any bounds": (arrays_of(43, 43), functools.partial(anything, length=43, keys=43)),
}


@pytest.mark.parametrize("case", CASES)
def test_kernel_matches_twin(case):
    arrays, draw = CASES[case]
    for seed in range(8):
        bounds = draw(np.random.default_rng(seed))
        assert_close(interpreted(arrays, bounds), twin(arrays, bounds))


def test_twin_matches_a_loop():
    arrays, bounds = CASES["any bounds"][0], anything(np.random.default_rng(0), 43, 43)
    q, k, v, sinks = (np.float64(arrays[name]) for name in ("q", "k", "v", "sinks"))
    expected = np.zeros((*q.shape[:3], v.shape[3]))
    for b, i, h in np.ndindex(q.shape[:3]):
        first, last = bounds["first"][b, i], bounds["last"][b, i]
        seen = [j for j in range(43) if first <= j <= last < bounds["key_reach"][b, j]]
        weights = np.exp(k[b, seen, h // 2] @ q[b, i, h] / math.sqrt(q.shape[3]))
        expected[b, i, h] = weights @ v[b, seen, h // 2] / (math.exp(sinks[h]) + weights.sum())
    np.testing.assert_allclose(twin(arrays, bounds)["out"], expected, atol=1e-5)


@pytest.mark.parametrize("run", [interpreted, twin], ids=["kernel", "twin"])
def test_rows_of_padding_give_zeros_and_zero_gradients(run):
    nothing = {"first": np.ones((2, 37), int), "last": np.zeros((2, 37), int)}
    assert not any(np.any(x) for x in run(CASES["packed rows"][0], nothing).values())


def test_kernel_matches_twin_at_flash_widths_in_bfloat16():
    arrays = arrays_of(40, 200, heads=(1, 1), widths=(192, 128), dtype="bfloat16")
    bounds = two_runs(np.random.default_rng(0), 40, 200)
    attention = output_and_gradients(functools.partial(span_attention, interpret=True))
    assert_close(attention(arrays, bounds), twin(arrays, bounds), 3e-2)


def test_kernel_stays_in_bounds_and_initialises_its_memory():
    """This interpreter models a TPU: memory starts as NaN, and parallel grid axes run in random order."""
    arrays = arrays_of(130, 380, heads=(1, 1), rows=1)
    last = np.int32([[100] * 128 + [-1, 379]])
    bounds = {"first": last - 50, "last": last, "key_reach": np.full((1, 380), 400)}
    with pltpu.force_tpu_interpret_mode(pltpu.InterpretParams(random_seed=0)):
        actual = output_and_gradients(functools.partial(span_attention, block=128))(arrays, bounds)
    assert_close(actual, twin(arrays, bounds))


def test_blocks_that_no_query_sees_are_not_multiplied():
    """They hold NaN, which a weight of zero would not cancel."""
    arrays, last = CASES["two runs"][0], np.int32([[*range(48, 56), *range(8, 16)]] * 2)
    bounds = {"first": np.where(last < 16, 3, 42), "last": last}
    unseen = np.isin(np.arange(64) // 8, [2, 3, 4, 7])[:, None, None]
    poisoned = arrays | {name: np.where(unseen, np.nan, arrays[name]) for name in "kv"}
    assert_close(interpreted(poisoned, bounds), twin(arrays, bounds))


@pytest.mark.parametrize(
    "draw", [functools.partial(two_runs, length=32, keys=128), functools.partial(tries, length=128)]
)
def test_the_grids_work_on_the_tiles_that_are_seen_and_rest_between_them(draw):
    @jax.jit
    def walks(first, last, key_reach=None):
        spans = _Spans.of(first, last, key_reach, keys=128, blocks=(8, 8))
        row, n, step = (x.ravel() for x in jnp.indices((2, 16, 16)))
        by_query = _flash._by_query(1, spans, row, 0 * n, n % spans.counts[0], step)
        return by_query, _flash._by_key(1, spans, row, 0 * n, n, 0 * n, step)

    for seed in range(8):
        bounds = draw(np.random.default_rng(seed))
        first, last, key = bounds["first"][..., None], bounds["last"][..., None], np.arange(128)
        visible = (
            (first <= key) & (key <= last) & (last < bounds.get("key_reach", np.array([[999]]))[:, None])
        )
        seen = set(map(tuple, np.argwhere(visible.reshape(2, -1, 8, 16, 8).any(axis=(2, 4))).tolist()))
        for tiles in jax.device_get(walks(**bounds)):
            steps = list(zip(tiles.row.tolist(), tiles.i.tolist(), tiles.j.tolist(), tiles.live, strict=True))
            assert {step[:3] for step in steps if step[3]} == seen
            # An idle step holds a tile that is seen or the row's first, and the same one as its neighbours.
            assert all((row, i, j) in seen or j == 0 for row, i, j, _ in steps)
            for start in range(0, len(steps), 16):
                idle = itertools.filterfalse(lambda step: step[3], steps[start : start + 16])
                assert len(set(idle)) <= 1


def test_kernel_works_on_shards_under_scan_and_remat():
    mesh, whole = jax.sharding.Mesh(jax.devices()[:2], ("context",)), PartitionSpec()
    split = PartitionSpec(None, "context")

    def sharded(q, k, v, first, last, sinks):
        @jax.checkpoint
        @functools.partial(
            jax.shard_map, mesh=mesh, in_specs=(split, whole), out_specs=split, check_vma=False
        )
        def layer(local, sinks):
            q, k, v, first, last = local
            k, v = (jax.lax.all_gather(x, "context", axis=1, tiled=True) for x in (k, v))
            return kernel(q, k, v, first=first, last=last, sinks=sinks)

        return jax.lax.map(lambda sinks: layer((q, k, v, first, last), sinks), sinks[None])[0]

    arrays, bounds = arrays_of(24, 24, heads=(2, 1)), packed(np.random.default_rng(0), 24)
    assert_close(output_and_gradients(sharded)(arrays, bounds), twin(arrays, bounds))


@pytest.mark.parametrize(
    ("arrays", "tolerance"),
    [
        (arrays_of(600, 600, heads=(2, 1), sinks=False), 2e-5),
        (arrays_of(12, 12), 2e-5),
        (arrays_of(130, 130, heads=(2, 1), widths=(192, 128), dtype="bfloat16"), 5e-2),
    ],
    ids=["two blocks", "nano", "flash widths"],
)
def test_splash_matches_twin(arrays, tolerance):
    layer = jax.checkpoint(functools.partial(splash.splash_attention, interpret=True))
    attention = output_and_gradients(lambda **arrays: jax.lax.map(lambda _: layer(**arrays), jnp.zeros(1))[0])
    for seed in range(2):
        first = packed(np.random.default_rng(seed), arrays["q"].shape[1])["first"]
        bounds = {"first": first, "last": np.indices(first.shape)[1]}
        assert_close(attention(arrays, {"segment_ids": first}), twin(arrays, bounds), tolerance)


def test_splash_refuses_a_row_past_its_limit():
    x = jax.ShapeDtypeStruct((1, splash.MAX_LENGTH + 1, 1, 8), jnp.float32)
    with pytest.raises(ValueError, match="use span_attention"):
        jax.eval_shape(splash.splash_attention, x, x, x, segment_ids=np.zeros(x.shape[:2], int))


@pytest.mark.parametrize("attention", [kernel, span_attention_reference], ids=["kernel", "twin"])
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"first": np.zeros((2, 20), int)}, "first must have shape"),
        ({"last": np.zeros(9, int)}, "last must have shape"),
        ({"key_reach": np.zeros((2, 9), int)}, "key_reach must have shape"),
        ({"v": np.zeros((2, 9, 2, 16), np.float32)}, "v must have shape"),
        ({"k": np.zeros((2, 20, 2, 8), np.float32)}, "k must have shape"),
    ],
)
def test_bad_arguments_are_refused(attention, change, message):
    with pytest.raises(ValueError, match=message):
        attention(**arrays_of(9, 20) | anything(np.random.default_rng(0), 9, 20) | change)
