"""`LeRobotDatasetMetadata`: a dataset's metadata by its address, with the rest of lerobot's names."""

import operator
import os
from collections.abc import Callable, Iterable, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from framefeed.arguments import IntArray, of_kind
from framefeed.errors import BadIndexError, BadTypeError, BadValueError
from framefeed.formats.lerobot.layout import TableFolder
from framefeed.formats.lerobot.locate import Address
from framefeed.formats.lerobot.metadata import Metadata
from framefeed.formats.lerobot.modality import Modality
from framefeed.storage.source import Access, Folder


class LeRobotDatasetMetadata(Metadata):
    """What a LeRobot dataset's meta folder says. It reads no rows and no video, and writes nothing. Pickles.

    The arguments are lerobot's, and `storage_options`. `metadata_buffer_size` has no effect.
    """

    def __init__(
        self,
        repo_id: str | os.PathLike[str],
        root: str | os.PathLike[str] | None = None,
        revision: str | None = None,
        force_cache_sync: bool = False,
        metadata_buffer_size: int = 10,
        *,
        repo_type: str = "dataset",
        token: str | bool | None = None,
        subfolder: str | os.PathLike[str] | None = None,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        address = Address(repo_id, root, revision, force_cache_sync, repo_type, token, subfolder)
        self._read(address, address.folder(Access(storage_options=storage_options)))

    @classmethod
    def _in(cls, folder: Folder, address: Address) -> Self:
        meta = cls.__new__(cls)
        meta._read(address, folder)
        return meta

    def _read(self, address: Address, folder: Folder) -> None:
        super().__init__(address.label, folder, address.revision, None)
        self.repo_type = address.repo_type
        self.subfolder = None if address.subfolder is None else os.fspath(address.subfolder)

    @property
    def url_root(self) -> str:
        """Where `repo_id` is on the Hub, wherever the dataset is read from."""
        return f"hf://{self.repo_type}s/{self.repo_id}/{self.subfolder or ''}".rstrip("/")

    @property
    def data_files_size_in_mb(self) -> Any:
        return self.info.data_files_size_in_mb

    @property
    def video_files_size_in_mb(self) -> Any:
        return self.info.video_files_size_in_mb

    def get_chunk_settings(self) -> dict[str, Any]:
        names = ("chunks_size", "data_files_size_in_mb", "video_files_size_in_mb")
        return {name: getattr(self, name) for name in names}

    @property
    def modality_keys(self) -> list[str]:
        """What GR00T's modality.json offers to `modality_keys=`. Empty if there is no such file."""
        return list(Modality(self._folder, self.info["features"], must_exist=False).entries)

    def filter_episodes(
        self, predicate: Callable[[dict[str, Any]], bool], candidates: Iterable[int] | None = None
    ) -> list[int]:
        """The sorted numbers of the episodes, or of those `candidates`, whose rows `predicate` accepts."""
        of_kind("predicate", predicate, Callable, "a function of an episode's row")
        of_kind("candidates", candidates, Iterable, "a list of episode numbers")
        allowed = None if candidates is None else set(map(_episode_number, candidates))
        rows = (row for row in self.episodes if allowed is None or row["episode_index"] in allowed)
        return [row["episode_index"] for row in rows if predicate(row)]

    def get_data_file_path(self, ep_index: int) -> Path:
        """The Parquet file that holds an episode's rows, relative to `root`."""
        return self._path(ep_index, None)

    def get_video_file_path(self, ep_index: int, vid_key: str) -> Path:
        """The video that holds an episode's frames, relative to `root`."""
        if vid_key not in self.video_keys:
            raise BadValueError(f"{self.root}: there is no video {vid_key!r}. Choose from {self.video_keys}.")
        return self._path(ep_index, vid_key)

    @cached_property
    def _episode_numbers(self) -> IntArray:
        return self.episodes._numbers("episode_index")

    def _path(self, ep_index: int, camera: str | None) -> Path:
        if isinstance(self._folder, TableFolder):
            cause = (
                f"{self.root} has no data or video files: they are in {self.storage_format.title()} tables."
            )
            raise BadValueError(cause, kind="unsupported", remedy="Read them through the dataset.")
        numbers, number = self._episode_numbers, _episode_number(ep_index)
        position = number + len(numbers) if number < 0 else int(numbers.searchsorted(number))
        if not 0 <= position < len(numbers) or 0 <= number != numbers[position]:
            raise BadIndexError(
                f"{self.root}: there is no episode {number}. It has episodes {numbers[0]} to {numbers[-1]}."
            )
        files = self._files(camera)
        return Path(files.found_path(int(files.of_episode[position])))

    def _first_lacking_file(self, positions: IntArray) -> str | None:
        """Of the files that these episodes need, in a local folder."""
        if isinstance(self._folder, TableFolder):
            tables = [f"{self.root}/{name}.lance" for name in ["frames", *["videos"] * bool(self.video_keys)]]
            return next((path for path in tables if not os.path.isdir(path)), None)
        for camera in (None, *self.video_keys):
            files = self._files(camera)
            for number in dict.fromkeys(files.of_episode[positions].tolist()):
                if not os.path.exists(path := f"{self.root}/{files.found_path(number)}"):
                    return path
        return None


def _episode_number(value: Any) -> int:
    try:
        return operator.index(value)
    except TypeError:
        raise BadTypeError(f"An episode's number must be an integer, not {value!r:.200}.") from None
