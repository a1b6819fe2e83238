"""Newton–Schulz for CPUs: all of its steps at once, applied to the Gram matrix's eigenvalues.

A step multiplies X by a polynomial in A = XXᵀ, so all steps together multiply it by one function of A.
This is NumPy because XLA has no symmetric product, and JAX's batched `eigh` blocks a thread of XLA's pool
while it waits for the others, which leaves one of two cores idle.
"""

import functools
import math
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from threadpoolctl import ThreadpoolController

_SHORTEST_SIDE = 192  # Below it, the products are so cheap that little is gained.
_COST_IN_STEPS = 4  # A decomposition takes a core about as long as this many steps of products.
_SIDE_PER_THREAD = 512  # With less to do, BLAS's threads mostly wait for each other.
_MOST_GAIN = 1e6  # Beyond it, many steps would blow up the eigenvalues' rounding errors. Ten reach 2e4.
_ONE_CALL_AT_A_TIME = threading.Lock()  # Each call uses every core, and BLAS's thread count is global.


def beats_products(shape: tuple[int, ...], steps: int) -> bool:
    """Products use every core, while a few small decompositions leave most of a large CPU idle."""
    if min(shape[-2:]) < _SHORTEST_SIDE or 0 in shape:
        return False
    return steps * math.prod(_workers_and_their_threads(shape)) >= _COST_IN_STEPS * _cores()


def through_eigenvalues(stack: np.ndarray, table: np.ndarray, norm_floor: float) -> np.ndarray:
    """What the steps (a, b, c) in `table` make of each normalised matrix, computed in float64."""
    flat = stack.reshape(-1, *stack.shape[-2:])
    results = np.empty_like(flat)

    def fill(index: int) -> None:
        results[index] = _one_matrix(flat[index].astype(np.float64), table, norm_floor)

    workers, threads = _workers_and_their_threads(stack.shape)
    with _ONE_CALL_AT_A_TIME, _blas().limit(limits=threads), ThreadPoolExecutor(workers) as pool:
        list(pool.map(fill, range(len(flat))))
    return results.reshape(stack.shape)


def _workers_and_their_threads(shape: tuple[int, ...]) -> tuple[int, int]:
    """Cores take different matrices where they can, since they share one decomposition poorly."""
    workers = min(_cores(), math.prod(shape[:-2]))
    return workers, max(1, min(_cores() // workers, min(shape[-2:]) // _SIDE_PER_THREAD))


@functools.cache
def _blas() -> ThreadpoolController:
    return ThreadpoolController().select(user_api="blas")


@functools.cache
def _cores() -> int:
    return max((library["num_threads"] for library in _blas().info()), default=1)


def _one_matrix(x: np.ndarray, table: np.ndarray, norm_floor: float) -> np.ndarray:
    if not np.isfinite(x).all():
        return np.full_like(x, np.nan)
    tall = x.shape[0] > x.shape[1]
    gram = x.T @ x if tall else x @ x.T
    norm = max(np.sqrt(np.trace(gram)), norm_floor)
    squares, vectors = np.linalg.eigh(gram)
    gains = np.full_like(squares, 1 / norm)  # By how much each singular value has been multiplied.
    for a, b, c in table:
        current = squares * gains**2
        gains = np.minimum(gains * (a + b * current + c * current**2), _MOST_GAIN / norm)
    # V·diag(gains)·Vᵀ as one matrix times its own transpose, for which NumPy does half the work.
    least = gains.min()
    vectors *= np.sqrt(gains - least)
    multiplier = vectors @ vectors.T
    multiplier[np.diag_indices_from(multiplier)] += least
    return x @ multiplier if tall else multiplier @ x
