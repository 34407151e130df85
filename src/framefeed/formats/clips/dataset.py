"""`ClipDataset`: clips of a fixed length from plain videos."""

import os
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from framefeed.arguments import IntArray, one_of, whole_number
from framefeed.cache.frames import Contents
from framefeed.codecs.stream import MAX_PACKETS
from framefeed.dataset.dataset import Dataset
from framefeed.dataset.options import Augments, Cameras, ImageSize, ImageTransforms, Options
from framefeed.errors import BadValueError, FramefeedError, counted, warn_of
from framefeed.formats.clips.catalogue import VideoFile, VideoInfo, survey
from framefeed.formats.clips.listing import list_videos, name_of
from framefeed.formats.clips.source import CAMERA, ClipSource
from framefeed.pixels.convert import PixelFormat, unit_floats
from framefeed.pixels.picture import Size
from framefeed.samples.camera import CameraSpec
from framefeed.samples.meta import DatasetMetadata, camera_feature, column_feature
from framefeed.samples.population import Population
from framefeed.samples.source import Description
from framefeed.samples.spans import Spans, counting
from framefeed.samples.windows import window_steps
from framefeed.storage.local import files_of
from framefeed.storage.source import Location

DEFAULT_CLIP_LEN = 16
# What a stream that has no times is taken to run at.
_DEFAULT_FPS = 25


class ClipDataset(Dataset):
    """Clips of consecutive or evenly spaced frames, numbered by video and then by their first frame.

    An item has `video` (T, 3, H, W), `video_index` and `frame_indices` (T,). A clip lies within one video,
    and is never padded.

    Args:
        videos: A folder, which is searched at any depth, or a list of paths, URLs and `ByteSpan`s.
        clip_len: The frames in a clip.
        stride: How far apart a clip's frames are.
        step: How far apart the first frames of a video's clips are.
        delta_steps: `{"video": offsets}`, for frames that are not evenly spaced, in place of those two.
        cameras: The one stored camera is "video". A `Camera` can flip or crop it, and a dict rename it.
        on_error: For a video that cannot be opened, "raise", or "skip" to warn and list it in `left_out`.

    The other arguments are those of every `Dataset`.
    """

    def __init__(
        self,
        videos: Location | Iterable[Location],
        clip_len: int = DEFAULT_CLIP_LEN,
        stride: int = 1,
        step: int = 1,
        *,
        delta_steps: Mapping[str, Iterable[int]] | None = None,
        on_error: str = "raise",
        cameras: Cameras = None,
        image_transforms: ImageTransforms = None,
        return_uint8: bool = False,
        image_size: ImageSize = None,
        letterbox: bool | str = False,
        augment: Augments = None,
        channels_last: bool = False,
        cache: int | str | None = None,
        cache_dir: str | os.PathLike[str] | None = None,
        storage_options: Mapping[str, Any] | None = None,
        decode_parallelism: int | None = None,
        array_type: str = "torch",
        device: Any = "cpu",
        hardware_decode: str = "auto",
    ) -> None:
        options = replace(Options.among(locals()), delta_steps=None)
        one_of("on_error", on_error, "raise", "skip")
        keys = list(options.chosen_cameras([CAMERA], "ClipDataset"))
        offsets = _offsets(clip_len, stride, delta_steps, keys)
        step = min(whole_number("step", step, 1), MAX_PACKETS)
        span = int(offsets.max()) + 1
        listing = list_videos(videos, options.access)
        name = listing.name
        self.videos = list(map(name_of, listing.locations))
        """Each video's path or URL, by `video_index`."""
        self.left_out: dict[int, FramefeedError] = {}
        """By `video_index`, why each video that gives no clip does not."""
        usable = self._usable_videos(survey(listing, self.videos), span, on_error, name)
        source = ClipSource(name, usable, options.access)
        counts = (np.diff(source.edges) - span) // step + 1
        self.clip_counts = np.zeros(len(self.videos), np.int64)
        """How many clips each video gives, by `video_index`."""
        self.clip_counts[source.episode_numbers] = counts

        infos = [each.info for each in usable.values()]
        size, meta = _metadata(infos, source.edges, keys)
        sizes = frozenset((each.height, each.width) for each in infos)
        pixels = PixelFormat(to_float=None if return_uint8 else unit_floats)
        camera = CameraSpec(pixels, size, keeps_single_step=len(offsets) == 1, other_sizes=sizes - {size})
        files = partial(files_of, [each.identity for each in usable.values()])
        contents = Contents(name, meta.total_frames * len(keys), len(usable) * len(keys), files)
        population = _first_frames(source.edges, counts, step)
        steps = dict.fromkeys([*keys, "frame_indices"], offsets)
        views = dict.fromkeys(keys, camera)
        super().__init__(Description("clips", source, meta, views, contents, population, steps), options)
        for key, each in self._driver.samples.cameras.items():  # Policies are built from these shapes.
            self.features[key]["shape"] = (*(each.pixels.size or each.stored_size), 3)

    def _usable_videos(
        self, surveyed: list[VideoFile | FramefeedError], span: int, on_error: str, name: str
    ) -> dict[int, VideoFile]:
        """The videos that give clips. The others go to `left_out`."""
        bad = {n: each for n, each in enumerate(surveyed) if not isinstance(each, VideoFile)}
        opened = {n: each for n, each in enumerate(surveyed) if isinstance(each, VideoFile)}
        if bad:
            first, lead = bad[min(bad)], f"{len(bad):,} of {counted(len(surveyed), 'video')} cannot be opened"
            if on_error == "raise" or not opened:
                error = first.within(f"{lead}. The first") if len(surveyed) > 1 else first
                if opened:
                    error.remedy = f'{error.remedy or ""} To go without them, pass on_error="skip".'.lstrip()
                raise error
            warn_of(
                first.within(f"{lead}, and give no clips; `left_out` lists them. The first"), stacklevel=3
            )
        short = {n: self._too_short(n, each, span) for n, each in opened.items() if each.info.frames < span}
        if len(short) == len(opened):
            longest = short[max(opened, key=lambda n: opened[n].info.frames)]
            raise longest.within(f"{name} gives no clips. Its longest video") if len(short) > 1 else longest
        if short:
            lead = (
                f"{len(short):,} of {len(surveyed):,} videos are too short for a clip; `left_out` lists them"
            )
            warn_of(short[min(short)].within(f"{lead}. The first"), stacklevel=3)
        self.left_out = dict(sorted((bad | short).items()))
        return {n: each for n, each in opened.items() if n not in short}

    def _too_short(self, number: int, video: VideoFile, span: int) -> BadValueError:
        return BadValueError(
            f"{self.videos[number]} has {counted(video.info.frames, 'frame')}, and a clip spans {span:,}.",
            kind="too_short",
            file=self.videos[number],
            remedy="Clips are never padded: lower clip_len or stride to take it in.",
        )

    def __repr__(self) -> str:
        counts = f"{counted(len(self.videos), 'video')}, {counted(len(self), 'clip')}"
        return f"ClipDataset({self._driver.name!r}, {counts})"


