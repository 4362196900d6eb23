"""The process's limit on open files, which is often 1,024 unless it asks for more."""

import contextlib
import resource

_OPEN_FILES = 65536


def raise_open_file_limit() -> None:
    """Make room for many episodes: an event loop takes three files, and a connection two."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _OPEN_FILES if hard < 0 else min(hard, _OPEN_FILES)
    if 0 < soft < wanted:
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
