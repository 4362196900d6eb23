"""The shapes of a micro-batch, chosen once from the work and the device.

The largest holds the longest sample that the config allows. Smaller ones are for responses of at
most 256, 1,024, 4,096, ... tokens, so that an update pays for the lengths that it has.
"""

import functools
import math
from dataclasses import dataclass, replace

import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from jaxrl.config.schema import Config
from jaxrl.distributed.mesh import batch_shards, device_bytes, platform, round_up
from jaxrl.errors import InputError
from jaxrl.kernels.attention import DENSE_TOKENS, tree_attention
from jaxrl.kernels.backends import Kernels
from jaxrl.models.network import Network
from jaxrl.models.spec import ModelSpec

_MEMORY_SHARE = 0.25
_SHORTEST_LIMIT = 256
_LIMIT_GROWTH = 4
"""Each shape is compiled, so there are few. A wide row is filled with several short samples."""


@dataclass(frozen=True)
class BatchShape:
    """One shard's part of a micro-batch, for samples of up to `longest_sample` positions."""

    row_tokens: int
    rows_per_shard: int
    longest_sample: int


@dataclass(frozen=True)
class BatchSizes:
    """The largest micro-batch, the settings of the update's programs, and the smaller shapes."""

    row_tokens: int
    rows_per_shard: int
    head_chunk_tokens: int
    """The positions of one shard whose logits exist at the same time."""
    longest_sample: int
    scan_layers: bool
    smaller: tuple[BatchShape, ...] = ()
    """Smallest first. None has more tokens than the largest, whose memory a plan reports."""

    @property
    def largest(self) -> BatchShape:
        return BatchShape(
            row_tokens=self.row_tokens,
            rows_per_shard=self.rows_per_shard,
            longest_sample=self.longest_sample,
        )

    def shape_for(self, longest: int) -> BatchShape:
        """The smallest shape that holds a sample of `longest` positions."""
        holding = (shape for shape in self.smaller if shape.longest_sample >= longest)
        return next(holding, self.largest)


def new_tokens(config: Config) -> int:
    """A conversation's length has its responses in it. An agent's row counts as one token."""
    if config.rollout.agent:
        return (config.rollout.max_context_tokens or 0) - 1
    return 0 if config.algorithm.supervised else config.rollout.max_new_tokens


def longest_sample(config: Config, prompt_lengths: np.ndarray) -> int:
    budget = config.optimizer.micro_batch_tokens_per_shard
    longest = int(prompt_lengths.max()) - 1 + new_tokens(config)
    if budget is not None and budget < longest:
        raise InputError(
            f"optimizer.micro_batch_tokens_per_shard={budget} cannot hold the longest prompt "
            f"with its longest response; it must be at least {longest}."
        )
    return longest


def choose_sizes(
    config: Config,
    model: Network,
    mesh: Mesh,
    dtype: str,
    kernels: Kernels,
    prompt_lengths: np.ndarray,
) -> BatchSizes:
    longest_sample(config, prompt_lengths)  # refuses a budget that cannot hold it
    sizes_for = functools.partial(_sizes_for, config, model, mesh, dtype, kernels, prompt_lengths)
    largest = sizes_for(new_tokens(config))
    smaller = []
    limit = _SHORTEST_LIMIT
    while limit < new_tokens(config):
        smaller.append(sizes_for(limit, largest.rows_per_shard * largest.row_tokens).largest)
        limit *= _LIMIT_GROWTH
    return replace(largest, smaller=tuple(smaller))


def _sizes_for(
    config: Config,
    model: Network,
    mesh: Mesh,
    dtype: str,
    kernels: Kernels,
    prompt_lengths: np.ndarray,
    response_tokens: int,
    most_tokens: int | None = None,
) -> BatchSizes:
    """The sizes for responses of up to `response_tokens`, with at most `most_tokens` a shard."""
    rollout = config.rollout
    budget = config.optimizer.micro_batch_tokens_per_shard
    on_cpu = platform(mesh) == "cpu"
    longest = int(prompt_lengths.max()) - 1 + response_tokens
    # A row should hold a whole group, or two small ones. But attention's cost grows with the
    # row, so stop where repeating the prompt in another row adds only an eighth.
    prompt = int(np.quantile(prompt_lengths, 0.9))
    group = prompt - 1 + rollout.samples_per_prompt * response_tokens
    wanted = 2 * group if group <= 128 else min(group, max(8 * prompt, DENSE_TOKENS))
    multiple = 64 if on_cpu and wanted > 256 else 128
    row = round_up(max(wanted, longest), multiple)

    if budget is None:
        scores = row if kernels.rows is tree_attention and row <= DENSE_TOKENS else 0
        token_bytes = _activation_bytes(model.spec, dtype, scores, config.model.remat)
        fitting = int(_MEMORY_SHARE * device_bytes(mesh) * mesh.shape["tensor"] / token_bytes)
        budget = max(round_up(longest, 128), min(fitting, max(row, 512 if on_cpu else 8192)))
    budget = min(budget, most_tokens or budget)
    if budget < row:
        aligned = budget // 128 * 128
        row = aligned if aligned >= longest else budget

    # No more rows than an update can fill, spread evenly over its micro-batches.
    rows_per_group = math.ceil(group / row) if group > row else 1 / (row // group)
    groups = math.ceil(rollout.prompts_per_step / config.optimizer.minibatches_per_step)
    needed = math.ceil(groups * rows_per_group / batch_shards(mesh))
    rows = math.ceil(needed / math.ceil(needed / (budget // row)))
    # A scan compiles far faster, but holds a stacked copy of the layers and of their gradient.
    numbers = model.size + model.count(model.trained)
    stacked = numbers * jnp.dtype(dtype).itemsize * mesh.shape["data"] / mesh.size
    scan = not on_cpu and stacked <= device_bytes(mesh) / 8
    # The head runs in whole chunks, so one should not be far larger than the responses.
    targets = max(1, row // group) * rollout.samples_per_prompt * response_tokens or row
    chunk = min(round_up(rows * targets, 128), 512 if on_cpu else 1024)
    return BatchSizes(row, rows, chunk, longest, scan)


def _activation_bytes(a: ModelSpec, dtype: str, scores: int, remat: bool) -> int:
    """An estimate of what a token keeps for the backward pass, with `scores` for each head."""
    width = jnp.dtype(dtype).itemsize
    layer = width * (10 * a.hidden_size + 4 * a.intermediate_size)
    layer += (4 + width) * a.num_attention_heads * scores
    if remat:
        return layer + a.num_hidden_layers * width * a.hidden_size
    return layer * a.num_hidden_layers
