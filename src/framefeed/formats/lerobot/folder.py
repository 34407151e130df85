"""A LeRobot folder: rows in Parquet files and frames in MP4s, at the paths of info.json's templates."""

import os
import re
import string
from bisect import bisect_left
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from framefeed.arguments import IntArray
from framefeed.columns.parquet import WHOLE_BYTES, ParquetFile, RowFile
from framefeed.errors import FramefeedError, MissingFileError
from framefeed.formats.lerobot_base.files import bad_metadata, chunk_files
from framefeed.formats.lerobot_base.info import Info
from framefeed.formats.lerobot_base.layout import Layout, numbered_files
from framefeed.formats.lerobot_base.row_locator import DataFiles
from framefeed.formats.lerobot_base.storage import MetaFolderStorage
from framefeed.formats.lerobot_base.videos import VideoFiles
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


class FolderStorage(MetaFolderStorage):
    format = "lerobot"

    def __init__(self, folder: Folder, info: Info) -> None:
        self._file_lists: dict[str | None, _Files] = {}
        super().__init__(folder, info)

    def _files(self, stored_key: str | None) -> "_Files":
        if stored_key not in self._file_lists:
            self._file_lists[stored_key] = _Files(self.folder, self.layout, stored_key)
        return self._file_lists[stored_key]

    def data_files(self) -> DataFiles:
        return _ParquetFiles(self.folder, self._files(None))

    def video_files(self, stored_key: str) -> VideoFiles:
        files = self._files(stored_key)
        return VideoFiles(files.of_episode, files.open)

    def file_path(self, episode: Any, camera: str | None) -> str:
        position = self.layout.position_of(episode)
        files = self._files(camera and self.layout.stored_key(camera))
        return files.found_path(int(files.of_episode[position]))

    def first_missing_file(self, positions: IntArray) -> str | None:
        for files in map(self._files, (None, *map(self.layout.stored_key, self.layout.video_keys))):
            for number in dict.fromkeys(files.of_episode[positions].tolist()):
                if not os.path.exists(path := f"{self.folder.name}/{files.found_path(number)}"):
                    return path
        return None


class _Files:
    """The data files, or one camera's video files. They are numbered from 0."""

    def __init__(self, folder: Folder, layout: Layout, camera: str | None) -> None:
        self._folder, self._camera, v3 = folder, camera, layout.is_v3
        self._found: dict[int, str] = {}
        self._file_names = _V3_FILE_NAMES if v3 else ("episode_index",)
        # All of a data file is soon needed if it is small or one episode's, unless images are in it.
        has_images = any(each["dtype"] == "image" for each in layout.info["features"].values())
        self.whole_bytes = 0 if camera or has_images else WHOLE_BYTES if v3 else _EPISODE_BYTES
        self._head_bytes = 0 if v3 else self.whole_bytes
        key = "video_path" if camera else "data_path"
        standard = _STANDARD_TEMPLATES[v3, key]
        names = (*_CHUNK_NAMES, *self._file_names, "video_key")
        # lerobot finds v3.0 rows without their template, so one that is left over from v2 goes unnoticed.
        is_unused, template = v3 and not camera, layout.info.get(key) or standard
        template = standard if is_unused and "{episode_index" in str(template) else template
        self._templates = [_checked_template(template, names, layout.info_name, key)]
        if "chunk-{episode_index" in self._templates[0]:
            # GR00T's datasets number the chunk by the episode in their template, but not on disk.
            self._templates.append(self._templates[0].replace("chunk-{episode_index", "chunk-{episode_chunk"))
        self._pairs, self.of_episode = numbered_files(layout, camera)
        if len(self) > 1 and self.path(0) == self.path(1):
            if not is_unused:
                cause = f": {key} gives different files one name"
                raise bad_metadata(layout.info_name, cause, f"Use {standard!r}.")
            self._templates = [standard]

    def __len__(self) -> int:
        return len(self._pairs)

    def path(self, number: int, template: str | None = None) -> str:
        chunk, file = self._pairs[number].tolist()
        values = dict.fromkeys(_CHUNK_NAMES, chunk) | dict.fromkeys(self._file_names, file)
        return (template or self._templates[0]).format(video_key=self._camera, **values)

    def open(self, number: int) -> Source:
        return self._folder.open(self.found_path(number), self._head_bytes)

    def found_path(self, number: int) -> str:
        """The file's path. Where two templates may name it, the storage is asked."""
        if len(self._templates) == 1:
            return self.path(number)
        if number not in self._found:
            for template in self._templates:
                with suppress(MissingFileError):
                    self._folder.open(path := self.path(number, template), self._head_bytes)
                    self._found[number] = path
                    break
        return self._found.get(number) or self.path(number, self._templates[-1])


class _ParquetFiles(DataFiles):
    def __init__(self, folder: Folder, named: _Files) -> None:
        self._folder, self._named, self.of_episode = folder, named, named.of_episode
        self._stored: list[tuple[str, int]] | None = None
        self._unnamed: list[str] = []
        """The data files that no episode names, once the folder has been listed."""

    def rows(self, number: int, footers: Records | None = None) -> RowFile:
        if number < len(self._named):
            file = ParquetFile(self._named.open(number), footers, self._named.whole_bytes)
        else:
            file = ParquetFile(self._folder.open(self._unnamed[number - len(self._named)]))
        file.if_no_column = "Restore the file, or take the feature out of meta/info.json."
        return file

    def identify(self, number: int) -> tuple[str, str]:
        source = self._named.open(number)
        return source.name, source.identity

    def _listing(self) -> list[tuple[str, int]]:
        """The paths and numbers of the data files that lerobot would read, in its order."""
        if self._stored is not None:
            return self._stored
        numbers = {self._named.path(number): number for number in range(len(self._named))}
        try:
            paths = chunk_files(self._folder, "data")
        except FramefeedError:  # A server that cannot list them, and lacks the first.
            paths = sorted(numbers)
        self._unnamed = [path for path in paths if path not in numbers]
        numbers |= {path: number for number, path in enumerate(self._unnamed, len(self._named))}
        self._stored = [(path, numbers[path]) for path in paths]
        return self._stored

    def in_stored_order(self) -> list[int]:
        return [number for _, number in self._listing()]

    def nearest_first(self, number: int) -> list[int]:
        listing = self._listing()
        here = bisect_left(listing, (self._named.path(number),))
        return [listing[at][1] for at in sorted(range(len(listing)), key=lambda at: abs(at - here))]


def _checked_template(template: Any, names: Sequence[str], file: str, key: str) -> str:
    """A path template that is safe to fill: only these names, and only plain number formats."""
    try:
        fields = [part[1:] for part in string.Formatter().parse(template) if part[1] is not None]
    except (ValueError, TypeError):
        raise bad_metadata(file, f": {key} must be a path template, not {template!r}") from None
    for name, spec, conversion in fields:
        spec_pattern = "s?" if name == "video_key" else r"\d{0,2}d?"
        if name not in names or conversion or not re.fullmatch(spec_pattern, spec or ""):
            cause = f": {key} is {template!r}, whose field {name!r} cannot be filled"
            raise bad_metadata(file, cause, f"Use only {list(names)}, with formats such as :03d.")
    return str(template)
