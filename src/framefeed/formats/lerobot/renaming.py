"""`cameras=`: which cameras are read, and under which names."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from framefeed.arguments import IntArray
from framefeed.errors import BadTypeError, BadValueError, FramefeedError
from framefeed.formats.lerobot.episodes import EpisodeTable

Cameras: TypeAlias = Sequence[str] | Mapping[str, str] | None
_IN_EVERY_ITEM = ("task", "task_index", "timestamp", "episode_index")


def asked_cameras(cameras: Cameras) -> dict[str, str] | None:
    """From each name in the items to the camera that the caller named."""
    if cameras is None:
        return None
    pairs: list[tuple[Any, Any]]
    if isinstance(cameras, Mapping):
        pairs = list(cameras.items())
    else:
        is_one = isinstance(cameras, str) or not isinstance(cameras, Iterable)
        pairs = [(name, name) for name in ([cameras] if is_one else cameras)]
    if not all(isinstance(name, str) and name for pair in pairs for name in pair):
        raise BadTypeError(
            f"cameras must be a list of names, or a dict from new name to camera, not {cameras!r:.200}."
        )
    return dict(pairs)


def refuse_taken_names(names: Mapping[str, str], columns: Collection[str], source: str) -> None:
    """`names` leads from new names to stored keys. An item has only one value for each name."""
    taken = {*columns, *_IN_EVERY_ITEM, *(f"{key}_is_pad" for key in (*columns, *names))}
    for name, stored in names.items():
        if name != stored and name in taken:
            raise BadValueError(
                f"{source}: cameras= calls {stored!r} {name!r}, which items use for something else.",
                remedy="Choose another name.",
            )


class RenamedEpisodes(EpisodeTable):
    """Its `videos/<key>/...` columns go by the cameras' new names. Errors name those of the file."""

    def __init__(self, stored: EpisodeTable, names: Mapping[str, str]) -> None:
        self._stored, self._names = stored, names
        named = {*names, *names.values()}
        columns = [each for each in stored.column_names if _camera_of(each) not in named]
        columns += [
            _with_camera(each, name)
            for name, key in names.items()
            for each in stored.column_names
            if _camera_of(each) == key
        ]
        table = stored._table.select(list(map(self._stored_column, columns))).rename_columns(columns)
        super().__init__(table, stored._name, stored._faults)

    def _stored_column(self, column: str) -> str:
        key = self._names.get(_camera_of(column))
        return _with_camera(column, key) if key else column

    def _times(self, column: str) -> NDArray[np.float64]:
        return self._stored._times(self._stored_column(column))

    def _refusals(self, columns: Iterable[str], positions: IntArray) -> Iterator[FramefeedError]:
        return self._stored._refusals(map(self._stored_column, columns), positions)


def _camera_of(column: str) -> str:
    return column.removeprefix("videos/").rpartition("/")[0] if column.startswith("videos/") else ""


def _with_camera(column: str, camera: str) -> str:
    return f"videos/{camera}/{column.rpartition('/')[2]}"
