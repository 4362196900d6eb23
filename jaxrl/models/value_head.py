"""The head of a critic, which gives one number for a position in the place of the logits."""

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from jaxrl.models.layers import Dimension, Hidden, new_param


class ValueHead(nnx.Module):
    """A linear map from a hidden state to a value. A new one gives 0 everywhere.

    Its parameters are shaped as those of transformers' classifiers with one label.
    """

    def __init__(self, hidden_size: int) -> None:
        value = Dimension(axis=None, size=1)
        self.weight = new_param(value, Dimension(axis=None, size=hidden_size), keeps_float32=True)
        self.bias = new_param(value, keeps_float32=True)

    def __call__(self, hidden: Hidden) -> Float[Array, "*batch"]:
        """The values in float32. An accelerator would round the operands of a matrix product."""
        return (hidden.astype(jnp.float32) * self.weight[0]).sum(axis=-1) + self.bias[0]
