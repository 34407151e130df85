"""The frame cache over many runs: copies, dead space, and budgets that are shared."""

import os
import shutil
import warnings
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest

import framefeed as ff
from framefeed import cgroups
from framefeed.cache import notes as cache_notes
from framefeed.storage import local, shared_file
from support.datasets import make_dataset
from support.loading import checked, read, run_script
from support.media import painted_numbers, write_video
from support.object_server import ObjectServer
from support.recordings import make_recording

FRAME_BYTES = 64 * 96 * 3 // 2 + 128
ROOM_FOR_60 = 60 * FRAME_BYTES
EARLY, LATE = (f"videos/cam/chunk-000/file-00{number}.mp4" for number in (0, 1))

pytestmark = pytest.mark.usefixtures("in_process")


@pytest.fixture(scope="module")
def master(tmp_path_factory):
    return make_dataset(tmp_path_factory.mktemp("master"))


@pytest.fixture
def root(master, tmp_path):
    return shutil.copytree(master, tmp_path / "dataset")


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "cache"


def hits(dataset):
    """Those of one read of everything."""
    before = dataset.counters.cache_hits
    dataset[:]
    return dataset.counters.cache_hits - before


def stored(folder):
    return sum(path.stat().st_size for path in folder.iterdir())


def in_memory():
    sizes = {}
    for link in Path("/proc/self/fd").iterdir():
        with suppress(OSError):
            if os.readlink(link).startswith("/memfd:framefeed-"):
                sizes[link.stat().st_ino] = link.stat().st_size
    return sizes


@pytest.mark.parametrize("how", ["copied", "copied elsewhere", "moved", "chmod", "touched"])
@pytest.mark.parametrize("size", [ROOM_FOR_60, "auto"])
def test_the_same_videos_hit_run_after_run(master, root, folder, how, size):
    assert hits(read(root, cache=size, cache_dir=folder)) == 0
    for run in range(8):
        if how.startswith("copied"):
            shutil.rmtree(root)
            root = root.with_name(f"job-{run}") if how == "copied elsewhere" else root
            shutil.copytree(master, root, copy_function=shutil.copyfile)
        elif how == "moved":
            root = root.rename(root.with_name(f"job-{run}"))
        for path in root.rglob("*.mp4"):
            path.chmod(0o400 + 0o200 * (run % 2)) if how == "chmod" else os.utime(path, (run, run))
        dataset = read(root, cache=size, cache_dir=folder)
        assert len(checked(dataset.to_dataloader(10, True))) == 5 and dataset.counters.packets_decoded == 0
    assert len(os.listdir(folder)) == 1 and stored(folder) < ROOM_FOR_60


def test_helpers_find_the_file_that_their_trainer_chose(master, root, folder, monkeypatch):
    monkeypatch.delenv("FRAMEFEED_HELPERS")
    for place, decoded in ((master, 50), (root, 0)):
        dataset = read(place, cache_dir=folder)
        checked(dataset.to_dataloader(10, True))
        assert dataset.counters.packets_decoded == decoded


def test_a_recording_that_is_copied(tmp_path, folder):
    path, found = make_recording(tmp_path / "a.mcap"), []
    for run in range(2):
        dataset = ff.RecordingDataset([path], fps=30, cache_dir=folder, array_type="numpy")
        found.append((hits(dataset), len(dataset)))
        path = shutil.copyfile(path, tmp_path / f"{run}.mcap")
    assert found[0][0] == 0 and found[1][0] == found[1][1] > 50


def flip_a_late_byte(path):
    content = bytearray(path.read_bytes())
    content[content.index(b"x264 - core") + 40] ^= 1  # In the encoder's note, so it still decodes.
    path.write_bytes(content)


def test_samples_alone_never_make_a_copy(root, folder, monkeypatch):
    monkeypatch.setattr(local.FileVersion, "fingerprint", lambda file: str(file.version.size))
    hits(read(root, cache_dir=folder))
    flip_a_late_byte(root / LATE)
    assert hits(read(root, cache_dir=folder)) == 33


