"""Compile the programs that a run dispatches, from the shapes of their inputs."""

import re
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from jaxrl.distributed.mesh import batch_sharding, batch_shards, bytes_per_device
from jaxrl.learning.gradients import Gradients
from jaxrl.learning.loss import Others
from jaxrl.learning.optimizer import Optimizer
from jaxrl.learning.packing import micro_batches
from jaxrl.plan.decoding import expected_step
from jaxrl.plan.workload import Workload
from jaxrl.run.layout import Layout
from jaxrl.run.teacher import frozen_weights, teacher_config, teacher_programs
from jaxrl.sampler.sampler import Sampler


@dataclass(frozen=True)
class Compiled:
    text: str
    """Empty if the compiler ran out of device memory."""
    temporary_bytes: int
    code_bytes: int


@dataclass(frozen=True)
class Program:
    function: Any
    arguments: tuple[Any, ...]
    held_bytes: int
    """What the phase counts already of the memory that the program uses."""

    def compile(self) -> Compiled:
        try:
            compiled = self.function.lower(*self.arguments).compile()
        except jax.errors.JaxRuntimeError as error:
            if not (needed := _needed_bytes(str(error))):
                raise
            return Compiled("", needed, 0)
        memory = compiled.memory_analysis()
        total = memory.argument_size_in_bytes + memory.output_size_in_bytes
        total += memory.temp_size_in_bytes - memory.alias_size_in_bytes
        extra = max(0, total - self.held_bytes)
        return Compiled(compiled.as_text(), extra, memory.generated_code_size_in_bytes)


def _needed_bytes(message: str) -> int:
    if "RESOURCE_EXHAUSTED" not in message or "hbm" not in message.lower():
        return 0
    if size := re.search(r"(?:Used |\()([\d.]+)([MGT])\b", message):
        return int(float(size[1]) * 1024 ** (2 + "MGT".index(size[2])))
    return int(size[1]) if (size := re.search(r"size=(\d+)", message)) else 0


@dataclass(frozen=True)
class Phase:
    """What is on a device at one time, and the programs that run meanwhile."""

    held: dict[str, int]
    programs: dict[str, Program]


class RunPrograms:
    def __init__(self, layout: Layout, workload: Workload) -> None:
        config = layout.config
        self._layout, self._weights = layout, layout.abstract_weights
        self._trained = layout.model.only_trained(self._weights)
        self.gradients = layout.gradients(workload.lengths)
        self._optimizer = Optimizer(config.optimizer, layout.model, layout.mesh)
        self._teacher = _teacher(layout, workload, self.gradients)
        teacher_weights = self._teacher[1] if self._teacher else None
        self._always = layout.held_in_training(self._optimizer.abstract_state, teacher_weights)
        self.phases, self.sampler, held_out = {}, None, workload.eval_lengths
        if not config.algorithm.supervised:
            demand = layout.training_demand(workload.lengths, held_out)
            self.sampler = layout.sampler(demand, sum(self._always.values()), must_fit=False)
            self.decode_step = expected_step(layout, self.sampler, workload)
            self.phases["sampling"] = self._sampling(self.sampler, self.decode_step.width)
        self.phases["update"] = self._update()
        if held_out and not self.sampler:
            programs = layout.gradients(np.concatenate(held_out))
            loss = _program(programs.logprobs, self._weights, _batch(programs))
            self.phases["evaluation"] = Phase(self._always, {"loss": loss})

    def _sampling(self, sampler: Sampler, expected_width: int) -> Phase:
        """Of the buckets of each program, the widest takes the most memory."""
        runner = sampler.runner
        held = {"sampler_weights": runner.copied_weights, "kv_cache": runner.abstract_state.cache}
        programs = sampler.programs()
        chosen = {
            "extend": programs[f"extend_{sampler.sizes.extend_widths[-1]}"],
            "copy_pages": programs["copy_pages"],
            "decode": programs[f"decode_{expected_width}"],
        }
        if expected_width < sampler.sizes.slots:
            chosen["widest decode"] = programs[f"decode_{sampler.sizes.slots}"]
        named = {name: _program(function, *inputs) for name, (function, inputs) in chosen.items()}
        if "cast" in programs:  # The cast ends before the cache exists, and so has its room.
            function, inputs = programs["cast"]
            named["cast"] = _program(function, *inputs, also=held)
        return Phase(self._always | {n: bytes_per_device(tree) for n, tree in held.items()}, named)

    def _update(self) -> Phase:
        programs, optimizer, weights = self.gradients, self._optimizer, self._weights
        config, trained = self._layout.config, self._trained
        batch, sums = _batch(programs), programs.zero_sums.eval_shape()
        logprobs, state = batch.sampled_logprobs, optimizer.abstract_state
        others = Others(
            logprobs, *(logprobs if x else None for x in (self._always["reference"], self._teacher))
        )
        inputs = weights, sums, batch, others, False
        named = {
            "gradient": _program(programs.accumulate, *inputs),
            "norm": _program(optimizer.norm, trained),
            "optimizer": _program(optimizer.apply, trained, state, trained, 1.0, 1.0),
        }
        needs_old = self.sampler and config.optimizer.minibatches_per_step > 1
        if needs_old or others.reference is not None:
            named["reference"] = _program(programs.logprobs, weights, batch)
        if self._teacher:
            named["teacher"] = _program(self._teacher[0].logprobs, self._teacher[1], batch)
        return Phase(self._always | {"gradients": bytes_per_device(trained)}, named)


def _teacher(layout: Layout, workload: Workload, like: Gradients) -> tuple[Gradients, Any] | None:
    if workload.teacher is None:
        return None
    config, devices = teacher_config(layout.config), layout.devices
    teacher = Layout(config, workload.teacher, workload.vocabulary, devices)
    return teacher_programs(teacher, like, workload.lengths), frozen_weights(teacher)


def _batch(programs: Gradients) -> Any:
    mesh, sizes = programs.mesh, programs.sizes
    empty = micro_batches([[]], batch_shards(mesh), sizes.rows_per_shard, sizes.row_tokens)
    return _abstract(mesh, next(empty))


def _program(function: Any, *arguments: Any, also: Any = None) -> Program:
    return Program(function, arguments, bytes_per_device((arguments, also)))


def _abstract(mesh: Mesh, tree: Any) -> Any:
    """What `put_batch` would make of host arrays."""

    def describe(x: np.ndarray) -> jax.ShapeDtypeStruct:
        dtype = jax.dtypes.canonicalize_dtype(x.dtype)
        return jax.ShapeDtypeStruct(x.shape, dtype, sharding=batch_sharding(mesh, x.shape))

    return jax.tree.map(describe, tree)
