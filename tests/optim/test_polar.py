import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import threadpoolctl
from jax.sharding import Mesh, PartitionSpec
from numpy.testing import assert_allclose

from mimo_jax.optim import newton_schulz, spectral
from mimo_jax.optim.polar import POLAR_EXPRESS

orthogonalize = jax.jit(newton_schulz, static_argnames=("steps", "dtype", "coefficients"))

SIMPLE = ((3.4445, -4.7750, 2.0315),)
QUINTIC = (
    (4.0848, -6.8946, 2.9270),
    (3.9505, -6.3029, 2.6377),
    (3.7418, -5.5913, 2.3037),
    (2.8769, -3.1427, 1.2046),
    (2.8366, -3.0525, 1.2012),
)


@pytest.mark.parametrize(
    ("options", "diagonal"),
    [
        ({}, [1, 1]),
        ({"coefficients": SIMPLE}, [1.076811, 0.738409]),
        ({"coefficients": QUINTIC * 2}, [1.022394, 0.990421]),
        ({"coefficients": (*SIMPLE * 8, (2, -1.5, 0.5))}, [1.000109, 1.000456]),
    ],
)
def test_worked_examples(options, diagonal):
    with jax.enable_x64():
        result = orthogonalize(np.diag([3.0, 4.0]), dtype="float64", **options)
    assert_allclose(result, np.diag(diagonal), atol=1e-6)


@pytest.mark.parametrize("shape", [(2, 3, 8, 20), (2, 3, 20, 8)])
@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-5), ("bfloat16", 5e-2)])
def test_each_matrix_of_a_stack_gets_its_polar_factor_at_any_scale(shape, dtype, tolerance):
    scales = np.array([[1e-12, 1e-8, 1e-4], [1, 1e4, 1e8]])[..., None, None]
    matrices = np.random.default_rng(0).normal(size=shape) * scales
    u, _, vt = np.linalg.svd(matrices, full_matrices=False)
    result = orthogonalize(matrices, dtype=dtype)
    assert result.dtype == jnp.float32
    assert_allclose(result, u @ vt, atol=tolerance)
    assert_allclose(np.linalg.svd(result, compute_uv=False), 1, atol=tolerance / 5)


def test_small_singular_values_reach_one_and_zero_stays_zero():
    assert_allclose(orthogonalize(np.diag([1, 1e-3, 0])), np.diag([1, 1, 0]), atol=1e-5)
    assert not orthogonalize(np.zeros((3, 3))).any()


def test_bfloat16_rounding_does_not_diverge():
    # Small matrices average out the least rounding. Without headroom, two of these overflow.
    matrices = np.random.default_rng(0).normal(size=(8000, 2, 2))
    assert np.abs(orthogonalize(matrices, dtype="bfloat16")).max() < 1.02


@pytest.mark.parametrize(("dtype", "marker"), [("float32", "HIGHEST"), ("bfloat16", "xbf16>) -> tensor")])
def test_products_ask_for_the_stated_precision(dtype, marker):
    program = orthogonalize.lower(np.ones((4, 8), np.float32), dtype=dtype).as_text()
    products = [line for line in program.splitlines() if "dot_general" in line]
    assert len(products) == 3
    assert all(marker in line and line.endswith("xf32>") for line in products)


LARGE = (192, 200)  # A CPU takes these through the eigenvalues.


@pytest.fixture(autouse=True)
def two_cores(monkeypatch):
    monkeypatch.setattr(spectral, "_cores", lambda: 2)


@threadpoolctl.threadpool_limits.wrap(1)  # On a busy machine, BLAS's threads spend their time waiting.
def like_gradients(seed):
    """Spectra from flat to steep and of low rank, with a few rows and columns far above the others."""
    rng = np.random.default_rng(seed)
    (rows, columns), rank = LARGE, np.arange(1, LARGE[0] + 1)
    spectra = [rank**0, 1 / rank, rank**-2.0, np.geomspace(1, 1e-9, rows), rank == 1, rank <= 40]
    left, right = rng.normal(size=(2, len(spectra), rows, columns))
    outliers = rng.lognormal(size=(len(spectra), rows, 1)) * rng.lognormal(size=(len(spectra), 1, columns))
    return outliers * ((left[..., :rows] * np.array(spectra)[:, None]) @ right)


@threadpoolctl.threadpool_limits.wrap(1)
def on_singular_values(matrices, steps=10, coefficients=POLAR_EXPRESS):
    """The definition in float64, through the SVD."""
    u, s, vt = np.linalg.svd(matrices.astype(np.float64), full_matrices=False)
    s /= np.linalg.norm(s, axis=-1, keepdims=True)
    for step in range(steps):
        a, b, c = coefficients[min(step, len(coefficients) - 1)]
        s = a * s + b * s**3 + c * s**5
    return (u * s[..., None, :]) @ vt


