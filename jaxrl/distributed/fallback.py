"""Notice that JAX has fallen back to the CPU, on a machine that has an accelerator."""

import os

import jax
from jax._src import hardware_utils

_RULE = "!" * 80


def cpu_fallback_warning() -> str | None:
    """What to tell the user of a run on the CPU, or None if there is nothing better to run on."""
    chosen_platforms = jax.config.jax_platforms  # type: ignore[attr-defined]
    if chosen_platforms:
        return None
    hides_gpus = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    tpu_chips, _ = hardware_utils.num_available_tpu_chips_and_device_id()
    if tpu_chips:
        accelerator = "a TPU"
        remedy = "Install jaxrl's `tpu` extra."
    elif hardware_utils.has_visible_nvidia_gpu() and not hides_gpus:
        accelerator = "an NVIDIA GPU"
        remedy = (
            "Install jaxrl's `cuda` extra (CUDA 13, for driver 580 or later), or `cuda12` (driver "
            "525 or later). nvidia-smi shows the driver."
        )
    else:
        return None
    return (
        f"JAX has fallen back to the CPU\n{_RULE}\n"
        f"This machine has {accelerator}, but JAX cannot use it, so this runs on the CPU.\n"
        f"{remedy}\nTo use the CPU on purpose, set JAX_PLATFORMS=cpu.\n{_RULE}"
    )
