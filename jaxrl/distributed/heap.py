"""The C heap, in which a CPU device keeps its arrays."""

import ctypes
import platform


def release_freed_memory() -> None:
    """Return the heap's free memory to the system.

    glibc keeps the memory of small arrays after they are freed. A large array is mapped anew, and
    cannot use that memory.
    """
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(ctypes.c_size_t(0))
