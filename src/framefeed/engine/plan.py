"""Plan: from a batch's frames to runs of packets. Pure, and arrays throughout: no I/O, no codecs."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from framefeed.arguments import IntArray

# Open GOPs share packets with the next GOP, and joining their runs decodes those once. A chain ends
# after this many packets, at the price of one repeated keyframe, so that a long read uses all threads.
MAX_JOINED_PACKETS = 64


class Targets(NamedTuple):
    """The distinct pictures that a batch needs, by request, then by GOP, then in decode order."""

    request: IntArray
    start: IntArray
    """The keyframe's packet."""
    packet: IntArray
    frame_id: IntArray
    slot_edges: IntArray
    """Target t goes to `slots[slot_edges[t] : slot_edges[t + 1]]`."""
    slots: IntArray


class Runs(NamedTuple):
    """Passes of a decoder, each from a keyframe to its last target, by request and in file order."""

    request: IntArray
    first_packet: IntArray
    stop_packet: IntArray
    edges: IntArray
    """Run r gives the targets `chosen[edges[r] : edges[r + 1]]`."""
    chosen: IntArray


def group_edges(*keys: IntArray) -> IntArray:
    """Where each stretch of equal keys begins, and then their number."""
    is_edge = np.ones(len(keys[0]) + 1, bool)
    is_edge[1:-1] = keys[0][1:] != keys[0][:-1]
    for key in keys[1:]:
        is_edge[1:-1] |= key[1:] != key[:-1]
    return is_edge.nonzero()[0]


def plan_targets(
    request: IntArray, start: IntArray, packet: IntArray, frame_id: IntArray, slot: IntArray
) -> Targets:
    """From these five facts about each slot."""
    order = np.lexsort((slot, packet, start, request))
    edges = group_edges(request[order], packet[order])
    first = order[edges[:-1]]
    return Targets(request[first], start[first], packet[first], frame_id[first], edges, slot[order])


def plan_runs(targets: Targets, chosen: IntArray) -> Runs:
    """One run for each GOP that has any of the `chosen` targets, or for a few that overlap."""
    request, start = targets.request[chosen], targets.start[chosen]
    edges = group_edges(request, start)
    request, first, stop = request[edges[:-1]], start[edges[:-1]], targets.packet[chosen[edges[1:] - 1]] + 1
    overlaps = (first[1:] < stop[:-1]) & (request[1:] == request[:-1])
    if overlaps.any():
        joined = _chain_edges(first, overlaps)
        heads = joined[:-1]
        return Runs(request[heads], first[heads], np.maximum.reduceat(stop, heads), edges[joined], chosen)
    return Runs(request, first, stop, edges, chosen)


def _chain_edges(first_packet: IntArray, overlaps_next: NDArray[np.bool_]) -> IntArray:
    heads = np.maximum.accumulate(np.arange(len(first_packet)) * np.append(False, ~overlaps_next))
    return group_edges(heads, (first_packet - first_packet[heads]) // MAX_JOINED_PACKETS)