def _offsets(clip_len: Any, stride: Any, delta_steps: Any, keys: list[str]) -> IntArray:
    """A clip's frames, counted from its earliest."""
    clip_len, stride = whole_number("clip_len", clip_len, 1), whole_number("stride", stride, 1)
    if isinstance(delta_steps, Mapping) and any(map(callable, delta_steps.values())):
        raise BadValueError(
            "Clips are never padded, so their offsets cannot vary. Use Dataset.from_episodes."
        )
    if given := window_steps(None, keys, 1, 0, "ClipDataset", delta_steps):
        if (clip_len, stride) != (DEFAULT_CLIP_LEN, 1):
            raise BadValueError("delta_steps takes the place of clip_len and stride. Leave them out.")
        offsets, *others = given.values()
        if not all(np.array_equal(offsets, each) for each in others):
            raise BadValueError(
                "All cameras of a clip have the same frames. Give delta_steps for one of them."
            )
        return offsets - int(offsets.min())
    if (clip_len - 1) * stride >= MAX_PACKETS:
        raise BadValueError(
            f"A clip of clip_len={clip_len} at stride={stride} is longer than any video can be, "
            f"at {MAX_PACKETS:,} frames. Lower them."
        )
    return np.arange(clip_len, dtype=np.int64) * min(stride, MAX_PACKETS)


def _first_frames(edges: IntArray, counts: IntArray, step: int) -> Population:
    """The rows at which clips begin."""
    if step == 1:  # With no entry for each clip, of which there can be a billion.
        rows = Spans.between(edges[:-1], edges[:-1] + counts)
    else:
        rows = Spans.of(edges[:-1].repeat(counts) + counting(0, counts) * step)
    return Population(edges, [rows], [rows.size])


def _metadata(videos: Iterable[VideoInfo], edges: IntArray, keys: list[str]) -> tuple[Size, DatasetMetadata]:
    """The size and the rate are those of most frames. No column needs statistics."""
    sizes, rates = Counter[tuple[int, int]](), Counter[float]()
    for each in videos:
        sizes[each.height, each.width] += each.frames
        rates[each.fps or _DEFAULT_FPS] += each.frames
    size, fps = sizes.most_common(1)[0][0], rates.most_common(1)[0][0]
    features = {key: camera_feature("video", (*size, 3), channels_last=True, is_depth=False) for key in keys}
    features |= {key: column_feature("int64") for key in ClipSource.column_keys}
    return size, DatasetMetadata(features, int(fps) if fps == int(fps) else fps, edges, stored_stats=dict)
