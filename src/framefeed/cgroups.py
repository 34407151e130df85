"""The limits of this process's control groups, v1 or v2. Slurm and systemd set them far below the root."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath

PROC = Path("/proc")


def _groups(controller: str) -> Iterator[Path]:
    """The folder of this process's group, and of each visible group above it."""
    with suppress(OSError):
        lines = (PROC / "self/cgroup").read_text(errors="surrogateescape").splitlines()
        # The one hierarchy of v2 names no controller.
        places = {
            name: place for _, names, place in (x.split(":", 2) for x in lines) for name in names.split(",")
        }
        for mount in (PROC / "self/mountinfo").read_text(errors="surrogateescape").splitlines():
            fields = [
                re.sub(r"\\([0-7]{3})", lambda octal: chr(int(octal[1], 8)), x) for x in mount.split(" ")
            ]
            root, top, kind, options = fields[3], fields[4], fields[-3], fields[-1].split(",")
            if kind == "cgroup2" or (kind == "cgroup" and controller in options):
                place = PurePosixPath(places.get("" if kind == "cgroup2" else controller, root))
                below = place.relative_to(root) if place.is_relative_to(root) else PurePosixPath()
                yield from (Path(top, each) for each in (below, *below.parents))


def _numbers(group: Path, *names: str) -> list[int]:
    """Those in these files. There are none for a missing file, or for "max"."""
    found: list[int] = []
    for name in names:
        with suppress(OSError):
            found += [int(word) for word in (group / name).read_text().split() if word.isdigit()]
    return found


def cores() -> int | None:
    """The smallest CPU quota, which the affinity mask does not show."""
    quotas = (_numbers(group, "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us") for group in _groups("cpu"))
    return min((-(-each[0] // each[1]) for each in quotas if len(each) == 2), default=None)


def _memory_limits() -> Iterator[tuple[Path, int]]:
    for group in _groups("memory"):
        limit = min(_numbers(group, "memory.max", "memory.high", "memory.limit_in_bytes"), default=None)
        if limit is not None and limit < 1 << 62:  # v1 writes "no limit" as a number.
            yield group, limit


def total_memory() -> int:
    """The machine's memory, or the smallest limit of a group if that is less."""
    machine = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return min([machine, *(limit for _, limit in _memory_limits())])


def memory_room() -> dict[Path, int]:
    """What each group that has a limit can still give, the innermost first. Cached files count as room."""
    room = {}
    for group, limit in _memory_limits():
        used = sum(_numbers(group, "memory.current", "memory.usage_in_bytes"))
        room[group] = max(0, limit - max(0, used - _cached_bytes(group)))
    return room


def _cached_bytes(group: Path) -> int:
    with suppress(OSError):
        counts = dict(line.split() for line in (group / "memory.stat").read_text().splitlines())
        # In v1, only the totals take in the groups below.
        return sum(int(counts.get(f"total_{x}", counts.get(x, 0))) for x in ("active_file", "inactive_file"))
    return 0
