"""What the choice of kernels, and their check, need to know about a model."""

from typing import NamedTuple


class Heads(NamedTuple):
    """One kind of attention layer."""

    query_group: int
    """The query heads for each key-value head."""
    dim: int
    has_window: bool = False
    soft_cap: float | None = None


class ExpertShape(NamedTuple):
    """The sides of an expert's matrices."""

    embed: int
    size: int


class KernelShapes(NamedTuple):
    """A model's compute type, its kinds of attention, and its experts if it has any."""

    dtype: str
    heads: tuple[Heads, ...]
    experts: ExpertShape | None = None

    @property
    def head_dims(self) -> set[int]:
        return {heads.dim for heads in self.heads}

    @property
    def paged_heads(self) -> list[Heads]:
        """The heads as the sampler's cache has them: narrow ones side by side in the widest."""
        widest = max(self.head_dims, default=0)
        return [
            heads._replace(dim=widest, query_group=heads.query_group * (widest // heads.dim))
            for heads in self.heads
        ]
