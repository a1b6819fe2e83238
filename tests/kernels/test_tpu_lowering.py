"""Every kernel lowers to Mosaic for every TPU, and its blocks fit. Nothing here compiles or needs libtpu."""

import ast
import functools
import importlib
import inspect
import math
import pathlib
import traceback
from unittest import mock

import jax
import jax.numpy as jnp
import pytest
from jax import ShapeDtypeStruct as Shape
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from support import kernel_cases, mosaic, tpu
from support.kernel_cases import FLASH, FLASH_SHARD, FOR_EVERY_CHIP
from support.mosaic import MIB

from pallas_kernels.span_attention import span_attention
from pallas_kernels.window_attention import window_attention


def device(chip):
    return tpu.stand_in_devices(tpu.CHIPS[chip])[0]


def checked_kernels(chip, function, *arguments):
    kernels = mosaic.kernels(tpu.lower_for(device(chip), function, *arguments))
    for kernel in kernels:
        mosaic.check_memory(kernel, chip)
    return kernels


def check(case, chip):
    kernels = checked_kernels(chip, case.function, *case.arguments)
    assert {kernel.name for kernel in kernels} == case.kernels
    return kernels


@kernel_cases.each_case_and_chip
def test_the_kernel_lowers_and_fits(case, chip):
    check(case, chip)


@pytest.mark.parametrize("kind", kernel_cases.ATTENTIONS)
def test_attention_ignores_a_default_precision_that_mosaic_refuses_for_bfloat16(kind):
    case = kernel_cases.attention(kind, **kernel_cases.NANO)
    with jax.default_matmul_precision("highest"):
        text = str(jax.make_jaxpr(case.function)(*case.arguments))
    assert "dot_general" in text and "HIGHEST" not in text


