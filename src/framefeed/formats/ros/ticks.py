"""The times of a recording's messages on a dataset's clock, and the ticks over them."""

from collections.abc import Collection
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from framefeed.arguments import IntArray
from framefeed.codecs.stream import MAX_PACKETS
from framefeed.errors import BadValueError
from framefeed.formats.ros.messages import MessageError, capture_time_ns
from framefeed.formats.ros.recording import Recording

# Topics never start and stop together. One that is later or earlier than this has a gap there.
STAGGER_NS = 10**9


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


def clock_times(
    recording: Recording, periodic: Collection[str], held: Collection[str], options: TickOptions
) -> dict[str, IntArray]:
    """By topic. Ticks take the nearest message of the `periodic` ones, and the latest of the `held` ones."""
    name = recording.name
    times = {topic: recording.messages(topic).times_ns for topic in [*periodic, *held]}
    for topic in periodic:
        if not len(times[topic]):
            message, remedy = f"{name}: {topic!r} has no messages.", "Leave the recording out."
            raise BadValueError(message, kind="missing_topic", file=name, remedy=remedy)
    if options.clock == "capture":
        logged, times = times, _capture_times(recording, times, periodic)
        reference = next(iter(periodic))
        for topic in held:
            if topic not in periodic:
                clocks = _Clocks(logged[topic], times[topic]), _Clocks(logged[reference], times[reference])
                times[topic] = _held_times(name, topic, *clocks, options)
    for topic in periodic:
        if len(times_ns := times[topic]) > 1 and times_ns.min() == times_ns.max():
            cause = f"all {len(times_ns)} messages of {topic!r} have the same {options.clock} time"
            raise options.error(name, f"{cause}, {times_ns[0]} ns")
    return times


def _capture_times(
    recording: Recording, times: dict[str, IntArray], periodic: Collection[str]
) -> dict[str, IntArray]:
    stamps = {topic: np.empty_like(times_ns) for topic, times_ns in times.items()}
    for topic, numbers in recording.scan({topic: np.arange(len(each)) for topic, each in times.items()}):
        pick = capture_time_ns if topic in periodic else _stamp_or_zero
        stamps[topic][numbers] = recording.extract(topic, numbers, pick, 'Try clock="log".')
    return stamps


def _stamp_or_zero(message: Any) -> int:
    with suppress(MessageError):
        return capture_time_ns(message)
    return 0


class _Clocks(NamedTuple):
    log_ns: IntArray
    capture_ns: IntArray


def _held_times(name: str, topic: str, held: _Clocks, reference: _Clocks, options: TickOptions) -> IntArray:
    """Commands often have no header, or leave its stamp at 0. Then the time of their logging stands in.

    Such a topic has no gaps to betray a clock of its own, on which its labels could all come early.
    """
    lead_ns = int(np.median(reference.capture_ns - reference.log_ns))
    is_stamped = held.capture_ns != 0
    if not is_stamped.all() and abs(lead_ns) > STAGGER_NS:
        cause = (
            f"messages of {topic!r} carry no capture time, and their log times cannot stand in, since "
            f"the two clocks are {abs(lead_ns) / 1e9:.3f} s apart"
        )
        raise options.error(name, cause)
    times = np.where(is_stamped, held.capture_ns, held.log_ns + max(lead_ns, 0))
    # A latched message is older than the recording, but is logged at its start, and repeated only as it is.
    stamps, firsts = (each[1:] for each in np.unique(times, return_index=True))
    is_old = stamps < reference.capture_ns.min() - STAGGER_NS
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
