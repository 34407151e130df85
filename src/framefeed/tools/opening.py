"""From what the user typed to the subject of its kind."""

import os
from collections.abc import Callable
from functools import partial
from typing import Any

from framefeed.errors import BadTypeError, BadValueError
from framefeed.formats.clips.listing import list_videos
from framefeed.formats.lerobot.dataset import LeRobotDataset
from framefeed.formats.lerobot.locate import Address
from framefeed.formats.lerobot.metadata import Metadata
from framefeed.formats.lerobot.modality import chosen_names
from framefeed.formats.paimon.dataset import PaimonDataset
from framefeed.formats.registry import recognise
from framefeed.mixture.file import is_mixture_file
from framefeed.storage.locations import open_source
from framefeed.storage.source import Location
from framefeed.tools.kinds.files import RecordingSubject, VideoSubject
from framefeed.tools.kinds.lerobot import LeRobotSubject
from framefeed.tools.kinds.mixture import MixtureSubject
from framefeed.tools.kinds.samples import SamplesSubject
from framefeed.tools.kinds.videos import VideosSubject
from framefeed.tools.subject import Reading, Subject


def open_subject(location: Location, reading: Reading) -> Subject:
    if is_mixture_file(location):
        return MixtureSubject(os.fspath(location), reading)  # type: ignore[arg-type]
    if isinstance(location, list | tuple):
        raise BadTypeError(f"The source must be a path, a URL or a Hub id, not {type(location).__name__}.")
    found, place, is_file = recognise(
        location, {"storage_options": reading.storage_options, "revision": reading.revision}
    )
    if found.name != "lerobot" and is_file:
        name = open_source(location, reading.access).name
        if reading.revision is not None:
            raise BadValueError(f"{name}: a revision is for datasets. Name it in the file's URL.")
        return (
            VideoSubject(location, name, reading)
            if found.name == "clips"
            else RecordingSubject(location, reading)
        )
    openers: dict[str, Callable[[str, Reading], Subject]] = {
        "lerobot": _of_lerobot,
        "paimon": _of_paimon,
        "recordings": RecordingSubject,
        "clips": _of_videos,
    }
    return openers[found.name](place, reading)


def _of_paimon(location: str, reading: Reading) -> Subject:
    """Its tag stands for a revision."""
    options: dict[str, Any] = {
        "cameras": reading.cameras,
        "tolerance_s": reading.matching.tolerance_s,
    } | reading.options
    opener = partial(PaimonDataset, location, reading.revision, **options)
    meta = opener(array_type="numpy").meta
    subject = SamplesSubject(str(meta.root), "Paimon", meta, opener, meta.camera_keys, reading)
    subject.noun = "Paimon table"
    subject.refuse_frames_by()
    return subject


def _of_videos(location: str, reading: Reading) -> Subject:
    return VideosSubject(location, list_videos(location, reading.access), reading)


def _of_lerobot(location: str, reading: Reading) -> Subject:
    folder = Address(location, revision=reading.revision).folder(reading.access)
    meta = Metadata(folder.name, folder, reading.revision, "mm")
    cameras = chosen_names(folder, meta.features, reading.cameras, None)[0]
    meta._choose_cameras(cameras)
    options: dict[str, Any] = reading.options | reading.matching._asdict() | {"revision": reading.revision}
    opener = partial(LeRobotDataset, location, cameras=cameras, **options)
    return LeRobotSubject(meta, opener, meta.camera_keys, reading)
