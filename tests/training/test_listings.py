"""The cache of programs that are compiled for devices which are not attached."""

import types
import uuid
from unittest import mock

import jax
import numpy as np
import pytest

from mimo_jax.training.planning.listings import compile_to_read


def absent_devices():
    """Of a new version, so that nothing is cached for them yet."""
    client = types.SimpleNamespace(platform_version=uuid.uuid4().hex, runtime_type="pjrt_ifrt")
    return [types.SimpleNamespace(client=client, platform="tpu", device_kind="TPU v5p")]


def lowered():
    return jax.jit(jax.numpy.cumsum).lower(np.zeros(100, np.float32))


def test_a_listing_is_the_compilers_and_is_compiled_once():
    devices, program, expected = absent_devices(), lowered(), lowered().compile()
    with mock.patch.object(jax.stages.Lowered, "compile", wraps=program.compile) as compiled:
        first, second = (compile_to_read(program, devices) for _ in range(2))
    assert first == second and compiled.call_count == 1
    assert first.text == expected.as_text() and first.memory["argument_size_in_bytes"] == 400


def test_a_refusal_for_lack_of_memory_is_kept_and_other_errors_are_raised():
    errors = [jax.errors.JaxRuntimeError(words) for words in ("INTERNAL: a bug", "RESOURCE_EXHAUSTED: 9G")]
    devices, program = absent_devices(), lowered()
    with mock.patch.object(jax.stages.Lowered, "compile", side_effect=errors):
        with pytest.raises(jax.errors.JaxRuntimeError, match="a bug"):
            compile_to_read(program, devices)
        assert [compile_to_read(program, devices).refusal for _ in range(2)] == ["RESOURCE_EXHAUSTED: 9G"] * 2
