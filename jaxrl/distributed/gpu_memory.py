"""The share of a GPU's memory that JAX takes for its arrays. This module does not import JAX."""

import math
import os

from jaxrl.errors import InputError

DEFAULT_SHARE = 0.9
"""JAX's own default is 0.75. The rest is for what CUDA, cuDNN and NCCL allocate themselves."""

# JAX reads either name, and does not start its GPU backend if both are set.
_VARIABLE = "XLA_CLIENT_MEM_FRACTION"
_OLDER_VARIABLE = "XLA_PYTHON_CLIENT_MEM_FRACTION"


def raise_gpu_memory_share() -> None:
    """Ask JAX for `DEFAULT_SHARE`, unless the user has chosen a share.

    JAX reads the share once, when its backend starts. A later call changes nothing for it.
    """
    if not _variables_set():
        os.environ[_VARIABLE] = str(DEFAULT_SHARE)


def gpu_memory_share() -> float:
    """The share that a run started in this environment would get."""
    names = _variables_set()
    if not names:
        return DEFAULT_SHARE
    if len(names) > 1:
        raise InputError(f"JAX refuses {_VARIABLE} together with {_OLDER_VARIABLE}; unset one.")
    text = os.environ[names[0]]
    try:
        share = float(text)
    except ValueError:
        share = math.nan
    if not 0 < share <= 1:
        raise InputError(f"{names[0]}={text} must be a number above 0 and at most 1.")
    return share


def _variables_set() -> list[str]:
    return [name for name in (_VARIABLE, _OLDER_VARIABLE) if os.environ.get(name)]
