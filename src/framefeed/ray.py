"""Ray Data sources, whose blocks begin at keyframes so that no two of them decode the same GOP.

A read task depends on nothing but its arguments, so Ray can run it again when its worker dies.
"""

import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np

from framefeed.arguments import whole_number
from framefeed.dataset.dataset import Dataset
from framefeed.dataset.parts import dataset_part
from framefeed.errors import BadTypeError, BadValueError, UnavailableError
from framefeed.executor import map_parallel
from framefeed.opening import open_dataset
from framefeed.pixels.convert import checked_size
from framefeed.storage.formats import open_file
from framefeed.storage.source import WAITING_THREADS, Access, Location, Source
from framefeed.video.video import video_part

try:
    import ray.cloudpickle
    import ray.data
    from ray.data.block import BlockAccessor, BlockMetadata
except ImportError:
    raise UnavailableError("framefeed.ray needs Ray. Run `pip install 'framefeed[ray]'`.") from None

__all__ = ["read_dataset", "read_videos"]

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
    (3, H, W).

    Args:
        sources: The videos' paths, URLs or `ByteSpan`s.
        image_size: (height, width) to resize the frames to.
        block_rows: The most frames in a block, unless one GOP is longer. A block holds whole GOPs.
        storage_options: Settings and credentials for remote storage.
        **read_options: The arguments of `ray.data.read_datasource`, such as `override_num_blocks`.

    Raises:
        StorageError: A video cannot be opened. All are opened before any task runs.
    """
    if isinstance(sources, str) or not isinstance(sources, Iterable):
        raise BadTypeError("read_videos takes a list of paths or URLs.")
    settings = checked_size(image_size), whole_number("block_rows", block_rows, 1)
    # Opening here gives all workers the same version of each file, and reports a wrong name at once.
    access = Access(storage_options=storage_options)
    open_video = partial(open_file, access=access, wanted="a video")
    files = map_parallel("open", WAITING_THREADS, open_video, list(sources))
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
    for frames in video_part(file, part, parts, image_size, block_rows):
        yield {
            "source_index": np.full(len(frames.indices), number),
            "source": [file.name] * len(frames.indices),
            "frame_index": frames.indices,
            "timestamp_ns": frames.timestamps_ns,
            "frame": frames.data,
        }


def read_dataset(dataset: Any, *, block_rows: int = 64, **options: Any) -> Any:
    """A `ray.data.Dataset` with a row for each item of a dataset, under the item's keys.

    Args:
        dataset: Any `Dataset`, also a selection or a mixture, or anything that `open_dataset` takes. Its
            draws are those of its `set_epoch`.
        block_rows: The most rows in a block, unless one GOP is longer. A block holds whole GOPs of the first
            video camera, and keeps to one episode.
        **options: The arguments of `ray.data.read_datasource`, such as `override_num_blocks`. Unless
            `dataset` is a `Dataset`, all others go to `open_dataset`, such as `fps` and `image_size`.

    Raises:
        BadTypeError: `dataset` is open already, and an option is not one of Ray's.
    """
    names = inspect.signature(ray.data.read_datasource).parameters
    read_options = {key: options.pop(key) for key in list(options) if key in names}
    if not isinstance(dataset, Dataset):
        dataset = open_dataset(dataset, **{"array_type": "numpy", **options})
    elif options:
        raise BadTypeError(
            f"Ray takes no {next(iter(options))!r}. Give it to the dataset when you open that."
        )
    block_rows = whole_number("block_rows", block_rows, 1)

    def split(parallelism: int) -> list[_Read]:
        # As bytes, since Ray would hand its arrays to the workers read-only.
        shared = ray.put(ray.cloudpickle.dumps(dataset))
        count = max(1, min(parallelism, len(dataset) // block_rows))
        edges = [len(dataset) * part // count for part in range(count + 1)]
        return [partial(_dataset_part, shared, first, stop, block_rows) for first, stop in pairwise(edges)]

    return ray.data.read_datasource(_Datasource(split), **read_options)


def _dataset_part(shared: Any, first: int, stop: int, block_rows: int) -> Iterator[dict[str, Any]]:
    for batch in dataset_part(ray.cloudpickle.loads(ray.get(shared)), first, stop, block_rows):
        yield {key: _on_host(value) for key, value in batch.items()}


def _on_host(value: Any) -> Any:
    if isinstance(value, list):
        return [_on_host(each) for each in value]
    return value.cpu().numpy() if hasattr(value, "cpu") else value