@pytest.mark.parametrize("is_rewritten", [False, True])
def test_only_the_same_bytes_add_to_a_partition(master, root, folder, monkeypatch, is_rewritten):
    monkeypatch.setattr(local.FileVersion, "fingerprint", lambda file: str(file.version.size))
    dataset, status = read(root, cache_dir=folder), (root / LATE).stat()
    dataset[33]
    while (root / LATE).stat().st_ctime_ns == status.st_ctime_ns:
        (root / LATE).chmod(0o600)
    if is_rewritten:
        flip_a_late_byte(root / LATE)
        os.utime(root / LATE, ns=(status.st_atime_ns, status.st_mtime_ns))
    dataset[:]
    shutil.copyfile(master / LATE, root / LATE)
    assert hits(read(root, cache_dir=folder)) == (35 if is_rewritten else 50)


def test_files_are_hashed_freely_up_to_a_total_and_then_once_their_frames_repay_it(
    tmp_path, folder, monkeypatch
):
    root = make_dataset(tmp_path / "dataset", "v2.1", lengths=[20] * 4)
    for number, path in enumerate(sorted(root.rglob("*.mp4"))):
        with path.open("ab") as file:
            file.write((3 << 20).to_bytes(4) + b"free" + bytes([number]) * ((3 << 20) - 8))
    monkeypatch.setattr(cache_notes, "HASHED_FREELY_BYTES", 3 << 20)
    dataset = read(root, cache_dir=folder)
    for rows in ([0], [20], [40], range(60, 80)):
        dataset.__getitems__(rows)
    for path in root.rglob("*.mp4"):
        os.utime(path, (1, 1))
    assert hits(read(root, cache_dir=folder)) == 2 + 20


def test_very_short_files_leave_room_for_their_notes(tmp_path, folder):
    master, found = make_dataset(tmp_path / "master", "v2.1", lengths=[2] * 60), []
    for run in range(3):
        found.append(hits(read(shutil.copytree(master, tmp_path / str(run)), cache_dir=folder)))
    assert found == [0, 120, 120]


def test_a_copy_with_one_new_video_hits_while_its_original_remains(tmp_path, folder):
    hits(read(master := make_dataset(tmp_path / "master", "v2.1"), cache_dir=folder))
    root = shutil.copytree(master, tmp_path / "copy")
    write_video(root / "videos/chunk-000/cam/episode_000002.mp4", range(17), gop=2)
    assert hits(read(root, cache_dir=folder)) == 33


def test_opening_lists_no_dataset_that_is_unchanged_or_changed_in_place(root, folder, monkeypatch):
    hits(read(root, cache_dir=folder))
    usual = local.versions_under  # The dataset's own bounded look at its root is none of the cache's doing.
    monkeypatch.setattr(local, "versions_under", lambda at: usual(at) if at == str(root) else pytest.fail(at))
    assert hits(read(root, cache_dir=folder)) == 50
    for path in root.rglob("*.mp4"):
        os.utime(path, (1, 1))
    assert hits(read(root, cache_dir=folder)) == 50


@pytest.mark.parametrize("size", [ROOM_FOR_60, "auto"])
def test_dead_frames_make_way_and_live_ones_stay(root, folder, size):
    hits(before := read(root, cache=size, cache_dir=folder))
    for run in range(1, 5):
        write_video(root / LATE, range(100 * run, 100 * run + 17), gop=2)
        dataset = read(root, cache=size, cache_dir=folder)
        assert [hits(dataset), hits(dataset)] == [33, 50]
        assert painted_numbers(dataset[35]["cam"]) == 100 * run + 2
        assert len(os.listdir(folder)) == 1 and stored(folder) < ROOM_FOR_60
    assert painted_numbers(before[5]["cam"]) == 5 and before.counters.cache_hits == 1


def test_a_file_that_is_being_filled_is_left_alone(root, folder):
    dataset = read(root, cache_dir=folder)
    dataset[0]
    (path,) = folder.iterdir()
    os.truncate(path, path.stat().st_size + 10 * FRAME_BYTES)  # As frames that are not yet published.
    with path.open("rb") as held:
        read(root, cache_dir=folder)
        assert os.path.samestat(os.fstat(held.fileno()), path.stat())
        os.utime(path, (1, 1))
        assert hits(read(root, cache_dir=folder)) == 2 and stored(folder) < 52 * FRAME_BYTES


