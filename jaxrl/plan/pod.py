"""A run on a given pod: whether it fits, what its devices exchange, and how fast it could be."""

import dataclasses
import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from jaxrl.distributed.chips import CHIPS
from jaxrl.distributed.mesh import batch_shards, device_bytes, platform
from jaxrl.learning.sizes import new_tokens
from jaxrl.models.network import Network
from jaxrl.plan.collectives import Collective, find_collectives
from jaxrl.plan.programs import Compiled, RunPrograms
from jaxrl.plan.traffic import open_loops, step_bytes
from jaxrl.plan.workload import Workload
from jaxrl.run.layout import Layout

_GIB = 2**30


class PodPlan:
    def __init__(self, workload: Workload, devices: list[Any]) -> None:
        self._workload = workload
        self.layout = Layout(workload.config, workload.spec, workload.vocabulary, devices)
        self.programs = RunPrograms(self.layout, workload)
        self._chip = CHIPS[devices[0].device_kind]
        self._hbm_bytes = device_bytes(self.layout.mesh)
        self.compiled: dict[str, dict[str, Compiled]] = {name: {} for name in self.programs.phases}

    def compile(self, announce: Callable[[str], None]) -> None:
        """Compile nothing if the arrays alone are too large."""
        if self._peak() <= self._hbm_bytes:
            for name, phase in self.programs.phases.items():
                for label, program in phase.programs.items():
                    announce(f"compiling {name}: {label}")
                    self.compiled[name][label] = program.compile()

    def _memory(self) -> dict[str, dict[str, int]]:
        code = sum(c.code_bytes for phase in self.compiled.values() for c in phase.values())
        memory = {}
        for name, phase in self.programs.phases.items():
            parts = dict(phase.held)
            if compiled := self.compiled[name].values():
                parts |= {"temporaries": max(c.temporary_bytes for c in compiled), "code": code}
            memory[name] = parts | {"total": sum(parts.values())}
        return memory

    def _peak(self) -> int:
        return max(parts["total"] for parts in self._memory().values())

    def describe(self) -> dict[str, Any]:
        sampler = self.programs.sampler
        result = {
            "layout": self.layout.describe(sampler),
            "cache_tokens_per_replica": sampler and sampler.sizes.cache_tokens,
            "decode": self.describe_decode(),
            "sampler": sampler and dataclasses.asdict(sampler.sizes),
            "micro_batch": dataclasses.asdict(self.programs.gradients.sizes),
            "memory_bytes": self._memory(),
            "peak_bytes": self._peak(),
            "hbm_bytes": self._hbm_bytes,
            "fits": self._peak() <= self._hbm_bytes,
        }
        if result["fits"]:
            result |= {"collectives": self._collectives(), "roofline_estimate": self._roofline()}
        return result

    def describe_decode(self) -> dict[str, int] | None:
        """The step to expect and, where the compiled program shows them, the bytes it moves."""
        sampler = self.programs.sampler
        if sampler is None:
            return None
        step = self.programs.decode_step
        described = {
            "batch": step.batch * sampler.replicas,
            "context_tokens": step.context_tokens,
            "bytes_needed": step.needed_bytes,
        }
        compiled = self.compiled["sampling"].get("decode")
        on_gpu = platform(self.layout.mesh) == "gpu"
        # The reference kernel is compiled for each length of the list of pages, as it is needed.
        if on_gpu and compiled and compiled.text and sampler.sizes.skips_padding:
            array = sampler.runner.abstract_state.cache[0]
            beside_pages = step_bytes(compiled.text, [array.sharding.shard_shape(array.shape)])
            described["bytes_moved"] = beside_pages + step.page_bytes
            described["host_driven_loops"] = open_loops(compiled.text)
        return described

    def advice(self) -> str:
        """For a run that does not fit."""
        config, hbm, peak = self.layout.config, self._hbm_bytes, self._peak()
        changes: dict[str, None] = {}
        for name, parts in self._memory().items():
            if parts["total"] <= hbm:
                continue
            state = parts["weights"] * 2 + parts["optimizer"] + parts["reference"]
            if state > hbm / 2 or name == "update":
                changes["use a larger --topology"] = None
                if self.layout.mesh.shape["data"] > 1:
                    changes["lower mesh.data, so that more devices share the weights"] = None
                if not config.model.lora_rank:
                    changes["set model.lora_rank, to train an adapter"] = None
                if parts["reference"]:
                    changes["set algorithm.kl_weight to 0, which drops the reference"] = None
            if "kv_cache" in parts:
                changes["raise mesh.sampler_tensor"] = None
                changes["lower rollout.cache_tokens_per_replica or rollout.max_new_tokens"] = None
            elif state < hbm:
                if not config.model.remat:
                    changes["set model.remat"] = None
                changes["lower optimizer.micro_batch_tokens_per_shard, or raise mesh.tensor"] = None
        bound = "" if self.compiled["update"] else "at least "
        return (
            f"The run does not fit: it needs {bound}{peak / _GIB:.1f} GiB on a device that has "
            f"{hbm / _GIB:.1f}. To change that:\n  " + "\n  ".join(changes)
        )

    def _micro_batches(self) -> int:
        """In an update, if every response has the longest length."""
        rollout, sizes = self.layout.config.rollout, self.programs.gradients.sizes
        prompt = round(float(self._workload.lengths.mean())) - 1
        new = new_tokens(self.layout.config)
        per_row = (sizes.row_tokens - prompt) // max(1, new)
        group = prompt + rollout.samples_per_prompt * new
        rows_per_group = math.ceil(rollout.samples_per_prompt / max(1, per_row))
        groups = rollout.prompts_per_step / self.layout.config.optimizer.minibatches_per_step
        rows = groups * rows_per_group / max(1, sizes.row_tokens // group)
        return math.ceil(rows / sizes.rows_per_shard / batch_shards(self.layout.mesh))

    def _collectives(self) -> dict[str, Any]:
        sizes, micro_batches = self.programs.gradients.sizes, self._micro_batches()
        chunks = math.ceil(sizes.rows_per_shard * sizes.row_tokens / sizes.head_chunk_tokens)
        per_update = [
            found._replace(times=found.times * (micro_batches if per_batch else 1))
            for label, compiled in self.compiled["update"].items()
            for per_batch in [label in ("gradient", "reference", "teacher")]
            for found in find_collectives(compiled.text, chunks)
        ]
        sampling = {label: c.text for label, c in self.compiled.get("sampling", {}).items()}
        cast, decode = (find_collectives(sampling.get(x, ""), 1) for x in ("cast", "decode"))
        steps = self.programs.sampler.sizes.dispatch_steps if self.programs.sampler else 1
        per_token = (x._replace(times=max(1, x.times // steps)) for x in decode if x.in_loop)
        return {
            "per_decoded_token": _totals(per_token),
            "per_rollout": _totals(cast),
            "per_update": _totals(per_update),
            "micro_batches_per_update": micro_batches,
        }

    def _roofline(self) -> dict[str, float]:
        """At the chip's peaks, with full-length responses, and no attention or communication."""
        layout, config, model = self.layout, self.layout.config, self.layout.model
        peak, groups = self._chip.flops * layout.mesh.size, config.rollout.prompts_per_step
        prompts = round(groups * float(self._workload.lengths.mean()))
        new = groups * config.rollout.samples_per_prompt * new_tokens(config)
        token = sample = 0.0
        if sampler := self.programs.sampler:
            step = self.programs.decode_step
            replica_peak = peak / sampler.replicas
            token = max(
                step.needed_bytes / self._chip.hbm_bytes_per_second,
                model.forward_flops(step.batch, step.batch) / replica_peak,
            )
            decode_steps = new / (step.batch * sampler.replicas)
            sample = model.forward_flops(prompts, 0) / peak + decode_steps * token

        counts, optimizer = (prompts + new, new or prompts), config.optimizer
        passes: float = (model.passes_per_gradient + config.model.remat) * optimizer.passes_per_step
        passes += bool(config.algorithm.kl_weight)
        passes += 1 - 1 / optimizer.minibatches_per_step if sampler else 0
        update = model.forward_flops(*counts) * passes / peak
        if teacher := self._workload.teacher:
            update += Network(teacher).forward_flops(*counts) / peak
        return {
            "decode_seconds_per_token": token,
            "sample_seconds": sample,
            "update_seconds": update,
            "step_seconds": sample + update,
        }


def _totals(collectives: Iterable[Collective]) -> Mapping[str, Mapping[str, int]]:
    totals: dict[str, dict[str, int]] = {}
    for kind, size, times, _ in sorted(collectives):
        total = totals.setdefault(kind, {"count": 0, "bytes": 0})
        total["count"] += times
        total["bytes"] += times * size
    return totals
