"""A reader for HLO, the text in which XLA prints a compiled program.

A module is a set of computations, each a list of instructions such as

    %sum = f32[8,128]{1,0} add(%left, %right), metadata={...}

An instruction may call other computations: a fusion its fused operations, a `while` its body.
"""

import math
import re
from dataclasses import dataclass
from typing import NamedTuple

# A Pallas call is printed over several lines, one of which starts with two braces.
_COMPUTATION = re.compile(
    r"^(?P<entry>ENTRY )?%(?P<name>\S+) \(.*?\{\n(?P<body>.*?)^\}(?!\})", re.MULTILINE | re.DOTALL
)
_INSTRUCTION = re.compile(
    r"^ +(?P<root>ROOT )?%(?P<name>\S+) = (?P<shape>.*?) "
    r"(?P<opcode>[a-z][\w-]*)\((?P<arguments>[^)\n]*)\)(?P<attributes>.*)",
    re.MULTILINE,
)
_ARRAY = re.compile(r"\b(pred|[a-z]+(\d+)\w*)\[([\d,]*)\]")
_NAME = re.compile(r"%([\w.-]+)")
_CALLEES = re.compile(r"(?:calls|to_apply|body|condition|_computations?)=(\{[^}]*\}|%[\w.-]+)")


class ArrayType(NamedTuple):
    """The type of an array in HLO, such as `f32[8,128]`, and its size."""

    dtype: str
    shape: tuple[int, ...]
    bytes: int


@dataclass(frozen=True)
class Instruction:
    """One operation of a computation."""

    name: str
    opcode: str
    results: tuple[ArrayType, ...]
    """The type of its result: one array, or those of a tuple, flattened."""
    arguments: str
    """The text between the parentheses: the operands, or a constant's value."""
    attributes: str
    """The text after the parentheses."""

    @property
    def operands(self) -> list[str]:
        """The names of the instructions whose results it takes."""
        return _NAME.findall(self.arguments)

    @property
    def result_elements(self) -> int:
        return sum(math.prod(array.shape) for array in self.results)

    @property
    def result_bytes(self) -> int:
        return sum(array.bytes for array in self.results)

    @property
    def callees(self) -> list[str]:
        """The names of the computations that it calls; for a loop, the condition and the body."""
        return _NAME.findall(" ".join(_CALLEES.findall(self.attributes)))

    @property
    def trip_count(self) -> int | None:
        """The turns that a `while` makes, if the compiler has worked them out."""
        known = re.search(r'"known_trip_count":\{"n":"(\d+)"', self.attributes)
        return int(known[1]) if known else None


@dataclass(frozen=True)
class Computation:
    """A function in HLO: a list of instructions, one of which gives its result."""

    name: str
    instructions: dict[str, Instruction]
    """The instructions by name, each after its operands."""
    root: Instruction
    """The instruction whose result the computation returns."""

    def operands(self, instruction: Instruction) -> list[Instruction]:
        return [self.instructions[name] for name in instruction.operands]


@dataclass(frozen=True)
class Module:
    """A compiled program: its computations by name, and the one at which it starts."""

    computations: dict[str, Computation]
    entry: Computation

    def callees(self, instruction: Instruction) -> list[Computation]:
        return [self.computations[name] for name in instruction.callees]


def parse_hlo(text: str) -> Module:
    """The module in `text`, which is the `as_text()` of a compiled JAX function."""
    computations = {}
    entry = None
    for match in _COMPUTATION.finditer(text):
        computation = _parse_computation(match["name"], match["body"])
        computations[computation.name] = computation
        if match["entry"]:
            entry = computation
    if entry is None:
        raise ValueError("The text is not compiled HLO: it has no ENTRY computation.")
    return Module(computations=computations, entry=entry)


def _parse_computation(name: str, body: str) -> Computation:
    instructions = {}
    root_name = ""
    for match in _INSTRUCTION.finditer(body):
        instructions[match["name"]] = Instruction(
            name=match["name"],
            opcode=match["opcode"],
            results=_parse_arrays(match["shape"]),
            arguments=match["arguments"],
            attributes=match["attributes"],
        )
        if match["root"]:
            root_name = match["name"]
    return Computation(name=name, instructions=instructions, root=instructions[root_name])


def _parse_arrays(text: str) -> tuple[ArrayType, ...]:
    arrays = []
    for dtype, bits, dimensions in _ARRAY.findall(text):
        shape = tuple(int(size) for size in dimensions.split(",") if size)
        size = math.prod(shape) * int(bits or 8) // 8  # a `pred` takes a byte
        arrays.append(ArrayType(dtype=dtype, shape=shape, bytes=size))
    return tuple(arrays)
