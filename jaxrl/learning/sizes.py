"""The one shape of a micro-batch, chosen once from the work and the device."""

import math
from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from jaxrl.config.schema import Config
from jaxrl.errors import InputError
from jaxrl.kernels.attention import DENSE_TOKENS, tree_attention
from jaxrl.kernels.backends import Kernels
from jaxrl.models.architecture import Architecture
from jaxrl.models.model import Model
from jaxrl.parallel.mesh import batch_shards, device_bytes, platform, round_up

_MEMORY_SHARE = 0.25


@dataclass(frozen=True)
class BatchSizes:
    row_tokens: int
    rows_per_shard: int
    head_chunk_tokens: int
    """The positions of one shard whose logits exist at the same time."""
    longest_sample: int
    scan_layers: bool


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
    model: Model,
    mesh: Mesh,
    dtype: str,
    kernels: Kernels,
    prompt_lengths: np.ndarray,
) -> BatchSizes:
    rollout, budget = config.rollout, config.optimizer.micro_batch_tokens_per_shard
    on_cpu, longest = platform(mesh) == "cpu", longest_sample(config, prompt_lengths)
    # A row should hold a whole group, or two small ones. But attention's cost grows with the
    # row, so stop where repeating the prompt in another row adds only an eighth.
    prompt = int(np.quantile(prompt_lengths, 0.9))
    group = prompt - 1 + rollout.samples_per_prompt * new_tokens(config)
    wanted = 2 * group if group <= 128 else min(group, max(8 * prompt, DENSE_TOKENS))
    multiple = 64 if on_cpu and wanted > 256 else 128
    row = round_up(max(wanted, longest), multiple)

    if budget is None:
        scores = row if kernels.rows is tree_attention and row <= DENSE_TOKENS else 0
        token_bytes = _activation_bytes(model.architecture, dtype, scores, config.model.remat)
        fitting = int(_MEMORY_SHARE * device_bytes(mesh) * mesh.shape["tensor"] / token_bytes)
        budget = max(round_up(longest, 128), min(fitting, max(row, 512 if on_cpu else 8192)))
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
    targets = max(1, row // group) * rollout.samples_per_prompt * new_tokens(config) or row
    chunk = min(round_up(rows * targets, 128), 512 if on_cpu else 1024)
    return BatchSizes(row, rows, chunk, longest, scan)


def _activation_bytes(a: Architecture, dtype: str, scores: int, remat: bool) -> int:
    """An estimate of what a token keeps for the backward pass, with `scores` for each head."""
    width = jnp.dtype(dtype).itemsize
    layer = width * (10 * a.hidden_size + 4 * a.intermediate_size)
    layer += (4 + width) * a.num_attention_heads * scores
    if remat:
        return layer + a.num_hidden_layers * width * a.hidden_size
    return layer * a.num_hidden_layers
