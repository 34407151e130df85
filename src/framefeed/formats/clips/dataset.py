"""`ClipDataset`: clips of a fixed length from plain videos."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from framefeed.arguments import IntArray, one_of, whole_number
from framefeed.codecs.stream import MAX_PACKETS
from framefeed.counters import Counters
from framefeed.dataset.dataset import Augments, Dataset, ImageSize, Look, frame_cache
from framefeed.dataset.items import ImageTransforms
from framefeed.engine.engine import Engine
from framefeed.errors import BadValueError, FramefeedError, counted, warn_of
from framefeed.formats.clips.listing import list_videos, name_of
from framefeed.formats.clips.metadata import describe
from framefeed.formats.clips.source import CAMERA, ClipSource
from framefeed.formats.clips.survey import Found, survey
from framefeed.pixels.convert import PixelFormat, unit_floats
from framefeed.samples.population import Population
from framefeed.samples.samples import CameraSpec, Samples
from framefeed.samples.spans import Spans, counting
from framefeed.samples.windows import window_steps
from framefeed.storage.source import Access, Location
from framefeed.storage.versions import files_of

DEFAULT_CLIP_LEN = 16


class ClipDataset(Dataset):
    """Clips of consecutive or evenly spaced frames, numbered by video and then by their first frame.

    An item has `video` (T, 3, H, W), `video_index` and `frame_indices` (T,). A clip lies within one video,
    and is never padded. Thread-safe, survives a fork, and pickles. The caller owns the arrays it returns.

    Args, beyond those of `LeRobotDataset`:
        videos: A folder, which is searched at any depth, or a list of paths, URLs and `ByteSpan`s.
        clip_len: The frames in a clip.
        stride: How far apart a clip's frames are.
        step: How far apart the first frames of a video's clips are.
        delta_steps: `{"video": offsets}`, for frames that are not evenly spaced, in place of those two.
        on_error: For a video that cannot be opened, "raise", or "skip" to warn and list it in `left_out`.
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
        one_of("on_error", on_error, "raise", "skip")
        offsets = _offsets(clip_len, stride, delta_steps)
        step = min(whole_number("step", step, 1), MAX_PACKETS)
        span = int(offsets.max()) + 1
        engine = Engine(decode_parallelism, Counters(), device, hardware_decode)
        access = Access(engine.counters, storage_options)
        listing = list_videos(videos, access)
        name = listing.name
        self.videos = list(map(name_of, listing.locations))
        """Each video's path or URL, by `video_index`."""
        self.left_out: dict[int, FramefeedError] = {}
        """By `video_index`, why each video that gives no clip does not."""
        usable = self._sort_out(survey(listing), span, on_error, name)
        source = ClipSource(name, usable, access)
        self.meta = describe((each.facts for each in usable.values()), source.edges)
        self.fps, self.features = self.meta.fps, self.meta.features
        counts = (np.diff(source.edges) - span) // step + 1
        self.clip_counts = np.zeros(len(self.videos), np.int64)
        """How many clips each video gives, by `video_index`."""
        self.clip_counts[source.episode_numbers] = counts

        pixels = PixelFormat(to_float=None if return_uint8 else unit_floats)
        look = Look(image_size, letterbox, augment, channels_last)
        camera = CameraSpec(pixels, self.features[CAMERA]["shape"][:2], keeps_single_step=len(offsets) == 1)
        cameras = look.applied({CAMERA: camera}, name)
        shaped, sizes = cameras[CAMERA], {(each.facts.height, each.facts.width) for each in usable.values()}
        if shaped.pixels.shrink and shaped.pixels.shrink[1] in sizes:
            # Such a video's pictures would pass for shrunk ones, and take on the others' aspect.
            cameras[CAMERA] = replace(shaped, pixels=replace(shaped.pixels, shrink=None))
        files = partial(files_of, [each.identity for each in usable.values()])
        kept = frame_cache(name, cache, cache_dir, self.meta.total_frames, len(usable), look, cameras, files)
        samples = Samples(source, cameras, {CAMERA: offsets, "frame_indices": offsets}, kept)
        population = _first_frames(source.edges, counts, step)
        super().__init__(samples, engine, array_type, image_transforms, storage_options, population)

    def _sort_out(
        self, surveyed: list[Found | FramefeedError], span: int, on_error: str, name: str
    ) -> dict[int, Found]:
        """The videos that give clips. The others go to `left_out`."""
        bad = {n: each for n, each in enumerate(surveyed) if not isinstance(each, Found)}
        opened = {n: each for n, each in enumerate(surveyed) if isinstance(each, Found)}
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
        short = {n: self._too_short(n, each, span) for n, each in opened.items() if each.facts.frames < span}
        if len(short) == len(opened):
            longest = short[max(opened, key=lambda n: opened[n].facts.frames)]
            raise longest.within(f"{name} gives no clips. Its longest video") if len(short) > 1 else longest
        if short:
            lead = (
                f"{len(short):,} of {len(surveyed):,} videos are too short for a clip; `left_out` lists them"
            )
            warn_of(short[min(short)].within(f"{lead}. The first"), stacklevel=3)
        self.left_out = dict(sorted((bad | short).items()))
        return {n: each for n, each in opened.items() if n not in short}

    def _too_short(self, number: int, video: Found, span: int) -> BadValueError:
        return BadValueError(
            f"{self.videos[number]} has {counted(video.facts.frames, 'frame')}, and a clip spans {span:,}.",
            kind="too_short",
            file=self.videos[number],
            remedy="Clips are never padded: lower clip_len or stride to take it in.",
        )

    def __repr__(self) -> str:
        return (
            f"ClipDataset({self._name!r}, {counted(len(self.videos), 'video')}, {counted(len(self), 'clip')})"
        )


def _offsets(clip_len: Any, stride: Any, delta_steps: Any) -> IntArray:
    """A clip's frames, counted from its earliest."""
    clip_len, stride = whole_number("clip_len", clip_len, 1), whole_number("stride", stride, 1)
    if given := window_steps(None, [CAMERA], 1, 0, "ClipDataset", delta_steps):
        if (clip_len, stride) != (DEFAULT_CLIP_LEN, 1):
            raise BadValueError("delta_steps takes the place of clip_len and stride. Leave them out.")
        return given[CAMERA] - int(given[CAMERA].min())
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
