"""What the processes of one user learn of the Hub's files, shared so that the Hub is asked once.

A note is a small file. A signed link lets anyone read its object, so the folder and its notes are the user's
alone, and a note that another user could have read or written is not used. Where the folder cannot be used,
each process asks for itself.
"""

import fcntl
import hashlib
import json
import os
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from framefeed.executor import check_stop
from framefeed.storage.cache_home import cache_home

FORMAT = "v1"
LIFETIMES_S = {"link": 3600, "file": 30 * 86400}
"""By kind of note. The Hub signs a link for an hour."""
_MAX_NOTE_BYTES = 1 << 16
_POLL_S = 0.005


def _is_private(status: os.stat_result) -> bool:
    return status.st_uid == os.geteuid() and not status.st_mode & 0o077


class Note:
    """An open note. With no descriptor, it is empty and keeps nothing."""

    def __init__(self, descriptor: int | None, path: Path) -> None:
        self._descriptor, self._path = descriptor, path

    def read(self) -> Any:
        """None if it is empty, damaged or too old."""
        with suppress(OSError, ValueError, TypeError, RecursionError):
            if self._descriptor is not None and not _is_old(self._path.name, os.fstat(self._descriptor)):
                checksum, _, body = os.pread(self._descriptor, _MAX_NOTE_BYTES, 0).partition(b"\n")
                return json.loads(body) if checksum == self._checksum(body) else None
        return None

    def write(self, value: Any) -> None:
        body = json.dumps(value).encode()
        with suppress(OSError):
            if self._descriptor is not None:
                os.ftruncate(
                    self._descriptor, os.pwrite(self._descriptor, self._checksum(body) + b"\n" + body, 0)
                )
                if os.urandom(2) < b"\0\x20":  # Looking at every note is slow.
                    prune(self._path.parent)

    def _checksum(self, body: bytes) -> bytes:
        return hashlib.sha256(self._path.name.encode() + body).hexdigest()[:16].encode()


def _is_old(name: str, status: os.stat_result) -> bool:
    return time.time() - status.st_mtime > LIFETIMES_S.get(name.rpartition(".")[2], 0)


def prune(folder: Path) -> None:
    for entry in os.scandir(folder):
        with suppress(OSError):
            if _is_old(entry.name, entry.stat(follow_symlinks=False)):
                os.unlink(entry.path)


def _opened(path: Path, stack: ExitStack) -> int | None:
    path.parents[2].mkdir(parents=True, exist_ok=True)
    for each in reversed(path.parents[:2]):
        each.mkdir(0o700, exist_ok=True)
    stack.callback(os.close, folder := os.open(path.parent, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW))
    if not _is_private(os.fstat(folder)):
        return None
    descriptor = os.open(path.name, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600, dir_fd=folder)
    stack.callback(os.close, descriptor)
    return descriptor if _is_private(os.fstat(descriptor)) else None


@contextmanager
def held_note(kind: str, key: object, patience_s: float) -> Iterator[Note]:
    """Other threads and processes wait for the note until it is let go, or for `patience_s` at most."""
    name = f"{hashlib.sha256(ascii(key).encode()).hexdigest()}.{kind}"
    path, descriptor, deadline = cache_home() / "hub" / FORMAT / name, None, time.monotonic() + patience_s
    with ExitStack() as stack:
        with suppress(OSError):
            descriptor = _opened(path, stack)
            while descriptor is not None and time.monotonic() < deadline:
                with suppress(BlockingIOError):
                    fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    # Closing would not let go if a child was forked meanwhile.
                    stack.callback(fcntl.flock, descriptor, fcntl.LOCK_UN)
                    break
                check_stop()
                time.sleep(_POLL_S)
        yield Note(descriptor, path)
