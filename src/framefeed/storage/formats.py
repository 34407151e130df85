"""Names what a file or a folder really is, once it has failed to open as something else.

Each `wrong_` function gives the error to raise in place of the caller's own, or None if the format is unknown
too. `wanted` is what the caller tried to open, such as "a video". Where a file could not be opened at all,
the error stays a `StorageError`.
"""

import os
import re
import zlib
from contextlib import suppress
from typing import NamedTuple

from framefeed.errors import Advice, BadValueError, FramefeedError, MissingFileError, StorageError
from framefeed.storage.locations import open_folder, open_source
from framefeed.storage.source import Access, ByteSpan, Folder, Location, Source, SourceFile

HDF5_SUFFIXES = (".hdf5", ".h5")
# zstd gives nothing until it has a whole block, of up to 128 KiB.
_HEAD_BYTES = 1 << 18
_MAX_FILES_TRIED = 8
ZSTD_MAGIC = b"\x28\xb5\x2f\xfd"
_BAG_MARK = "rosbag2_bagfile_information"
_ZARR_MARKERS = (".zgroup", ".zarray", "zarr.json")
# The files in which a folder of each format describes itself.
_DESCRIPTIONS = ("metadata.yaml", *_ZARR_MARKERS, "dataset_info.json")
_TELLING_NAME = re.compile(
    r"\.(hdf5|h5|hdf|bag|db3|mcap|zstd?|zarr\.zip|tfrecords?([-.].*)?)$", re.IGNORECASE
)
_FILE_NAME = re.compile(r"\.(?!zarr)[a-z]\w{1,4}$", re.IGNORECASE)


class Format(NamedTuple):
    what: str
    remedy: str
    kind: str = "wrong_format"

    def error(
        self, name: str, wanted: str, raised: type[FramefeedError] = BadValueError, subject: str = "it is"
    ) -> FramefeedError:
        message = f"{name} cannot be read as {wanted}: {subject} {self.what}."
        return raised(message, kind=self.kind, file=name, remedy=self.remedy)


# rosbags is a dependency, so its converter is at hand.
_REWRITE_BAG = "`rosbags-convert --src BAG_FOLDER --dst NEW_FOLDER --dst-storage mcap`"
_THEN_OPEN = "and open the result with ff.Episode or ff.RecordingDataset."

_HDF5 = Format("an HDF5 file", "Give it, or its folder, to ff.HDF5Dataset.")
_ZARR = Format(
    "a Zarr store", "Give the folder or zip file that holds its data/ and meta/ to ff.ZarrDataset."
)
_TFRECORD = Format(
    "TFRecord data, as in an RLDS dataset",
    "Give the folder NAME/VERSION, which holds dataset_info.json and features.json, to ff.RLDSDataset.",
)
_ZSTD_MCAP = Format(
    "an MCAP bag that is compressed with zstd as a whole file",
    f"Decompress it with `zstd -d IN.mcap.zstd -o OUT.mcap` or {_REWRITE_BAG}, {_THEN_OPEN}",
)
_ZSTD_DB3 = Format(
    "a ROS 2 bag in SQLite (.db3) form that is compressed with zstd as a whole file",
    f"Decompress it with `zstd -d IN.db3.zstd -o IN.db3` or {_REWRITE_BAG}, {_THEN_OPEN}",
)
_ZSTD = Format("a file that is compressed with zstd", "Decompress it with `zstd -d IN -o OUT`.")
_MCAP = Format(
    "an MCAP recording",
    Advice(
        "Give the path of the file, or of its bag's folder, to ff.Episode or ff.RecordingDataset.",
        'Name one file or rosbag2 folder. For many, give a TOML file with recordings = "FOLDER/*".',
    ),
)
_ROS1_BAG = _MCAP._replace(what="a ROS 1 bag")
_DB3_BAG = _MCAP._replace(what="a ROS 2 bag in SQLite (.db3) form")
_LFS_POINTER = Format("a Git LFS pointer", "Run `git lfs pull` to fetch the file.", "missing_file")

# Tables are known by the names of their files.
_BY_PATH = {
    re.compile(r"(.*/|)schema/schema-\d+"): Format(
        "a Paimon table", "Give the folder of the table that holds the frames to ff.PaimonDataset."
    ),
    re.compile(r"(.*/|)_versions/\d+\.manifest"): Format(
        "a Lance table", "For lerobot's layout, give the folder that holds frames.lance to ff.LeRobotDataset."
    ),
}

_BY_MAGIC = {
    b"#ROSBAG V": _ROS1_BAG,
    b"SQLite format 3": _DB3_BAG,
    b"\x89MCAP": _MCAP,
    b"version https://git-lfs": _LFS_POINTER,
}


def open_file(location: Location, access: Access, wanted: str) -> Source:
    """As `open_source`, but a folder is refused by its format."""
    try:
        return open_source(location, access)
    except StorageError as error:
        # Remote storage answers for a folder as for a missing file. Only its name may spare the search.
        may_be_folder = isinstance(error, MissingFileError) and not _FILE_NAME.search(error.file or "")
        other = None
        if (may_be_folder or error.kind == "not_a_file") and not isinstance(location, ByteSpan):
            with suppress(FramefeedError):
                other = wrong_folder(open_folder(location, access), wanted, type(error))
        raise other or error from error.__cause__


