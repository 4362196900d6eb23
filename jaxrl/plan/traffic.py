"""What a program compiled for a GPU costs: its waits for the host, and its memory traffic.

Both are read from the program's HLO, because XLA gives no cost analysis without a device.
"""

import dataclasses
from collections import Counter
from collections.abc import Collection

from jaxrl.plan.hlo import Computation, Instruction, Module, parse_hlo

Shape = tuple[int, ...]

# These name a buffer, or order other instructions. No kernel runs for them.
_FREE = {
    "add-dependency",
    "after-all",
    "async-done",
    "async-update",
    "bitcast",
    "constant",
    "get-tuple-element",
    "opt-barrier",
    "parameter",
    "tuple",
}
# Each element of the result of these comes from one element of their first operand.
_SLICES = {"dynamic-slice", "gather", "slice"}
_REARRANGEMENTS = {"bitcast", "convert", "copy", "reshape", "transpose"}


def open_loops(text: str) -> int:
    """The number of `while` loops with no known trip count.

    The host drives such a loop, and waits for the device on every turn.
    """
    loops = _find_all(parse_hlo(text), "while")
    return sum(loop.trip_count is None for loop in loops)


def conditionals(text: str) -> int:
    """The number of `conditional`s. At each, the host waits for the device to name the branch."""
    return len(_find_all(parse_hlo(text), "conditional"))


def step_bytes(text: str, cache_shapes: Collection[Shape] = (), open_loop_turns: int = 1) -> int:
    """The bytes that one turn of the program's outermost loop reads and writes on one device.

    Each kernel reads its operands and writes its result once, but only the part that it touches
    of an array that it slices, gathers from or updates in place. An inner loop counts once for
    each turn, and a conditional as its costliest branch. Of several outermost loops, the one with
    the costliest turn is taken. Hits in the L2 cache and repeated reads are not modelled.

    Args:
        text: The compiled program's HLO.
        cache_shapes: The shapes of the KV cache's arrays on one device. A Mosaic GPU kernel reads
            only the pages listed for it, which HLO does not show. So such an operand counts as
            nothing, and the caller adds the pages. Any other use of the cache counts as usual.
            The same goes for stacked experts, of which a kernel reads only the chosen ones.
        open_loop_turns: The turns to assume for an inner loop with no known trip count.
    """
    module = parse_hlo(text)
    loops = _outermost_loops(module, module.entry)
    if not loops:
        raise ValueError("The program has no loop, so it has no step to count.")
    traffic = _Traffic(module, cache_shapes, open_loop_turns)
    return max(traffic.turn_bytes(loop) for loop in loops)


def _find_all(module: Module, opcode: str) -> list[Instruction]:
    return [
        instruction
        for computation in module.computations.values()
        for instruction in computation.instructions.values()
        if instruction.opcode == opcode
    ]


def _outermost_loops(module: Module, computation: Computation) -> list[Instruction]:
    loops = []
    for instruction in computation.instructions.values():
        if instruction.opcode == "while":
            loops.append(instruction)
        else:
            for callee in module.callees(instruction):
                loops += _outermost_loops(module, callee)
    return loops


