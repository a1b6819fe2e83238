"""What `mimo-jax plan` prints for a person."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

_SCOPES_SHOWN = 12


def describe_plan(plan: Mapping[str, Any]) -> str:
    sections = [_verdict(plan), _memory(plan), _programs(plan)]
    if plan["collectives"] is not None:
        sections += [_collectives(plan["collectives"]), _roofline(plan["roofline_estimate"])]
    return "\n\n".join(filter(None, ("\n".join(lines) for lines in sections)))


def _verdict(plan: Mapping[str, Any]) -> Iterator[str]:
    yield f"{plan['parameters']:,} parameters on {plan['topology']}, {plan['devices']} device(s)"
    if source := plan["unread_source"]:
        yield f"{source} was not read: its shapes may differ, and any drafter of its own is left out."
    for name, count in plan["encoder_parameters"].items():
        tokens = plan["largest_item_tokens"].get(name)
        yield f"{name}: {count:,} more" + (f", for items of up to {tokens:,} tokens" if tokens else "")
    for key, sizes in plan["meshes"].items():
        yield f"{key}: {' '.join(f'{axis}={size}' for axis, size in sizes.items())}"
    verdict = "Fits:" if plan["fits"] else "Does not fit: at least"
    yield (
        f"{verdict} {plan['memory_per_chip_gib']:.2f} of {plan['capacity_gib']:.2f} GiB on each device,"
        f" in {plan['peak_phase']}."
    )
    yield from (f"  The compiler refused {name}: {words}" for name, words in plan["refusals"].items())
    yield from (f"  {line}" for line in plan["advice"])


def _memory(plan: Mapping[str, Any]) -> Iterator[str]:
    phases = plan["memory_gib"]
    kinds = sorted(
        dict.fromkeys(kind for sizes in phases.values() for kind in sizes),
        key=lambda kind: kind in ("temporaries", "code"),
    )
    rows = [[kind, *(f"{p[kind]:.2f}" if kind in p else "-" for p in phases.values())] for kind in kinds]
    total = ["total", *(f"{sum(sizes.values()):.2f}" for sizes in phases.values())]
    yield from _table(["GiB on a device", *phases], [*rows, total])
    if plan["host_memory_per_chip_gib"]:
        yield f"In host memory, for each device: {plan['host_memory_per_chip_gib']:.2f} GiB"
    if not plan["compile_seconds"]:
        yield "The arrays alone are too large, so no program was compiled."


def _programs(plan: Mapping[str, Any]) -> Iterator[str]:
    for name, kernels in plan["kernels"].items():
        called = f"; kernels: {', '.join(kernels)}" if kernels else ""
        yield f"{name} compiled in {plan['compile_seconds'][name]:.0f} s{called}"


def _collectives(traffic: Mapping[str, Any]) -> Iterator[str]:
    yield f"Collectives: each device sends {_size(traffic['bytes_per_step'])} a step, at a balanced load."
    if not traffic["bytes_per_step"]:
        return
    programs = traffic["by_program"].items()
    runs = ([name, f"{x['runs']:,}", _size(x["bytes_per_run"])] for name, x in programs)
    yield from _table(["program", "runs", "each run"], runs)
    yield from _table(["kind", "a step"], ([kind, _size(x)] for kind, x in traffic["by_kind"].items()))
    scopes = list(traffic["by_scope"].items())[:_SCOPES_SHOWN]
    yield from _table(["largest scopes", "a step"], ([scope, _size(x)] for scope, x in scopes))


def _roofline(estimate: Mapping[str, Any]) -> Iterator[str]:
    yield (
        f"Roofline estimate: {estimate['seconds_per_step']:.3g} s for a step of {estimate['sequences']:,}"
        f" full-length sequences. {estimate['note']}"
    )
    rows = ([name, f"{x['seconds']:.3g}", x["bound"]] for name, x in estimate["by_program"].items())
    yield from _table(["program", "seconds", "bound by"], rows)


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> Iterator[str]:
    lines = [header, *rows]
    first, *widths = (max(map(len, column)) for column in zip(*lines, strict=True))
    for name, *cells in lines:
        start = f"{name}  " if name is header[0] else f"  {name}"
        yield "  ".join([start.ljust(first + 2), *map(str.rjust, cells, widths)])


def _size(count: float) -> str:
    units = ("B", "KiB", "MiB", "GiB", "TiB")
    power = min(max(int(count).bit_length() - 1, 0) // 10, len(units) - 1)
    return f"{count / 1024**power:.4g} {units[power]}"
