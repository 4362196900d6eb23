"""What differs in Mosaic GPU between versions of JAX."""

from typing import Any

import jax
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array


def load(ref: Any, layout: Any) -> Array:
    """Read memory into registers. Before jax 0.11, `load` insists on an index."""
    index = [()] if jax.__version_info__ < (0, 11) else []
    return plgpu.load(ref, *index, layout=layout, optimized=False)
