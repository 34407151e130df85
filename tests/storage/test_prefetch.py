"""Announced reads that share a request."""

import gc
import os
import random
import warnings
from collections import deque

import pytest
from hypothesis import given
from hypothesis import strategies as st

from framefeed.storage.prefetch import MAX_WASTE, MIN_LEAD, announce

SIZE = 1 << 23
BLOB = random.Random(0).randbytes(SIZE)
FRAME, BUDGET = 8000, 1 << 28


class File:
    """It answers at once, or with `is_slow` only when told to."""

    def __init__(self, size=SIZE, is_slow=False):
        self.size, self.is_slow, self.requests = size, is_slow, []

    def begin(self, begin, end, future):
        self.requests.append((begin, end, future))
        if not self.is_slow:
            future.set_result(BLOB[begin:end])

    def fetched(self):
        return sum(end - begin for begin, end, _ in self.requests)


def shuffled(count):
    return [(n * FRAME, (n + 1) * FRAME) for n in random.Random(1).sample(range(len(BLOB) // FRAME), count)]


def read_with_lookahead(file, ranges, ahead, budget=BUDGET):
    """Gives the fewest reads that were ever under way beyond the one taken, until the last was announced."""
    waiting, leads = deque(), []
    for begin, end in ranges:
        waiting.append((begin, end, announce(file, begin, end, budget)))
        if len(waiting) > ahead:
            begin, end, read = waiting.popleft()
            assert read() == BLOB[begin:end]
            leads.append(next((at for at, each in enumerate(waiting) if not each[2].request), ahead))
    assert all(read() == read() == BLOB[begin:end] for begin, end, read in waiting)
    return min(leads, default=0)


def test_thick_reads_share_requests_and_still_run_ahead():
    file, ranges = File(), shuffled(900)
    assert read_with_lookahead(file, ranges, 200) >= 45
    assert len(file.requests) < 0.7 * 900 and file.fetched() <= (1 + MAX_WASTE) * 900 * FRAME


def test_thin_reads_begin_at_once():
    file, ranges = File(size=1 << 30), shuffled(300)
    reads = [announce(file, *each, BUDGET) for each in ranges]
    assert [request[:2] for request in file.requests] == ranges and len(reads) == 300


@given(
    st.lists(st.tuples(st.integers(0, 300_000), st.integers(1, 30_000)), max_size=80),
    st.integers(0, 60),
    st.sampled_from([1, 100_000, 1_000_001, BUDGET]),
)
def test_any_ranges_get_their_own_bytes_for_little_waste(places, ahead, budget):
    file = File(size=330_000)
    read_with_lookahead(file, [(begin, begin + length) for begin, length in places], ahead, budget)
    assert len(file.requests) <= len(places)
    assert file.fetched() <= (1 + MAX_WASTE) * sum(length for _, length in places) + 1


def test_a_reader_that_has_to_wait_begins_all_and_dropping_cancels_all(monkeypatch):
    file, ranges = File(is_slow=True), shuffled(200)
    reads = [announce(file, *each, BUDGET) for each in ranges]
    assert MIN_LEAD <= len(file.requests) < 20

    def give_up(future):
        raise TimeoutError

    monkeypatch.setattr("framefeed.storage.prefetch.result_of", give_up)
    with pytest.raises(TimeoutError):
        reads[0]()
    assert all(any(a <= begin and end <= b for a, b, _ in file.requests) for begin, end in ranges)
    assert not any(future.cancelled() for *_, future in file.requests)
    del reads
    gc.collect()
    assert all(future.cancelled() for *_, future in file.requests)


def test_a_pass_that_stands_still_does_not_hold_another_back():
    file = File()
    standing = [announce(file, *each, BUDGET) for each in shuffled(500)]
    assert read_with_lookahead(file, shuffled(900)[500:], 100) >= 20 and len(standing) == 500


def test_a_forked_child_takes_a_held_read():
    file, ranges = File(), shuffled(100)
    reads = [announce(file, *each, BUDGET) for each in ranges]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)
        if not (child := os.fork()):
            try:
                os._exit(reads[-1]() != BLOB[slice(*ranges[-1])])
            finally:
                os._exit(2)
    assert os.waitpid(child, 0)[1] == 0
