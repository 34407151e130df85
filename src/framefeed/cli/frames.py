"""`framefeed frames`: frames as image files, with a manifest."""

import json
import re
from collections.abc import Iterator
from enum import StrEnum
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer
from numpy.typing import NDArray
from PIL import Image

from framefeed.arguments import IntArray, checked_indices
from framefeed.cli import options
from framefeed.cli.reels import Reel, encoded, episode_number, open_reels, refuse_existing, write_file
from framefeed.cli.subject import Subject
from framefeed.cli.terminal import complain, counted, print_json, progress, say, spans
from framefeed.engine.index import MAX_PACKETS
from framefeed.errors import BadValueError
from framefeed.recording.sampling import sampled_frames
from framefeed.threads import default_parallelism, map_parallel

MANIFEST_VERSION = 1
_CHUNK_BYTES = 1 << 26


class ImageFormat(StrEnum):
    png = "png"
    jpeg = "jpeg"


def frames(
    source: options.SourceArgument,
    output: Annotated[Path, typer.Option("--output", "-o", help="The folder to write.")] = Path("frames"),
    fps: Annotated[float | None, typer.Option(help="Export this many frames a second.")] = None,
    indices: Annotated[
        str | None, typer.Option(metavar="LIST", help="Export these frames, such as 0,5,10:50:2.")
    ] = None,
    episode: Annotated[int | None, typer.Option(help="A dataset's episode. Default: the first.")] = None,
    image_format: Annotated[ImageFormat, typer.Option("--format")] = ImageFormat.png,
    quality: Annotated[int, typer.Option(min=1, max=100, help="Of JPEG.")] = 95,
    camera: options.Cameras = None,
    tolerance_s: options.Tolerance = 1e-4,
    storage_option: options.StorageOptions = None,
    revision: options.Revision = None,
    overwrite: options.Overwrite = False,
    as_json: options.AsJson = False,
) -> None:
    """Export frames as PNG or JPEG. A manifest holds their indices and times."""
    if (fps is None) == (indices is None):
        raise BadValueError("Pass either --fps or --indices.")
    asked = None if indices is None else options.parse_numbers("--indices", indices, MAX_PACKETS)
    subject = Subject(source, camera, storage_option, revision, tolerance_s=tolerance_s)
    reels = open_reels(subject, episode)
    manifest = output / "manifest.json"
    refuse_existing(manifest, overwrite)
    plans = []
    for reel, folder in zip(reels, _folder_names(subject.cameras)):
        subject.check_output(output / folder)
        chosen = _chosen(reel, fps, asked, subject.name).tolist()
        # JPEG cannot hold 16 bits.
        suffix = "jpg" if image_format == "jpeg" and reel.read(chosen[:1])[0].ndim == 3 else "png"
        names = {index: f"{folder}/{index:06d}.{suffix}" for index in chosen}
        for name in names.values():
            refuse_existing(output / name, overwrite)
        plans.append((reel, names))
    subject.check_output(manifest)
    save, width = partial(_save, output, quality, overwrite), default_parallelism()
    entries: list[dict[str, Any]] = []
    total = sum(len(names) for _, names in plans)
    try:
        with progress("Exporting", total) as advance:
            for reel, names in plans:
                for chunk, pictures in _chunks(reel, list(names)):
                    map_parallel("encode", width, save, [(names[i], p) for i, p in zip(chunk, pictures)])
                    entries += [
                        {
                            "file": names[i],
                            "camera": reel.camera,
                            "index": i,
                            "time_ns": int(reel.times_ns[i]),
                        }
                        for i in chunk
                    ]
                    advance(len(chunk))
    finally:
        if entries:
            content = {"version": MANIFEST_VERSION, "source": subject.name, "complete": len(entries) == total}
            content["episode"] = episode_number(subject, episode) if subject.kind == "dataset" else None
            write_file(manifest, json.dumps(content | {"frames": entries}, indent=1).encode(), overwrite)
    if as_json:
        print_json({"output": str(output), "manifest": str(manifest), "frames": total})
    else:
        say(f"Wrote {counted(total, 'frame')} and {manifest}.")


def _folder_names(cameras: list[str]) -> list[str]:
    """Plain names, distinct even where the file system ignores case."""
    names = [re.sub(r"[^A-Za-z0-9.-]+", "_", camera).strip("._-")[:100] or "camera" for camera in cameras]
    if len({name.lower() for name in [*names, "manifest.json"]}) > len(names):
        return names
    return [f"{position}_{name}" for position, name in enumerate(names)]


def _chosen(reel: Reel, fps: float | None, asked: list[int] | None, source: str) -> IntArray:
    if fps is None:
        return np.unique(checked_indices(asked, len(reel.times_ns), f"{source}, {reel.camera}", "frame"))
    chosen = np.unique(sampled_frames(reel.times_ns, fps, None, None))
    usable = reel.decodable(chosen)
    if usable.all() or not usable.any():  # With none, the first read says why.
        return chosen
    lost = spans(chosen[~usable].tolist())
    complain("warning", f"{reel.camera}: skipping frames {lost}, which rest on messages that are missing.")
    return chosen[usable]


def _chunks(reel: Reel, indices: list[int]) -> Iterator[tuple[list[int], list[NDArray[Any]]]]:
    """The frames in order, as many at a time as fit in a fixed amount of memory."""
    done, size = 0, 1
    while chunk := indices[done : done + size]:
        pictures = reel.read(chunk)
        yield chunk, pictures
        done, size = done + size, min(64, max(1, _CHUNK_BYTES // pictures[0].nbytes))


def _save(output: Path, quality: int, overwrite: bool, named: tuple[str, NDArray[Any]]) -> None:
    name, picture = named
    image = Image.fromarray(picture)
    if name.endswith(".jpg"):
        data = encoded(image.convert("RGB"), "JPEG", quality=quality)
    else:
        data = encoded(image, "PNG", compress_level=1)
    write_file(output / name, data, overwrite)
