"""Which file holds each episode's rows and frames."""

import numpy as np

from framefeed.arguments import IntArray
from framefeed.errors import BadValueError, MissingFileError
from framefeed.lerobot.files import check_template
from framefeed.lerobot.metadata import Metadata
from framefeed.storage.source import Source

_STANDARD_TEMPLATES = {
    (False, "data_path"): "data/chunk-{episode_chunk:03d}/episode_{episode_index:06d}.parquet",
    (False, "video_path"): "videos/chunk-{episode_chunk:03d}/{video_key}/episode_{episode_index:06d}.mp4",
    (True, "data_path"): "data/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet",
    (True, "video_path"): "videos/{video_key}/chunk-{chunk_index:03d}/file-{file_index:03d}.mp4",
}
_CHUNK_NAMES = ("chunk_index", "episode_chunk")
_V3_FILE_NAMES = ("file_index", "episode_file")


class Files:
    """The data files, or one camera's video files. They are numbered from 0."""

    def __init__(self, meta: Metadata, camera: str | None) -> None:
        self._folder = meta._folder
        self._camera = camera
        self._file_names = _V3_FILE_NAMES if meta._v3 else ("episode_index",)
        key = "video_path" if camera else "data_path"
        standard = _STANDARD_TEMPLATES[meta._v3, key]
        names = (*_CHUNK_NAMES, *self._file_names, "video_key")
        self._templates = [check_template(meta.info.get(key) or standard, names, f"{meta._info_name}: {key}")]
        if "chunk-{episode_index" in self._templates[0]:
            # GR00T's datasets number the chunk by the episode in their template, but not on disk.
            self._templates.append(self._templates[0].replace("chunk-{episode_index", "chunk-{episode_chunk"))
        episodes = meta.episodes
        prefix = f"videos/{camera}/" if camera else "data/"
        if not meta._v3:
            files = episodes._numbers("episode_index")
            chunks = files // meta.info["chunks_size"]
        elif f"{prefix}file_index" in episodes.column_names or (camera and len(episodes) > 1):
            chunks, files = (
                episodes._numbers(f"{prefix}chunk_index"),
                episodes._numbers(f"{prefix}file_index"),
            )
        else:
            # A lone episode can only be in the first file. For rows, the file's own count confirms it.
            chunks = files = np.zeros(len(episodes), np.int64)
        places, inverse = np.unique(np.stack([chunks, files], axis=1), axis=0, return_inverse=True)
        self._places: IntArray = places
        self.of_episode: IntArray = inverse.reshape(-1)
        """By position in `meta.episodes`, the file's number."""
        if len(places) > 1 and self.path(0) == self.path(1):
            raise BadValueError(f"{meta._info_name}: {key} gives different files one name. Use {standard!r}.")

    def __len__(self) -> int:
        return len(self._places)

    def path(self, number: int, template: str | None = None) -> str:
        chunk, file = self._places[number].tolist()
        values = dict.fromkeys(_CHUNK_NAMES, chunk) | dict.fromkeys(self._file_names, file)
        return (template or self._templates[0]).format(video_key=self._camera, **values)

    def open(self, number: int) -> Source:
        for template in self._templates[:-1]:
            try:
                return self._folder.open(self.path(number, template))
            except MissingFileError:
                continue
        return self._folder.open(self.path(number, self._templates[-1]))
