"""System calls that Python does not offer as they are needed.

Python's mmap stops at a file's present end, and mapping again as it grows would pay for every page again.
It also holds a descriptor, and cannot be made private.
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
_MOVE_TO_FIXED = 3
_REMOVE_PAGES = 9
# statfs's numbers for ext4, XFS, Btrfs, ZFS, F2FS and bcachefs, and for tmpfs, ramfs and overlayfs.
_LOCAL_FILE_SYSTEMS = (
    *(0xEF53, 0x58465342, 0x9123683E, 0x2FC12FC1, 0xF2F52010, 0xCA451A4E),
    *(0x01021994, 0x858458F6, 0x794C7630),
)
_READ_WRITE = mmap.PROT_READ | mmap.PROT_WRITE


def _checked(result: int) -> int:
    if result == -1:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


def create_memory_file(name: str) -> int:
    return _checked(_libc.memfd_create(name.encode(), _CLOSE_ON_EXEC))


def is_local(descriptor: int) -> bool:
    """Whether the file is known to lie on a file system that no other machine writes to."""
    status = (ctypes.c_ulong * 512)()  # Linux's `struct statfs` begins with the type.
    return _libc.fstatfs(descriptor, status) == 0 and status[0] in _LOCAL_FILE_SYSTEMS


def map_file(descriptor: int, length: int, *, as_copy: bool = False) -> NDArray[np.uint8]:
    """`length` bytes, mapped while any view of them lives. Touching one past the file's end is a crash.

    A copy is writable, and each page of it that is written to becomes this process's own.
    """
    access, sharing = (_READ_WRITE, mmap.MAP_PRIVATE) if as_copy else (mmap.PROT_READ, mmap.MAP_SHARED)
    address = _checked(_libc.mmap(None, length, access, sharing, descriptor, 0))
    memory = (ctypes.c_char * length).from_address(address)
    weakref.finalize(memory, _libc.munmap, address, length).atexit = False
    return np.frombuffer(memoryview(memory) if as_copy else memoryview(memory).toreadonly(), np.uint8)


class SharedMapping:
    """A memory file, writable, and mapped while this or any of its arrays lives. Holds no descriptor."""

    def __init__(self, descriptor: int, size: int, *, may_go_private: bool = False) -> None:
        self._size = size
        self.address = self._map(descriptor, _READ_WRITE, mmap.MAP_SHARED)
        weakref.finalize(self, _libc.munmap, self.address, size).atexit = False
        if may_go_private:  # Only a descriptor can make this mapping, so it is made now, and costs nothing.
            self._private = self._map(descriptor, 0, mmap.MAP_PRIVATE)
            self._unmap_private = weakref.finalize(self, _libc.munmap, self._private, size)
            self._unmap_private.atexit = False

    def _map(self, descriptor: int, access: int, sharing: int) -> int:
        return _checked(_libc.mmap(None, self._size, access, sharing, descriptor, 0))

    @property
    def __array_interface__(self) -> dict[str, object]:
        return {"data": (self.address, False), "shape": (self._size,), "typestr": "|u1", "version": 3}

    def array(self) -> NDArray[np.uint8]:
        """A new one each time, which every view of it keeps alive."""
        return np.asarray(self)

    def make_private(self) -> None:
        """From now on, writes stay in this process. The address and the content stay as they are."""
        private, size = ctypes.c_void_p(self._private), ctypes.c_size_t(self._size)
        _checked(_libc.mprotect(private, size, _READ_WRITE))
        _libc.mremap.restype = ctypes.c_ssize_t
        _checked(_libc.mremap(private, size, size, _MOVE_TO_FIXED, ctypes.c_void_p(self.address)))
        self._unmap_private.detach()

    def free_pages(self) -> None:
        """In every process that has mapped the file."""
        _libc.madvise(ctypes.c_void_p(self.address), ctypes.c_size_t(self._size), _REMOVE_PAGES)
