"""Each tool's driver, and the fastest settings found for it on 2 cores.

`env` holds variables for the tool's process. The other settings are its driver's.
"""

from typing import Any

from benchmarks.workloads import HIGH_CAP, WORKLOADS

DRIVERS = {
    "jaxrl": "benchmarks.drivers.jaxrl_grpo",
    "baseline": "benchmarks.drivers.jaxrl_grpo",
    "trl": "benchmarks.drivers.trl_grpo",
    "tunix": "benchmarks.drivers.tunix_grpo",
    "llama": "benchmarks.drivers.llama_sampling",
}
"""`baseline` is another checkout of jaxrl, and `llama` is llama.cpp."""
TRAINING_PEERS = ("trl", "tunix")
COMPILING = ("jaxrl", "baseline", "tunix")
"""Their first step is no measure of the later ones."""

# Against page faults, glibc can ask for huge pages, and can keep the memory that is freed.
_HUGE_PAGES = {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"}
_KEEP_MEMORY = _HUGE_PAGES | {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**36)}

SETTINGS: dict[tuple[str, str], dict[str, Any]] = {
    **{(tool, name): {"env": _HUGE_PAGES} for tool in COMPILING for name in WORKLOADS},
    ("trl", "short"): {"micro_batch": 4, "env": _KEEP_MEMORY},
    ("trl", "long-prompt"): {"micro_batch": 1, "env": _KEEP_MEMORY},
    **{("trl", name): {"env": _KEEP_MEMORY} for name, w in WORKLOADS.items() if not w.trains},
    ("llama", "short-sampling"): {"env": _HUGE_PAGES},
}
SETTINGS["tunix", "short"] |= {"micro_batch": 1, "logprob_chunk": 64}
SETTINGS["tunix", "long-prompt"] |= {"micro_batch": 1, "logprob_chunk": 32, "remat": "DECODER"}


def can_run(tool: str, workload: str) -> bool:
    if tool == "llama":  # it decodes every sequence to the cap, which only here nearly all reach
        return workload == "short-sampling"
    if tool == "baseline":  # one that pads its rows to the cap would run out of memory
        return workload != HIGH_CAP
    return tool == "jaxrl" or not WORKLOADS[workload].stop_strings
