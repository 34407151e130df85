"""Two system calls that Python does not offer as they are needed.

Python's mmap stops at a file's present end, and mapping again as it grows would pay for every page again.
conda's builds of Python, which most lerobot users have, leave out `os.memfd_create`.
"""

import ctypes
import mmap
import os
import weakref

import numpy as np
from numpy.typing import NDArray

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_ssize_t
_libc.mmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64)
_libc.munmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t)


HAS_MEMORY_FILES = hasattr(_libc, "memfd_create")
_CLOSE_ON_EXEC = 1


def _checked(result: int) -> int:
    if result == -1:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


def create_memory_file(name: str) -> int:
    return _checked(_libc.memfd_create(name.encode(), _CLOSE_ON_EXEC))


def map_file(descriptor: int, length: int) -> NDArray[np.uint8]:
    """`length` bytes, mapped while any view of them lives. Touching one past the file's end is a crash."""
    address = _checked(_libc.mmap(None, length, mmap.PROT_READ, mmap.MAP_SHARED, descriptor, 0))
    memory = (ctypes.c_char * length).from_address(address)
    weakref.finalize(memory, _libc.munmap, address, length).atexit = False
    return np.frombuffer(memoryview(memory).toreadonly(), np.uint8)
