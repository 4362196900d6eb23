"""JAX's persistent compilation cache, and compiling in the background."""

import contextlib
import os
import re
import sys
import threading
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax

_CACHE_DEFAULTS = {
    "jax_compilation_cache_max_size": 4 * 2**30,
    "jax_persistent_cache_min_compile_time_secs": 0.2,
}
_CACHE_FAILURE = r"Error \w+ persistent compilation cache entry for '.*?': (.*)"


def configure_cache() -> None:
    """Give a lone process a compilation cache in the user's cache folder.

    Call it once the processes have joined. JAX's own settings win over these defaults.
    """
    if not isinstance(warnings.showwarning, _OneCacheWarning):
        warnings.showwarning = _OneCacheWarning(warnings.showwarning)
    if jax.process_count() > 1:
        # Only process 0 writes, so a folder on one host would spare the others nothing.
        if jax.default_backend() == "cpu" and jax.__version_info__ >= (0, 11):
            # On jax 0.12.1 their collectives hang unless all have compiled the very same module:
            # so none may come from the persistent cache, or hold the paths of its sources.
            jax.config.update("jax_traceback_in_locations_limit", 0)
            jax.config.update("jax_enable_compilation_cache", False)
        return
    settings = jax.config.values
    if settings["jax_compilation_cache_dir"] is not None:
        return
    with contextlib.suppress(OSError, RuntimeError):  # no home, or a read-only one
        home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        folder = home / "jaxrl" / "compiled"
        if settings["jax_enable_compilation_cache"]:
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        if os.access(folder, os.W_OK):
            jax.config.update("jax_compilation_cache_dir", str(folder))
            for name, value in _CACHE_DEFAULTS.items():
                if name.upper() not in os.environ:
                    jax.config.update(name, value)


class _OneCacheWarning:
    """Shows Python's warnings. Of a full or damaged cache, JAX would give two for each program."""

    def __init__(self, show: Callable[..., None]) -> None:
        self._show = show
        self._has_warned = False

    def __call__(self, message: Warning | str, *place: Any, **options: Any) -> None:
        failure = re.match(_CACHE_FAILURE, str(message))
        if not failure:
            self._show(message, *place, **options)
        elif not self._has_warned:
            self._has_warned = True
            folder = jax.config.values["jax_compilation_cache_dir"]
            print(
                f"warning: the compilation cache in {folder} failed ({failure[1]:.200}), so "
                "programs are compiled anew; it is safe to delete that folder",
                file=sys.stderr,
            )


class BackgroundCompile:
    """A thread that compiles programs, so that JAX finds them ready when they are first called."""

    def __init__(self, compile_programs: Callable[[], None]) -> None:
        def attempt() -> None:
            with contextlib.suppress(Exception):  # the first call will raise it again
                compile_programs()

        self._thread = threading.Thread(target=attempt, name="compile ahead")
        self._thread.start()

    def close(self) -> None:
        """Wait until the thread has finished."""
        self._thread.join()
