"""Files that the processes of one machine share: in memory, or in a cache folder."""

import errno
import fcntl
import os
import re
import resource
import shutil
import time
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from framefeed import cgroups
from framefeed.errors import BadValueError, UnavailableError
from framefeed.executor import check_stop
from framefeed.storage.mapping import HAS_MEMORY_FILES, create_memory_file

_LOCK_PATIENCE_S = 10.0
# Shared files stay open as long as their datasets. They leave the rest to reads, sockets and the program.
_DESCRIPTOR_SHARE = 0.75
_UNITS = {"": 1} | {
    prefix + infix: base ** (power + 1)
    for power, prefix in enumerate("kmgt")
    for infix, base in (("", 1000), ("i", 1024))
}


def byte_count(name: str, value: object) -> int:
    """A number of bytes, from an integer or from text such as "8GiB" or "500 MB"."""
    match = re.fullmatch(r"(\d{1,18}(?:\.\d{1,9})?(?:e\+\d\d)?) *([kmgt]i?)?b?", str(value).strip().lower())
    if match is None:
        raise BadValueError(
            f'{name} must be a number of bytes, a size such as "8GiB", or "auto", not {value!r}.'
        )
    return int(float(match[1]) * _UNITS[match[2] or ""])


def available_memory() -> int:
    """What the machine, and each control group that this process is in, can still give."""
    fields = dict(line.split(":") for line in (cgroups.PROC / "meminfo").read_text().splitlines())
    return min([int(fields["MemAvailable"].split()[0]) * 1024, *cgroups.memory_room().values()])


def available_disk(folder: Path) -> int:
    return shutil.disk_usage(folder).free


@contextmanager
def locked(descriptor: int, patience_s: float | None = None) -> Iterator[None]:
    """Exclude other processes. The lock dies with its holder, and a stopped holder is a `TimeoutError`."""
    deadline, pause_s = time.monotonic() + (patience_s or _LOCK_PATIENCE_S), 0.0002
    while True:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            break
        except BlockingIOError:
            if time.monotonic() > deadline:
                raise TimeoutError("another process holds its lock") from None
            check_stop()
            time.sleep(pause_s := min(1.1 * pause_s, 0.005))
    try:
        yield
    finally:
        fcntl.flock(descriptor, fcntl.LOCK_UN)


@contextmanager
def opened(path: str | Path, flags: int) -> Iterator[int]:
    """A descriptor that lasts for the block. A link is not followed, and a new file is its user's alone."""
    descriptor = os.open(path, flags | os.O_NOFOLLOW, 0o600)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


@contextmanager
def _closed_on_error(descriptor: int) -> Iterator[None]:
    try:
        yield
    except BaseException:
        os.close(descriptor)
        raise


def require_memory_files() -> None:
    if not (HAS_MEMORY_FILES and os.path.isdir("/proc/self/fd")):
        raise UnavailableError("A frame cache in memory needs Linux. Pass cache_dir= to keep it on disk.")


def _check_spare_descriptors() -> None:
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    if limit != resource.RLIM_INFINITY and len(os.listdir("/dev/fd")) > _DESCRIPTOR_SHARE * limit:
        cause = f"most of the {limit:,} file descriptors that `ulimit -n` allows are in use"
        raise OSError(errno.EMFILE, cause)


def open_memory_file(
    name: str,
    is_sound: Callable[[int], bool],
    prepare: Callable[[int], object],
    create: Callable[[str], int] = create_memory_file,
) -> int:
    """A descriptor of the memory file that this user's processes know by `name`, made if there is none.

    The file has no path, so the kernel frees it when its last holder exits or is killed, and the size
    of /dev/shm does not limit it. Other processes find it among the holders' descriptors. `create` may
    make it on a disk instead, as the name, a dot and any word, and remove it at once.
    """
    _check_spare_descriptors()
    is_named = re.compile(rf"(/memfd:{re.escape(name)}|.*/{re.escape(name)}\.\w+) \(deleted\)").fullmatch
    with opened("/proc", os.O_RDONLY) as folder, locked(folder):
        for link in _descriptor_links():
            with suppress(OSError):
                if is_named(os.readlink(link)):
                    descriptor = os.open(link, os.O_RDWR)
                    # The holder may have closed it, and used the number again, since the first look.
                    same = is_named(os.readlink(f"/proc/self/fd/{descriptor}"))
                    if same and os.fstat(descriptor).st_uid == os.geteuid() and is_sound(descriptor):
                        return descriptor
                    os.close(descriptor)
        descriptor = create(name)
        with _closed_on_error(descriptor):
            prepare(descriptor)
        return descriptor


def memory_files(prefix: str) -> list[tuple[str, int]]:
    """The name and size of each of this user's memory files whose name begins so."""
    found = {}
    for link in _descriptor_links():
        with suppress(OSError):
            if (target := os.readlink(link)).startswith(f"/memfd:{prefix}"):
                status = os.stat(link)
                found[status.st_ino] = target[len("/memfd:") : -len(" (deleted)")], status.st_size
    return list(found.values())


def _descriptor_links() -> Iterator[str]:
    likeliest = os.readlink("/proc/self"), str(os.getppid())
    for process in dict.fromkeys([*likeliest, *filter(str.isdigit, os.listdir("/proc"))]):
        with suppress(OSError):
            if os.stat(f"/proc/{process}").st_uid == os.geteuid():
                yield from (f"/proc/{process}/fd/{number}" for number in os.listdir(f"/proc/{process}/fd"))


def open_if_sound(path: Path, is_sound: Callable[[int], bool]) -> int | None:
    try:
        descriptor = os.open(path, os.O_RDWR | os.O_NOFOLLOW)
    except FileNotFoundError:
        return None
    with _closed_on_error(descriptor):
        if is_sound(descriptor):
            return descriptor
    os.close(descriptor)
    return None


def open_disk_file(path: Path, is_sound: Callable[[int], bool], prepare: Callable[[int], None]) -> int:
    """A descriptor of `path`. An unsound file is replaced, never cut short under another reader.

    A new file takes its place once it is prepared, since the folder's lock does not reach other machines.
    """
    _check_spare_descriptors()
    with opened(path.parent, os.O_RDONLY) as folder, locked(folder):
        if (descriptor := open_if_sound(path, is_sound)) is not None:
            return descriptor
        new = path.with_suffix(f".new-{zlib.crc32(os.fsencode(os.uname().nodename)):x}{path.suffix}")
        descriptor = os.open(new, os.O_RDWR | os.O_CREAT | os.O_TRUNC | os.O_NOFOLLOW, 0o600)
        try:
            with _closed_on_error(descriptor):
                prepare(descriptor)
                if (other := open_if_sound(path, is_sound)) is None:
                    os.replace(new, path)
                    return descriptor
            os.close(descriptor)
            return other
        finally:
            new.unlink(missing_ok=True)
