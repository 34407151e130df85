"""Ray Data sources, whose blocks begin at keyframes so that no two of them decode the same GOP.

A read task depends on nothing but its arguments, so Ray can run it again when its worker dies.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np

from framefeed.arguments import IntArray, whole_number
from framefeed.counters import Counters
from framefeed.engine.engine import Engine
from framefeed.engine.pixels import checked_size
from framefeed.errors import BadTypeError, BadValueError, UnavailableError
from framefeed.executor import map_parallel
from framefeed.lerobot.dataset import LeRobotDataset
from framefeed.lerobot.videos import VideoCamera
from framefeed.storage.locations import open_source
from framefeed.storage.source import Access, Location, Source
from framefeed.video.indexes import cached_stream
from framefeed.video.video import Video

try:
    import ray.cloudpickle
    import ray.data
    from ray.data.block import BlockAccessor, BlockMetadata
except ImportError:
    raise UnavailableError("framefeed.ray needs Ray. Run `pip install 'framefeed[ray]'`.") from None

__all__ = ["read_dataset", "read_videos"]

_OPEN_WIDTH = 64
_Read = Callable[[], Iterator[dict[str, Any]]]


class _Datasource(ray.data.Datasource):  # type: ignore[misc]
    def __init__(self, split: Callable[[int], list[_Read]]) -> None:
        super().__init__()
        self._split = split

    def get_name(self) -> str:
        return "Framefeed"

    def estimate_inmemory_data_size(self) -> None:
        return None

    def get_read_tasks(self, parallelism: int, *_: Any, **__: Any) -> list[Any]:
        unknown = BlockMetadata(num_rows=None, size_bytes=None, exec_stats=None, input_files=None)
        return [ray.data.ReadTask(_as_blocks(read), unknown) for read in self._split(parallelism)]


def _as_blocks(read: _Read) -> Callable[[], Iterator[Any]]:
    def read_frames() -> Iterator[Any]:
        yield from map(BlockAccessor.batch_to_block, read())

    return read_frames


def _blocks(starts: IntArray, stop: int, block_rows: int) -> Iterator[IntArray]:
    """The rows from the first of `starts` to `stop`, cut at those starts alone."""
    edges, at = np.append(starts, stop), 0
    while at < len(starts):
        after = max(at + 1, int(edges.searchsorted(edges[at] + block_rows, "right")) - 1)
        yield np.arange(edges[at], edges[after])
        at = after


def read_videos(
    sources: Iterable[Location],
    *,
    image_size: tuple[int, int] | None = None,
    block_rows: int = 64,
    storage_options: Mapping[str, Any] | None = None,
    **read_options: Any,
) -> Any:
    """A `ray.data.Dataset` with a row for each frame of each video.

    The columns are `source_index`, `source`, `frame_index`, `timestamp_ns` and `frame`, which is uint8
    (3, H, W). A block holds whole GOPs: at most `block_rows` frames, or one longer GOP. `read_options`,
    such as `override_num_blocks`, go to `ray.data.read_datasource`.
    """
    if isinstance(sources, str) or not isinstance(sources, Iterable):
        raise BadTypeError("read_videos takes a list of paths or URLs.")
    settings = checked_size(image_size), whole_number("block_rows", block_rows, 1)
    # Opening here gives all workers the same version of each file, and reports a wrong name at once.
    access = Access(storage_options=storage_options)
    files = map_parallel("open", _OPEN_WIDTH, partial(open_source, access=access), list(sources))
    if not files:
        raise BadValueError("read_videos was given no videos. Check the list.")
    total = max(1, sum(file.size for file in files))

    def split(parallelism: int) -> list[_Read]:
        counts = [max(1, round(parallelism * file.size / total)) for file in files]
        return [
            partial(_video_part, file, number, part, count, *settings)
            for number, (file, count) in enumerate(zip(files, counts))
            for part in range(count)
        ]

    return ray.data.read_datasource(_Datasource(split), **read_options)


def _video_part(
    file: Source, number: int, part: int, parts: int, image_size: tuple[int, int] | None, block_rows: int
) -> Iterator[dict[str, Any]]:
    # Ray gives a task one core.
    video = Video._of_stream(cached_stream(file), Engine(1, Counters()))
    edges = np.append(video.keyframes, len(video))
    first, stop = edges.searchsorted([len(video) * part // parts, len(video) * (part + 1) // parts])
    for frame_ids in _blocks(edges[first:stop], int(edges[stop]), block_rows):
        frames = video.frames_at_indices(frame_ids, image_size)
        yield {
            "source_index": np.full(len(frame_ids), number),
            "source": [file.name] * len(frame_ids),
            "frame_index": frames.indices,
            "timestamp_ns": frames.timestamps_ns,
            "frame": frames.data,
        }


def read_dataset(dataset: LeRobotDataset, *, block_rows: int = 64, **read_options: Any) -> Any:
    """A `ray.data.Dataset` with a row for each item of `dataset`, under the item's keys.

    Blocks are cut as in `read_videos`, at the keyframes of the first video camera.
    """
    if not isinstance(dataset, LeRobotDataset):
        raise BadTypeError(f"read_dataset takes a framefeed.LeRobotDataset, not {type(dataset).__name__}.")
    block_rows = whole_number("block_rows", block_rows, 1)

    def split(parallelism: int) -> list[_Read]:
        # As bytes, since Ray would hand its arrays to the workers read-only.
        shared = ray.put(ray.cloudpickle.dumps(dataset))
        count = max(1, min(parallelism, len(dataset) // block_rows))
        edges = [len(dataset) * part // count for part in range(count + 1)]
        return [partial(_dataset_part, shared, first, stop, block_rows) for first, stop in pairwise(edges)]

    return ray.data.read_datasource(_Datasource(split), **read_options)


def _dataset_part(shared: Any, first: int, stop: int, block_rows: int) -> Iterator[dict[str, Any]]:
    """The GOPs that begin at rows from `first` to `stop`. So each row is in exactly one part."""
    dataset: LeRobotDataset = ray.cloudpickle.loads(ray.get(shared))
    dataset._engine._parallelism = dataset._engine._parallelism or 1
    first_slot, last_slot = dataset._selection.slots_of(np.array([first, stop - 1])).tolist()
    for slot in range(first_slot, last_slot + 1):
        edges = _gop_edges(dataset, slot)
        begin, end = np.minimum(edges.searchsorted([first, stop]), len(edges) - 1)
        for rows in _blocks(edges[begin:end], int(edges[end]), block_rows):
            batch = dataset._read_batch(dataset._picks(rows), True)
            yield {key: _on_host(value) for key, value in batch.items()}


def _gop_edges(dataset: LeRobotDataset, slot: int) -> IntArray:
    """The rows of an episode at which a GOP begins, and then the row after its last."""
    first, stop = dataset._lerobot_source.edges[slot : slot + 2].tolist()
    rows = np.arange(first, stop)
    camera = next(
        (each for each in dataset._lerobot_source.cameras.values() if isinstance(each, VideoCamera)), None
    )
    if camera is not None:
        slots = np.full(len(rows), slot)
        dataset._lerobot_source.table.load(slots)
        (share,) = camera.shares(rows, slots)
        rows = rows[np.diff(share.stream.locate(share.frame_ids)[1], prepend=-1) != 0]
    return np.append(rows, stop)


def _on_host(value: Any) -> Any:
    if isinstance(value, list):
        return [_on_host(each) for each in value]
    return value.cpu().numpy() if hasattr(value, "cpu") else value
