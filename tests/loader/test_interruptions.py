"""Ctrl-C, signals, dead helpers and timeouts lose no sample."""

import gc
import random
import signal
import sys
from contextlib import suppress
from itertools import islice
from pathlib import Path

import numpy as np
import pytest

import framefeed as ff
from framefeed.loader.helpers.process import Helper
from framefeed.loader.prefetch import TimedOutError
from support.loading import checked, eventually, halve, helpers, is_gone, read

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create", "ignore:.*use of fork")
ALL = [[n] for n in range(40)]


def interrupted_next(batches, calls):
    """`next`, with Ctrl-C as it enters or leaves its nth function, which is where Python runs handlers."""

    def count(frame, event, _):
        nonlocal calls
        names = set()
        while frame and "__next__" not in names:
            names.add(frame.f_code.co_name)
            frame = frame.f_back
        # Python prints and drops what a finaliser raises.
        is_finaliser = names & {"__del__", "_give_back", "_release", "_remove", "remove", "__call__"}
        if event in ("call", "c_return") and "__next__" in names and not is_finaliser:
            calls -= 1
            if not calls:
                raise KeyboardInterrupt

    sys.setprofile(count)
    try:
        return next(batches, None)
    finally:
        sys.setprofile(None)


class Generated:
    def __iter__(self):
        for number in range(60):
            yield number * 7 % 50


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize(
    "options",
    [{"shuffle": True}, {"shuffle": "blocks", "on_error": "skip"}, {"sampler": Generated()}],
    ids=["shuffle", "blocks", "sampler"],
)
def test_ctrl_c_anywhere_in_next_changes_nothing(painted, anywhere, options):
    dataset = read(painted, cameras=["cam"], augment=ff.Augment(brightness=0.3))
    loader, chance, interruptions = dataset.to_dataloader(4, **options), random.Random(0), 0
    expected = [batch["cam"].tobytes() for batch in loader]
    for _ in range(6):
        loader.set_epoch(0)
        batches, seen = iter(loader), []
        while len(seen) < len(expected):
            try:
                batch = interrupted_next(batches, chance.randrange(1, 300))
            except KeyboardInterrupt:
                interruptions += 1
                assert loader.state_dict()["batches"] == len(seen)
                batch = next(batches)
            seen.append(batch["cam"].tobytes())
        assert seen == expected and list(batches) == []
    loader.close()
    assert interruptions > 20


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("repeats", [True, False])
def test_a_sampler_that_ctrl_c_ended_is_read_again_or_refused(large, request, workers, repeats):
    class Interrupted:
        passes = 0

        def __iter__(self):
            self.passes += 1
            for number in range(40):
                if (self.passes, number) == (1, 20):
                    raise KeyboardInterrupt
                yield number if repeats or self.passes == 1 else 39 - number

    if workers:
        request.getfixturevalue("torch")
    batches, seen = iter(read(large).to_dataloader(sampler=Interrupted(), num_workers=workers)), []
    with pytest.raises(KeyboardInterrupt):
        for batch in batches:
            seen += checked([batch])
    if repeats:
        assert seen + checked(batches) == ALL
    else:
        with pytest.raises(RuntimeError, match="sampler was interrupted"):
            list(batches)


@pytest.mark.parametrize("place", ["image_transforms", "collate_fn"])
@pytest.mark.parametrize("error", [KeyboardInterrupt, ZeroDivisionError])
def test_a_saved_state_keeps_a_sound_batch_that_failed(large, place, error):
    def failing(value):
        if errors:
            raise errors.pop()
        return value

    def new():
        dataset = read(large, image_transforms=failing if place == "image_transforms" else None)
        return dataset.to_dataloader(collate_fn=failing)

    errors, loader, resumed = [], new(), new()
    next(batches := iter(loader))
    errors.append(error())
    with pytest.raises(error):
        next(batches)
    resumed.load_state_dict(loader.state_dict())
    assert next(iter(resumed))[0]["index"] == 1
    assert next(batches)[0]["index"] == (1 if error is KeyboardInterrupt else 2)


