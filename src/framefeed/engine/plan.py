"""Stage 2, plan: from one stream's share of a batch to runs of packets. Pure; no I/O and no codecs."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

# Open GOPs share packets with the next GOP, and joining their runs decodes those once. A chain ends
# after this many packets, at the price of one repeated keyframe, so that a long read uses all threads.
MAX_JOINED_PACKETS = 64


class Target(NamedTuple):
    frame_id: int
    slots: list[int]
    """Every place in the output that gets this picture."""


@dataclass(slots=True)
class Run:
    """One pass of a decoder from a keyframe to the last target."""

    first_packet: int
    stop_packet: int
    targets: dict[int, Target]
    """By packet index, in decode order."""


def plan_gops(wanted: Iterable[tuple[int, int, int, int]]) -> list[Run]:
    """One run for each GOP, in file order, from (start packet, packet, slot, frame id) for each slot."""
    runs: list[Run] = []
    for start, packet, slot, frame_id in sorted(wanted):
        if not runs or runs[-1].first_packet != start:
            runs.append(Run(start, start, {}))
        run = runs[-1]
        if packet < run.stop_packet:
            run.targets[packet].slots.append(slot)
        else:
            run.targets[packet] = Target(frame_id, [slot])
            run.stop_packet = packet + 1
    return runs


def join_overlapping(runs: list[Run]) -> list[Run]:
    joined: list[Run] = []
    for run in runs:
        last = joined[-1] if joined else None
        if last and run.first_packet < last.stop_packet <= last.first_packet + MAX_JOINED_PACKETS:
            targets = dict(sorted((last.targets | run.targets).items()))
            joined[-1] = Run(last.first_packet, max(last.stop_packet, run.stop_packet), targets)
        else:
            joined.append(run)
    return joined
