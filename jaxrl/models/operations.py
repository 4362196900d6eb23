"""What the transformer asks of its caller: the parts that differ between sampling and training.

The sampler's operations work on one device, under `shard_map`, and read and write its caches. The
trainer's work on packed rows, with no cache, and leave most of the sharding to the compiler.
"""

from typing import Any, Protocol

from jax.typing import DTypeLike
from jaxtyping import Array, Float

from jaxrl.distributed.mesh import Axes
from jaxrl.kernels.attention import AttentionOptions
from jaxrl.kernels.delta import DeltaInputs
from jaxrl.kernels.experts import ExpertInputs
from jaxrl.models.layers import Matrix


class Operations(Protocol):
    """The embeddings, the mixers' cores, the experts' products, and the sharding of activations."""

    @property
    def tensor_shards(self) -> int:
        """The devices of which this one sees its own slice of a parameter; 1 if it sees all."""

    def embed(self, table: Matrix, ids: Array, dtype: DTypeLike) -> Float[Array, "*batch embed"]:
        """The table's row for each id, in `dtype`."""

    def attend(
        self, q: Array, k: Array, v: Array, cache: Any, options: AttentionOptions
    ) -> tuple[Array, Any]:
        """Softmax attention over arrays of the shape [*batch, heads, dim], and the new cache."""

    def recur(
        self, inputs: DeltaInputs, cache: Any
    ) -> tuple[Float[Array, "*batch key_heads group value_dim"], Any]:
        """The convolution and the gated delta rule, and the new cache."""

    def run_experts(self, inputs: ExpertInputs) -> Float[Array, "*batch embed"]:
        """For each token, the weighted sum of its experts' outputs."""

    def constrain(self, x: Array, axes: Axes) -> Array:
        """Tell the compiler how to shard an activation, given its logical axes."""


class LayerCaches(Protocol):
    """The sampler's cache of each layer, by layer number. Layers may share an array."""

    def __getitem__(self, layer: int) -> Any: ...

    def __setitem__(self, layer: int, cache: Any) -> None: ...
