"""Keeps freed memory in the process while it works."""

import ctypes
import platform
from collections.abc import Iterator
from contextlib import contextmanager

_TRIM_THRESHOLD, _MMAP_MAX = -1, -4  # the numbers of mallopt's options
_WHILE_WORKING = {_MMAP_MAX: 0, _TRIM_THRESHOLD: 2**30}
_DEFAULTS = {_MMAP_MAX: 65536, _TRIM_THRESHOLD: 2**26}


@contextmanager
def reusing_freed_memory() -> Iterator[None]:
    """glibc returns large blocks to the system, so each step would fault them all in again."""
    if platform.libc_ver()[0] != "glibc":
        yield
        return
    libc = ctypes.CDLL(None)
    for option in _WHILE_WORKING.items():
        libc.mallopt(*option)
    try:
        yield
    finally:
        for option in _DEFAULTS.items():
            libc.mallopt(*option)
        libc.malloc_trim(0)
