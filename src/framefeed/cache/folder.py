"""Opening a `cache_dir`: finding a dataset's file in it, and giving back the space of dead frames."""

import json
import os
import time
from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import TypeAlias

from framefeed.cache import file as cache_file
from framefeed.cache.budget import SUFFIX, Budget, stored_sizes
from framefeed.cache.file import CacheFile, Record
from framefeed.cache.notes import INFO_DIGEST, REMOTE_IDENTITY, CacheInfo, Notes
from framefeed.storage import shared_file
from framefeed.storage.local import FileVersion, version_at

Files: TypeAlias = Callable[[], Iterable[FileVersion]]
"""Lists the local files that hold a dataset's pictures."""

# Reclaiming copies all that is live, so it waits until this share of the bytes or of the entries is dead.
_DEAD_SHARE = 0.1
_SAMPLED_RECORDS = 256
_IDLE_S = 60.0
_REWRITE_PATIENCE_S = 600.0


@dataclass(frozen=True)
class CacheSpec:
    """What a view of a dataset asks of the folder."""

    dataset: str
    view: str
    slots: int
    nbytes: int
    """About what all of its frames take."""
    limit: int
    is_shared: bool
    """Whether `limit` is for the whole folder, or for the one file."""


class _DatasetFiles:
    """The dataset's files, which are listed and sampled only if a question needs it."""

    def __init__(self, files: Files) -> None:
        self.files = files
        self._fingerprints: dict[int, list[str]] = {}

    @cached_property
    def by_size(self) -> dict[int, list[FileVersion]]:
        by_size = defaultdict(list)
        for file in self.files():
            by_size[file.version.size].append(file)
        return dict(by_size)

    def fingerprints(self, size: int) -> list[str]:
        if size not in self._fingerprints:
            files = self.by_size.get(size, ())
            self._fingerprints[size] = list(filter(None, map(FileVersion.fingerprint, files)))
        return self._fingerprints[size]


class Liveness:
    """Which records of one file can still be asked for. A mistake costs space or speed, and never a frame."""

    def __init__(self, descriptor: int, current: _DatasetFiles) -> None:
        """Takes over `descriptor`."""
        self.status = os.fstat(descriptor)
        self.file = CacheFile(descriptor, Budget(0), durable=True)
        self.notes = Notes(self.file)
        self.info = self.notes.info()
        self.noted_since_ns = self.info.noted_since_ns if self.info else self.status.st_mtime_ns
        self._current = current
        self._owners: dict[bytes, str | None] = {}
        self._existing: dict[str, bool] = {}

    def owner(self, frame: Record) -> str | None:
        if frame.digest not in self._owners:
            self._owners[frame.digest] = self.notes.owner("shelf", frame.digest.hex())
        return self._owners[frame.digest]

    def sampled_owners(self) -> set[str | None]:
        records = self.file.records(_SAMPLED_RECORDS)
        return {self.owner(each) for each in records if each and not each.is_note}

    def is_copied_here(self, identity: str) -> bool:
        file = FileVersion.at_start_of(identity)
        if not (file and self.notes.get("hashed", identity)):
            return False
        return self._is_among(identity, self._current.fingerprints(file.version.size))

    def _is_copied_in_place(self, identity: str) -> bool:
        """Whether the path still has the same bytes, as after a chmod. This needs no listing."""
        file = FileVersion.at_start_of(identity)
        now = version_at(file.path) if file else None
        return bool(file and now and self._is_among(identity, [file._replace(version=now).fingerprint()]))

    def _is_among(self, identity: str, fingerprints: Iterable[str | None]) -> bool:
        return any(each and self.notes.owner("fingerprint", each) == identity for each in fingerprints)

    def exists(self, identity: str) -> bool:
        if identity not in self._existing:
            if remote := REMOTE_IDENTITY.match(identity):
                self._existing[identity] = self.notes.owner("latest", remote[1]) in (None, identity)
            else:
                known = [identity, *self.notes.get("latest copy", identity)[1:]]
                self._existing[identity] = (
                    any(map(_is_current, known))
                    or self._is_copied_in_place(identity)
                    or self.is_copied_here(identity)
                )
        return self._existing[identity]

    @cached_property
    def _unnoted_may_live(self) -> bool:
        """Frames from before the notes can only be those of a file as old, that has not claimed its own."""
        is_remote = True
        for file in self._current.files():
            is_old = file.version.changed_ns <= self.noted_since_ns
            if is_old and not self.notes.get("filed under", file.identity):
                return True
            is_remote = False
        return is_remote

    def is_live(self, record: Record) -> bool:
        if not record.is_note:
            owner = self.owner(record)
            return self.exists(owner) if owner else self._unnoted_may_live
        if record.digest == INFO_DIGEST:
            return True
        identities = json.loads(self.file.read_note(record.digest) or "[]")
        return bool(identities) and self.exists(identities[0]) and all(map(_is_current, identities[1:]))

    def live(self) -> list[Record]:
        return [each for each in self.file.records() if each and self.is_live(each)]

    def dead_share(self, spec: CacheSpec, at_most: int | None = None) -> float:
        """The dead share of the bytes or of the entries, judged by all the records or by a sample."""
        if not (records := self.file.records(at_most)):
            return 0.0
        live = [each for each in records if each and self.is_live(each)]
        size, scale = self.status.st_size, self.file.entry_count() / len(records)
        stored = scale * sum(each.length for each in records if each)
        # Bytes that no entry points to are waste, unless a run is filling the file and has yet to enter them.
        if time.time() - self.status.st_mtime > _IDLE_S or size > min(0.9 * spec.limit, 2 * spec.nbytes):
            stored = size - cache_file.table_end(self.file.slots)
        live_bytes = scale * sum(each.length for each in live)
        return max(1 - live_bytes / max(1, stored), 1 - len(live) / len(records))


