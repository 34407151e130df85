"""The records that a machine's processes share: where they lie, and what survives whom."""

import gc
import os
import pickle
import resource
import signal
import uuid

import psutil
import pytest

from framefeed.lru import Allowance, Lru
from framefeed.storage import records as records_module
from framefeed.storage import shared_file
from framefeed.storage.records import Records
from support.loading import run_script, start_script

LARGE = 1 << 23
OPEN = f"from framefeed.storage.records import Records\nrecords = Records(root, {LARGE}, 1, 'label')\n"


@pytest.fixture
def subject():
    return uuid.uuid4().hex


def text(records, key):
    record = records.get(key)
    return record and record.data.tobytes()


def files_of(records):
    links = (f"/proc/self/fd/{number}" for number in os.listdir("/proc/self/fd"))
    return {
        os.readlink(link) for link in links if os.path.exists(link) and records._name in os.readlink(link)
    }


@pytest.mark.parametrize("expected", [100, LARGE])
def test_the_latest_under_each_key_is_found_however_many_there_are(subject, expected):
    records = Records(subject, expected, 1, "label")
    first = records.put("0", [b"old"])
    for number in range(40):
        records.put(str(number), [b"x" * (number * 15_001), b"%d" % number])
    assert [text(records, str(n)) for n in range(40)] == [b"x" * (n * 15_001) + b"%d" % n for n in range(40)]
    assert first.data.tobytes() == b"old" and text(records, "40") is None
    records.put("large", [bytes(2 * LARGE)] + [b"ab"] * 2000)
    assert text(records, "large")[-4001:] == b"\0" + b"ab" * 2000
    assert records.is_shared == (expected == LARGE) == bool(files_of(records))


@pytest.mark.parametrize("budget", ["1TB", "0"])
def test_they_last_as_long_as_any_holder(subject, tmp_path, monkeypatch, budget):
    monkeypatch.setenv("FRAMEFEED_SHARED_MEMORY", budget)
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    script = OPEN + "records.put('a', [b'theirs']); print(flush=True); time.sleep(99)"
    with start_script(script, subject) as other:
        other.stdout.readline()
        records = Records(subject, LARGE, 1, "label")
        records.hold()
        other.kill()
    assert text(pickle.loads(pickle.dumps(records)), "a") == b"theirs"
    (file,) = files_of(records)
    assert file.startswith(str(tmp_path) if budget == "0" else "/memfd:") and not os.listdir(tmp_path)
    name = records._name
    del records
    assert name not in "".join(each.path for each in psutil.Process().memory_maps())
    assert text(Records(subject, LARGE, 1, "label"), "a") is None


def test_all_of_them_share_one_budget_of_memory(subject, monkeypatch):
    monkeypatch.setattr(records_module, "_PREFIX", f"framefeed-{subject}-")  # Apart from other runs'.
    monkeypatch.setenv("FRAMEFEED_SHARED_MEMORY", str(int(3.5 * LARGE)))
    eight = [Records(f"{subject}{number}", LARGE, 1, "label") for number in range(8)]
    assert all(each.put("a", [b"b"]) for each in eight)
    assert [files_of(each).pop().startswith("/memfd:") for each in eight] == [True] * 3 + [False] * 5


def test_a_write_that_was_cut_short_harms_nobody(subject):
    records = Records(subject, LARGE, 1, "label")
    records.put("before", [b"1"])
    script = OPEN + "records.hold(); os.write(records._region._appender.get(), b'\\xff' * 43); os.abort()"
    with start_script(
        "import resource; resource.setrlimit(resource.RLIMIT_CORE, (0, 0))\n" + script, subject
    ) as other:
        assert other.wait() == -signal.SIGABRT
    assert records.put("after", [b"2"]).offset % 8 == 0
    assert [text(records, key) for key in ("before", "after")] == [b"1", b"2"]


