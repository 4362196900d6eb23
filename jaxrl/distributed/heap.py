"""On a CPU arrays live in the C heap, where glibc keeps the small ones after they are freed."""

import ctypes
import platform


def release_freed_memory() -> None:
    """Return them to the system: a large array is mapped anew, and cannot take their place."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(ctypes.c_size_t(0))