def _is_current(identity: str) -> bool:
    file = FileVersion.at_start_of(identity)
    return bool(file and file.is_current)


def choose_file(home: Path, spec: CacheSpec, files: Files) -> Path:
    """The file to use, made if there is none, and with its dead space reclaimed. Raises `OSError`."""
    current = _DatasetFiles(files)
    path = home if home.exists() else _earlier_file(home.parent, spec, current) or home
    _remove_orphans(path, spec, current)
    prepare = partial(cache_file.prepare, spec.slots, spec.limit)
    liveness = Liveness(shared_file.open_disk_file(path, cache_file.is_sound, prepare), current)
    liveness.notes.put("about", "", *CacheInfo(spec.dataset, spec.view, liveness.noted_since_ns))
    with suppress(OSError):  # It stays as it is.
        _reclaim(path, liveness, spec)
    return path


def _liveness_of(path: Path, current: _DatasetFiles) -> Liveness | None:
    """None unless the path has a sound file with notes."""
    with suppress(OSError):
        if (descriptor := shared_file.open_if_sound(path, cache_file.is_sound)) is not None:
            liveness = Liveness(descriptor, current)
            return liveness if liveness.info else None
    return None


def _earlier_file(folder: Path, spec: CacheSpec, current: _DatasetFiles) -> Path | None:
    """The file of the same view, from when the dataset had another length or lay in another place."""
    sizes = stored_sizes(folder)
    for path in sorted(sizes, key=lambda each: (-sizes[each], each)):
        liveness = _liveness_of(path, current)
        if liveness and liveness.info and liveness.info.view == spec.view:
            known = [
                each for each in liveness.sampled_owners() if each and liveness.notes.get("hashed", each)
            ]
            is_same = liveness.info.dataset == spec.dataset
            if is_same or 2 * sum(map(liveness.is_copied_here, known)) > len(known):
                return path
    return None


def _remove_orphans(own: Path, spec: CacheSpec, current: _DatasetFiles) -> None:
    """Make room by removing other files whose sources are all gone. Until then, a copy may need them."""
    sizes = stored_sizes(own.parent)
    room = spec.limit - sum(sizes.values()) if spec.is_shared else shared_file.available_disk(own.parent)
    lack = min(spec.nbytes, spec.limit) - sizes.pop(own, 0) - room
    if lack <= 0 and sum(sizes.values()) <= spec.limit:
        return
    orphans = []
    for path in sizes:
        liveness = _liveness_of(path, current)
        owners = liveness.sampled_owners() if liveness else set()
        if liveness and owners and all(each and not liveness.exists(each) for each in owners):
            orphans.append((liveness.status.st_mtime_ns, path))
    lack = max(lack, sum(sizes[path] for _, path in orphans) - spec.limit)
    for _, path in sorted(orphans):
        if lack > 0:
            path.unlink(missing_ok=True)
            lack -= sizes[path]


def _reclaim(path: Path, liveness: Liveness, spec: CacheSpec) -> None:
    """A new file takes the old one's place, so that runs which have that open keep what they have."""
    is_cramped = liveness.file.slots < spec.slots
    excess = liveness.status.st_size - spec.limit
    enough = min(_DEAD_SHARE, excess / liveness.status.st_size) if excess > 0 else _DEAD_SHARE
    if not is_cramped and (
        liveness.dead_share(spec, _SAMPLED_RECORDS) < enough / 2 or liveness.dead_share(spec) < enough
    ):
        return
    part = path.with_suffix(f".part{SUFFIX}")
    descriptor = os.open(part, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
    try:
        # The ranks of a job all come here at once. One does the work, and the others wait for its file.
        with shared_file.locked(descriptor, _REWRITE_PATIENCE_S):
            if not os.path.samestat(os.fstat(descriptor), part.stat()):
                return
            try:
                if os.path.samestat(liveness.status, path.stat()):
                    liveness.file.copy_to(descriptor, liveness.live(), max(spec.slots, liveness.file.slots))
                    part.replace(path)
                    return
            except BaseException:
                part.unlink()
                raise
            part.unlink()
    finally:
        os.close(descriptor)