@pytest.mark.parametrize("expected_count", [100, 100_000])
def test_forked_children_write_at_once_and_lose_no_record(subject, expected_count):
    script = """
records.put("parent", [b"p"])
children = []
for child in range(3):
    if not (pid := os.fork()):
        kept = [records.put(f"{child} {n}", [b"%d %d" % (child, n)]) for n in range(2000)]
        os._exit(any(each.data.tobytes() != b"%d %d" % (child, n) for n, each in enumerate(kept)))
    children.append(pid)
assert not any(os.waitpid(pid, 0)[1] for pid in children)
keys = [f"{child} {n}" for child in range(3) for n in range(2000)]
found = {key: each.data.tobytes().decode() for key in keys if (each := records.get(key))}
assert len(found) == 6000 and all(key == value for key, value in found.items())
"""
    run_script(OPEN.replace(", 1,", f", {expected_count},") + script, subject)


def test_a_writer_that_is_stopped_in_its_turn_is_passed_over(subject, monkeypatch):
    monkeypatch.setattr(records_module, "_WRITE_PATIENCE_S", 0.01)
    records = Records(subject, LARGE, 1, "label")
    stalled = "os.writev = lambda *_: (print(flush=True), time.sleep(99))\nrecords.put('a', [b'theirs'])"
    with start_script(OPEN + stalled, subject) as other:
        other.stdout.readline()
        records.put("a", [b"ours"])
        other.kill()
    assert text(records, "a") == b"ours"


def test_a_claim_ends_with_its_holder(subject):
    records = Records(subject, LARGE, 1, "label")
    with start_script(OPEN + "with records.claim('a'): print(flush=True); time.sleep(99)", subject) as other:
        other.stdout.readline()
        with records.claim("a") as is_ours, records.claim("b") as another:
            assert another and not is_ours
        other.kill()
    with records.claim("a") as is_ours:
        assert is_ours


def test_a_wait_for_a_stopped_maker_ends(subject):
    records = Records(subject, LARGE, 1, "label")
    with start_script(OPEN + "with records.claim('a'): print(flush=True); time.sleep(99)", subject) as other:
        other.stdout.readline()
        with records.turn_to_make("a", 0.01) as record:
            assert record is None
            records.put("a", [b"made here"])
        with records.turn_to_make("a", 99) as record:
            assert record.data.tobytes() == b"made here"
        other.kill()


def test_a_claim_lasts_until_the_last_of_a_process_leaves_it(subject):
    twice = "with records.claim('a'):\n with records.claim('a'): pass\n print(flush=True); time.sleep(99)"
    records = Records(subject, LARGE, 1, "label")
    with start_script(OPEN + twice, subject) as other:
        other.stdout.readline()
        with records.claim("a") as is_ours:
            other.kill()
    assert not is_ours


def test_they_are_bounded_and_those_that_have_outgrown_it_get_no_new_holder(subject):
    records = Records(subject, LARGE, 1, "label")
    assert [bool(records.offer(str(n), [bytes(LARGE + 99)])) for n in range(4)] == [True, True, False, False]
    assert Records(subject, LARGE, 1, "label").get("0")
    records.put("needed", [bytes(LARGE + 99)])
    assert not Records(subject, LARGE, 1, "label").get("0")


def test_no_room_is_an_error_with_a_remedy(subject):
    records = Records(subject, LARGE, 1, "label")
    records.put("a", [b"b"])
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, limits[1]))
    try:
        with pytest.raises(OSError, match=r"label: .* cannot be kept.*TMPDIR"):
            records.put("c", [bytes(1 << 21)])
        assert records.offer("c", [b"d"]) is None
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert text(records, "c") is None and text(records, "a") == b"b"


def test_where_nothing_can_be_shared_each_process_keeps_its_own(subject, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", "/nowhere")
    monkeypatch.setattr(shared_file, "available_memory", lambda: 0)
    records = Records(subject, LARGE, 1, "label")
    with pytest.warns(RuntimeWarning, match="label: each process keeps its own.*/nowhere"):
        records.put("a", [b"b"])
    assert text(records, "a") == b"b"


def test_maps_that_share_an_allowance():
    allowance = Allowance(100)
    maps = [Lru(allowance, int) for _ in range(4)]
    for each in maps:
        for key in range(50):
            each.add(key, 5)
    counts = [sum(each.peek(key) is not None for key in range(50)) for each in maps]
    assert sum(counts) == 20 and min(counts) >= 4
    del maps[:3]
    gc.collect()
    for key in range(50, 99):
        each.add(key, 5)
    assert sum(each.peek(key) is not None for key in range(99)) == 20
