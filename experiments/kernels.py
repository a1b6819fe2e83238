"""Times every kernel at MiMo Flash's widths, beside the model's XLA path, after checking that they agree.

    JAX_PLATFORMS=tpu python -m experiments.kernels     # The kernels, XLA and splash attention.
    JAX_PLATFORMS=cuda python -m experiments.kernels    # XLA, the model's tiles, the twins, and cuDNN alone.
    python -m experiments.kernels --compile=v5p:2x2x1   # Only compiles what a TPU would run.
    python -m experiments.kernels --small               # A rehearsal on a CPU, in Pallas's interpreter.

docs/kernels/README.md explains the table.
"""

import argparse
import dataclasses
import functools
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

from experiments import harness
from mimo_jax.errors import UserError

TOLERANCE = 0.03  # On the relative error in the 2-norm; bfloat16 rounds to 0.004.
_SAMPLES, _SAMPLE_SECONDS, _MAX_CALLS = 5, 0.05, 200
_ARMS = {
    "tpu": ("xla", "kernel", "splash", "megablox"),
    "gpu": ("xla", "tiles", "twin", "cudnn"),
    "cpu": ("xla", "kernel", "splash", "megablox", "twin"),
}
_COLUMNS = {"milliseconds": ".3f", "speedup": ".2f", "temporary_mib": ".0f", "error": ".1e"}


def measure(flags: argparse.Namespace) -> dict[str, Any]:
    import jax  # After the harness has chosen the platform.

    from experiments import kernel_cases
    from mimo_jax import mesh as mesh_lib
    from mimo_jax import runtime
    from mimo_jax.model.execution import Execution
    from mimo_jax.training.planning.slices import slice_devices

    if unknown := set(flags.only or ()) - set(kernel_cases.CASES):
        raise UserError(f"--only takes {', '.join(kernel_cases.CASES)}; got {', '.join(sorted(unknown))}")
    sizes = kernel_cases.SMALL if flags.small else kernel_cases.Sizes()
    if flags.tokens is not None:
        if flags.tokens < 1 or flags.tokens % 128:
            raise UserError(f"--tokens must be a positive multiple of 128; got {flags.tokens}")
        sizes = dataclasses.replace(sizes, tokens=flags.tokens)
    runtime.tune()
    device = (slice_devices(flags.compile) if flags.compile else jax.local_devices())[0]
    if device.platform == "cpu" and not flags.small:
        raise UserError("set JAX_PLATFORMS=tpu or cuda to time an accelerator, or pass --small or --compile")
    mesh = mesh_lib.make_mesh(devices=[device])
    pallas, xla = Execution(mesh, "interpret" if device.platform == "cpu" else "auto"), Execution(mesh, "xla")

    rows = []
    for name in flags.only or kernel_cases.CASES:
        case = kernel_cases.CASES[name](sizes, pallas, xla)
        arms = {arm: value for arm, value in case.arms.items() if arm.startswith(_ARMS[device.platform])}
        for row in compare(case._replace(arms=arms), mesh_lib.sharding(mesh) if flags.compile else None):
            rows.append({"case": name, **row})
            print(_line(rows[-1]), file=sys.stderr)
    return {"device": device.device_kind, "run": not flags.compile, "sizes": vars(sizes), "rows": rows}


