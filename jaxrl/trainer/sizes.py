"""The shapes of micro-batches, chosen from the work and the device.

Each shape is a compilation. A run's largest shape holds the longest sequence that its config
allows. Smaller ones are for responses of at most 256, 1,024, 4,096, ... tokens, so that an update
pays for the lengths that it has. Where long prefixes would be repeated in many rows, the rows are
made twice as wide, and twice again. A shape never depends on earlier calls, so a resume has the
same.
"""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

from jaxrl.distributed.mesh import batch_shards, platform, round_up, sequence_shards
from jaxrl.errors import InputError
from jaxrl.kernels.xla.attention import DENSE_TOKENS, packed_attention
from jaxrl.kernels.xla.packed_delta import USUAL_SLOTS
from jaxrl.models.model import Model
from jaxrl.models.spec import ModelSpec
from jaxrl.trainer.memory import can_stack_layers, fitting_tokens
from jaxrl.trainer.sequence import CheckedSequence

_SHORTEST_LIMIT = 256
_LIMIT_GROWTH = 4
_ROWS_PER_EXPERT = 128
_CPU_SLOTS = 3
"""A CPU pays dearly for each state, and its rows seldom hold more than one group."""
_ROW_OVER_PREFIX = 8
"""In a row this many times as long as a prefix, repeating the prefix adds little."""


@dataclass(frozen=True, kw_only=True)
class BatchDemand:
    """The sequences that a trainer expects in one call, as groups that share a prompt."""

    groups: int
    group_size: int
    usual_prompt_tokens: int
    longest_prompt_tokens: int
    response_tokens: int
    """The most that a sequence has after its prompt."""
    branches: bool = False
    """Whether sequences may share much more than their prompt, as an episode's turns do."""
    has_sampling_masks: bool = False

    @property
    def longest_positions(self) -> int:
        return self.longest_prompt_tokens + self.response_tokens - 1

    @property
    def group_tokens(self) -> int:
        """The positions of a usual group whose responses all have the full length."""
        return max(1, self.usual_prompt_tokens - 1 + self.group_size * self.response_tokens)


@dataclass(frozen=True, kw_only=True)
class BatchShape:
    """One shard's part of a micro-batch, and the other sizes that its programs are compiled for."""

    row_tokens: int
    rows_per_shard: int
    longest_sample: int
    """The positions of the longest sequence that it is meant for."""
    head_chunk_tokens: int
    """The positions whose logits exist at the same time."""
    scan_layers: bool
    """Whether a repeating block of layers is compiled once. A CPU runs faster without that."""
    stack_layers: bool = False
    """Whether a scan has room for a stacked copy of the layers. Otherwise it picks each in turn."""
    state_slots: int = USUAL_SLOTS
    """The levels of a forest for which linear attention holds a state."""

    @property
    def tokens(self) -> int:
        """The positions of a shard. It has room for as many predictions."""
        return self.rows_per_shard * self.row_tokens


