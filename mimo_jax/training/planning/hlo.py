"""Reads the collectives and the kernels out of a compiled program's text (`Compiled.as_text()`)."""

import dataclasses
import math
import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple

KINDS = ("all-gather", "all-reduce", "all-to-all", "collective-permute", "reduce-scatter")

_COMPUTATION = re.compile(r"(ENTRY )?%(\S+) \(.*\{$")
_INSTRUCTION = re.compile(r"\s+(?:ROOT )?%(\S+) = (.*?) ([a-z][\w-]*)\((.*?)\)(?:, (.*))?$")
_ARRAY = re.compile(r"\b(pred|[a-z]+\d\w*)\[([\d,]*)\]")
_CALLED = re.compile(r"\b(?:calls|to_apply|body|\w+_computations?)=(\{[^}]*\}|%[^\s,]+)")
_NAME = re.compile(r"%([\w.-]+)")


class Shape(NamedTuple):
    dtype: str  # As XLA writes it: "bf16".
    dims: tuple[int, ...]

    @property
    def bytes(self) -> int:
        bits = re.search(r"\d+", self.dtype)
        return math.prod(self.dims) * (int(bits[0]) if bits else 8) // 8


@dataclasses.dataclass(frozen=True)
class Collective:
    """One collective instruction. Shapes are those on one device.

    Attributes:
      kind: One of `KINDS`.
      group: How many devices take part in each instance; 2 for a permutation.
      scopes: The parts of its `op_name`, outermost first, with "transpose(jvp(x))" as those three.
      count: How often it runs in one call of the program.
    """

    kind: str
    operands: tuple[Shape, ...]
    results: tuple[Shape, ...]
    group: int
    scopes: tuple[str, ...]
    count: int

    @property
    def bytes_sent(self) -> int:
        """The bytes that one device sends in one run, assuming the most frugal ring algorithm."""
        held, others = sum(shape.bytes for shape in self.operands), self.group - 1
        if self.kind == "collective-permute":
            return held
        if self.kind == "all-gather":
            return held * others
        return (2 if self.kind == "all-reduce" else 1) * held * others // self.group


class _Instruction(NamedTuple):
    shapes: tuple[Shape, ...]
    opcode: str
    arguments: str
    attributes: str

    @property
    def scopes(self) -> tuple[str, ...]:
        name = re.search(r'op_name="([^";]*)', self.attributes)
        return tuple(re.findall(r"[^/()]+", name[1])) if name else ()


_Computation = dict[str, _Instruction]
_Loop = tuple[tuple[str, ...], int]  # Its scopes and its trips.


def collectives(text: str, repeats: Mapping[str, int] | None = None) -> list[Collective]:
    """Every collective of a program, once, whether it is plain, asynchronous or inside a fusion.

    A loop with constant bounds multiplies the count of what is in it. One with traced bounds counts as
    one trip, and every branch of a conditional as taken. Where that is wrong, `repeats` says how often
    a named scope runs in all, and then replaces the trips of the loops around that scope.
    """
    computations, entry = _parse(text)
    devices = re.search(r"num_partitions=(\d+)", text)

    def visit(name: str, loops: tuple[_Loop, ...], outer: tuple[str, ...]) -> Iterator[Collective]:
        body = computations[name]
        if _goes_on(name, body):
            return
        for instruction in body.values():
            kind = instruction.opcode.removesuffix("-start")
            called = _NAME.findall(" ".join(_CALLED.findall(instruction.attributes)))
            if kind not in KINDS and (not called or kind.endswith(("-done", "-update"))):
                continue
            scopes = _inherited_scopes(instruction, body) or outer
            if kind in KINDS:
                group = _group_size(kind, instruction.attributes, int(devices[1]) if devices else 1)
                count = _count(scopes, loops, repeats or {})
                yield Collective(*_signature(name, instruction, body), group, scopes, count)
                continue
            loop = ((scopes, _trips(instruction, computations)),) if kind == "while" else ()
            for callee in called:
                yield from visit(callee, loops + loop, scopes)

    return list(visit(entry, (), ()))


def kernels(text: str) -> set[str]:
    """The names of the Pallas kernels that a TPU program calls, or of the cuDNN kernels that a GPU's does."""
    calls = (line for line in _lines(text) if 'custom_call_target="tpu_custom_call"' in line)
    pallas = {name for line in calls for name in re.findall(r"(\w+)\)*/pallas_call", line)}
    return pallas | set(re.findall(r'custom_call_target="__(cudnn\$\w+)', text))