@pytest.mark.cpu
@pytest.mark.parametrize("tall", [False, True])
@pytest.mark.parametrize("options", [{}, {"steps": 5}, {"coefficients": SIMPLE}])
def test_large_matrices_of_any_spectrum_and_scale_match_float64(options, tall):
    scales = np.random.default_rng(1).permutation([1e-14, 1e-8, 1e-4, 1, 1e8, 1e30])[:, None, None]
    matrices = (like_gradients(seed=tall) * scales).astype(np.float32).reshape(2, 3, *LARGE)
    matrices = matrices.mT if tall else matrices
    result = orthogonalize(matrices, **options)
    assert result.dtype == jnp.float32
    assert_allclose(result, on_singular_values(matrices, **options), rtol=0, atol=1e-6)


@pytest.mark.parametrize("steps", [25, 100])
def test_many_steps_leave_no_singular_value_of_a_low_rank_matrix_above_one(steps):
    result = orthogonalize(like_gradients(seed=0).astype(np.float32)[-3:], steps=steps)
    assert_allclose(np.linalg.norm(result, ord=2, axis=(1, 2)), 1, atol=1e-3)


def test_a_large_zero_matrix_stays_zero_and_a_bad_entry_spoils_its_own_matrix_alone():
    matrices = np.random.default_rng(0).normal(size=(2, 3, *LARGE)).astype(np.float32)
    matrices[0, 0], matrices[0, 1, 5, 7], matrices[0, 2, 5, 7] = 0, np.nan, np.inf
    threads = threadpoolctl.threadpool_info()
    result = np.asarray(orthogonalize(matrices))
    assert not result[0, 0].any() and np.isnan(result[0, 1:]).all()
    assert_allclose(result[1], on_singular_values(matrices[1]), atol=1e-5)
    assert threadpoolctl.threadpool_info() == threads


@pytest.mark.parametrize(
    ("platform", "shape", "options", "on_host"),
    [
        ("cpu", LARGE, {}, True),
        ("cpu", (128, 512), {}, False),  # Small models keep programs that the compilation cache can hold.
        ("cpu", LARGE, {"dtype": "bfloat16"}, False),
        ("cpu", (2, *LARGE), {"steps": 5}, True),
        ("cpu", (1, *LARGE), {"steps": 5}, False),  # One core would idle.
        ("cpu", (0, *LARGE), {}, False),
        ("tpu", LARGE, {}, False),
        ("cuda", LARGE, {}, False),
    ],
)
def test_only_a_cpu_leaves_the_matrix_products(platform, shape, options, on_host):
    traced = orthogonalize.trace(jax.ShapeDtypeStruct(shape, jnp.float32), **options)
    program = traced.lower(lowering_platforms=(platform,)).as_text()
    assert ("callback" in program, program.count("dot_general")) == (on_host, 0 if on_host else 3)


@pytest.mark.cpu
def test_large_matrices_work_under_shard_map_vmap_and_jvp():
    matrices = np.random.default_rng(0).normal(size=(8, *LARGE)).astype(np.float32)
    expected, mesh, spec = on_singular_values(matrices), Mesh(jax.devices()[:8], "a"), PartitionSpec("a")
    shared = jax.shard_map(jax.vmap(newton_schulz), mesh=mesh, in_specs=spec, out_specs=spec)
    assert_allclose(jax.jit(shared)(matrices), expected, atol=1e-6)

    x, change = matrices[:2].astype(np.float64)
    slope = (on_singular_values(x + 1e-5 * change) - on_singular_values(x - 1e-5 * change)) / 2e-5
    assert_allclose(jax.jvp(orthogonalize, (matrices[0],), (matrices[1],))[1], slope, atol=1e-3)


ON_A_MESH = """
import jax, numpy as np
from mimo_jax.optim import newton_schulz
from mimo_jax.training.whole_matrices import map_whole_matrices

layout = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), "a"), jax.P(None, "a"))
step = jax.jit(lambda x: map_whole_matrices(newton_schulz, 2 * x, layout, 1 << 19), donate_argnums=0)
x = jax.device_put(np.random.default_rng(0).normal(size=(8, 192, 1024)).astype(np.float32), layout)
assert "callback" in step.lower(x).as_text()
x = np.asarray(step(step(x)))
np.testing.assert_allclose(x @ x.mT, np.broadcast_to(np.eye(192), (8, 192, 192)), atol=1e-4)
"""


@pytest.mark.slow
def test_devices_that_hold_all_of_xlas_threads_do_not_wait_for_another():
    """In a process of its own, since the fault is a deadlock."""
    own = {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "4", "PJRT_NPROC": "1", "OMP_NUM_THREADS": "1"}
    subprocess.run([sys.executable, "-c", ON_A_MESH], env=os.environ | own, check=True, timeout=300)