class _Traffic:
    """A counter of the bytes that the parts of one module read and write."""

    def __init__(
        self, module: Module, cache_shapes: Collection[Shape], open_loop_turns: int
    ) -> None:
        self._module = module
        self._cache_shapes = cache_shapes
        self._open_loop_turns = open_loop_turns

    def turn_bytes(self, loop: Instruction) -> int:
        """The bytes that one turn of a `while` moves."""
        condition, body = self._module.callees(loop)
        # With a known trip count the host counts the turns, and never runs the condition.
        parts = [condition, body] if loop.trip_count is None else [body]
        return sum(self._computation_bytes(part) for part in parts)

    def _computation_bytes(self, computation: Computation) -> int:
        instructions = computation.instructions.values()
        return sum(
            self._instruction_bytes(instruction, computation) for instruction in instructions
        )

    def _instruction_bytes(self, instruction: Instruction, computation: Computation) -> int:
        opcode = instruction.opcode
        if opcode in _FREE:
            return 0
        if opcode == "while":
            known = instruction.trip_count
            turns = self._open_loop_turns if known is None else known
            return turns * self.turn_bytes(instruction)
        if opcode in ("call", "async-start", "conditional"):
            return max(
                self._computation_bytes(callee) for callee in self._module.callees(instruction)
            )
        # An asynchronous pair, such as a collective, reads at its start and has written when done.
        if opcode.endswith("-start"):
            return sum(operand.result_bytes for operand in computation.operands(instruction))
        if opcode.endswith("-done"):
            return instruction.result_bytes
        if opcode == "custom-call":
            return self._custom_call_bytes(instruction, computation)
        if opcode == "fusion":
            (fused,) = self._module.callees(instruction)
            return _fusion_bytes(fused)
        return _fusion_bytes(_as_fusion(instruction, computation))

    def _custom_call_bytes(self, call: Instruction, computation: Computation) -> int:
        operands = computation.operands(call)
        results = list(call.results)
        if 'custom_call_target="mosaic_gpu' in call.attributes:
            operands = [x for x in operands if not self._is_cache(x, computation)]
            if "output_to_operand_aliasing" in call.attributes:  # it may write pages in place too
                results = [array for array in results if array.shape not in self._cache_shapes]
        elif _has_workspace(call):
            results.pop()
        read = sum(operand.result_bytes for operand in operands)
        written = sum(array.bytes for array in results)
        return read + written

    def _is_cache(self, instruction: Instruction, computation: Computation) -> bool:
        """Whether `instruction` is one of the cache's arrays, or a reshaped view of one."""
        if any(array.shape in self._cache_shapes for array in instruction.results):
            return True
        if instruction.opcode != "bitcast":
            return False
        (source,) = computation.operands(instruction)
        return self._is_cache(source, computation)


def _has_workspace(call: Instruction) -> bool:
    """Whether the last result is the scratch memory that cuBLAS or cuDNN may leave untouched."""
    is_library = any(f'target="__{name}' in call.attributes for name in ("cublas", "cudnn"))
    return is_library and len(call.results) > 1 and call.results[-1].dtype in ("s8", "u8")


def _as_fusion(instruction: Instruction, computation: Computation) -> Computation:
    """A fusion that holds only `instruction`, with its operands as parameters."""
    instructions = {
        operand.name: dataclasses.replace(operand, opcode="parameter", arguments="")
        for operand in computation.operands(instruction)
    }
    instructions[instruction.name] = instruction
    return Computation(name=instruction.name, instructions=instructions, root=instruction)


def _fusion_bytes(fusion: Computation) -> int:
    """The bytes of a fusion's results, and of the parts of its parameters that those need."""
    root = fusion.root
    outputs = fusion.operands(root) if root.opcode == "tuple" else [root]
    needed_elements: Counter[str] = Counter()
    written = 0
    for output in outputs:
        writes = _writes_in_place(output, fusion)
        if writes is None:
            written += output.result_bytes
            needed_elements[output.name] += output.result_elements
            continue
        for write in writes:
            indices, updates = _split_write(write, fusion)
            written += sum(update.result_bytes for update in updates)
            for operand in indices + updates:
                needed_elements[operand.name] += operand.result_elements

    # Walk from the results back to the parameters, passing on how much of each value is needed.
    read = 0
    for instruction in reversed(fusion.instructions.values()):
        needed = min(needed_elements[instruction.name], instruction.result_elements)
        if not needed:
            continue
        if instruction.opcode == "parameter":
            read += instruction.result_bytes * needed // instruction.result_elements
        is_one_to_one = instruction.opcode in _SLICES or instruction.opcode in _REARRANGEMENTS
        for position, operand in enumerate(fusion.operands(instruction)):
            if is_one_to_one and position == 0:
                needed_elements[operand.name] += needed
            else:
                needed_elements[operand.name] += operand.result_elements
    return read + written


def _writes_in_place(output: Instruction, fusion: Computation) -> list[Instruction] | None:
    """The writes that make `output` of a parameter's own buffer. None if it is a new array.

    Where the parameter's old value is still needed, XLA has put a copy before the fusion.
    """
    writes = []
    while output.opcode in ("bitcast", "dynamic-update-slice", "scatter"):
        if output.opcode != "bitcast":
            writes.append(output)
        output = fusion.operands(output)[0]
    return writes if writes and output.opcode == "parameter" else None


def _split_write(
    write: Instruction, fusion: Computation
) -> tuple[list[Instruction], list[Instruction]]:
    """The indices and the updates of a scatter or a dynamic-update-slice."""
    operands = fusion.operands(write)
    if write.opcode == "dynamic-update-slice":
        _, update, *indices = operands
        return indices, [update]
    # A scatter takes N arrays, one array of indices, and N updates.
    index, *updates = operands[len(write.results) :]
    return [index], updates
