"""Keeping freed memory for reuse, which a CPU needs to run the model at speed."""

import ctypes
import platform
from functools import cache

_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3  # glibc's names for mallopt's settings


@cache
def keep_freed_pages() -> None:
    """glibc hands each large temporary back to the kernel, and pays page faults for the next."""
    if platform.libc_ver()[0] == "glibc":
        library = ctypes.CDLL(None)
        library.mallopt(_MMAP_THRESHOLD, 64 << 20)
        library.mallopt(_TRIM_THRESHOLD, 512 << 20)