def compare(case: Any, absent_chip: Any = None) -> Iterator[dict[str, Any]]:
    """A row for each pass and arm. Given the sharding of an `absent_chip`, only compiles."""
    import jax

    def made(function: Callable[..., Any], *arguments: Any) -> Any:
        if absent_chip is None:
            return jax.jit(function)(*arguments)
        shapes = jax.eval_shape(function, *arguments)
        return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=absent_chip), shapes)

    inputs = made(case.inputs)
    cotangents = {"forward": None}
    if case.differentiable:
        shape = jax.eval_shape(case.arms["xla"].function, *inputs).shape
        cotangents["both"] = made(lambda: jax.random.normal(jax.random.key(2), shape, "bfloat16"))

    def attempt(arm: Any, cotangent: Any, expected: tuple | None) -> tuple[dict[str, Any], tuple | None]:
        arguments = (cotangent, *(made(arm.prepare, *inputs) if arm.prepare else inputs))
        function = functools.partial(_passes, arm.function, case.differentiable)
        compiled = jax.jit(function).lower(*arguments).compile()
        row = {"temporary_mib": compiled.memory_analysis().temp_size_in_bytes / 2**20}
        if absent_chip is not None:
            return row, None
        result = compiled(*arguments)
        expected, row["error"] = expected or result, relative_error(result, expected or result)
        del result
        if not row["error"] <= TOLERANCE:
            return {"failed": f"differs from XLA's path by {row['error']:.2g}"}, expected
        return row | {"milliseconds": 1000 * _seconds(functools.partial(compiled, *arguments))}, expected

    for passes, cotangent in cotangents.items():
        expected, baseline = None, None
        for name, arm in case.arms.items():  # "xla" is first.
            try:
                row, expected = attempt(arm, cotangent, expected)
            except Exception as error:  # An arm that does not fit must not cost the others' timings.
                row = {"failed": f"{type(error).__name__}: {error}".partition("\n")[0][:200]}
            if "milliseconds" in row:
                baseline = baseline or row["milliseconds"]
                row["speedup"] = baseline / row["milliseconds"]
            yield {"pass": passes, "arm": name, **row}
            if name == "xla" and "failed" in row:
                break  # Nothing is left to compare with.


def _passes(function: Callable[..., Any], differentiable: int, cotangent: Any, *arguments: Any) -> tuple:
    """The result in bfloat16, as the model keeps it; and with a cotangent, the gradients."""
    import jax

    def result(*leading: Any) -> Any:
        return function(*leading, *arguments[len(leading) :]).astype("bfloat16")

    if cotangent is None:
        return (result(),)
    out, pullback = jax.vjp(result, *arguments[:differentiable])
    return out, *pullback(cotangent)


def relative_error(actual: tuple, expected: tuple) -> float:
    """The largest over the arrays. NaN if any is."""
    import jax
    import jax.numpy as jnp

    @jax.jit
    def largest(actual: tuple, expected: tuple) -> Any:
        pairs = [(a.astype("float32"), b.astype("float32")) for a, b in zip(actual, expected, strict=True)]
        return jnp.array([jnp.square(a - b).sum() / jnp.square(b).sum() for a, b in pairs]).max() ** 0.5

    return float(largest(actual, expected))


def _seconds(call: Callable[[], Any]) -> float:
    """The median of a few samples, each of enough calls to hide the wait for the last."""
    import jax

    def sample(calls: int) -> float:
        start = time.perf_counter()
        for _ in range(calls - 1):
            call()
        jax.block_until_ready(call())
        return (time.perf_counter() - start) / calls

    calls = min(max(int(_SAMPLE_SECONDS / sample(1)), 1), _MAX_CALLS)
    return statistics.median(sample(calls) for _ in range(_SAMPLES))


def _line(row: dict[str, Any]) -> str:
    figures = (format(row[key], style) if key in row else "-" for key, style in _COLUMNS.items())
    return _columns(row["case"], row["pass"], row["arm"], *figures) + f"  {row.get('failed', '')}".rstrip()


def _columns(case: str, passes: str, arm: str, *figures: str) -> str:
    return f"{case:14}{passes:9}{arm:18}" + "".join(f"{figure:>15}" for figure in figures)


def table(result: dict[str, Any]) -> str:
    title = f"{'Run on' if result['run'] else 'Only compiled for'} {result['device']}"
    lines = [f"{title}, {result['sizes']['tokens']} tokens", _columns("case", "pass", "arm", *_COLUMNS)]
    return "\n".join([*lines, *map(_line, result["rows"])])


if __name__ == "__main__":
    parser = harness.make_parser("kernels", __doc__)
    parser.add_argument("--tokens", type=int, help="In a row, and in each slot's pages. Default: 4096")
    parser.add_argument("--only", nargs="+", metavar="CASE", help="Default: every case")
    parser.add_argument("--small", action="store_true", help="Tiny sizes")
    parser.add_argument("--compile", metavar="TOPOLOGY", help="Compiles for one chip of it, and runs nothing")
    rows = harness.run(parser, measure, table)["rows"]
    if any("failed" in row and row["arm"] in ("xla", "kernel", "tiles") for row in rows):
        parser.exit(1, "error: one of the project's own arms failed; if for memory, lower --tokens\n")
