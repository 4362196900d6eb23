"""A run on a given pod: whether it fits, what its devices exchange, and how fast it could be."""

import dataclasses
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from jaxrl.distributed.chips import CHIPS
from jaxrl.distributed.mesh import batch_shards, device_bytes, platform, sequence_shards
from jaxrl.plan.collectives import Collective, find_collectives
from jaxrl.plan.decoding import expected_step, expert_matrices
from jaxrl.plan.programs import WIDEST, Compiled, plan_phases
from jaxrl.plan.traffic import open_loops, step_bytes
from jaxrl.plan.workload import Workload
from jaxrl.run.describe import describe_layout, describe_micro_batch
from jaxrl.trainer.experts import USUAL_ROUNDS
from jaxrl.trainer.sizes import BatchShape

_GIB = 2**30


class PodPlan:
    """The programs of a run, compiled for devices that need not be there."""

    def __init__(self, workload: Workload, devices: list[Any]) -> None:
        self.engine = workload.engine(devices)
        self.phases = plan_phases(workload, self.engine)
        self.compiled: dict[str, dict[str, Compiled]] = {name: {} for name in self.phases}
        self._workload = workload
        self._config = workload.config
        self._model = self.engine.trainer.model
        self._shape = self.engine.trainer.sizer.full_length_shape
        self._chip = CHIPS[devices[0].device_kind]
        self._hbm_bytes = device_bytes(self._model.mesh)

    def compile(self, announce: Callable[[str], None]) -> None:
        """Compile every program, unless the arrays alone are too large."""
        if self._peak() <= self._hbm_bytes:
            for name, phase in self.phases.items():
                for label, program in phase.programs.items():
                    announce(f"compiling {name}: {label}")
                    self.compiled[name][label] = program.compile()

    def _memory(self) -> dict[str, dict[str, int]]:
        code = sum(c.code_bytes for phase in self.compiled.values() for c in phase.values())
        memory = {}
        for name, phase in self.phases.items():
            parts = dict(phase.held)
            compiled = self.compiled[name].values()
            if compiled:
                parts |= {"temporaries": max(c.temporary_bytes for c in compiled), "code": code}
            memory[name] = parts | {"total": sum(parts.values())}
        return memory

    def _peak(self) -> int:
        return max(parts["total"] for parts in self._memory().values())

    def describe(self) -> dict[str, Any]:
        sampler = self.engine.sampler
        result = {
            "layout": describe_layout(self.engine),
            "cache_tokens_per_replica": sampler and sampler.sizes.cache_tokens,
            "decode": self.describe_decode(),
            "sampler": sampler and dataclasses.asdict(sampler.sizes),
            "micro_batch": describe_micro_batch(self.engine.trainer),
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
        sampler = self.engine.sampler
        if sampler is None:
            return None
        step = expected_step(self._workload, self._model, sampler)
        described = {
            "batch": step.batch * sampler.replicas,
            "context_tokens": step.context_tokens,
            "bytes_needed": step.needed_bytes,
        }
        compiled = self.compiled["sampling"].get("decode")
        on_gpu = platform(self._model.mesh) == "gpu"
        # The reference kernel is compiled for each length of the list of pages, as it is needed.
        if on_gpu and compiled and compiled.text and sampler.sizes.skips_padding:
            # The text does not show what the Mosaic kernels read of these arrays.
            arrays = [sampler.runner.abstract_state.cache[0]]
            unseen_bytes = step.page_bytes
            if self._model.kernels.experts_name == "Mosaic GPU":
                arrays += expert_matrices(self._model, sampler.runner.mesh)
                unseen_bytes += step.expert_bytes
            shapes = {array.sharding.shard_shape(array.shape) for array in arrays}
            described["bytes_moved"] = step_bytes(compiled.text, shapes) + unseen_bytes
            described["host_driven_loops"] = open_loops(compiled.text)
        return described

    def advice(self) -> str:
        """The message for a run that does not fit."""
        config = self._config
        hbm = self._hbm_bytes
        peak = self._peak()
        changes: dict[str, None] = {}
        for parts in self._memory().values():
            if parts["total"] <= hbm:
                continue
            state = parts["weights"] * 2 + parts["optimizer"] + parts["reference"]
            critic = parts.get("critic_weights", 0) + parts.get("critic_optimizer", 0)
            state += critic
            if state > hbm / 2 or "gradients" in parts:
                changes["use a larger --topology"] = None
                if self._model.mesh.shape["data"] > 1:
                    changes["lower mesh.data, so that more devices share the weights"] = None
                if not config.model.lora_rank:
                    changes["set model.lora_rank, to train an adapter"] = None
                if parts["reference"] and config.algorithm.kl_weight:
                    changes["set algorithm.kl_weight to 0, which drops the reference"] = None
                if critic and not config.model.lora_rank:
                    changes["set critic.path to a smaller model"] = None
            if "kv_cache" in parts:
                changes["raise mesh.sampler_tensor"] = None
                changes["lower rollout.cache_tokens_per_replica or rollout.max_new_tokens"] = None
            elif state < hbm:
                if not config.model.remat:
                    changes["set model.remat"] = None
                if self._model.spec.expert_layers and self._model.mesh.shape["fsdp"] > 1:
                    changes["raise mesh.expert, so that a device gathers fewer experts"] = None
                changes["raise mesh.sequence, so that more devices share a row"] = None
                changes["lower optimizer.micro_batch_tokens_per_shard, or raise mesh.tensor"] = None
        bound = "" if self.compiled["update"] else "at least "
        return (
            f"The run does not fit: it needs {bound}{peak / _GIB:.1f} GiB on a device that has "
            f"{hbm / _GIB:.1f}. To change that:\n  " + "\n  ".join(changes)
        )

    def _micro_batches(self, shape: BatchShape) -> int:
        """The micro-batches of an update, if every response has the longest length."""
        rollout = self._config.rollout
        row_tokens = shape.row_tokens
        prompt = round(float(self._workload.lengths.mean())) - 1
        response = self._workload.limits.response_tokens
        responses_per_row = max(1, (row_tokens - prompt) // max(1, response))
        rows_per_group = math.ceil(rollout.samples_per_prompt / responses_per_row)
        groups_per_row = max(1, row_tokens // (prompt + rollout.samples_per_prompt * response))
        groups = rollout.prompts_per_step / self._config.optimizer.minibatches_per_step
        rows = groups * rows_per_group / groups_per_row
        return math.ceil(rows / shape.rows_per_shard / batch_shards(self._model.mesh))

    def _update_collectives(self, phase: str, shape: BatchShape) -> Iterator[Collective]:
        predictions = shape.tokens / sequence_shards(self._model.mesh)
        chunks = math.ceil(predictions / shape.head_chunk_tokens)
        for label, compiled in self.compiled[phase].items():
            if label.startswith(WIDEST):
                continue
            calls = 1 if label in ("norm", "optimizer") else self._micro_batches(shape)
            for found in find_collectives(compiled.text, chunks, USUAL_ROUNDS):
                yield found._replace(times=found.times * calls)

    def _collectives(self) -> dict[str, Any]:
        per_update = list(self._update_collectives("update", self._shape))
        if critic := self.engine.algorithm.critic:
            per_update += self._update_collectives("critic", critic.trainer.sizer.full_length_shape)
        texts = {label: each.text for label, each in self.compiled.get("sampling", {}).items()}
        steps = self.engine.sampler.sizes.dispatch_steps if self.engine.sampler else 1
        per_token = [
            found._replace(times=max(1, found.times // steps))
            for found in find_collectives(texts.get("decode", ""), 1)
            if found.in_loop
        ]
        return {
            "per_decoded_token": _totals(per_token),
            "per_rollout": _totals(find_collectives(texts.get("cast", ""), 1)),
            "per_update": _totals(per_update),
            "micro_batches_per_update": self._micro_batches(self._shape),
        }

    def _roofline(self) -> dict[str, float]:
        """The times at the chip's peaks, for the longest responses, with only weight products."""
        config = self._config
        network = self._model.network
        sampler = self.engine.sampler
        peak = self._chip.flops * self._model.mesh.size
        groups = config.rollout.prompts_per_step
        samples = groups * config.rollout.samples_per_prompt
        prompt_tokens = round(groups * float(self._workload.lengths.mean()))
        new_tokens = samples * self._workload.limits.response_tokens
        token_seconds = 0.0
        sample_seconds = 0.0
        if sampler:
            step = expected_step(self._workload, self._model, sampler)
            token_seconds = max(
                step.needed_bytes / self._chip.hbm_bytes_per_second,
                network.forward_flops(step.batch, step.batch) / (peak / sampler.replicas),
            )
            decode_steps = new_tokens / (step.batch * sampler.replicas)
            prefill_seconds = network.forward_flops(prompt_tokens, 0) / peak
            sample_seconds = prefill_seconds + decode_steps * token_seconds

        tokens = prompt_tokens + new_tokens
        targets = new_tokens or prompt_tokens
        gradient_passes = network.passes_per_gradient + config.model.remat
        gradient_passes *= config.optimizer.passes_per_step
        passes: float = gradient_passes
        if sampler:  # All minibatches but the first take a forward pass of the old policy.
            passes += 1 - 1 / config.optimizer.minibatches_per_step
        update_flops = passes * network.forward_flops(tokens, targets)
        for frozen in self.engine.algorithm.frozen_models.values():
            update_flops += frozen.model.network.forward_flops(tokens, targets)
        if critic := self.engine.algorithm.critic:  # One more pass gives the values.
            critic_flops = critic.trainer.model.network.forward_flops(tokens, targets)
            update_flops += (gradient_passes + 1) * critic_flops
        return {
            "decode_seconds_per_token": token_seconds,
            "sample_seconds": sample_seconds,
            "update_seconds": update_flops / peak,
            "step_seconds": sample_seconds + update_flops / peak,
        }


def _totals(collectives: Iterable[Collective]) -> Mapping[str, Mapping[str, int]]:
    totals: dict[str, dict[str, int]] = {}
    for collective in sorted(collectives):
        total = totals.setdefault(collective.kind, {"count": 0, "bytes": 0})
        total["count"] += collective.times
        total["bytes"] += collective.times * collective.result_bytes
    return totals
