"""Compile the programs that a run dispatches, from the shapes of their inputs."""

import math
import re
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from jaxrl.learning.gradients import Gradients
from jaxrl.learning.loss import Others
from jaxrl.learning.optimizer import Optimizer
from jaxrl.learning.packing import micro_batches
from jaxrl.parallel.mesh import batch_sharding, batch_shards
from jaxrl.plan.workload import Workload
from jaxrl.run.layout import Layout
from jaxrl.run.teacher import teacher_config, teacher_programs
from jaxrl.sampling.rows import prefill_rows, rebuild_rows
from jaxrl.sampling.sampler import Sampler
from jaxrl.sampling.scheduler import Cached, Resumed, Scheduler


def bytes_per_device(tree: Any) -> int:
    arrays = (x for x in jax.tree.leaves(tree) if isinstance(x, jax.ShapeDtypeStruct))
    return sum(math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for x in arrays)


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
        self._always = {
            "weights": bytes_per_device(self._weights),
            "optimizer": bytes_per_device(self._optimizer.abstract_state),
            "reference": bytes_per_device(self._trained) if config.algorithm.kl_weight else 0,
            **({"teacher": bytes_per_device(self._teacher[1])} if self._teacher else {}),
        }
        self.phases, self.sampler, held_out = {}, None, workload.eval_lengths
        if not config.algorithm.supervised:
            self.sampler = layout.training_sampler(workload.lengths)
            self.phases["sampling"] = self._sampling(self.sampler, layout.in_rounds)
        self.phases["update"] = self._update()
        if held_out and self.sampler:
            self.phases["evaluation"] = self._sampling(
                layout.eval_sampler(held_out), bool(config.rollout.agent)
            )
        elif held_out:
            programs = layout.gradients(np.concatenate(held_out))
            loss = _program(programs.logprobs, self._weights, _batch(programs))
            self.phases["evaluation"] = Phase(self._always, {"loss": loss})

    def _sampling(self, sampler: Sampler, in_rounds: bool) -> Phase:
        programs, mesh = sampler.programs, self._layout.sampling_mesh
        shape = mesh.shape["replica"], sampler.sizes.prefill_tokens
        (row,) = _abstract(mesh, prefill_rows([Cached(0, 0, [0])], *shape))
        resumed, width = Resumed(0, 0, 0, [0], np.zeros(1)), sampler.sizes.rebuild_tokens
        (known,) = _abstract(mesh, rebuild_rows([resumed], shape[0], width))
        slots = _abstract(mesh, Scheduler(sampler.sizes, shape[0]).slots())
        moved = {name: self._weights[name] for name in programs.moved}
        cast = programs.cast_weights.eval_shape(moved)
        weights = self._weights | cast
        prompts, own = programs.empty_caches.eval_shape()
        held = {"sampler_weights": cast, "kv_cache": (prompts, own)}
        named = {
            "prefill": _program(programs.prefill, weights, prompts, row),
            "decode": _program(programs.decode, weights, sampler.key, prompts, own, slots),
        }
        if in_rounds:
            named["rebuild"] = _program(programs.rebuild, weights, prompts, own, known)
        if moved:  # the cast ends before the caches exist, and so has their room
            named["cast"] = _program(programs.cast_weights, moved, also=held)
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
    weights = {n: w.update(dtype=teacher.dtype) for n, w in teacher.abstract_weights.items()}
    return teacher_programs(teacher, like, workload.lengths), weights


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
