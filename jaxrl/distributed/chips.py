"""What one JAX device of a known kind can do. A 7x chip is two devices."""

from typing import NamedTuple

_GIB = 2**30


class Chip(NamedTuple):
    flops: float
    """The published dense bfloat16 peak."""
    hbm_bytes_per_second: float
    """The published memory bandwidth."""
    hbm_bytes: int = 0
    """What the TPU compiler lets programs use. A GPU's limit is asked of the device."""


CHIPS = {
    "TPU v4": Chip(275e12, 1.2e12, int(30.75 * _GIB)),
    "TPU v5 lite": Chip(197e12, 819e9, int(15.75 * _GIB)),
    "TPU v5": Chip(459e12, 2.765e12, int(95.74 * _GIB)),
    "TPU v6 lite": Chip(918e12, 1.64e12, int(31.25 * _GIB)),
    "TPU7x": Chip(1153e12, 3.69e12, int(94.75 * _GIB)),
    "NVIDIA A100-SXM4-40GB": Chip(312e12, 1.555e12),
    "NVIDIA A100-SXM4-80GB": Chip(312e12, 2.039e12),
    "NVIDIA H100 80GB HBM3": Chip(989e12, 3.35e12),
    "NVIDIA H200": Chip(989e12, 4.8e12),
}
