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
_REMOVE_PAGES, _COLLAPSE = 9, 25
_FIXED = 0x10
HUGE_PAGE = 1 << 21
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


def _aligned_room(size: int) -> int:
    """Reserve addresses that begin at a huge page, as a mapping must for its file's huge pages to be used."""
    size += -size % mmap.PAGESIZE
    room = _checked(_libc.mmap(None, size + HUGE_PAGE, 0, mmap.MAP_PRIVATE | mmap.MAP_ANON, -1, 0))
    before = -room % HUGE_PAGE
    _libc.munmap(room, before)
    _libc.munmap(room + before + size, HUGE_PAGE - before)
    return room + before


class SharedMapping:
    """A memory file, writable, and mapped while this or any of its arrays lives. Holds no descriptor."""

    def __init__(self, descriptor: int, size: int, *, may_go_private: bool = False) -> None:
        self._size = size
        self.address = _aligned_room(size)
        weakref.finalize(self, _libc.munmap, self.address, size).atexit = False
        _checked(_libc.mmap(self.address, size, _READ_WRITE, mmap.MAP_SHARED | _FIXED, descriptor, 0))
        if may_go_private:  # Only a descriptor can make this mapping, so it is made now, and costs nothing.
            self._private = _checked(_libc.mmap(None, size, 0, mmap.MAP_PRIVATE, descriptor, 0))
            self._unmap_private = weakref.finalize(self, _libc.munmap, self._private, size)
            self._unmap_private.atexit = False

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

    def take_huge_pages(self, begin: int, end: int) -> bool:
        """Give memory to the huge pages that begin in this unused range, and say whether the system would.

        Small pages cost several times more to get and to free than to fill. It takes Linux 6.1 or later.
        """
        for at in range(begin + -begin % HUGE_PAGE, min(end, self._size - HUGE_PAGE + 1), HUGE_PAGE):
            ctypes.string_at(self.address + at, 1)  # Linux wants one small page to start from.
            if _libc.madvise(ctypes.c_void_p(self.address + at), ctypes.c_size_t(HUGE_PAGE), _COLLAPSE):
                return False
        return True

    def free_pages(self) -> None:
        """In every process that has mapped the file."""
        _libc.madvise(ctypes.c_void_p(self.address), ctypes.c_size_t(self._size), _REMOVE_PAGES)