def test_ranks_that_open_at_once_reclaim_once(root, folder):
    hits(read(root, cache=ROOM_FOR_60, cache_dir=folder))
    write_video(root / LATE, range(17), gop=2)
    script = """
def rank():
    dataset = read(root, cache=sys.argv[3], cache_dir=sys.argv[2])
    dataset[:]
    os._exit(0 if dataset.counters.cache_hits >= 33 else 1)
print([os.waitpid(child, 0)[1] for child in [os.fork() or rank() for _ in range(4)]])
"""
    assert run_script(script, root, folder, str(4 * ROOM_FOR_60)) == "[0, 0, 0, 0]\n"
    assert hits(read(root, cache=4 * ROOM_FOR_60, cache_dir=folder)) == 50 and len(os.listdir(folder)) == 1


def test_a_replaced_remote_video_makes_way(root, folder):
    with ObjectServer(root) as server:

        def run():
            return hits(
                ff.LeRobotDataset(server.url, cache=ROOM_FOR_60, cache_dir=folder, array_type="numpy")
            )

        assert [run(), run()] == [0, 50]
        write_video(root / EARLY, range(33), gop=2)
        assert run() == 17 and 17 < run() < 50 and run() == 50


def test_a_dataset_that_grows_keeps_its_frames(tmp_path, root, folder):
    hits(read(root, cache_dir=folder))
    make_dataset(root, lengths=(20, 13, 17, 200), episodes_per_file=2)
    dataset = read(root, cache_dir=folder)
    assert [hits(dataset), hits(dataset)] == [33, 250] and len(os.listdir(folder)) == 1


def test_a_full_table_ends_the_growth(tmp_path, folder):
    root = make_dataset(tmp_path / "dataset", lengths=[300])
    dataset, sizes = read(root, cache=60_000, cache_dir=folder, image_size=(2, 2)), []
    for _ in range(4):
        found = hits(dataset)
        sizes.append(stored(folder))
    assert 30 < found < 64 and len(set(sizes)) == 1 and sizes[0] < 20_000


def test_files_of_datasets_that_are_gone_stay_until_they_outgrow_the_budget(tmp_path, folder):
    def job(number):
        root = make_dataset(tmp_path / f"job-{number}", lengths=[20 + number])
        found = hits(read(root, cache=ROOM_FOR_60, cache_dir=folder))
        shutil.rmtree(root)
        return found

    assert [job(number) for number in (0, 1, 0, 2, 3, 4, 5, 4, 1)] == [0, 0, 20, 0, 0, 0, 0, 24, 0]
    assert stored(folder) < 2 * ROOM_FOR_60


@pytest.mark.parametrize("is_gone", [False, True])
def test_auto_shares_half_of_a_disk(root, tmp_path, folder, monkeypatch, is_gone):
    monkeypatch.setattr(shared_file, "available_disk", lambda _: 2 * ROOM_FOR_60 - stored(folder))
    hits(read(root, cache_dir=folder))
    if is_gone:
        shutil.rmtree(root)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        other = read(make_dataset(tmp_path / "other", lengths=[45]), cache_dir=folder)
        hits(other)
    assert stored(folder) <= ROOM_FOR_60
    assert (hits(other), len(caught)) == (45, 0) if is_gone else hits(other) < 10 and len(caught) == 1


def test_auto_shares_half_of_the_memory(master, tmp_path, monkeypatch):
    monkeypatch.setattr(shared_file, "available_memory", lambda: 180 * FRAME_BYTES)
    monkeypatch.setattr(cgroups, "memory_room", lambda: {tmp_path: 0})  # A budget apart from other tests'.
    before = in_memory()
    datasets = [read(shutil.copytree(master, tmp_path / name), cache="auto") for name in "abc"]
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        for rows in np.split(np.arange(50), 5):
            for dataset in datasets:
                dataset.__getitems__(rows)
    assert (
        88 * FRAME_BYTES
        < sum(size for key, size in in_memory().items() if key not in before)
        <= 90 * FRAME_BYTES
    )
    assert all(28 <= hits(dataset) <= 30 for dataset in datasets)
    del datasets[:2]
    dataset = read(master, cache="auto")  # The room of those that are gone is free again.
    assert [hits(dataset), hits(dataset)] == [0, 50]


