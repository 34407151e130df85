"""Offsets that disagree with a video or its rows, beyond what reading the rows would meet."""

from collections.abc import Iterator, Mapping

import numpy as np

from framefeed.arguments import IntArray
from framefeed.errors import BadValueError, counted
from framefeed.formats.lerobot.table import Table
from framefeed.formats.lerobot.videos import VideoCamera
from framefeed.video.stream import FileStream


def offset_faults(
    camera: VideoCamera, table: Table, stream: FileStream, slots: IntArray
) -> Iterator[tuple[int, BadValueError, bool]]:
    """For the episodes of one file: a slot, its fault, and whether its rows may get wrong frames."""
    offsets, name, edges = camera.offsets, stream.name, table.selection.edges
    places, in_file = camera.place_of_slot[slots], offsets.of_file(int(camera.place_of_slot[slots[0]]))
    frames_s, frame_s = stream.times_ns / 1e9, 1 / offsets.fps
    times_s = [table.numbers("timestamp", slice(*edges[slot : slot + 2])) for slot in slots.tolist()]
    firsts_s = offsets.from_s[places] + [each.min() for each in times_s]
    lasts_s = offsets.from_s[places] + [each.max() for each in times_s]
    verdicts = [camera.verdict(slot, stream) for slot in slots.tolist()]

    def wrong_offset(at: int, cause: str, stops: bool) -> tuple[int, BadValueError, bool]:
        remedy = "Correct its from_timestamp or to_timestamp."
        error = BadValueError(cause, kind="wrong_offset", file=name, remedy=remedy)
        return int(slots[at]), error, stops and not verdicts[at].is_counted

    latest = None
    for at in firsts_s.argsort(kind="stable").tolist():
        if latest is not None and firsts_s[at] < lasts_s[latest] + frame_s / 2:
            cause = (
                f"They overlap in {name}: one runs to {lasts_s[latest]:.3f} s and the other starts at "
                f"{firsts_s[at]:.3f} s, so one of them gets the other's frames."
            )
            yield from (
                wrong_offset(each, cause, True) for each in (latest, at) if not verdicts[each].refusal
            )
        if latest is None or lasts_s[at] > lasts_s[latest]:
            latest = at

    to_s = offsets.to_s[places]
    has_all = len(stream) == offsets.file_rows[offsets.files[in_file.start]]
    for at in np.flatnonzero(lasts_s > to_s + frame_s / 2).tolist():
        # With a frame for each row, reading has confirmed the frames or found the fault.
        cause = f"Its rows run to {lasts_s[at]:.3f} s of {name}, past its to_timestamp."
        yield wrong_offset(at, cause, not has_all)
    for at in np.flatnonzero(to_s > lasts_s + 2.5 * frame_s).tolist():
        cause = f"Its rows end at {lasts_s[at]:.3f} s of {name}, well before its to_timestamp."
        yield wrong_offset(at, cause, False)

    if has_all or any(verdict.refusal for verdict in verdicts):
        return
    if before := int((frames_s < offsets.from_s[in_file.start] - frame_s / 2).sum()):
        cause = f"{name} has {counted(before, 'frame')} before its first listed episode."
        error = BadValueError(
            cause, kind="spare_frames", file=name, remedy="Trim it, if they are not needed."
        )
        yield from ((slot, error, False) for slot in slots.tolist())


def misplaced_videos(
    camera: VideoCamera, counts: Mapping[int, tuple[str, int]]
) -> Iterator[tuple[IntArray, BadValueError]]:
    """One spare frame is harmless, unless it makes a video fit the rows of a file that has the wrong one.

    `counts` has each file's name and number of frames. Gives slots, and their fault.
    """
    rows = camera.offsets.file_rows
    misfits = {file: each for file, each in counts.items() if each[1] != rows[file]}
    lacking = {int(rows[file]): name for file, (name, count) in misfits.items() if count != rows[file] + 1}
    for file, (name, count) in misfits.items():
        if count == rows[file] + 1 and count in lacking:
            cause = f"{name} has as many frames as {lacking[count]} should have, so it may be that video."
            error = BadValueError(
                cause, kind="swapped_episodes", file=name, remedy="Restore the right files."
            )
            yield np.flatnonzero(camera.file_of_slot == file), error
