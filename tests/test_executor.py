import gc
import sys
import threading
import time
from concurrent.futures import CancelledError, Future
from contextlib import suppress
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import framefeed as ff
from framefeed.engine.fetch import fetch_ranges
from framefeed.engine.plan import plan_runs, plan_targets
from framefeed.executor import (
    BusyError,
    Job,
    Scope,
    ThreadPool,
    call,
    check_stop,
    claimed,
    giving_way,
    result_of,
    run_here,
)
from framefeed.lru import Lru
from support.loading import eventually
from support.media import painted_numbers, write_video

ONE = ThreadPool("test", 1)


def test_urgent_items_overtake_a_job_under_way():
    order, begun, go = [], threading.Event(), threading.Event()

    def step(item):
        begun.set()
        go.wait()
        order.append(item)

    jobs = [Job(ONE, step, "abc", 5)]
    begun.wait()
    jobs += [Job(ONE, step, "yz", 9), Job(ONE, step, "12", 1)]
    go.set()
    for job in jobs:
        job.wait()
    assert "".join(order) == "a12bcyz"


@pytest.mark.parametrize("width", [1, 2])
def test_items_that_wait_for_their_bytes_give_way_to_urgent_ones(width):
    lane, arrival, tries, done = ThreadPool("giving way", width), Future(), [], []

    def step(item):
        tries.append(item)
        done.append(item + giving_way(lambda: result_of(arrival)))

    later = Job(lane, step, range(width), 5)
    eventually(lambda: len(tries) == width)
    assert call(lane, lambda: "first", 1).future.result(60) == "first" and not done
    arrival.set_result(10)
    later.wait()
    assert sorted(done) == list(range(10, 10 + width))


def shared_value(load):
    return partial(Lru(1, len).get, "key", load)


def shared_range(load):
    [fetch] = fetch_ranges(SimpleNamespace(size=2, start_read=lambda *_: load), [[(0, 2)]])
    return lambda: bytes(fetch()[0])


@pytest.mark.parametrize("share", [shared_value, shared_range])
def test_a_wait_for_another_threads_read_gives_way_and_can_be_cancelled(share):
    arrival, loads, tries = Future(), [], []
    get = share(lambda: loads.append(1) or arrival.result())

    def step():
        tries.append(1)
        return giving_way(get)

    reader = call(ThreadPool("reading", 1), get)
    try:
        eventually(lambda: loads)
        dropped = call(ONE, step, 5)
        eventually(lambda: tries)
        assert call(ONE, lambda: "first", 1).future.result(10) == "first"
        eventually(lambda: len(tries) > 1)
        dropped.cancel()
        assert isinstance(dropped.future.exception(10), CancelledError)
        tries.clear()
        later = call(ONE, step, 5)
        eventually(lambda: tries)
    finally:
        arrival.set_result(b"ab")
    assert reader.wait() == later.wait() == b"ab" and loads == [1]


def test_steps_inside_an_item_never_have_it_repeated():
    arrival, tries = Future(), []

    def item():
        tries.append(1)
        run_here([lambda: giving_way(lambda: result_of(arrival))])

    later = call(ONE, item, 5)
    eventually(lambda: tries)
    urgent = call(ONE, lambda: None, 1)
    threading.Timer(0.2, arrival.set_result, [0]).start()
    later.wait(), urgent.wait()
    assert tries == [1]


def test_a_failure_stops_its_job_alone_and_leaves_nothing_running():
    running, done = threading.Event(), []

    def step(item):
        if item == 1:
            running.wait()
            raise KeyError(item)
        running.set()
        try:
            eventually(check_stop)
        finally:
            done.append(item)

    with pytest.raises(KeyError):
        Job(ThreadPool("test", 2), step, range(9)).wait()
    assert done == [0]
    assert call(ThreadPool("test", 2), lambda: 7).wait() == 7


def test_cancelling_a_scope_reaches_the_jobs_that_its_jobs_began():
    scope, begun = Scope(), threading.Event()

    def inner():
        begun.set()
        eventually(check_stop)

    with scope.entered():
        nested = call(ONE, lambda: call(ThreadPool("inner", 1), inner)).wait()
    begun.wait()
    assert not scope.is_idle
    scope.cancel()
    scope.drain()
    with pytest.raises(CancelledError):
        nested.future.result(0)


def test_a_long_chain_runs_in_order_or_is_cancelled_whole():
    for cancels in (False, True):
        scope, go, order = Scope(), threading.Event(), []
        with scope.entered():
            last = call(ThreadPool("test", 4), go.wait)
            for number in range(3000):
                last = Job(ThreadPool("test", 4), order.append, [number], after=last)
        if cancels:
            scope.cancel()
        go.set()
        assert isinstance(last.future.exception(60), CancelledError) == cancels
        assert order == ([] if cancels else list(range(3000)))


