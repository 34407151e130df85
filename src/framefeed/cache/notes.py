"""What a frame cache on disk knows of its frames' sources, so that it can tell a copy, and what is dead.

Frames are stored under the identity that their file had when it was first seen. A later file with the very
same bytes, which only a digest of them all shows, reads and adds to those partitions.

Notes are records among the frames. Version 1 has these, each a JSON list that begins with that identity.
The names of the kinds are part of the notes' keys, so they are fixed:

    kind          by                        goes on with
    shelf         a partition's digest
    filed under   a file's identity         the latter, since the note dies with it
    latest copy   the first identity        the identity of that copy
    hashed        the first identity
    content       a digest of all bytes
    fingerprint   a digest of samples
    latest        a remote object's place
    about         nothing                   It is the fields of `CacheInfo` instead.
"""

import hashlib
import json
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from framefeed.cache.file import CacheFile
from framefeed.storage.local import FileVersion, version_at

VERSION = 1
REMOTE_IDENTITY = re.compile(r"(\w+://.*?/.*?):\d+:[^#\[]*", re.DOTALL)
"""Its group is the object's place."""
# Reading whole files for the sake of a few frames each would slow a run. A process reads this much of them
# freely, and any other once its frames repay it.
HASHED_FREELY_BYTES = 1 << 27
_HASHED_FOR_EACH_BYTE_STORED = 8
NOTES_FOR_EACH_FILE = 8


class CacheInfo(NamedTuple):
    dataset: str
    """The dataset that used the file last."""
    view: str
    """A digest of everything else that decides which frames the file holds."""
    noted_since_ns: int
    """Frames from before this have no notes."""


class Notes:
    """Thread-safe. A note that is lost only costs frames, so writing one raises nothing."""

    def __init__(self, file: CacheFile) -> None:
        self._file = file

    def get(self, kind: str, by: str = "") -> list[Any]:
        text = self._file.read_note(_note_digest(kind, by))
        return list(json.loads(text)) if text else []

    def owner(self, kind: str, by: str) -> str | None:
        return next(iter(self.get(kind, by)), None)

    def put(self, kind: str, by: str, *values: Any) -> None:
        if self.get(kind, by) != list(values):
            with suppress(OSError):
                self._file.write_note(_note_digest(kind, by), json.dumps(values).encode())

    def info(self) -> CacheInfo | None:
        values = self.get("about")
        return CacheInfo(*values) if values else None


def _note_digest(kind: str, by: str) -> bytes:
    text = f"note {VERSION}|{kind}|{by}"
    return hashlib.blake2b(text.encode(errors="surrogateescape"), digest_size=16).digest()


INFO_DIGEST = _note_digest("about", "")


@dataclass(slots=True)
class _SourceFile:
    """A version of a file, as one process reads it."""

    identity: str
    """The identity that its frames are stored under."""
    file: FileVersion | None
    """None if it is remote."""
    partitions: "list[StoredPartition]" = field(default_factory=list)
    stored_bytes: int = 0
    is_hashed: bool = False


@dataclass(slots=True)
class StoredPartition:
    """Where a partition's frames lie."""

    digest: bytes
    source: _SourceFile | None = None
    is_noted: bool = True


class PartitionIndex:
    """Tells one process where each partition's frames lie. Thread-safe: threads may race, to the same end."""

    def __init__(self, notes: Notes | None, digest: Callable[[str], bytes]) -> None:
        """With no `notes`, a partition is stored under its own name."""
        self._notes, self._digest = notes, digest
        self._partitions: dict[str, StoredPartition] = {}
        self._sources: dict[str, _SourceFile] = {}
        self._free_bytes = HASHED_FREELY_BYTES

    def partition(self, name: str) -> StoredPartition:
        return self._partitions.get(name) or self._partitions.setdefault(name, self._new_partition(name))

    def _new_partition(self, name: str) -> StoredPartition:
        notes, file, remote = self._notes, FileVersion.at_start_of(name), REMOTE_IDENTITY.match(name)
        own = file.identity if file else remote[0] if remote else None
        if notes is None or own is None:
            return StoredPartition(self._digest(name))
        if (source := self._sources.get(own)) is None:
            first = _first_identity(notes, file) if file else own
            source = self._sources.setdefault(own, _SourceFile(first, file))
            if remote and notes.get("latest", remote[1]):
                notes.put("latest", remote[1], own)
        digest = self._digest(source.identity + name.removeprefix(own))
        partition = StoredPartition(digest, source, bool(notes.get("shelf", digest.hex())))
        source.partitions.append(partition)
        return partition

    def may_add_to(self, partition: StoredPartition) -> bool:
        """A reader takes a new status for a chmod on samples alone. What copies share needs proof."""
        source, notes = partition.source, self._notes
        if not (notes and source and source.file) or source.file.is_current:
            return True
        if not notes.get("hashed", source.identity):
            return True
        now = version_at(source.file.path)
        return bool(now and _first_identity(notes, source.file._replace(version=now)) == source.identity)

    def note(self, partition: StoredPartition) -> None:
        """Say whose frames the partition has."""
        source, notes = partition.source, self._notes
        if partition.is_noted or not (notes and source):
            return
        # All of a file's partitions go together, since `Liveness` may take those that have no note for dead.
        for each in source.partitions:
            notes.put("shelf", each.digest.hex(), source.identity)
            each.is_noted = True
        if source.file:
            notes.put("filed under", source.file.identity, source.identity, source.file.identity)
        elif remote := REMOTE_IDENTITY.match(source.identity):
            notes.put("latest", remote[1], source.identity)

    def count_stored(self, partition: StoredPartition, stored_bytes: int) -> None:
        """The partition has gained this much. Once that repays it, take the digest that finds copies."""
        source, notes = partition.source, self._notes
        if not (notes and source):
            return
        source.stored_bytes += stored_bytes
        if source.is_hashed or not source.file:
            return
        unpaid = max(0, source.file.version.size - _HASHED_FOR_EACH_BYTE_STORED * source.stored_bytes)
        if unpaid <= max(0, self._free_bytes):
            source.is_hashed = True
            self._free_bytes -= unpaid
            try:
                _note_content(notes, source.file, source.identity)
            except BaseException:  # The read was cancelled.
                source.is_hashed = False
                raise


def _note_content(notes: Notes, file: FileVersion, identity: str) -> None:
    if not notes.get("hashed", identity) and (content := file.content()) and (samples := file.fingerprint()):
        notes.put("hashed", identity, identity)
        notes.put("content", content, identity)
        notes.put("fingerprint", samples, identity)


def _first_identity(notes: Notes, file: FileVersion) -> str:
    """The identity that these bytes are stored under. They are read only if their fingerprint is known."""
    if known := notes.owner("filed under", file.identity):
        return known
    samples = file.fingerprint()
    content = file.content() if samples and notes.get("fingerprint", samples) else None
    if not (content and (first := notes.owner("content", content))):
        return file.identity
    notes.put("filed under", file.identity, first, file.identity)
    notes.put("latest copy", first, first, file.identity)
    return first
