"""The C library keeps the memory that a process frees."""

import contextlib
import ctypes


def trim_host_memory() -> None:
    """Give back the hundreds of megabytes that loading, compiling or a burst of requests leave with the allocator."""
    with contextlib.suppress(AttributeError):  # Only glibc has it.
        ctypes.CDLL(None).malloc_trim(0)
