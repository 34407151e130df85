"""Which file holds each episode's rows and frames."""

from abc import abstractmethod
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from framefeed.arguments import IntArray
from framefeed.errors import MissingFileError
from framefeed.formats.lerobot.episodes import EpisodeTable
from framefeed.formats.lerobot.files import WHOLE_BYTES, ParquetFile, bad_metadata, check_template
from framefeed.formats.lerobot.row_file import RowFile
from framefeed.storage.records import Records
from framefeed.storage.source import Folder, Source

_STANDARD_TEMPLATES = {
    (False, "data_path"): "data/chunk-{episode_chunk:03d}/episode_{episode_index:06d}.parquet",
    (False, "video_path"): "videos/chunk-{episode_chunk:03d}/{video_key}/episode_{episode_index:06d}.mp4",
    (True, "data_path"): "data/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet",
    (True, "video_path"): "videos/{video_key}/chunk-{chunk_index:03d}/file-{file_index:03d}.mp4",
}
_EPISODE_BYTES = 1 << 22
_CHUNK_NAMES = ("chunk_index", "episode_chunk")
_V3_FILE_NAMES = ("file_index", "episode_file")


class RowRules(NamedTuple):
    """Where a format's rows differ from lerobot's."""

    keeps_dtypes: bool = False
    """Whether numbers come in their declared types, and not as float32 and int64."""
    has_holes: bool = False
    """Whether rows were deleted, so that `index` and `frame_index` no longer count those that are left."""
    dtypes: Mapping[str, str] = {}
    """By feature, a type that counts over the declared one."""


class TableFolder(Folder):
    """A dataset in a table format, seen as a v3.0 folder. One table stands in for all of its data files."""

    storage_format: str
    rules = RowRules()

    def name_of(self, relative: str) -> str:
        """What errors call a part of the metadata."""
        return f"{self.name}/{relative}"

    def pin(self, camera: str | None) -> None:
        """Keep from now on to the present version of the rows, or of a camera's videos."""

    @abstractmethod
    def rows(self) -> RowFile: ...

    @abstractmethod
    def video(self, camera: str, chunk: int, file: int) -> Source:
        """What the list of episodes calls by these numbers, or a `MissingFileError`."""


def row_rules(folder: Folder) -> RowRules:
    if not isinstance(folder, TableFolder):
        return RowRules()
    folder.pin(None)
    return folder.rules


class Files:
    """The data files, or one camera's video files. They are numbered from 0."""

    def __init__(
        self, folder: Folder, info: Mapping[str, Any], episodes: EpisodeTable, camera: str | None
    ) -> None:
        self._folder = folder
        self._camera = camera
        self._found: dict[int, str] = {}
        v3, info_name = info["codebase_version"] == "v3.0", f"{folder.name}/meta/info.json"
        self._file_names = _V3_FILE_NAMES if v3 else ("episode_index",)
        # All of a data file is soon needed if it is small or one episode's, unless images are in it.
        has_images = any(each["dtype"] == "image" for each in info["features"].values())
        self._whole_bytes = 0 if camera or has_images else WHOLE_BYTES if v3 else _EPISODE_BYTES
        self._head_bytes = 0 if v3 else self._whole_bytes
        key = "video_path" if camera else "data_path"
        standard = _STANDARD_TEMPLATES[v3, key]
        names = (*_CHUNK_NAMES, *self._file_names, "video_key")
        if is_table := isinstance(folder, TableFolder):
            folder.pin(camera)
        # lerobot finds v3.0 rows without their template, so one that is left over from v2 goes unnoticed.
        is_unused, template = v3 and not camera, (not is_table and info.get(key)) or standard
        template = standard if is_unused and "{episode_index" in str(template) else template
        self._templates = [check_template(template, names, info_name, key)]
        if "chunk-{episode_index" in self._templates[0]:
            # GR00T's datasets number the chunk by the episode in their template, but not on disk.
            self._templates.append(self._templates[0].replace("chunk-{episode_index", "chunk-{episode_chunk"))
        prefix = f"videos/{camera}/" if camera else "data/"
        is_placed = f"{prefix}file_index" in episodes.column_names and (
            camera or "data/chunk_index" in episodes.column_names
        )
        if is_table and not camera:
            chunks = files = np.zeros(len(episodes), np.int64)
        elif not v3:
            files = episodes._numbers("episode_index")
            chunks = files // info["chunks_size"]
        elif is_placed or (camera and len(episodes) > 1):
            chunks, files = (episodes._numbers(f"{prefix}{part}_index") for part in ("chunk", "file"))
        else:
            # A lone episode can only be in the first file. For rows, the file's own content confirms it.
            chunks = files = np.zeros(len(episodes), np.int64)
        order = np.lexsort((files, chunks))
        places = np.stack([chunks, files], axis=1)[order]
        is_new = np.append(True, (places[1:] != places[:-1]).any(axis=1))
        self._places: IntArray = places[is_new]
        self.of_episode: IntArray = np.empty_like(order)
        """By position in `meta.episodes`, the file's number."""
        self.of_episode[order] = is_new.cumsum() - 1
        if len(self) > 1 and self.path(0) == self.path(1):
            if not is_unused:
                raise bad_metadata(info_name, f": {key} gives different files one name", f"Use {standard!r}.")
            self._templates = [standard]

    def __len__(self) -> int:
        return len(self._places)

    def path(self, number: int, template: str | None = None) -> str:
        chunk, file = self._places[number].tolist()
        values = dict.fromkeys(_CHUNK_NAMES, chunk) | dict.fromkeys(self._file_names, file)
        return (template or self._templates[0]).format(video_key=self._camera, **values)

    def rows(self, number: int, records: Records | None = None) -> RowFile:
        """A data file."""
        if isinstance(self._folder, TableFolder):
            return self._folder.rows()
        return ParquetFile(self.open(number), records, self._whole_bytes)

    def open(self, number: int) -> Source:
        if self._camera and isinstance(self._folder, TableFolder):
            return self._folder.video(self._camera, *self._places[number].tolist())
        return self._folder.open(self.found_path(number), self._head_bytes)

    def found_path(self, number: int) -> str:
        """Where two templates may name it, the storage is asked."""
        if len(self._templates) == 1:
            return self.path(number)
        if number not in self._found:
            for template in self._templates:
                with suppress(MissingFileError):
                    self._folder.open(path := self.path(number, template), self._head_bytes)
                    self._found[number] = path
                    break
        return self._found.get(number) or self.path(number, self._templates[-1])
