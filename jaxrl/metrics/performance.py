"""How fast a step was, and how much of the hardware it used."""

import functools
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl.distributed.chips import CHIPS
from jaxrl.models.network import Network
from jaxrl.types import TokenCounts

_COMPILE_EVENT = "/jax/core/compile/backend_compile_duration"


class Compilations:
    """Counts this process's compilations, and reports each one's start and end."""

    def __init__(self, report: Callable[[str | None], None]) -> None:
        """`report` gets the program's name at the start, and None at the end."""
        self.count = 0
        self._report = report
        jax.monitoring.register_scalar_listener(self._started)
        jax.monitoring.register_event_duration_secs_listener(self._ended)

    def _started(self, event: str, value: float, **details: Any) -> None:
        if event == _COMPILE_EVENT:
            self._report(details.get("fun_name", ""))

    def _ended(self, event: str, duration_secs: float, **details: Any) -> None:
        if event == _COMPILE_EVENT:
            self.count += 1
            self._report(None)

    def close(self) -> None:
        jax.monitoring.unregister_scalar_listener(self._started)
        jax.monitoring.unregister_event_duration_listener(self._ended)


def performance_metrics(
    network: Network,
    counts: TokenCounts,
    *,
    update_flops: float,
    peak_flops: float,
    sample_seconds: float,
    update_seconds: float,
) -> dict[str, float]:
    useful_tokens = counts.prefill_tokens - counts.recomputed_tokens + counts.decoded_tokens
    flops = network.forward_flops(useful_tokens, counts.decoded_tokens) + update_flops
    seconds = sample_seconds + update_seconds
    return {
        "perf/step_seconds": seconds,
        "perf/sample_seconds": sample_seconds,
        "perf/update_seconds": update_seconds,
        "perf/wait_seconds": sum(counts.wait_seconds.values(), 0.0),
        "perf/tokens_per_second": (counts.decoded_tokens + counts.given_tokens) / seconds,
        "perf/decode_steps": counts.decode_steps,
        "perf/decode_batch": counts.decoded_tokens / max(1, counts.decode_steps),
        "perf/cache_use": counts.live_tokens / max(1, counts.held_tokens),
        "perf/prefill_tokens": counts.prefill_tokens,
        "perf/preemptions": counts.preemptions,
        "perf/mfu": flops / seconds / peak_flops,
    }


@functools.cache
def peak_flops(dtype: str) -> float:
    """The peak of all devices together: the published one, or the best of a few large products."""
    device = jax.local_devices()[0]
    if device.device_kind in CHIPS:
        return CHIPS[device.device_kind].flops * jax.device_count()
    on_cpu = device.platform == "cpu"
    size = 1024 if on_cpu else 8192
    matrix = jax.device_put(np.ones((size, size), jnp.dtype(dtype)), device)
    seconds = []
    for _ in range(5):
        start = time.perf_counter()
        (matrix @ matrix).block_until_ready()
        seconds.append(time.perf_counter() - start)
    # The CPU devices of one process share its cores.
    return 2 * size**3 / min(seconds) * (jax.process_count() if on_cpu else jax.device_count())
