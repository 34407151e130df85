"""What a frame cache on disk knows of its frames' sources, so that it can tell a copy, and what is dead.

Frames are filed under the identity that their file had when it was first seen. A later file with the very
same bytes, which only a digest of them all shows, reads and adds to those partitions.

Notes are records among the frames. Version 1 has these, each a JSON list that begins with that identity:

    kind          by                        goes on with
    shelf         a partition's digest
    filed under   a file's identity         the latter, since the note dies with it
    latest copy   the first identity        the identity of that copy
    hashed        the first identity
    content       a digest of all bytes
    fingerprint   a digest of samples
    latest        a remote object's place
    about         nothing                   It is the fields of `About` instead.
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
_HASHED_FOR_EACH_BYTE_KEPT = 8
NOTES_FOR_EACH_FILE = 8


class About(NamedTuple):
    dataset: str
    """The last that used the file."""
    view: str
    """All else that decides which frames it holds."""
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

    def about(self) -> About | None:
        values = self.get("about")
        return About(*values) if values else None


def _note_digest(kind: str, by: str) -> bytes:
    text = f"note {VERSION}|{kind}|{by}"
    return hashlib.blake2b(text.encode(errors="surrogateescape"), digest_size=16).digest()


ABOUT_DIGEST = _note_digest("about", "")


@dataclass(slots=True)
class _Origin:
    """A version of a file, as one process reads it."""

    identity: str
    """What its frames are filed under."""
    file: FileVersion | None
    """None if it is remote."""
    filings: "list[Filing]" = field(default_factory=list)
    kept_bytes: int = 0
    is_hashed: bool = False


@dataclass(slots=True)
class Filing:
    """Where a partition's frames lie."""

    digest: bytes
    origin: _Origin | None = None
    is_noted: bool = True


class Catalogue:
    """Files partitions for one process. Thread-safe: threads may race, to the same end."""

    def __init__(self, notes: Notes | None, digest: Callable[[str], bytes]) -> None:
        """With no `notes`, a partition is filed under its own name."""
        self._notes, self._digest = notes, digest
        self._filings: dict[str, Filing] = {}
        self._origins: dict[str, _Origin] = {}
        self._free_bytes = HASHED_FREELY_BYTES

    def filing(self, name: str) -> Filing:
        return self._filings.get(name) or self._filings.setdefault(name, self._file(name))

    def _file(self, name: str) -> Filing:
        notes, file, remote = self._notes, FileVersion.at_start_of(name), REMOTE_IDENTITY.match(name)
        own = file.identity if file else remote[0] if remote else None
        if notes is None or own is None:
            return Filing(self._digest(name))
        if (origin := self._origins.get(own)) is None:
            origin = self._origins.setdefault(
                own, _Origin(_first_identity(notes, file) if file else own, file)
            )
            if remote and notes.get("latest", remote[1]):
                notes.put("latest", remote[1], own)
        digest = self._digest(origin.identity + name.removeprefix(own))
        origin.filings.append(filing := Filing(digest, origin, bool(notes.get("shelf", digest.hex()))))
        return filing

    def may_add_to(self, filing: Filing) -> bool:
        """A reader takes a new status for a chmod on samples alone. What copies share needs proof."""
        origin, notes = filing.origin, self._notes
        if not (notes and origin and origin.file) or origin.file.is_current:
            return True
        if not notes.get("hashed", origin.identity):
            return True
        now = version_at(origin.file.path)
        return bool(now and _first_identity(notes, origin.file._replace(version=now)) == origin.identity)

    def note(self, filing: Filing) -> None:
        """Say whose frames the partition has."""
        origin, notes = filing.origin, self._notes
        if filing.is_noted or not (notes and origin):
            return
        # All of a file's partitions go together, since `Life` may take those that have no note for dead.
        for each in origin.filings:
            notes.put("shelf", each.digest.hex(), origin.identity)
            each.is_noted = True
        if origin.file:
            notes.put("filed under", origin.file.identity, origin.identity, origin.file.identity)
        elif remote := REMOTE_IDENTITY.match(origin.identity):
            notes.put("latest", remote[1], origin.identity)

    def count(self, filing: Filing, kept_bytes: int) -> None:
        """The partition has gained this much. Once that repays it, take the digest that finds copies."""
        origin, notes = filing.origin, self._notes
        if not (notes and origin):
            return
        origin.kept_bytes += kept_bytes
        if origin.is_hashed or not origin.file:
            return
        unpaid = max(0, origin.file.version.size - _HASHED_FOR_EACH_BYTE_KEPT * origin.kept_bytes)
        if unpaid <= max(0, self._free_bytes):
            origin.is_hashed = True
            self._free_bytes -= unpaid
            try:
                _note_content(notes, origin.file, origin.identity)
            except BaseException:  # The read was cancelled.
                origin.is_hashed = False
                raise


def _note_content(notes: Notes, file: FileVersion, identity: str) -> None:
    if not notes.get("hashed", identity) and (content := file.content()) and (samples := file.fingerprint()):
        notes.put("hashed", identity, identity)
        notes.put("content", content, identity)
        notes.put("fingerprint", samples, identity)


def _first_identity(notes: Notes, file: FileVersion) -> str:
    """That under which these bytes are filed. They are read only if their fingerprint is known."""
    if known := notes.owner("filed under", file.identity):
        return known
    samples = file.fingerprint()
    content = file.content() if samples and notes.get("fingerprint", samples) else None
    if not (content and (first := notes.owner("content", content))):
        return file.identity
    notes.put("filed under", file.identity, first, file.identity)
    notes.put("latest copy", first, first, file.identity)
    return first