class BatchSizer:
    """Gives the shape for the sequences of a call."""

    def __init__(self, model: Model, demand: BatchDemand | None, budget: int | None) -> None:
        """`budget` is the user's `micro_batch_tokens_per_shard`, if any."""
        self._model = model
        self._budget = budget
        self.expected_shapes = self._shapes_for(demand) if demand else []
        """The shapes for the demand, smallest first. None has more tokens than the last."""

    @property
    def full_length_shape(self) -> BatchShape:
        """The usual shape for the longest sequences. The last expected shape may be wider."""
        longest = self.expected_shapes[-1].longest_sample
        return next(shape for shape in self.expected_shapes if shape.longest_sample == longest)

    def shapes_for(self, sequences: Sequence[CheckedSequence]) -> list[BatchShape]:
        """The usual shape for these sequences, and then the wider ones that there is memory for."""
        longest = max(sequence.positions for sequence in sequences)
        shape = next((x for x in self.expected_shapes if x.longest_sample >= longest), None)
        if shape:
            most_tokens = self.expected_shapes[-1].tokens
        else:
            check_budget(self._budget, longest)
            demand = _demand_of(sequences)
            shape = self._shape(demand, self._budget)
            most_tokens = self._widest(demand, shape).tokens
        shapes = [shape]
        while (row := min(2 * shapes[-1].row_tokens, most_tokens)) > shapes[-1].row_tokens:
            rows = max(1, shape.tokens // row)
            shapes.append(replace(shape, row_tokens=row, rows_per_shard=rows))
        return shapes

    def with_levels(self, shape: BatchShape, levels: int) -> BatchShape:
        """The shape, with states enough for a forest of so many levels."""
        if self._model.spec.delta_net is None or levels <= shape.state_slots:
            return shape
        return replace(shape, state_slots=round_up(levels, USUAL_SLOTS))

    def _shapes_for(self, demand: BatchDemand) -> list[BatchShape]:
        check_budget(self._budget, demand.longest_positions)
        largest = self._shape(demand, self._budget)
        shapes = []
        limit = _SHORTEST_LIMIT
        while limit < demand.response_tokens:
            smaller = replace(demand, response_tokens=limit)
            shape = self._shape(smaller, self._budget, largest.tokens)
            shapes.append(replace(shape, head_chunk_tokens=largest.head_chunk_tokens))
            limit *= _LIMIT_GROWTH
        widest = self._widest(demand, largest)
        return [*shapes, largest] if widest == largest else [*shapes, largest, widest]

    def _widest(self, demand: BatchDemand, shape: BatchShape) -> BatchShape:
        """One row that holds the longest prefix several times, if that has more than `shape`."""
        prefix = demand.longest_positions if demand.branches else demand.usual_prompt_tokens
        of_shard = math.ceil(demand.groups / batch_shards(self._model.mesh)) * demand.group_tokens
        of_kernel = self._model.kernels.wide_row_tokens
        wanted = round_up(min(_ROW_OVER_PREFIX * prefix, of_shard, of_kernel), 128)
        row = min(wanted, self._budget or fitting_tokens(self._model, wanted)) // 128 * 128
        row = self._splittable(row)
        return replace(shape, row_tokens=row, rows_per_shard=1) if row > shape.tokens else shape

    def _shape(
        self, demand: BatchDemand, budget: int | None, most_tokens: int | None = None
    ) -> BatchShape:
        mesh = self._model.mesh
        on_cpu = platform(mesh) == "cpu"
        longest = min(demand.longest_positions, budget or demand.longest_positions)
        # A row should hold a whole group, or two small ones. But a wide row takes memory, so stop
        # where repeating the prompt in another row adds little.
        group = demand.group_tokens
        enough = max(_ROW_OVER_PREFIX * demand.usual_prompt_tokens, DENSE_TOKENS)
        wanted = 2 * group if group <= 128 else min(group, enough)
        row = round_up(max(wanted, longest), 64 if on_cpu and wanted > 256 else 128)

        if budget is None:
            for_experts = round_up(_tokens_for_experts(self._model.spec), row)
            of_device = max(512 if on_cpu else 8192, for_experts)
            efficient = max(row, of_device * sequence_shards(mesh))
            budget = max(round_up(longest, 128), min(fitting_tokens(self._model, row), efficient))
        budget = min(budget, most_tokens or budget)
        if budget < row:
            aligned = budget // 128 * 128
            row = aligned if aligned >= longest else budget
        row = self._splittable(row)

        # No more rows than a call can fill, spread evenly over its micro-batches.
        rows_per_group = math.ceil(group / row) if group > row else 1 / (row // group)
        needed_rows = math.ceil(demand.groups * rows_per_group / batch_shards(mesh))
        batches = math.ceil(needed_rows / max(1, budget // row))
        rows = math.ceil(needed_rows / batches)
        # The head runs in whole chunks, so one should not be far larger than the responses.
        targets = max(1, row // group) * demand.group_size * demand.response_tokens or row
        head_chunk = min(round_up(rows * targets, 128), 512 if on_cpu else 1024)
        # A CPU's tiles skip all that no query sees, and one wide row packs better than several.
        if on_cpu and row > 256 and self._model.kernels.packed_attention is not packed_attention:
            row *= rows
            rows = 1
        return BatchShape(
            row_tokens=row,
            rows_per_shard=rows,
            longest_sample=longest,
            head_chunk_tokens=head_chunk,
            scan_layers=not on_cpu,
            stack_layers=not on_cpu and can_stack_layers(self._model),
            state_slots=_CPU_SLOTS if on_cpu else USUAL_SLOTS,
        )

    def _splittable(self, row_tokens: int) -> int:
        """The least width from `row_tokens` on that the sequence axis divides, aligned as it is."""
        alignment = math.gcd(row_tokens, 128)
        return round_up(row_tokens, math.lcm(alignment, sequence_shards(self._model.mesh)))


def _tokens_for_experts(spec: ModelSpec) -> int:
    """A micro-batch reads every expert and adds to its gradient, so each should get enough rows."""
    if spec.experts is None or not spec.expert_layers:
        return 0
    return _ROWS_PER_EXPERT * spec.experts.count // spec.experts.active


def check_budget(budget: int | None, longest_positions: int) -> None:
    if budget is not None and budget < longest_positions:
        raise InputError(
            f"optimizer.micro_batch_tokens_per_shard={budget} cannot hold the longest prompt "
            f"with its longest response; it must be at least {longest_positions}."
        )


def _demand_of(sequences: Sequence[CheckedSequence]) -> BatchDemand:
    """The demand of one call, rounded up so that similar calls share a shape."""
    group_sizes = Counter(sequence.prompt_tokens.tobytes() for sequence in sequences)
    response = _bucket(max(len(sequence.tokens) for sequence in sequences), least=16)
    longest = _bucket(max(len(x.prompt_tokens) + len(x.tokens) for x in sequences), least=32)
    prompt = _bucket(max(len(sequence.prompt_tokens) for sequence in sequences), least=16)
    return BatchDemand(
        groups=_bucket(len(group_sizes), least=1),
        group_size=_bucket(max(group_sizes.values()), least=1),
        usual_prompt_tokens=prompt,
        # The longest prompt need not have the longest response.
        longest_prompt_tokens=min(prompt, longest - response + 1),
        response_tokens=response,
        branches=True,
    )


def _bucket(count: int, least: int) -> int:
    """The next power of two. Above 1,024, where memory matters, there are three sizes between."""
    power = max(least, 1 << (count - 1).bit_length())
    return power if power <= 1024 else round_up(count, power // 8)
