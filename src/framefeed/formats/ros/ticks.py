"""The times of a recording's messages on a dataset's clock, and the ticks over them."""

from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from framefeed.arguments import IntArray
from framefeed.codecs.stream import MAX_PACKETS
from framefeed.errors import BadValueError
from framefeed.formats.ros.features import AbsentError, FieldPath
from framefeed.formats.ros.messages import MessageError, capture_time_ns
from framefeed.formats.ros.recording import Recording

# Topics never start and stop together. One that is later or earlier than this has a gap there.
STAGGER_NS = 10**9
_MOST_LISTED_NAMES = 40


class TickOptions(NamedTuple):
    fps: float
    clock: str
    tolerance_s: float

    @property
    def other_clock(self) -> str:
        return f'clock="{"capture" if self.clock == "log" else "log"}"'

    def error(self, name: str, cause: str) -> BadValueError:
        remedy = f"Try {self.other_clock}, or leave the recording out."
        return BadValueError(f"{name}: {cause}.", kind="bad_times", file=name, remedy=remedy)


class Series(NamedTuple):
    """The messages of a topic that a path takes its values from, in file order."""

    topic: str
    numbers: IntArray
    log_ns: IntArray
    times_ns: IntArray
    """On the dataset's clock."""

    def only(self, keep: NDArray[np.bool_]) -> "Series":
        return Series(self.topic, self.numbers[keep], self.log_ns[keep], self.times_ns[keep])


def read_series(recording: Recording, paths: list[FieldPath], options: TickOptions) -> dict[str, Series]:
    """By each path's `series`. Messages are read only for their capture times, and to choose them by name."""
    periodic = {path.series: path for path in paths if not path.is_latest}
    every = periodic | {path.series: path for path in paths if path.series not in periodic}
    found = {}
    for name, path in every.items():
        is_there = path.topic in recording.topics
        log_ns = recording.messages(path.topic).times_ns if is_there else np.empty(0, np.int64)
        found[name] = Series(path.topic, np.arange(len(log_ns)), log_ns, log_ns)
    is_capture = options.clock == "capture"
    unread = [
        path
        for name, path in every.items()
        if (is_capture or name != path.topic) and len(found[name].numbers)
    ]
    stamps = {path: np.empty_like(found[path.series].log_ns) for path in unread}
    other_names: dict[str, None] = {}
    remedy = 'Try clock="log".' if is_capture else "Correct the path, or leave the recording out."
    for topic, numbers in recording.scan({path.topic: found[path.series].numbers for path in unread}):
        mine = [path for path in unread if path.topic == topic]
        rows = recording.extract(topic, numbers, partial(_stamps, mine, is_capture, other_names), remedy)
        for path, column in zip(mine, zip(*rows)):
            stamps[path][numbers] = column
    for path, stamps_ns in stamps.items():
        whole = found[path.series]
        timed = whole._replace(times_ns=stamps_ns) if is_capture else whole
        found[path.series] = timed.only(stamps_ns >= 0)
    for name in periodic:
        if not len(times_ns := found[name].times_ns):
            message = f"{recording.name}: {name!r} has no messages."
            remedy = (
                f"Choose from the names {list(other_names)}." if other_names else "Leave the recording out."
            )
            raise BadValueError(message, kind="missing_topic", file=recording.name, remedy=remedy)
        if len(times_ns) > 1 and times_ns.min() == times_ns.max():
            cause = f"all {len(times_ns)} messages of {name!r} have the same {options.clock} time"
            raise options.error(recording.name, f"{cause}, {times_ns[0]} ns")
    for name in list(every)[len(periodic) :] if is_capture else ():
        times_ns = _held_times(recording.name, name, found[name], next(iter(found.values())), options)
        found[name] = found[name]._replace(times_ns=times_ns)
    return found


def _stamps(
    paths: list[FieldPath], is_capture: bool, other_names: dict[str, None], message: Any
) -> list[int]:
    """For each path, -1 if the message lacks its name. Otherwise its capture time if that is wanted, or 0."""
    stamps = []
    for path in paths:
        try:
            parts = path.chosen(message)
        except AbsentError as absent:
            other_names.update(dict.fromkeys(absent.names[: max(_MOST_LISTED_NAMES - len(other_names), 0)]))
            stamps.append(-1)
        else:
            stamps.append(_innermost_stamp(parts, path.is_latest) if is_capture else 0)
    return stamps


def _innermost_stamp(parts: list[Any], may_lack: bool) -> int:
    """In /tf, only the elements of a message have stamps."""
    for part in parts[:0:-1]:
        with suppress(MessageError):
            return capture_time_ns(part)
    with suppress(*[MessageError] * may_lack):
        return capture_time_ns(parts[0])
    return 0


def _held_times(name: str, topic: str, held: Series, reference: Series, options: TickOptions) -> IntArray:
    """Commands often have no header, or leave its stamp at 0. Then the time of their logging stands in.

    Such a topic has no gaps to betray a clock of its own, on which its labels could all come early.
    """
    lead_ns = int(np.median(reference.times_ns - reference.log_ns))
    is_stamped = held.times_ns != 0
    if not is_stamped.all() and abs(lead_ns) > STAGGER_NS:
        cause = (
            f"messages of {topic!r} carry no capture time, and their log times cannot stand in, since "
            f"the two clocks are {abs(lead_ns) / 1e9:.3f} s apart"
        )
        raise options.error(name, cause)
    times = np.where(is_stamped, held.times_ns, held.log_ns + max(lead_ns, 0))
    # A latched message is older than the recording, but is logged at its start, and repeated only as it is.
    stamps, firsts = (each[1:] for each in np.unique(times, return_index=True))
    is_old = stamps < reference.times_ns.min() - STAGGER_NS
    if (is_old & (held.log_ns[firsts] > reference.log_ns.min() + STAGGER_NS)).any():
        cause = f"messages of {topic!r} are logged during the recording, but stamped before it began"
        raise options.error(name, f"{cause}, so they are on another clock")
    return times


def ticks_over(name: str, times: dict[str, IntArray], options: TickOptions) -> IntArray:
    """In the time that these topics share, in step with the first."""
    period_ns = 1e9 / options.fps
    slack_ns = int(min(options.tolerance_s * 1e9, period_ns / 2))
    begin = max(int(times_ns.min()) for times_ns in times.values()) - slack_ns
    end = min(min(int(times_ns.max()) for times_ns in times.values()) + slack_ns, (1 << 63) - 1)
    reference = next(iter(times.values()))
    inside = reference[(reference >= begin) & (reference <= end)]
    count = int((end - int(inside.min())) / period_ns) + 1 if len(inside) else 0
    if 0 < count <= MAX_PACKETS:
        since_ns = np.rint(np.arange(count) * period_ns).astype(np.int64)
        # A last tick that only the slack lets in must not repeat the first topic's last message.
        ticks: IntArray = int(inside.min()) + since_ns
        return ticks[ticks - int(reference.max()) < max(1, min(slack_ns, period_ns / 4))]
    spans = "; ".join(
        f"{topic!r} from {t.min() / 1e9:.3f} to {t.max() / 1e9:.3f} s" for topic, t in times.items()
    )
    cause = f"make {count} ticks, past the limit of {MAX_PACKETS}" if count else "share no stretch of time"
    raise options.error(name, f"on the {options.clock} clock its topics {cause}: {spans}")