def test_a_second_view_gets_room_or_a_warning(root):
    for size, is_warned in ((2 * ROOM_FOR_60, False), (40 * FRAME_BYTES, True)):
        first, second = read(root, cache=size), read(root, cache=size, image_size=(48, 48))
        hits(first)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            hits(second)
        assert ["other views" in str(each.message) for each in caught] == [True] * is_warned
        assert hits(second) < 2 if is_warned else hits(second) == 50


def test_many_views_each_have_a_table(root):
    views = [read(root, cache="16MiB", image_size=(8, side)) for side in range(8, 16)]
    assert [[hits(view), hits(view)] for view in views] == [[0, 50]] * 8


def test_memory_is_not_left_full_of_a_changed_datasets_frames(root):
    dataset = read(root, cache=ROOM_FOR_60)
    hits(dataset)
    write_video(root / EARLY, range(33), gop=2)
    dataset = read(root, cache=ROOM_FOR_60)
    assert [hits(dataset), hits(dataset)] == [0, 50]


GIB = 1 << 30
CGROUPS = {
    "v2, as Slurm nests it": (
        "0::/system.slice/job_7/step_0",
        "/ {top} rw shared:9 - cgroup2 cgroup2 rw",
        {
            "system.slice/job_7/step_0/memory.max": "max",
            "system.slice/job_7/memory.max": 8 * GIB,
            "system.slice/job_7/memory.current": 5 * GIB,
            "system.slice/job_7/memory.stat": f"anon {GIB}\nactive_file {GIB}\ninactive_file {GIB}",
            "system.slice/job_7/cpu.max": "250000 100000",
            "system.slice/memory.max": 60 * GIB,
            "system.slice/cpu.max": "max 100000",
        },
    ),
    "v2, with MemoryHigh": (
        "0::/a",
        "/ {top} rw - cgroup2 cgroup2 rw",
        {"a/memory.high": 5 * GIB, "a/memory.max": "max", "cpu.max": "300000 100000"},
    ),
    "v1": (
        "5:cpu,cpuacct,memory:/slurm/uid_1/job_7\n0::/elsewhere",
        "/ {top} rw - cgroup cgroup rw,cpu,cpuacct,memory",
        {
            "slurm/uid_1/job_7/memory.limit_in_bytes": 9223372036854771712,
            "slurm/uid_1/job_7/cpu.cfs_quota_us": -1,
            "slurm/uid_1/job_7/cpu.cfs_period_us": 100000,
            "slurm/uid_1/memory.limit_in_bytes": 6 * GIB,
            "slurm/uid_1/memory.usage_in_bytes": 3 * GIB,
            "slurm/uid_1/memory.stat": f"inactive_file 0\ntotal_inactive_file {2 * GIB}",
            "slurm/cpu.cfs_quota_us": 300000,
            "slurm/cpu.cfs_period_us": 100000,
        },
    ),
    "v1, in a container that sees only its own": (
        "5:memory:/docker/abc\n4:cpu:/docker/abc",
        "/docker/abc {top} ro - cgroup cgroup rw,memory,cpu",
        {"memory.limit_in_bytes": 5 * GIB, "cpu.cfs_quota_us": 300000, "cpu.cfs_period_us": 100000},
    ),
}


@pytest.mark.parametrize("layout", CGROUPS)
def test_the_tightest_cgroup_sets_the_limit(tmp_path, monkeypatch, layout):
    membership, mount, files = CGROUPS[layout]
    top = str(tmp_path / "the groups").replace(" ", r"\040")
    files = {f"the groups/{name}": value for name, value in files.items()} | {
        "self/cgroup": membership,
        "self/mountinfo": f"1 0 8:1 / / rw - ext4 /dev/sda rw\n36 1 0:32 {mount.format(top=top)}",
        "meminfo": f"MemAvailable: {64 << 20} kB",
    }
    for name, value in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{value}\n")
    monkeypatch.setattr(cgroups, "PROC", tmp_path)
    assert (shared_file.available_memory(), cgroups.cores()) == (5 * GIB, 3)