def _lines(text: str) -> list[str]:
    """Splits the text into one line for each instruction. XLA prints a kernel's metadata over several."""
    return re.sub(r'\n(?="|\}\})', "", text).splitlines()


def _parse(text: str) -> tuple[dict[str, _Computation], str]:
    computations: dict[str, _Computation] = {}
    entry, body = "", _Computation()
    for line in _lines(text):
        if header := _COMPUTATION.match(line):
            body = computations[header[2]] = {}
            entry = header[2] if header[1] else entry
        elif found := _INSTRUCTION.match(line):
            name, result, opcode, arguments, attributes = found.groups("")
            arrays = _ARRAY.findall(result)
            shapes = tuple(Shape(dtype, tuple(map(int, re.findall(r"\d+", dims)))) for dtype, dims in arrays)
            body[name] = _Instruction(shapes, opcode, arguments, attributes)
    return computations, entry


def _goes_on(name: str, body: _Computation) -> bool:
    """A TPU spreads one collective over a chain of fusions that each repeat it. Only the first counts."""
    last = any('"AsyncCollectiveDone"' in instruction.attributes for instruction in body.values())
    return last or name.startswith("async_collective_fusion")


def _inherited_scopes(instruction: _Instruction, body: _Computation) -> tuple[str, ...]:
    """An instruction that the compiler rewrote may have lost its name. It then takes its operand's."""
    while not instruction.scopes and (operands := _NAME.findall(instruction.arguments)):
        instruction = body[operands[0]]
    return instruction.scopes


def _signature(
    computation: str, instruction: _Instruction, body: _Computation
) -> tuple[str, tuple[Shape, ...], tuple[Shape, ...]]:
    kind, results = instruction.opcode.removesuffix("-start"), instruction.shapes
    operands = tuple(shape for name in _NAME.findall(instruction.arguments) for shape in body[name].shapes)
    if computation.startswith("all-reduce-scatter"):  # A TPU's spelling: a sum, and a slice of it.
        return "reduce-scatter", operands, [*body.values()][-1].shapes
    if instruction.opcode.endswith("-start") and kind != "all-reduce":  # Operands, results, then handles.
        results = results[len(operands) : 2 * len(operands)]
    return kind, operands, results


def _group_size(kind: str, attributes: str, devices: int) -> int:
    """XLA writes groups as lists, as `[groups,size]<=…`, or as a mesh and those of its axes that vary."""
    if kind == "collective-permute":
        return 2
    groups = attributes.partition("replica_groups=")[2]
    if listed := re.match(r"\{\{([\d,]+)\}", groups):
        return listed[1].count(",") + 1
    if counted := re.match(r"\[\d+,(\d+)\]<=", groups):
        return int(counted[1])
    if mesh := re.match(r"mesh\[(.*?)\].*?\{(.*?)\}", groups):
        sizes = dict(re.findall(r"'([^']+)'=(\d+)", mesh[1]))
        axes = re.findall(r"'([^']+)'(?::\(\d+\)(\d+))?", mesh[2])
        return math.prod(int(part or sizes[axis]) for axis, part in axes)
    if groups.startswith("{}"):
        return devices
    raise ValueError(f"unknown form of replica groups: {groups[:80]}")


def _trips(loop: _Instruction, computations: dict[str, _Computation]) -> int:
    if known := re.search(r'"known_trip_count":\{"n":"(\d+)"', loop.attributes):
        return int(known[1])
    # A TPU program does not say. JAX's loops of fixed length count up from zero to a constant.
    condition = computations[_NAME.findall(loop.attributes.partition("condition=")[2])[0]]
    test = [*condition.values()][-1]
    if test.opcode == "compare" and "direction=LT" in test.attributes:
        bound = condition[_NAME.findall(test.arguments)[1]]
        if bound.opcode == "constant":
            return int(bound.arguments)
    return 1


def _count(scopes: tuple[str, ...], loops: tuple[_Loop, ...], repeats: Mapping[str, int]) -> int:
    repeated = repeats.keys() & scopes
    inside = (trips for around, trips in loops if repeated <= set(around))
    return math.prod(repeats[scope] for scope in repeated) * math.prod(inside)
