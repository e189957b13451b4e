"""For processes that are stepwell's own."""

import ctypes
import gc
import os
import platform

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4


def collect_garbage_less_often() -> None:
    """At the default rate, collections take a quarter of the time that importing our libraries does."""
    gc.set_threshold(100_000, 20, 20)


def tune_torch() -> None:
    """Call this before torch is imported."""
    # Huge pages spare large CPU tensors most of their page faults.
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    # oneDNN keeps a compiled kernel for each shape, and packed rows have a new length every time.
    os.environ.setdefault("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "128")
    os.environ.setdefault("LRU_CACHE_CAPACITY", "128")


def keep_freed_memory() -> None:
    """Each step frees its tensors and makes them anew. glibc would get all their pages from the kernel again.

    What is free by now is given back.
    """
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.malloc_trim(0)
        libc.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)
        libc.mallopt(_M_MMAP_MAX, 0)
