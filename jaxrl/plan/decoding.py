"""The decode step that a run can expect: its batch, and the bytes that it needs to read."""

import math
import statistics
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax.sharding import Mesh

from jaxrl.distributed.mesh import bytes_per_device, sharding
from jaxrl.models.model import Model
from jaxrl.plan.workload import Workload
from jaxrl.sampler.sampler import Sampler


@dataclass(frozen=True, kw_only=True)
class DecodeStep:
    """A step of one replica, with every response halfway to its limit."""

    batch: int
    width: int
    """The bucket that holds the batch."""
    context_tokens: int
    """A sequence's mean length, with its prompt."""
    weight_bytes: int
    """The bytes of the weights that every token takes. All bytes are those of one device."""
    expert_bytes: int
    """The bytes of the experts that some token takes, if routes are spread evenly."""
    state_bytes: int
    """The bytes of the sequences' recurrent states."""
    live_bytes: int
    """The bytes of the distinct tokens in the cache, once for each layer that reads them."""
    page_bytes: int
    """Likewise, the bytes of the pages that hold them."""

    @property
    def needed_bytes(self) -> int:
        return self.weight_bytes + self.expert_bytes + self.state_bytes + self.live_bytes


def expected_step(workload: Workload, model: Model, sampler: Sampler) -> DecodeStep:
    sizes = sampler.sizes
    runner = sampler.runner
    prompt = float(workload.lengths.mean())
    response = workload.limits.response_tokens / 2
    distinct = response + prompt / workload.config.rollout.samples_per_prompt
    # Each page table holds a sequence's distinct tokens, but none that are behind its window.
    live = [min(distinct, window or distinct) for window in sizes.windows]
    # On average half of the last page is empty, and half of the first is a copy of the prompt's.
    paged = [tokens + sizes.page_tokens for tokens in live]
    batch = max(1, min(sizes.slots, math.floor(sizes.cache_tokens / statistics.mean(paged))))

    tables_read = [place.table for places in runner.cache_spec.places for place in places]
    token_bytes = bytes_per_device(runner.abstract_state.cache[0]) / sizes.pages / sizes.page_tokens
    state_slots = sizes.states.slots if sizes.states else 1
    weight_bytes, expert_bytes = _weights_read(model, runner.mesh, batch)
    return DecodeStep(
        batch=batch,
        width=next(width for width in sizes.decode_widths if width >= batch),
        context_tokens=round(prompt + response),
        weight_bytes=weight_bytes,
        expert_bytes=expert_bytes,
        state_bytes=batch * bytes_per_device(runner.abstract_state.states) // state_slots,
        live_bytes=round(batch * token_bytes * sum(live[table] for table in tables_read)),
        page_bytes=round(batch * token_bytes * sum(paged[table] for table in tables_read)),
    )


def expert_matrices(model: Model, mesh: Mesh) -> list[jax.ShapeDtypeStruct]:
    """The stacked matrices of all layers' experts, as the sampler has them."""
    stacked = [spec for spec in model.network.param_specs.values() if spec.axes[0] == "experts"]
    return [
        jax.ShapeDtypeStruct(x.shape, model.dtype, sharding=sharding(mesh, x.shape, x.axes))
        for x in stacked
    ]


def _weights_read(model: Model, mesh: Mesh, batch: int) -> tuple[int, int]:
    """The bytes that a batch reads on a device: of the other weights, and of the experts."""
    experts = model.spec.experts
    matrices = expert_matrices(model, mesh)
    active_share = experts.active / experts.count if experts else 0
    chosen_share = 1 - (1 - active_share) ** batch
    numbers = model.network.weights_per_token
    numbers -= active_share * sum(matrix.size for matrix in matrices)
    other_bytes = numbers * jnp.dtype(model.dtype).itemsize / mesh.shape["tensor"]
    return round(other_bytes), round(chosen_share * bytes_per_device(matrices))