def test_helpers_outlive_the_signals_that_a_job_gets(large):
    batches = iter(read(large).to_dataloader(1))
    first, before = next(batches), helpers()
    for name in ("INT", "TERM", "HUP", "USR1", "USR2", "XCPU", "RTMIN"):
        for helper in before:
            helper.send_signal(getattr(signal, f"SIG{name}"))
    assert checked([first, *batches]) == ALL and helpers() == before
    assert not signal.pthread_sigmask(signal.SIG_BLOCK, ())


class Subclass(ff.LeRobotDataset):
    def __getitem__(self, index):
        return super().__getitem__(index)


@pytest.mark.parametrize("options", [{}, {"kind": Subclass, "image_transforms": halve}], ids=["plain", "own"])
def test_a_killed_helpers_batch_comes_again(large, options):
    batches = iter(read(large, decode_parallelism=1, **options).to_dataloader(1))
    seen = checked(islice(batches, 4))
    for helper in helpers():
        helper.kill()
    assert seen + checked(batches) == ALL


def test_only_the_batch_that_kills_two_helpers_fails(large, monkeypatch):
    def ask(helper, *message, **options):
        if "decode" in message and message[-1].number == 2:
            helper.process.kill()
        return original(helper, *message, **options)

    original = Helper.ask
    monkeypatch.setattr(Helper, "ask", ask)
    loader = read(large, decode_parallelism=1).to_dataloader(sampler=range(4), prefetch_factor=2)
    batches = iter(loader)
    assert checked(islice(batches, 2)) == ALL[:2]
    with pytest.raises(RuntimeError, match="killed by signal 9, the second to end while reading batch 2"):
        next(batches)
    assert loader.state_dict()["batches"] == 2 and checked(batches) == [[3]]


def test_a_kept_batch_holds_nothing_else_of_a_dead_helper(large):
    def mapped():
        lines = Path("/proc/self/maps").read_text().splitlines()
        return {line.split()[4] for line in lines if "ff-batch" in line}

    batches = list(read(large, decode_parallelism=1).to_dataloader(4))
    kept, victims = batches[0], helpers()
    assert len(mapped()) >= 10
    del batches
    gc.collect()
    for helper in victims:
        helper.kill()
    assert eventually(lambda: all(map(is_gone, victims)) and len(mapped()) == 1, 10)
    assert checked([kept]) == [[0, 1, 2, 3]]


@pytest.mark.parametrize("goes_on", [True, False])
def test_a_stalled_helper_times_out_and_its_batch_is_still_to_come(large, goes_on):
    dataset, seen = read(large), []
    checked(dataset.to_dataloader(8))
    loader, stalled = dataset.to_dataloader(1, timeout=1.5), helpers()
    batches = iter(loader)

    def patiently():
        """A busy machine may keep sound helpers past the timeout too."""
        with suppress(StopIteration):
            while True:
                with suppress(TimedOutError):
                    yield next(batches)

    seen += checked([next(patiently())])
    try:
        for helper in stalled:
            helper.suspend()
        with pytest.raises(RuntimeError, match=r"within the timeout of 1\.5 s"):
            for batch in batches:
                seen += checked([batch])
        assert loader.state_dict()["batches"] == len(seen)
        if not goes_on:
            loader.close()
    finally:
        for helper in stalled:
            helper.resume()
    assert seen + checked(patiently()) == (ALL if goes_on else seen)


@pytest.mark.parametrize("on_error", ["raise", "skip"])
def test_a_batch_past_the_machines_memory_is_refused_before_any_decode(large, on_error):
    dataset = read(large, delta_steps={"cam": np.zeros(1 << 20, int)})
    with pytest.raises(RuntimeError, match=r"would take 6,184\.8 GB.*Lower batch_size") as caught:
        next(iter(dataset.to_dataloader(40, on_error=on_error)))
    with pytest.raises(RuntimeError, match=r"would take 6,184\.8 GB"):
        dataset.__getitems__(range(40))
    assert caught.value.kind == "too_large" and dataset.counters.packets_decoded == 0
