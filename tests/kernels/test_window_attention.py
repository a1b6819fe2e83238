import functools
import itertools
import math

import jax
import jax.extend
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.pallas import tpu as pltpu
from jax.sharding import PartitionSpec

from pallas_kernels.window_attention import window_attention, window_attention_reference

kernel = functools.partial(window_attention, block=8, interpret=True)
both = pytest.mark.parametrize("attention", [kernel, window_attention_reference], ids=["kernel", "twin"])


def problem(length, *, heads=(4, 2), widths=(24, 16), prefix=None, sinks=True, packed=True, dtype="float32"):
    """Two rows of random inputs: the differentiable arrays, and the segment ids of prefix and queries."""
    rng = np.random.default_rng(length)

    def normal(length, heads, width):
        return rng.normal(size=(2, length, heads, width)).astype(jnp.dtype(dtype))

    arrays = {"q": normal(length, heads[0], widths[0])}
    arrays |= {"k": normal(length, heads[1], widths[0]), "v": normal(length, heads[1], widths[1])}
    if prefix is not None:
        arrays["prefix_k"], arrays["prefix_v"] = (normal(prefix, heads[1], width) for width in widths)
    if sinks:
        arrays["sinks"] = rng.normal(size=heads[0]).astype(np.float32)
    # Ids recur, and include those that padding might be given. Row 0 stays in segment 0 for a while.
    starts = rng.random((2, (prefix or 0) + length)) < 0.12 * packed
    starts[0, : (prefix or 0) + length // 2] = False
    return arrays, np.array([0, -1, 2**31 - 1], np.int32)[starts.cumsum(axis=1) % 3]


def call(attention, window, arrays, ids):
    split = ids.shape[1] - arrays["q"].shape[1]
    prefix = (arrays["prefix_k"], arrays["prefix_v"], ids[:, :split]) if "prefix_k" in arrays else None
    q, k, v = (arrays[name] for name in "qkv")
    return attention(
        q, k, v, window=window, segment_ids=ids[:, split:], sinks=arrays.get("sinks"), prefix=prefix
    )


def output_and_gradients(attention, window, arrays, ids):
    out, pullback = jax.vjp(lambda arrays: call(attention, window, arrays, ids), arrays)
    return {"out": out, **pullback(np.random.default_rng(0).normal(size=out.shape).astype(out.dtype))[0]}


run = jax.jit(output_and_gradients, static_argnums=(0, 1))


def assert_matches_twin(attention, window, arrays, ids, tolerance=1e-5):
    actual, expected = (run(f, window, arrays, ids) for f in (attention, window_attention_reference))
    for name in expected:
        assert actual[name].dtype == expected[name].dtype
        a, b = np.float32(actual[name]), np.float32(expected[name])
        np.testing.assert_allclose(a, b, atol=tolerance, rtol=tolerance, equal_nan=False, err_msg=name)


CASES = {
    "window under a block, short prefix": (5, problem(21, prefix=2)),
    "window of several blocks, long prefix": (20, problem(35, prefix=29, heads=(2, 2))),
    "masked blocks, no sinks, empty prefix": (16, problem(40, heads=(1, 1), prefix=0, sinks=False)),
    "own key only, no prefix": (1, problem(9, heads=(1, 1))),
    "one query, window past the start": (1000, problem(1, heads=(1, 1), prefix=19)),
    "a group split over grid steps": (6, problem(11, heads=(18, 2), widths=(8, 8))),
}


@pytest.mark.parametrize("case", CASES)
def test_kernel_matches_twin(case):
    window, (arrays, ids) = CASES[case]
    assert_matches_twin(kernel, window, arrays, ids)


def test_kernel_matches_twin_at_flash_widths_in_bfloat16():
    arrays, ids = problem(200, heads=(2, 1), widths=(192, 128), prefix=130, dtype="bfloat16")
    assert_matches_twin(functools.partial(window_attention, interpret=True), 129, arrays, ids, 3e-2)


def test_kernel_stays_in_bounds_and_initialises_its_memory():
    """This interpreter models a TPU: memory starts as NaN, and parallel grid axes run in random order."""
    attention = functools.partial(window_attention, block=128)
    with pltpu.force_tpu_interpret_mode(pltpu.InterpretParams(random_seed=0)):
        assert_matches_twin(attention, 131, *problem(140, heads=(1, 1), prefix=1, packed=False))


def test_large_logits_and_sinks_do_not_overflow():
    window, (arrays, ids) = CASES["window of several blocks, long prefix"]
    large = {"q": 40 * arrays["q"], "sinks": np.float32([200, -200])}
    assert_matches_twin(kernel, window, arrays | large, ids, 1e-3)


@pytest.mark.parametrize("case", CASES)
def test_twin_matches_a_loop(case):
    window, (arrays, ids) = CASES[case]
    q = np.float64(arrays["q"])
    k, v = (np.concatenate([arrays.get(f"prefix_{x}", arrays[x][:, :0]), arrays[x]], axis=1) for x in "kv")
    expected = np.zeros((*q.shape[:3], v.shape[3]))
    for b, t, h in np.ndindex(q.shape[:3]):
        i, kv_head = t + k.shape[1] - q.shape[1], h // (q.shape[2] // k.shape[2])
        seen = [j for j in range(i + 1)[-window:] if ids[b, j] == ids[b, i]]
        weights = np.exp(k[b, seen, kv_head] @ q[b, t, h] / math.sqrt(q.shape[3]))
        sink = math.exp(arrays["sinks"][h]) if "sinks" in arrays else 0
        expected[b, t, h] = weights @ v[b, seen, kv_head] / (sink + weights.sum())
    np.testing.assert_allclose(
        run(window_attention_reference, window, arrays, ids)["out"], expected, atol=1e-5
    )


def test_twin_matches_jax_attention():
    arrays, _ = problem(21, widths=(16, 16), sinks=False)
    expected = jax.jit(lambda q, k, v: jax.nn.dot_product_attention(q, k, v, local_window_size=(4, 0)))
    actual = jax.jit(functools.partial(window_attention_reference, window=5))
    np.testing.assert_allclose(actual(**arrays), expected(**arrays), atol=1e-5)


@both
def test_window_of_four_shows_query_five_the_keys_two_to_five(attention):
    zeros, one_hot = np.zeros((1, 10, 1, 4), np.float32), np.eye(10, dtype=np.float32)[None, :, None]
    probs = np.asarray(jax.jit(functools.partial(attention, window=4))(zeros, zeros, one_hot))[0, :, 0]
    np.testing.assert_allclose(probs[5], [0, 0, 0.25, 0.25, 0.25, 0.25, 0, 0, 0, 0])
    np.testing.assert_allclose(probs[9], [0, 0, 0, 0, 0, 0, 0.25, 0.25, 0.25, 0.25])  # Across two blocks.


@both
def test_sink_is_an_extra_slot_not_a_bias_on_the_first_key(attention):
    zeros, v = np.zeros((1, 2, 1, 1), np.float32), np.float32([1, 0]).reshape(1, 2, 1, 1)
    out = jax.jit(functools.partial(attention, window=4))(zeros, zeros, v, sinks=np.log(np.float32([2])))
    np.testing.assert_allclose(np.ravel(out), [1 / 3, 1 / 4], rtol=1e-6)


@both
def test_a_left_padded_row_equals_its_solo_run(attention):
    arrays, _ = problem(9, heads=(1, 1), sinks=False)
    attention = jax.jit(functools.partial(attention, window=4))
    solo = attention(**{name: x[:1, 7:] for name, x in arrays.items()})
    for pad_id in (0, -1):
        out = np.asarray(attention(**arrays, segment_ids=np.int32([[pad_id] * 7 + [1] * 2, [1] * 9])))
        assert np.isfinite(out).all()
        np.testing.assert_allclose(out[:1, 7:], solo, atol=1e-6)


def test_kernel_works_under_shard_map_scan_and_remat():
    mesh, rows = jax.sharding.Mesh(jax.devices()[:2], ("batch",)), PartitionSpec("batch")

    def sharded(q, k, v, *, window, segment_ids, sinks, prefix):
        @jax.checkpoint
        @functools.partial(
            jax.shard_map, mesh=mesh, in_specs=(rows, PartitionSpec()), out_specs=rows, check_vma=False
        )
        def layer(local, sinks):
            q, k, v, ids, prefix = local
            return kernel(q, k, v, window=window, segment_ids=ids, sinks=sinks, prefix=prefix)

        _, outs = jax.lax.scan(
            lambda _, s: (None, layer((q, k, v, segment_ids, prefix), s)), None, sinks[None]
        )
        return outs[0]

    assert_matches_twin(sharded, 5, *problem(10, heads=(2, 1), prefix=3))


@pytest.mark.parametrize("shard", [3, 12], ids=["shorter than the window", "longer"])
def test_shards_with_a_halo_equal_the_whole_row(shard):
    """As under context parallelism: a halo spans several shards and segments, and passes gradients back."""
    window, (arrays, ids) = 11, problem(24, heads=(2, 1))
    ids = np.int32([[1] * 2 + [2] * 3 + [3] * 4 + [4] * 15, [5] * 13 + [6] + [7] * 10])

    def by_shards(q, k, v, *, window, segment_ids, sinks, prefix):
        before = [(0, 0), (window - 1, 0), (0, 0), (0, 0)]
        padded = [jnp.pad(x, before[: x.ndim]) for x in (k, v, segment_ids)]  # Id 0 is nobody's.

        def attend(start):
            own_q, own_k, own_v, own_ids = (
                jax.lax.dynamic_slice_in_dim(x, start, shard, 1) for x in (q, k, v, segment_ids)
            )
            halo = tuple(jax.lax.dynamic_slice_in_dim(x, start, window - 1, 1) for x in padded)
            return kernel(own_q, own_k, own_v, window=window, segment_ids=own_ids, sinks=sinks, prefix=halo)

        return jnp.concatenate(list(jax.lax.map(attend, jnp.arange(0, 24, shard))), axis=1)

    assert_matches_twin(by_shards, window, arrays, ids)


def kernel_calls(jaxpr):
    for equation in jaxpr.eqns:
        if equation.primitive.name == "pallas_call":
            yield equation.params["grid_mapping"]
        for inner in jax.extend.core.jaxprs_in_params(equation.params):
            yield from kernel_calls(inner)


@pytest.mark.parametrize(("window", "lags"), [(9, 2), (10, 3)])
def test_grids_are_linear_in_length_and_fetch_only_the_window(window, lags):
    for blocks in (4, 16):
        program = jax.make_jaxpr(functools.partial(output_and_gradients, kernel, window))
        forward, dq, dkv = kernel_calls(program(*problem(8 * blocks, heads=(4, 1))).jaxpr)
        # Two rows. The four query heads share each step, and so each fetch of their KV head.
        assert math.prod(forward.grid) == math.prod(dq.grid) == 2 * blocks * lags
        assert math.prod(dkv.grid) == 2 * (blocks + lags - 1) * lags

    for grid in (forward, dq, dkv):
        steps = np.int32(list(itertools.product(*map(range, grid.grid)))).T
        i, j = (
            jax.jit(jax.vmap(jax.extend.core.jaxpr_as_fun(mapping.index_map_jaxpr)))(*steps)[-1].tolist()
            for mapping in grid.block_mappings[2:4]
        )
        # The first lags − 1 blocks of keys are padding.
        band = {(i, i + lag) for i in range(blocks) for lag in range(lags) if i + lag >= lags - 1}
        assert set(zip(i, j, strict=True)) - {(0, 0)} == band


@both
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"window": 0}, "at least 1"),
        ({"q": np.zeros((2, 9, 3, 24), np.float32)}, "3 query heads do not divide among 2"),
        ({"q": np.zeros((2, 9, 4, 24), np.float16)}, "float32 or bfloat16"),
        ({"q": np.zeros((9, 4, 24), np.float32)}, r"\[B, T, H, D\]"),
        ({"k": np.zeros((2, 10, 2, 24), np.float32)}, "k must have shape"),
        ({"sinks": np.zeros(2)}, "sinks must have shape"),
        ({"segment_ids": np.zeros(9, int)}, "segment_ids must have shape"),
        ({"prefix": (np.zeros((2, 3, 2, 24)), np.zeros((2, 4, 2, 16)), np.zeros((2, 3), int))}, "prefix v"),
    ],
)
def test_bad_arguments_are_refused(attention, change, message):
    with pytest.raises(ValueError, match=message):
        attention(**{**problem(9)[0], "window": 4, **change})


def test_a_block_that_a_tpu_cannot_tile_is_refused():
    with pytest.raises(ValueError, match="multiple of 128"):
        window_attention(**problem(9)[0], window=4, block=64)
