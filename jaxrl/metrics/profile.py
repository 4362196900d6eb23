"""A JAX trace of one step."""

import contextlib
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import jax


@contextlib.contextmanager
def traced(step: int, store: Callable[[str, bytes], None]) -> Iterator[None]:
    """Trace the block. `store` gets each file, named as XProf and TensorBoard expect."""
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = 0  # every Python call would slow the host, and bury the phases
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder, profiler_options=options):
            yield
        for file in Path(folder).glob("plugins/profile/*/*"):
            store(f"profile/plugins/profile/{step:06d}/{file.name}", file.read_bytes())