def test_the_window_kernels_work_grows_linearly_up_to_a_million_tokens():
    for length in (2**15, 2**20):
        kernels = check(kernel_cases.attention("window", **FLASH_SHARD | {"length": length}), "v5p")
        # Two chunks of eight heads; each block of 128 queries meets two blocks of keys.
        assert {kernel.name: math.prod(kernel.grid) for kernel in kernels} == {
            "window_attention_forward_kernel": 2 * (length // 128) * 2,
            "window_attention_dq_kernel": 2 * (length // 128) * 2,
            "window_attention_dkv_kernel": 2 * (length // 128 + 1) * 2,  # The halo is one more block.
        }


def test_span_attentions_tables_stay_small_for_a_million_keys():
    kernels = check(kernel_cases.attention("span", **FLASH | {"length": 2**15, "keys": 2**20}), "v5p")
    # Three integers for each block of 512 queries or keys.
    assert {kernel.smem for kernel in kernels} == {3 * 4 * (2**15 + 2**20) // 512}


# The checks can fail.


def copy(x, block, scratch=(), scoped=(), space=None, limit=None):
    def kernel(source, target, *_):
        def body(*buffers):
            for buffer in buffers:
                buffer[...] = jnp.zeros_like(buffer)
            target[...] = source[...]

        pl.run_scoped(body, *scoped)

    spec = pl.BlockSpec(block, lambda i: (i, 0), memory_space=space)
    return pl.pallas_call(
        kernel,
        out_shape=Shape(x.shape, x.dtype),
        grid=(len(x) // block[0],),
        in_specs=[spec],
        out_specs=spec,
        scratch_shapes=scratch,
        compiler_params=pltpu.CompilerParams(vmem_limit_bytes=limit),
        name="copy",
    )(x)


def checked_copy(chip, block, dtype="float32", **options):
    x = Shape((4 * block[0], block[1]), dtype)
    (kernel,) = checked_kernels(chip, functools.partial(copy, block=block, **options), x)
    return kernel


def test_memory_counts_blocks_twice_scratch_once_and_whole_tiles():
    scratch = [pltpu.VMEM((3, 17, 1), "bfloat16"), pltpu.SMEM((5,), "int32"), pltpu.SemaphoreType.DMA]
    scoped = [pltpu.VMEM((8, 128), "float32")]
    kernel = checked_copy("v5e", (16, 192), scratch=scratch, scoped=scoped, limit=MIB)
    blocks, padded_scratch = 16 * 256 * 4, 3 * 32 * 128 * 2
    assert kernel == mosaic.Kernel("copy", (4,), 2 * 2 * blocks + padded_scratch + 8 * 128 * 4, 5 * 4, MIB)


@pytest.mark.parametrize("chip", tpu.CHIPS)
def test_a_block_that_cannot_be_tiled_fails(chip):
    with pytest.raises(ValueError, match="divisible by 8 and 128"):
        checked_copy(chip, (12, 128))


@pytest.mark.parametrize(
    ("fits", "fails", "rows", "options", "message"),
    [
        # A block of 1,024 rows is 4 MiB, and a copy holds four.
        ("v6e", "v5e", 2048, {}, "scratch in VMEM of 32.0 MiB, and may have 16 on v5e"),
        ("tpu7x", "v5p", 1024, {"scratch": [pltpu.VMEM((1024, 1024), "float32")]}, "VMEM of 20.0 MiB"),
        ("v5e", "tpu7x", 8, {"limit": 100 * MIB}, "limit of 100.0 MiB, and may have 64 on tpu7x"),
        (None, "v6e", 1024, {"limit": 8 * MIB}, "VMEM of 16.0 MiB, and may have 8 on v6e"),
        (None, "v6e", 8, {"scratch": [pltpu.SMEM((2**19,), "int32")]}, "SMEM of 2.0 MiB, and may have 1"),
    ],
    ids=["blocks", "scratch", "a limit above the chip's", "blocks above the kernel's limit", "scalars"],
)
def test_an_oversized_kernel_fails(fits, fails, rows, options, message):
    if fits:
        checked_copy(fits, (rows, 1024), **options)
    with pytest.raises(AssertionError, match=message):
        checked_copy(fails, (rows, 1024), **options)


def test_an_oversized_block_in_one_of_our_kernels_fails():
    q, ids = Shape((1, 16_384, 1, 128), "bfloat16"), Shape((1, 16_384), "int32")

    def attend(q, ids):
        return span_attention(q, q, q, first=ids, last=ids, block=8192)

    with pytest.raises(AssertionError, match="span_attention_forward_kernel has blocks and scratch"):
        checked_kernels("v5p", attend, q, ids)


def test_a_kernel_outside_shard_map_fails_on_several_devices():
    devices, q = tpu.stand_in_devices("v5e:2x2"), Shape((4, 128, 1, 128), "bfloat16")

    def attend(q):
        return window_attention(q, q, q, window=8)

    with pytest.raises(NotImplementedError, match="wrap the call in a shard_map"):
        tpu.trace_on(devices, attend, q).lower()
    mesh, rows = jax.sharding.Mesh(devices, ("chip",)), jax.sharding.PartitionSpec("chip")
    mapped = jax.shard_map(attend, mesh=mesh, in_specs=rows, out_specs=rows, check_vma=False)
    assert len(mosaic.kernels(tpu.trace_on(devices, mapped, q).lower())) == 1


# No kernel is left out.


@functools.cache
def lines_that_launch_kernels(name):
    """(file, line) of every frame that is on the stack when this case calls `pallas_call`."""
    case, lines, launch = FOR_EVERY_CHIP[name], set(), pl.pallas_call

    def record(*arguments, **options):
        stack = traceback.walk_stack(inspect.currentframe())
        lines.update((frame.f_code.co_filename, line) for frame, line in stack)
        return launch(*arguments, **options)

    # Under a mesh that no other test has, jitted functions are traced anew.
    mesh = jax.sharding.AbstractMesh((1,), (name,))
    with jax.sharding.use_abstract_mesh(mesh), mock.patch.object(pl, "pallas_call", record):
        jax.eval_shape(case.function, *case.arguments)
    return {(pathlib.Path(file).resolve(), line) for file, line in lines}


def kernel_sites(file):
    """(name, file or folder, lines or None) for each place in a source file that launches a kernel.

    These are calls of Pallas's launchers, imports of JAX's own kernels, and the public functions of
    `pallas_kernels` that take `interpret`, since several of them share one `pallas_call`.
    """
    public = file.parent.name == "pallas_kernels" and not file.name.startswith("_")
    text = file.read_text()
    for node in ast.walk(ast.parse(text)) if "pallas" in text else ():
        match node:
            case ast.Call() if ast.unparse(node.func).endswith(("pallas_call", "core_map", "pl.kernel")):
                yield f"{file.name}:{node.lineno}", file, range(node.lineno, node.end_lineno + 1)
            case ast.FunctionDef() if public and not node.name.startswith("_"):
                if "interpret" in {argument.arg for argument in (*node.args.args, *node.args.kwonlyargs)}:
                    yield node.name, file, range(node.lineno, node.end_lineno + 1)
            case ast.ImportFrom() if ".pallas.ops" in (node.module or ""):
                for name in (alias.name for alias in node.names):
                    yield name, *where_defined(getattr(__import__(node.module, fromlist=[name]), name))
            case ast.Import():
                for name in (alias.name for alias in node.names if ".pallas.ops" in alias.name):
                    yield name, *where_defined(importlib.import_module(name))


def where_defined(imported):
    file = pathlib.Path(inspect.getfile(inspect.unwrap(imported))).resolve()
    if inspect.ismodule(imported):
        return file.parent if file.name == "__init__.py" else file, None
    source, first = inspect.getsourcelines(imported)
    return file, range(first, first + len(source))


def left_out(files, cases):
    reached = set().union(*map(lines_that_launch_kernels, cases))
    return {
        name
        for file in files
        for name, place, lines in kernel_sites(file)
        if not any((lines is None or line in lines) and path.is_relative_to(place) for path, line in reached)
    }


@pytest.fixture
def sources(request):
    root = request.config.rootpath.resolve()
    return [file for package in ("mimo_jax", "pallas_kernels") for file in (root / package).rglob("*.py")]


def test_every_kernel_in_the_source_has_a_case(sources):
    missing = left_out(sources, FOR_EVERY_CHIP)
    assert not missing, "add a case for each to FOR_EVERY_CHIP in tests/support/kernel_cases.py"


def test_a_kernel_without_a_case_is_noticed(sources):
    kept = [name for name in FOR_EVERY_CHIP if not name.startswith(("window", "splash", "experts"))]
    assert left_out(sources, kept) == {"window_attention", "splash_attention", "gmm", "tgmm"}


def test_a_new_kernel_is_noticed(tmp_path):
    (new := tmp_path / "new.py").write_text(
        "from jax.experimental import pallas as pl\n"
        "from jax.experimental.pallas.ops.tpu import flash_attention\n"
        "double = pl.pallas_call(print, out_shape=None)\n"
    )
    assert left_out([new], FOR_EVERY_CHIP) == {"flash_attention", "new.py:3"}
