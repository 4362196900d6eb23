"""The least arithmetic and memory traffic that a step needs, with each prompt computed once."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from benchmarks.job import Step
from benchmarks.peaks import Peaks


@dataclass(frozen=True)
class Shape:
    """Of a decoder with a gated MLP. Norms and biases are too small to count."""

    layer_weights: int
    head_weights: int
    query_width: int
    """Summed over layers, like `cache_width`."""
    cache_width: int
    """One token's keys and values."""

    @classmethod
    def of(cls, config: Mapping[str, Any]) -> "Shape":
        """`config` is a Hugging Face config.json."""
        hidden, heads = config["hidden_size"], config["num_attention_heads"]
        layers, head_dim = config["num_hidden_layers"], config.get("head_dim") or hidden // heads
        query = layers * heads * head_dim
        cache = 2 * layers * config["num_key_value_heads"] * head_dim
        mlp = 3 * layers * config["intermediate_size"]
        return cls(hidden * (2 * query + cache + mlp), hidden * config["vocab_size"], query, cache)

    @staticmethod
    def describes(config: Mapping[str, Any]) -> bool:
        """Whether the model has neither experts nor linear attention, which no floor counts."""
        return not any("expert" in name or name.startswith("linear_") for name in config)

    @property
    def weights(self) -> int:
        return self.layer_weights + self.head_weights

    def flops(self, start: int, stop: int, *, head: bool) -> int:
        """Of a forward pass over these positions, with causal attention."""
        tokens = stop - start
        pairs = tokens * (start + stop + 1) // 2
        weights = self.weights if head else self.layer_weights
        return 2 * weights * tokens + 4 * self.query_width * pairs


class Group(NamedTuple):
    """The token counts of one prompt and its samples."""

    prefix: int
    """The prompt less its last token, which is the input for a sample's first."""
    lengths: list[int]


class Floor(NamedTuple):
    """In seconds."""

    prefill: float
    decode: float
    update: float


def _groups(step: Step, size: int, *, only_trained: bool = False) -> Iterator[Group]:
    for first in range(0, len(step.new_tokens), size):
        kept = [i for i in range(first, first + size) if step.trained[i] or not only_trained]
        if kept:
            yield Group(step.prompt_tokens[first] - 1, [step.new_tokens[i] for i in kept])


def update_flops(shape: Shape, step: Step, group_size: int) -> int:
    """A forward and a backward pass over the trained samples: no padding, nothing twice."""
    return 3 * sum(
        shape.flops(0, prefix, head=False)
        + sum(shape.flops(prefix, prefix + length, head=True) for length in lengths)
        for prefix, lengths in _groups(step, group_size, only_trained=True)
    )


def _decode_steps(shape: Shape, step: Step, group_size: int) -> Iterator[tuple[int, int]]:
    """For each, the FLOPs and the cached tokens read, of the samples that are still going."""
    groups = list(_groups(step, group_size))
    for t in range(max(step.new_tokens)):
        live = [(prefix, n) for prefix, lengths in groups if (n := sum(x > t for x in lengths))]
        flops = sum(n * shape.flops(prefix + t, prefix + t + 1, head=True) for prefix, n in live)
        yield flops, sum(prefix + n * t for prefix, n in live)


def decode_bytes(shape: Shape, step: Step, group_size: int, item_bytes: int) -> int:
    """Every decode step reads the weights and the cache."""
    steps = _decode_steps(shape, step, group_size)
    return item_bytes * sum(shape.weights + shape.cache_width * cached for _, cached in steps)


def step_floor(shape: Shape, step: Step, group_size: int, peaks: Peaks) -> Floor:
    """In float32. A decode step takes the longer of reading the weights and its arithmetic."""
    reading = 4 * shape.weights / peaks.bytes_per_second
    prefill = sum(shape.flops(0, prefix, head=False) for prefix, _ in _groups(step, group_size))
    decode = [flops / peaks.flops for flops, _ in _decode_steps(shape, step, group_size)]
    return Floor(
        prefill / peaks.flops,
        sum(max(reading, seconds) for seconds in decode),
        update_flops(shape, step, group_size) / peaks.flops,
    )
