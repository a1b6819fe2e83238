"""Running out of memory is one line that says what to lower."""

import dataclasses
import resource

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import runs
from support.runs import project  # noqa: F401
from support.servers import random_model  # noqa: F401

from mimo_jax import device_memory
from mimo_jax.cli import main
from mimo_jax.loaded import stored
from mimo_jax.mesh import make_mesh

BEYOND_ANY_ADDRESS = 1 << 58  # Asking for so many bytes fails at once, and takes no memory.


def on_the_device():
    jax.jit(lambda x: jnp.full(BEYOND_ANY_ADDRESS, x))(np.uint8(1)).block_until_ready()


def on_the_host():
    np.empty(BEYOND_ANY_ADDRESS, np.uint8)


def raising(error):
    def fail():
        raise error

    return fail


def wrapped():
    try:
        on_the_host()
    except MemoryError as error:
        raise RuntimeError("a worker failed") from error


FAILURES = {
    "XLA": on_the_device,
    "NumPy": on_the_host,
    "wrapped": wrapped,
    "GPU": raising(ValueError("RESOURCE_EXHAUSTED: Out of memory while trying to allocate 9.00GiB.\nMore.")),
    "TPU": raising(
        jax.errors.JaxRuntimeError(
            "RESOURCE_EXHAUSTED: Error allocating device buffer: Attempting to allocate"
        )
    ),
}


@pytest.mark.parametrize("failure", FAILURES)
@pytest.mark.parametrize(
    ("command", "remedy"),
    [
        ("train --config=x", "micro_batch.tokens"),
        ("sample --model=x", "--max_new_tokens"),
        ("score --model=x --input=x", "--input"),
        ("eval --model=x --data=x", "--max_new_tokens"),
        ("serve --model=x", "--cache_tokens"),
    ],
)
def test_a_failed_allocation_is_one_line(command, remedy, failure, monkeypatch):
    name = command.split()[0]
    failing = dataclasses.replace(main._COMMANDS[name], run=lambda _: FAILURES[failure]())
    monkeypatch.setitem(main._COMMANDS, name, failing)
    error = runs.run(*command.split()).error
    assert "out of memory" in error and remedy in error


def test_a_full_disk_is_not_called_memory():
    with pytest.raises(ValueError, match="No space left"), device_memory.naming_remedies("train"):
        raise ValueError("RESOURCE_EXHAUSTED: Failed writing [OS error 28: No space left on device]")


def test_a_limit_on_the_process_counts(monkeypatch):
    limits = {resource.RLIMIT_AS: resource.RLIM_INFINITY, resource.RLIMIT_DATA: 1 << 20}
    monkeypatch.setattr(resource, "getrlimit", lambda kind: (limits[kind], resource.RLIM_INFINITY))
    assert device_memory.device_capacity(make_mesh()) == 1 << 20


def test_an_engine_that_cannot_fit_is_refused_before_it_loads(random_model, monkeypatch):  # noqa: F811
    monkeypatch.setattr(stored, "device_capacity", lambda mesh: 1 << 20)
    result = runs.run("sample", f"--model={random_model}", "--prompt=a", "--n=32", "--max_new_tokens=500")
    assert "do not fit" in result.error and "lower --max_new_tokens" in result.error and not result.compiled
