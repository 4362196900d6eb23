"""The speed and memory of known accelerators, by JAX's `device_kind`."""

from typing import NamedTuple

_GIB = 2**30


class Chip(NamedTuple):
    """What one JAX device can do. A TPU7x chip is two devices."""

    flops: float
    """The published dense bfloat16 peak."""
    hbm_bytes_per_second: float
    """The published memory bandwidth."""
    hbm_bytes: int = 0
    """What the TPU compiler lets programs use. A GPU's limit is asked of the device."""


CHIPS = {
    "TPU v4": Chip(flops=275e12, hbm_bytes_per_second=1.2e12, hbm_bytes=int(30.75 * _GIB)),
    "TPU v5 lite": Chip(flops=197e12, hbm_bytes_per_second=819e9, hbm_bytes=int(15.75 * _GIB)),
    "TPU v5": Chip(flops=459e12, hbm_bytes_per_second=2.765e12, hbm_bytes=int(95.74 * _GIB)),
    "TPU v6 lite": Chip(flops=918e12, hbm_bytes_per_second=1.64e12, hbm_bytes=int(31.25 * _GIB)),
    "TPU7x": Chip(flops=1153e12, hbm_bytes_per_second=3.69e12, hbm_bytes=int(94.75 * _GIB)),
    "NVIDIA A100-SXM4-40GB": Chip(flops=312e12, hbm_bytes_per_second=1.555e12),
    "NVIDIA A100-SXM4-80GB": Chip(flops=312e12, hbm_bytes_per_second=2.039e12),
    "NVIDIA H100 80GB HBM3": Chip(flops=989e12, hbm_bytes_per_second=3.35e12),
    "NVIDIA H200": Chip(flops=989e12, hbm_bytes_per_second=4.8e12),
}