def wrong_file(
    source: Source, wanted: str, raised: type[FramefeedError] = BadValueError
) -> FramefeedError | None:
    found = _file_format(source)
    return found.error(source.name, wanted, raised) if found else None


def wrong_folder(folder: Folder, wanted: str, raised: type[StorageError]) -> FramefeedError | None:
    """By the files nearest its top. One that cannot be listed is known only if it describes itself."""
    names = list(_DESCRIPTIONS)
    with suppress(FramefeedError):
        names = folder.first_files()
    places = [name.rpartition("/")[::2] for name in names]
    telling = [(above, name) for above, name in places if name in _DESCRIPTIONS or _TELLING_NAME.search(name)]
    telling.sort(
        key=lambda place: (place[0].count("/") + bool(place[0]), place[1] not in _DESCRIPTIONS, place)
    )
    for above, name in telling[:_MAX_FILES_TRIED]:
        path, describes = f"{above}/{name}".lstrip("/"), name in _DESCRIPTIONS
        with suppress(FramefeedError):
            file = folder.open(path)
            if found := _described_format(name, file) if describes else _file_format(file):
                inner = above if describes else path
                subject = f"it holds {inner}, which is" if inner else "it is"
                return found.error(folder.name, wanted, raised, subject)
    for pattern, table in _BY_PATH.items():
        if roots := [match[1].rstrip("/") for match in map(pattern.fullmatch, names) if match]:
            subject = f"it holds {inner}, which is" if (inner := min(roots)) else "it is"
            return table.error(folder.name, wanted, raised, subject)
    return None


def _file_format(source: Source) -> Format | None:
    file = SourceFile(source)
    head = file.read(_HEAD_BYTES)
    if head.startswith(ZSTD_MAGIC):
        return {_MCAP: _ZSTD_MCAP, _DB3_BAG: _ZSTD_DB3}.get(_head_format(_unzstd(head)) or _ZSTD, _ZSTD)
    if head.startswith(b"\x1f\x8b"):
        with suppress(zlib.error):
            return _TFRECORD if _is_tfrecord(zlib.decompressobj(31).decompress(head, 12)) else None
    if head.startswith(b"PK\3\4"):
        file.seek(-_HEAD_BYTES, os.SEEK_END)  # A zip file lists its members at its end.
        names = head + file.read()
        return _ZARR if any(marker.encode() in names for marker in _ZARR_MARKERS) else None
    if head.startswith(_BAG_MARK.encode()):
        found = _bag_format(head.decode(errors="replace")) or _MCAP
        return found._replace(what=f"the description of {found.what}")
    return _head_format(head)


def _head_format(head: bytes) -> Format | None:
    for magic, found in _BY_MAGIC.items():
        if head.startswith(magic):
            return found
    if hdf5_start(head) is not None:
        return _HDF5
    return _TFRECORD if _is_tfrecord(head) else None


def hdf5_start(head: bytes) -> int | None:
    """Where HDF5's signature lies, if anywhere. A user's block may come first, as in MATLAB's files."""
    places = (0, *(512 << n for n in range(9)))
    return next((at for at in places if head.startswith(b"\x89HDF\r\n\x1a\n", at)), None)


def _unzstd(head: bytes) -> bytes:
    import zstandard

    with suppress(zstandard.ZstdError):
        return zstandard.ZstdDecompressor().stream_reader(head).read(32)
    return b""


def masked_crc(crc: int) -> bytes:
    """A CRC-32C as a TFRecord file stores it."""
    return ((crc >> 15 | crc << 17) + 0xA282EAD8 & 0xFFFFFFFF).to_bytes(4, "little")


def _is_tfrecord(head: bytes) -> bool:
    """A record begins with its length, and the checksum of that."""
    import google_crc32c  # Late, since only a file that has failed to open comes here.

    return head[8:12] == masked_crc(google_crc32c.value(head[:8]))


def _bag_format(metadata: str) -> Format | None:
    """None for a bag of plain MCAP files."""
    said = dict(re.findall(r"(storage_identifier|compression_mode): *['\"]?(\w+)", metadata.lower()))
    mode, is_db3 = said.get("compression_mode"), said.get("storage_identifier") == "sqlite3"
    if mode == "file":
        return _ZSTD_DB3 if is_db3 else _ZSTD_MCAP
    return _DB3_BAG if is_db3 else None


def _described_format(name: str, description: Source) -> Format | None:
    text = SourceFile(description).read(1 << 22).decode(errors="replace").lower()
    if name in _ZARR_MARKERS:
        return _ZARR if "zarr_format" in text else None
    if name == "dataset_info.json":
        return _TFRECORD if "tfrecord" in text else None
    return _bag_format(text) if _BAG_MARK in text else None
