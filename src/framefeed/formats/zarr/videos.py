"""Cameras that lie beside the store as videos/EPISODE/CAMERA.mp4, as diffusion_policy's real robot records.

Note [Rows and video frames]
The cameras run faster than the rows. The recording's own reader cuts time into steps of one row, from the
start of each video, and gives a row the first frame that is shown in its step or later. It takes the length
of a step from the first two timestamps of the store, and repeats a video's last frame for up to ten rows.
The same arithmetic here gives the same frames.
"""

import re

import numpy as np

from framefeed.arguments import IntArray
from framefeed.errors import BadValueError, CannotListError
from framefeed.formats.zarr import BESIDE_VIDEOS
from framefeed.formats.zarr.archive import ZipMember
from framefeed.formats.zarr.array import ZarrArray
from framefeed.formats.zarr.store import Store, open_if_there
from framefeed.video.indexes import cached_stream
from framefeed.video.stream import FileStream

MAX_REPEATS = 10
_ROUNDING_STEPS = 1e-5
_CAMERAS_TRIED = 16


class VideoCamera:
    """Thread-safe, and pickles. `step_s` must be set before frames are asked for."""

    step_s: float

    def __init__(self, store: Store, number: str) -> None:
        self._folder, self._videos, self._number = store.folder, _videos_folder(store), number

    def stream(self, episode: int) -> FileStream:
        file = self._folder.open(f"{self._videos}/{episode}/{self._number}.mp4")
        if isinstance(file, ZipMember) and file.is_deflated:
            cause = f"{file.name} is deflated, so it has no random access."
            raise BadValueError(cause, kind="unsupported", file=file.name, remedy="Unzip the file.")
        return cached_stream(file)

    def frame_ids(self, stream: FileStream, steps: IntArray, length: int) -> IntArray:
        """The frames of these steps, in an episode of this length. See Note [Rows and video frames]."""
        step_of_frame = np.maximum.accumulate(np.floor(stream.times_ns / 1e9 / self.step_s + _ROUNDING_STEPS))
        if length - 1 - step_of_frame[-1] > (MAX_REPEATS if stream.index.broken_at is None else 0):
            raise BadValueError(
                f"{stream.name} ends at {stream.times_ns[-1] / 1e9:g} s, but its episode has {length:,} "
                f"rows, {self.step_s:g} s apart.",
                kind="wrong_length",
                file=stream.name,
                remedy="Copy the video again, or leave the episode out of episodes=.",
            )
        return np.minimum(step_of_frame.searchsorted(steps), len(stream) - 1).astype(np.int64)


def _videos_folder(store: Store) -> str:
    return store.root.removesuffix(BESIDE_VIDEOS) + "videos"


def video_cameras(store: Store, episode: int) -> dict[str, VideoCamera]:
    """Those that this episode has, under the names that diffusion_policy gives them."""
    if not store.root.endswith(BESIDE_VIDEOS):
        return {}
    folder = f"{_videos_folder(store)}/{episode}"
    try:
        paths = store.folder.files_under(folder)
    except CannotListError:
        tried = (f"{folder}/{number}.mp4" for number in range(_CAMERAS_TRIED))
        paths = [path for path in tried if open_if_there(store.folder, path)]
    found = (re.fullmatch(r"/([0-9]{1,9})\.mp4", path.removeprefix(folder)) for path in paths)
    return {f"camera_{int(n)}": VideoCamera(store, n) for n in sorted((m[1] for m in found if m), key=int)}


def seconds_a_step(store: Store, timestamps: ZarrArray | None, fps: float | None) -> float:
    """By the timestamps if the first episode's keep to one step, and otherwise by `fps`."""
    stop = next((edge for edge in store.edges.tolist() if edge), 0)
    times = timestamps.read(0, stop).astype(np.float64).reshape(stop, -1) if timestamps else np.empty((0, 1))
    if stop > 1 and times.shape == (stop, 1) and np.isfinite(times).all():
        step = float(times[1, 0] - times[0, 0])
        if step > 1e-6 and np.abs(times[:, 0] - times[0] - step * np.arange(stop)).max() < step / 2:
            return step
    if fps is None:
        cause = (
            f"{store.name} has no evenly spaced data/timestamp, by which to match its rows with its videos."
        )
        raise BadValueError(cause, kind="bad_column", file=store.name, remedy="Pass the rows' rate as fps=.")
    return 1 / fps
