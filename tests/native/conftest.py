import jax
import pytest

from mimo_jax import native


@pytest.fixture(autouse=True)
def kernels():
    if jax.default_backend() != "cpu" or not native.available():
        pytest.skip("the CPU kernels need a CPU and a C++ compiler")
