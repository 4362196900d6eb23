"""The programs of a run by phase, and what compiling each shows of its memory."""

import re
from dataclasses import dataclass
from typing import Any

import jax

from jaxrl.distributed.mesh import bytes_per_device
from jaxrl.distributed.program import Program
from jaxrl.plan.decoding import expected_step
from jaxrl.plan.workload import Workload
from jaxrl.run.builder import Engine, loss_trainer
from jaxrl.sampler.sampler import Sampler
from jaxrl.trainer.loss import StaticLoss
from jaxrl.trainer.mask_writer import MaskWriter
from jaxrl.trainer.trainer import Trainer

WIDEST = "widest"
"""Begins the label of a program that is compiled only for its memory, as it need not run."""


@dataclass(frozen=True, kw_only=True)
class Compiled:
    """A compiled program's HLO and memory."""

    text: str
    """Empty if the compiler ran out of device memory."""
    temporary_bytes: int
    code_bytes: int


@dataclass(frozen=True)
class PlannedProgram:
    """A program of the sampler or the trainer, as a part of a phase."""

    program: Program
    free_room: Any = None
    """Abstract arrays that the phase counts, but that do not exist while this program runs."""

    def compile(self) -> Compiled:
        try:
            compiled = self.program.lower().compile()
        except jax.errors.JaxRuntimeError as error:
            needed = _needed_bytes(str(error))
            if not needed:
                raise
            return Compiled(text="", temporary_bytes=needed, code_bytes=0)
        memory = compiled.memory_analysis()
        total = memory.argument_size_in_bytes + memory.output_size_in_bytes
        total += memory.temp_size_in_bytes - memory.alias_size_in_bytes
        counted = bytes_per_device((self.program.arguments, self.free_room))
        return Compiled(
            text=compiled.as_text(),
            temporary_bytes=max(0, total - counted),
            code_bytes=memory.generated_code_size_in_bytes,
        )


@dataclass(frozen=True, kw_only=True)
class Phase:
    """What is on a device at one time, and the programs that run meanwhile."""

    held: dict[str, int]
    programs: dict[str, PlannedProgram]


def plan_phases(workload: Workload, engine: Engine) -> dict[str, Phase]:
    """Of the shapes of each program, a phase has the largest, which takes the most memory."""
    phases = {}
    if engine.sampler:
        width = expected_step(workload, engine.trainer.model, engine.sampler).width
        phases["sampling"] = _sampling(engine, engine.sampler, width)
    phases["update"] = _update(workload, engine)
    if critic := engine.algorithm.critic:  # Its gradient exists only once the policy's is gone.
        programs = _training(critic.trainer, critic.loss) | _forward("values", critic.trainer)
        phases["critic"] = Phase(held=_with_gradients(engine, critic.trainer), programs=programs)
    evaluator = loss_trainer(workload.config, engine.trainer.model, workload.eval_lengths)
    if evaluator:
        phases["evaluation"] = Phase(held=engine.held_bytes, programs=_forward("loss", evaluator))
    return phases


def _sampling(engine: Engine, sampler: Sampler, expected_width: int) -> Phase:
    runner = sampler.runner
    arrays = {"sampler_weights": runner.copied_params, "kv_cache": runner.abstract_state.cache}
    if sampler.sizes.states:
        arrays["recurrent_states"] = runner.abstract_state.states
    programs = sampler.programs()
    chosen = {
        "extend": programs[f"extend_{sampler.sizes.extend_widths[-1]}"],
        "copy_pages": programs["copy_pages"],
        "decode": programs[f"decode_{expected_width}"],
    }
    if expected_width < sampler.sizes.slots:
        chosen[f"{WIDEST} decode"] = programs[f"decode_{sampler.sizes.slots}"]
    if runner.mask_reader:  # One dispatch's bitmaps are read while `decode` makes the next.
        chosen["read_masks"] = programs[f"read_masks_{sampler.sizes.slots}"]
        arrays["sampling_masks"] = runner.mask_reader.abstract_bitmaps(sampler.sizes.slots)
    planned = {name: PlannedProgram(program) for name, program in chosen.items()}
    if "cast" in programs:  # The cast ends before the cache exists, and so has its room.
        planned["cast"] = PlannedProgram(programs["cast"], free_room=arrays)
    held = {name: bytes_per_device(tree) for name, tree in arrays.items()}
    return Phase(held=engine.held_bytes | held, programs=planned)


def _update(workload: Workload, engine: Engine) -> Phase:
    trainer = engine.trainer
    planned = _training(trainer, engine.algorithm.loss)
    if engine.sampler and workload.config.optimizer.minibatches_per_step > 1:
        planned |= _forward("reference", trainer)  # The old policy has the reference's program.
    for role, frozen in engine.algorithm.frozen_models.items():
        planned |= _forward(role, frozen)
    held = _with_gradients(engine, trainer)
    if trainer.expects_masks:
        bitmaps = MaskWriter(trainer.model, trainer.sizer.expected_shapes[-1]).abstract_bitmaps
        held["sampling_masks"] = bytes_per_device(bitmaps)
    return Phase(held=held, programs=planned)


def _with_gradients(engine: Engine, trainer: Trainer) -> dict[str, int]:
    return engine.held_bytes | {"gradients": bytes_per_device(trainer.model.abstract_trained)}


def _training(trainer: Trainer, loss: StaticLoss) -> dict[str, PlannedProgram]:
    usual = trainer.sizer.full_length_shape
    widest = trainer.sizer.expected_shapes[-1]
    programs = trainer.programs(usual, loss)
    if widest != usual:
        programs[f"{WIDEST} gradient"] = trainer.programs(widest, loss)["gradient"]
    return {name: PlannedProgram(program) for name, program in programs.items()}


def _forward(label: str, trainer: Trainer) -> dict[str, PlannedProgram]:
    shapes = {label: trainer.sizer.full_length_shape}
    if trainer.sizer.expected_shapes[-1] != shapes[label]:
        shapes[f"{WIDEST} {label}"] = trainer.sizer.expected_shapes[-1]
    return {name: PlannedProgram(trainer.programs(x)["forward"]) for name, x in shapes.items()}


def _needed_bytes(message: str) -> int:
    """The memory that a compiler's out-of-memory error names, or 0 for another error."""
    if "RESOURCE_EXHAUSTED" not in message or "hbm" not in message.lower():
        return 0
    with_unit = re.search(r"(?:Used |\()([\d.]+)([MGT])\b", message)
    if with_unit:
        return int(float(with_unit[1]) * 1024 ** (2 + "MGT".index(with_unit[2])))
    in_bytes = re.search(r"size=(\d+)", message)
    return int(in_bytes[1]) if in_bytes else 0