@pytest.mark.parametrize("calls", range(1, 12))
def test_ctrl_c_as_a_thread_is_woken_loses_no_later_job(calls):
    pool, left = ThreadPool(f"interrupted at {calls}", 1), iter(range(calls - 1))

    def interrupt(frame, event, _):
        is_inside = "enqueue" in (frame.f_code.co_name, frame.f_back.f_code.co_name)
        if event == "c_return" and is_inside and next(left, None) is None:
            raise KeyboardInterrupt

    def run_one():
        assert call(pool, lambda: 7).future.result(10) == 7
        time.sleep(0.02)  # For the thread to fall asleep.

    run_one()
    sys.setprofile(interrupt)
    try:
        with suppress(KeyboardInterrupt):
            call(pool, int)
    finally:
        sys.setprofile(None)
    time.sleep(0.02)
    run_one(), run_one()


def test_a_claimed_item_waits_behind_the_others():
    order, held = [], claimed(7)

    def step(key):
        with claimed(key):
            order.append(key)
        if key == 9:
            held.__exit__(None, None, None)

    held.__enter__()
    with pytest.raises(BusyError):
        step(7)
    Job(ONE, step, [7, 8, 9]).wait()
    assert order == [8, 9, 7]


def test_scopes_share_one_budget_until_they_stop_or_are_dropped():
    gc.collect()
    budget = 1 << 50
    first, second, third = Scope(), Scope(), Scope()
    free = first.reserve(budget, budget)
    assert second.reserve(10, budget) == 0
    assert (first.reserve(free - 4, budget), second.reserve(10, budget)) == (free - 4, 4)
    first.cancel()
    del second
    assert third.reserve(budget, budget) == free


@given(
    st.lists(st.tuples(st.integers(0, 2), st.integers(0, 299)), min_size=1), st.integers(1, 40), st.booleans()
)
def test_a_plan_gives_each_slot_its_packet_from_its_keyframe(wanted, gop, is_open):
    request, packet = np.array(wanted).T
    # In an open GOP, the packet after a keyframe belongs to the GOP before.
    start = np.maximum(packet // gop - (is_open and gop > 1) * (packet % gop == 1), 0) * gop
    targets = plan_targets(request, start, packet, packet, np.arange(len(wanted)))
    runs = plan_runs(targets, np.arange(len(targets.packet)))
    assert len(targets.packet) == len(set(wanted))
    given_slots = []
    for run, (begin, end) in enumerate(zip(runs.edges, runs.edges[1:])):
        assert runs.stop_packet[run] == targets.packet[begin:end].max() + 1
        for target in range(begin, end):
            slots = targets.slots[targets.slot_edges[target] : targets.slot_edges[target + 1]].tolist()
            assert {wanted[slot] for slot in slots} == {(runs.request[run], targets.packet[target])}
            assert runs.first_packet[run] <= start[slots[0]]
            given_slots += slots
    assert sorted(given_slots) == list(range(len(wanted)))
    gops = len(set(zip(request, start)))
    assert len(runs.request) <= gops if is_open else len(runs.request) == gops


@pytest.fixture(scope="module", params=[{}, {"codec": "hevc", "open_gop": True}], ids=["closed", "open"])
def clip(request, tmp_path_factory):
    return write_video(tmp_path_factory.mktemp("clip") / "a.mp4", 150, gop=30, b_frames=3, **request.param)


def test_reading_in_order_decodes_ahead_and_each_packet_about_once(clip):
    video, shown = ff.Video(clip, decode_parallelism=2), []
    for first in range(0, 150, 4):
        shown += painted_numbers(video.frames_at_indices(range(first, min(first + 4, 150))).data)
        if first == 12:
            assert eventually(lambda: video.counters.packets_decoded >= 60)
    assert shown == list(range(150))
    assert video.counters.packets_decoded <= 150 + 2 * 5


@given(
    st.lists(st.tuples(st.integers(1, 5), st.integers(-20, 9), st.integers(1, 6), st.booleans()), max_size=6)
)
def test_a_wrong_forecast_never_gives_a_wrong_frame(clip, stretches):
    video, first = ff.Video(clip), 0
    for length, step, calls, is_small in stretches:
        for _ in range(calls):
            wanted = [n % 150 for n in range(first, first + length)]
            frames = video.frames_at_indices(wanted, (32, 48) if is_small else None)
            assert painted_numbers(frames.data) == frames.indices.tolist() == wanted
            assert frames.data.shape[2] == (32 if is_small else 64)
            first += step


def test_damage_ahead_is_the_error_of_its_own_call(tmp_path):
    path = write_video(tmp_path / "a.mp4", 60, gop=10)
    index, content = ff.Video(path)._stream.index, bytearray(path.read_bytes())
    content[index.offsets[38] : index.offsets[39]] = bytes(int(index.sizes[38]))
    path.write_bytes(content)
    video = ff.Video(path)
    for first in range(0, 60, 2):
        if first == 38:
            with pytest.raises(ValueError, match="frame 38 cannot be decoded"):
                video.frames_at_indices([38, 39])
        else:
            assert painted_numbers(video.frames_at_indices([first, first + 1]).data) == [first, first + 1]
