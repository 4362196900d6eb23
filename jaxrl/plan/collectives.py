"""The collectives in a compiled program, read from its HLO."""

import re
from typing import NamedTuple

from jaxrl.plan.hlo import Computation, Instruction, Module, parse_hlo

_KINDS = ("all-gather", "all-reduce", "reduce-scatter", "all-to-all", "collective-permute")


class Collective(NamedTuple):
    """One instruction with which devices exchange data."""

    kind: str
    """Its opcode, such as `all-gather`. A `send` is a transfer between slices."""
    result_bytes: int
    """The size of its result on one device."""
    times: int
    """How often it runs in one call of the program."""
    in_loop: bool


def find_collectives(text: str, open_loop_turns: int, exchange_rounds: int = 1) -> list[Collective]:
    """The collectives of a program, each with the times that it runs.

    A loop whose length depends on data is taken to make `open_loop_turns` turns. If it has an
    all-to-all, it sends tokens to their experts, and is taken to make `exchange_rounds`. An empty
    text stands for a program that the run does not have.
    """
    if not text:
        return []
    module = parse_hlo(text)
    # A TPU's asynchronous collective is printed again in each fusion that it overlaps with.
    unique: dict[tuple[str, str], Collective] = {}

    def visit(computation: Computation, scope: str, times: int, in_loop: bool) -> None:
        for instruction in computation.instructions.values():
            kind = _kind(instruction, computation)
            if kind:
                chain = re.search(r'chain_id="(\d+)"', instruction.attributes)
                identity = chain[1] if chain else instruction.name
                unique[scope, identity] = Collective(
                    kind=kind, result_bytes=_result_bytes(instruction), times=times, in_loop=in_loop
                )
            elif instruction.opcode == "while":
                condition, body = module.callees(instruction)
                assumed = exchange_rounds if _has_all_to_all(module, body) else open_loop_turns
                turns = instruction.trip_count or _constant_limit(condition) or assumed
                for part in (condition, body):
                    visit(part, part.name, times * turns, in_loop=True)
            else:
                for callee in module.callees(instruction):
                    visit(callee, scope, times, in_loop)

    visit(module.entry, module.entry.name, times=1, in_loop=False)
    return list(unique.values())


def _kind(instruction: Instruction, computation: Computation) -> str | None:
    """The kind of collective that `instruction` is, if it is one.

    An asynchronous one is a pair, `-start` and `-done`. The second has the plain result.
    """
    kind = instruction.opcode.removesuffix("-done")
    if kind not in _KINDS and instruction.opcode != "send":
        return None
    # A TPU's reduce-scatter is a fusion of an all-reduce and a slice.
    return "reduce-scatter" if "all-reduce-scatter" in computation.name else kind


def _has_all_to_all(module: Module, computation: Computation) -> bool:
    return any(
        instruction.opcode.startswith("all-to-all")
        or any(_has_all_to_all(module, callee) for callee in module.callees(instruction))
        for instruction in computation.instructions.values()
    )


def _result_bytes(collective: Instruction) -> int:
    if collective.opcode == "send":  # its result has the data and some bookkeeping
        return max(array.bytes for array in collective.results)
    return collective.result_bytes


def _constant_limit(condition: Computation) -> int | None:
    """The N of a loop condition `counter < N`, for a compiler that prints no trip count."""
    root = condition.root
    if root.opcode != "compare" or "direction=LT" not in root.attributes:
        return None
    _, limit = condition.operands(root)
    if limit.opcode == "constant" and limit.arguments.isdecimal():
        return int(limit.arguments)
    return None
