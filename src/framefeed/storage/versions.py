"""Telling one version of a local file from another: by its status, by samples, or by all of its bytes."""

import hashlib
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import NamedTuple

from framefeed.executor import check_stop

_IDENTITY = re.compile(r"(/.*?):\((\d+), (-?\d+), (\d+)\):(-?\d+)", re.DOTALL)
_PIECE_BYTES = 1 << 20
_SAMPLES, _SAMPLE_BYTES = 16, 1 << 14
USUAL_FOLDERS = ("data", "videos", "meta")


class Version(NamedTuple):
    size: int
    modified_ns: int
    inode: int
    changed_ns: int
    """It moves with a rewrite that restores the modification time, but also with a chmod or a new link."""

    @classmethod
    def of(cls, status: os.stat_result) -> "Version":
        return cls(status.st_size, status.st_mtime_ns, status.st_ino, status.st_ctime_ns)


def version_at(path: str, *, follow_links: bool = True) -> Version | None:
    with suppress(OSError):
        return Version.of(os.stat(path, follow_symlinks=follow_links))
    return None


def versions_under(root: str) -> Iterator[tuple[str, Version]]:
    """Each file that is not hidden, by relative path, the usual folders first. Links are followed."""
    waiting, seen = ["", *(f"{name}/" for name in USUAL_FOLDERS)], set[tuple[int, int]]()
    while waiting:
        prefix = waiting.pop()
        with suppress(OSError), os.scandir(f"{root}/{prefix}") as entries:
            folder = os.stat(f"{root}/{prefix}")
            if (folder.st_dev, folder.st_ino) in seen:
                continue
            seen.add((folder.st_dev, folder.st_ino))
            for entry in entries:
                with suppress(OSError):
                    if entry.name.startswith("."):
                        continue
                    if entry.is_dir():
                        waiting.append(f"{prefix}{entry.name}/")
                    else:
                        yield prefix + entry.name, Version.of(entry.stat())


class FileVersion(NamedTuple):
    path: str
    version: Version

    @property
    def identity(self) -> str:
        """Stored frames are filed under this, so its form is fixed."""
        return f"{self.path}:{self.version[:3]}:{self.version.changed_ns}"

    @classmethod
    def at_start_of(cls, text: str) -> "FileVersion | None":
        """That whose identity `text` begins with, as the identity of each stream in a local file does."""
        found = _IDENTITY.match(text)
        return cls(found[1], Version(*map(int, found.groups()[1:]))) if found else None

    @property
    def is_current(self) -> bool:
        return version_at(self.path) == self.version

    def fingerprint(self, samples: int = 2) -> str | None:
        """A digest of evenly spread samples, or of all of a small file. None if this version is gone.

        The two ends cost no seek, since a container has its tables there.
        """
        if self.version.size <= _SAMPLES * _SAMPLE_BYTES:
            return self.content()
        last = self.version.size - _SAMPLE_BYTES
        return self._digest([last * n // (samples - 1) for n in range(samples)], _SAMPLE_BYTES)

    def content(self) -> str | None:
        """A digest of every byte. None if this version is gone."""
        return self._digest(range(0, self.version.size, _PIECE_BYTES), _PIECE_BYTES)

    def _digest(self, offsets: Iterable[int], length: int) -> str | None:
        digest = hashlib.sha256(b"%d" % self.version.size)
        with suppress(OSError):
            descriptor = os.open(self.path, os.O_RDONLY | os.O_NONBLOCK)
            try:
                for offset in offsets:
                    check_stop()
                    digest.update(os.pread(descriptor, length, offset))
                if Version.of(os.fstat(descriptor)) == self.version:
                    return digest.hexdigest()
            finally:
                os.close(descriptor)
        return None


def files_in(*folders: str) -> Iterator[FileVersion]:
    for folder in folders:
        yield from (FileVersion(f"{folder}/{name}", version) for name, version in versions_under(folder))


def files_of(identities: Iterable[str]) -> list[FileVersion]:
    """The local files that hold the streams with these identities."""
    return list(dict.fromkeys(filter(None, map(FileVersion.at_start_of, identities))))


@dataclass(slots=True)
class Pin:
    """The version of a file that a reader keeps to. Threads may race on it, to the same end."""

    path: str
    version: Version
    """As last seen."""
    identity: str
    fingerprint: str | None = None
    samples: str | None = None
    """A closer fingerprint, by which a copy is known."""

    @classmethod
    def to(cls, path: str, version: Version) -> "Pin":
        return cls(path, version, FileVersion(path, version).identity)

    def holds(self, now: Version) -> bool:
        """Only the bytes can tell a chmod from a rewrite that restores the time, or a touch from any rewrite.

        The first is so rare that samples settle it. The second needs every byte.
        """
        before = self.version
        if now == before and self.fingerprint:
            return True
        if (now.size, now.inode) != (before.size, before.inode):
            return False
        is_touched = now.modified_ns != before.modified_ns
        if is_touched and not (self.fingerprint and now.size <= _SAMPLES * _SAMPLE_BYTES):
            return False
        if (fingerprint := FileVersion(self.path, now).fingerprint()) is None:
            # The status has moved again, or it cannot be read. The next look settles it.
            return not is_touched
        if self.fingerprint not in (None, fingerprint):
            return False
        self.version, self.fingerprint = now, fingerprint
        return True

    def for_travel(self) -> "Pin":
        """Without its fingerprints if the file has changed here: what replaced it must not pass as a copy."""
        now = version_at(self.path)
        if now and not self.holds(now):
            return replace(self, version=self.version._replace(inode=-1), fingerprint=None, samples=None)
        self.samples = self.samples or FileVersion(self.path, self.version).fingerprint(_SAMPLES)
        return self

    def take_copy(self) -> bool:
        """Keep to the file that is at the path now, if it is the same or has the same samples."""
        if (now := version_at(self.path)) is None:
            return False
        if self.holds(now):
            return True
        copy = FileVersion(self.path, now)
        if not self.samples or self.samples != copy.fingerprint(_SAMPLES):
            return False
        self.version, self.identity = now, copy.identity
        return True
