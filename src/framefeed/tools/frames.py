"""`framefeed frames`: frames as image files, with a manifest."""

import json
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from enum import StrEnum
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from framefeed.arguments import checked_indices
from framefeed.errors import BadValueError, FramefeedError, StorageError, counted, warn_of
from framefeed.executor import default_parallelism, map_parallel
from framefeed.formats.ros.clocks import sampled_frames
from framefeed.inspection.inspector import Inspector
from framefeed.inspection.report import Progress
from framefeed.inspection.tracks import Pictures, Track, chunk_length
from framefeed.tools.output import encoded, refuse_existing, refuse_inside, write_file

MANIFEST_VERSION = 1
_FRAME_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]*/[0-9]{6,}\.(png|jpg)")


class ImageFormat(StrEnum):
    png = "png"
    jpeg = "jpeg"


def export_frames(
    inspector: Inspector,
    episode: int | None,
    fps: float | None,
    asked: list[int | slice],
    output: Path,
    *,
    image_format: ImageFormat,
    quality: int,
    overwrite: bool,
    progress: Progress,
) -> tuple[Path, int]:
    """Write the frames at `fps`, or else those `asked` for. Gives the manifest's path and their number."""
    inspector.require_cameras()
    tracks, episode, _, _, has_times = inspector.episode(episode)
    if fps is not None and not has_times:
        raise BadValueError(
            f"{inspector.name} does not say when its frames were taken.", remedy="Pass --indices."
        )
    manifest = output / "manifest.json"
    refuse_existing(manifest, overwrite)
    suffixes = ("png", "jpg") if image_format == "jpeg" else ("png",)
    plans = []
    for track, folder in zip(tracks, _folder_names([track.camera for track in tracks])):
        refuse_inside(output / folder, inspector.locations)
        chosen = _at_indices(track, asked, inspector.name) if fps is None else _at_rate(track, fps)
        for index, suffix in product(chosen, suffixes):
            refuse_existing(output / _name(folder, index, suffix), overwrite)
        plans.append((track, folder, chosen))
    earlier = _listed_files(manifest)
    for path in (manifest, *{(output / name).parent for name in earlier} - {output}):
        refuse_inside(path, inspector.locations)
    save, width = partial(_save, output, quality, overwrite), default_parallelism()
    entries: list[dict[str, Any]] = []
    skipped: dict[str, list[int]] = {}
    complete = False
    try:
        with progress("Exporting", sum(len(chosen) for _, _, chosen in plans)) as advance:
            for track, folder, chosen in plans:
                pictures = track.read_at_rate(fps) if fps and track.read_at_rate else track.read(chosen)
                for chunk in _chunks(pictures):
                    if not entries:
                        _remove(output, earlier)
                    # JPEG cannot hold 16 bits.
                    names = [
                        _name(folder, i, suffixes[-1] if p.ndim == 3 else "png") for i, p in chunk.items()
                    ]
                    map_parallel("encode", width, save, list(zip(names, chunk.values())))
                    entries += [
                        {
                            "file": name,
                            "camera": track.camera,
                            "index": i,
                            "time_ns": int(track.times_ns[i]) if has_times else None,
                        }
                        for name, i in zip(names, chunk)
                    ]
                    advance(len(chunk))
                written = {each["index"] for each in entries if each["camera"] == track.camera}
                if lost := set(chosen) - written:
                    skipped[track.camera] = sorted(lost)
        complete = True
    finally:
        if entries:
            content = {"version": MANIFEST_VERSION, "source": inspector.name, "complete": complete}
            content |= {"episode": episode, "skipped": skipped, "frames": entries}
            write_file(manifest, json.dumps(content, indent=1).encode(), overwrite)
    return manifest, len(entries)


def _name(folder: str, index: int, suffix: str) -> str:
    return f"{folder}/{index:06d}.{suffix}"


def _folder_names(cameras: list[str]) -> list[str]:
    """Plain names for the cameras' folders, which differ even where the file system ignores case."""
    names = [re.sub(r"[^A-Za-z0-9.-]+", "_", camera).strip("._-")[:100] or "camera" for camera in cameras]
    if len({name.lower() for name in [*names, "manifest.json"]}) > len(names):
        return names
    return [f"{position}_{name}" for position, name in enumerate(names)]


def _at_indices(track: Track, asked: list[int | slice], source: str) -> list[int]:
    """The frames asked for. Unlike Python, this refuses a range that is empty or runs past the end."""
    count, name = len(track.times_ns), f"{source}, {track.camera}"
    is_chosen = np.zeros(count, bool)
    for part in asked:
        if isinstance(part, int):
            checked_indices([part], count, name, "frame")
        else:
            text = ":".join("" if end is None else str(end) for end in (part.start, part.stop))
            where = f"{name}: with {counted(count, 'frame')}, the range {text} of --indices"
            if max(abs(part.start or 0), abs(part.stop or 0)) > count:
                raise BadValueError(f"{where} runs past the end. Leave an end out, as in 5:, to go that far.")
            if not range(count)[part]:
                raise BadValueError(f"{where} is empty. Its end is not included.")
        is_chosen[part] = True
    chosen: list[int] = np.flatnonzero(is_chosen).tolist()
    return chosen


def _at_rate(track: Track, fps: float) -> list[int]:
    chosen = sorted(sampled_frames(track.times_ns, fps, None, None).tolist())
    span_s = int(np.ptp(track.times_ns)) / 1e9
    if span_s and (rate := (len(track.times_ns) - 1) / span_s) * 1.05 < fps:
        warn_of(f"{track.camera} has {rate:.3g} frames a second, and each is written only once.")
    return chosen


def _chunks(pictures: Pictures) -> Iterator[dict[int, NDArray[Any]]]:
    """Group the pictures to fit in a fixed amount of memory. Those before a fault are still given."""
    chunk: dict[int, NDArray[Any]] = {}
    try:
        for index, picture in pictures:
            chunk[index] = picture
            if len(chunk) >= chunk_length(picture):
                yield chunk
                chunk = {}
    except FramefeedError:
        yield from filter(None, [chunk])
        raise
    yield from filter(None, [chunk])


def _listed_files(manifest: Path) -> set[str]:
    """An earlier export's files. Names that no export would give are passed over."""
    with suppress(OSError, ValueError, LookupError, TypeError, RecursionError):
        names = {entry["file"] for entry in json.loads(manifest.read_bytes())["frames"]}
        return {manifest.name, *filter(_FRAME_NAME.fullmatch, names)}
    return set()


def _remove(output: Path, names: set[str]) -> None:
    for name in names:
        try:
            (output / name).unlink(missing_ok=True)
        except OSError as error:
            raise StorageError(
                f"{output / name} cannot be removed: {error.strerror}. Choose another --output."
            ) from None
    for folder in {os.path.dirname(name) for name in names} - {""}:
        with suppress(OSError):  # It may hold other files.
            (output / folder).rmdir()


def _save(output: Path, quality: int, overwrite: bool, named: tuple[str, NDArray[Any]]) -> None:
    name, picture = named
    image = Image.fromarray(picture)
    if name.endswith(".jpg"):
        data = encoded(image.convert("RGB"), "JPEG", quality=quality)
    else:
        data = encoded(image, "PNG", compress_level=1)
    write_file(output / name, data, overwrite)
