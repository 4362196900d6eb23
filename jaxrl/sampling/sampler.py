"""Generate samples: the host's side of the loop between the scheduler and the devices."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax
import numpy as np
from jax.profiler import TraceAnnotation

from jaxrl.errors import RunError
from jaxrl.models.model import Weights
from jaxrl.parallel.mesh import put_batch
from jaxrl.records import Response
from jaxrl.sampling.programs import Chunk, Programs, Slots, Status
from jaxrl.sampling.rows import prefill_rows, rebuild_rows
from jaxrl.sampling.scheduler import Ended, Request, Scheduler
from jaxrl.sampling.stop_strings import StopStrings


class Sampler:
    """Keeps no cache, so none can outlive the weights that made it."""

    def __init__(
        self, programs: Programs, key: np.ndarray, stop_strings: StopStrings | None
    ) -> None:
        self.programs, self.key, self.stop_strings = programs, key, stop_strings
        self.sizes = programs.sizes
        self.uncompiled = list(programs.narrower.values())

    def generate(
        self, weights: Weights, version: int, requests: Iterable[Request]
    ) -> Iterator[list[Response]]:
        """Whole responses, in one round."""
        return Decoding(self, weights, version).round(requests, self.sizes.max_new_tokens)


class Decoding:
    """The caches of one version of the weights, which last from round to round."""

    def __init__(self, sampler: Sampler, weights: Weights, version: int) -> None:
        programs, sizes, mesh = sampler.programs, sampler.sizes, sampler.programs.mesh
        self._sampler, self._version = sampler, version
        self._scheduler = Scheduler(sizes, mesh.shape["replica"])
        self.steps = 0
        """The decoding steps that ran one after another."""
        # Moving the weights takes as much memory again, so let it end before the caches exist.
        if moved := {name: weights[name] for name in programs.moved}:
            weights = weights | jax.block_until_ready(programs.cast_weights(moved))
        self._weights = weights
        self._prompts, self._own = programs.empty_caches()
        while sampler.uncompiled:  # now, with nothing to do, and not in the middle of a run
            self._dispatch(sampler.uncompiled.pop(), self._scheduler.slots())
        # A replica may span hosts. Its samples belong to the host of its first device.
        self._replicas = {
            device: replica
            for replica, device in enumerate(mesh.devices[:, 0])
            if device.process_index == jax.process_index()
        }
        shape = sizes.slots, sizes.max_new_tokens
        self._buffers = {
            replica: [np.zeros(shape, kind) for kind in (np.int32, np.float32, np.float32)]
            for replica in self._replicas.values()
        }

    def round(self, requests: Iterable[Request], tokens: int) -> Iterator[list[Response]]:
        """Advance each sample this far. After each dispatch, yield the new tokens of the samples
        that it took there, or finished, on this host.

        All hosts must pass the same requests; they then yield the same number of times.
        """
        scheduler, programs = self._scheduler, self._sampler.programs
        stop_strings = self._sampler.stop_strings
        scheduler.start_round(requests, tokens)
        while not scheduler.done:
            with TraceAnnotation("prefill"):
                self._fill_caches()
            slots = scheduler.slots(short=bool(stop_strings or programs.narrower))
            busy = (slots.budget.reshape(scheduler.length.shape) > 0).sum(1).max()
            fitting = (program for width, program in programs.narrower.items() if width >= busy)
            with TraceAnnotation("decode"):
                status, chunk = self._dispatch(next(fitting, programs.decode), slots)
                self._store(chunk, np.asarray(status.gained).reshape(scheduler.length.shape))
            if stop_strings:
                so_far = {replica: fields[0] for replica, fields in self._buffers.items()}
                status = stop_strings.apply(status, scheduler.turn_start, scheduler.length, so_far)
            yield [self._read(e) for e in scheduler.advance(status) if e.replica in self._buffers]

    def _dispatch(self, program: Callable[..., Any], slots: Slots) -> tuple[Status, Chunk]:
        slots = put_batch(self._sampler.programs.mesh, slots)
        self._own, status, chunk = program(
            self._weights, self._sampler.key, self._prompts, self._own, slots
        )
        return status, chunk

    def _fill_caches(self) -> None:
        programs, weights = self._sampler.programs, self._weights
        mesh, width = programs.mesh, programs.sizes.prefill_tokens
        cached, resumed = self._scheduler.admit()
        for row in prefill_rows(cached, mesh.shape["replica"], width):
            self._prompts = programs.prefill(weights, self._prompts, put_batch(mesh, row))
        for known in rebuild_rows(resumed, mesh.shape["replica"], programs.sizes.rebuild_tokens):
            self._own = programs.rebuild(weights, self._prompts, self._own, put_batch(mesh, known))
        for response in resumed:
            if fields := self._buffers.get(response.replica):
                fields[0][response.slot, : len(response.tokens)] = response.tokens

    def _store(self, chunk: Chunk, gained: np.ndarray) -> None:
        self.steps += int(gained.max())
        for field, array in enumerate(chunk):
            for shard in array.addressable_shards:
                if (replica := self._replicas.get(shard.device)) is not None:
                    new = np.asarray(shard.data)
                    slot, step = np.nonzero(np.arange(new.shape[1]) < gained[replica, :, None])
                    position = self._scheduler.length[replica, slot] + step
                    self._buffers[replica][field][slot, position] = new[slot, step]

    def _read(self, ended: Ended) -> Response:
        fields = self._buffers[ended.replica]
        tokens, logprobs, entropies = (x[ended.slot, ended.gained].copy() for x in fields)
        if not np.isfinite(logprobs).all():
            raise RunError(
                f"The model's output is not finite after {self._version} update(s). "
                "Check its weights, or lower optimizer.learning_rate."
            )
        versions = np.full(len(tokens), self._version, np.int32)
        return Response(
            ended.sample_index, tokens, logprobs, entropies, versions, ended.stop_reason
        )
