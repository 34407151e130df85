"""Look-ahead decodes less, within its memory, and changes nothing else."""

import gc
import pickle
import time
from collections import Counter
from itertools import islice
from pathlib import Path

import numpy as np
import psutil
import pytest

import framefeed as ff
from framefeed.loader import look_ahead
from framefeed.loader.frame_table import Clock, FrameTable, TableShape
from framefeed.loader.reader import BatchReader
from support.datasets import code, make_dataset
from support.loading import checked, eventually, halve, helpers, read
from support.media import painted_numbers
from support.object_server import ObjectServer

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create", "ignore:.*use of fork")
FRAME_BYTES = 64 * 96 * 3 // 2
FRAMES = 600


@pytest.fixture(scope="module")
def roots(tmp_path_factory):
    class ByGop(dict):
        def __missing__(self, gop):
            folder = tmp_path_factory.mktemp("gop")
            return self.setdefault(gop, make_dataset(folder, lengths=[FRAMES // 2] * 2, gop=gop))

    return ByGop()


def packets_a_sample(dataset, loader):
    before = dataset.counters.packets_decoded
    samples = sum(map(len, checked(loader)))
    return (dataset.counters.packets_decoded - before) / samples


def pictures(loader, epochs=2):
    return [
        (batch["index"].tolist(), {key: each.tobytes() for key, each in batch.items() if np.ndim(each) > 2})
        for _ in range(epochs)
        for batch in loader
    ]


def table_of(loader):
    return loader._look_ahead._table


@pytest.mark.parametrize(("gop", "most"), [(2, 1.25), (30, 6.5), (300, 16)])
def test_a_tenth_of_the_frames_saves_most_of_the_decoding(roots, gop, most):
    dataset, size = read(roots[gop], decode_parallelism=2), FRAMES // 10 * FRAME_BYTES
    loader = dataset.to_dataloader(2, shuffle=True, look_ahead=size, prefetch_factor=2)
    checked(loader)
    assert packets_a_sample(dataset, loader) <= most
    assert size / 2 < table_of(loader).used_bytes <= size


@pytest.mark.parametrize(
    ("options", "loading"),
    [
        ({"delta_steps": {"cam": [-3, 0, 2]}}, {"shuffle": True}),
        ({"image_size": (40, 40), "letterbox": True, "return_uint8": False}, {"shuffle": True}),
        ({"augment": ff.Augment(brightness=0.3)}, {"weights": np.arange(90) % 3}),
        ({"image_transforms": halve, "delta_steps": {"cam": [0, 1]}}, {"shuffle": True, "on_error": "skip"}),
        ({"cache": 30 * FRAME_BYTES}, {"shuffle": True, "rank": 1, "world_size": 2}),
        ({"cameras": {"cam": "cam", "next": ff.Camera("cam", flip="both")}}, {"sampler": range(89, 0, -1)}),
        ({"delta_steps": {"still": [0, 1]}}, {"shuffle": "blocks", "block_size": 8, "pool_blocks": 2}),
    ],
    ids=["window", "resized", "augment", "transform", "cache", "two names", "blocks"],
)
def test_batches_are_the_same_for_fewer_packets(assorted, options, loading):
    def run(size):
        dataset = read(assorted, decode_parallelism=3, **options)
        found = pictures(dataset.to_dataloader(4, look_ahead=size, **loading))
        return found, dataset.counters.packets_decoded

    (expected, cold), (found, packets) = run(0), run("1MB")
    assert found == expected and packets < 0.8 * cold


@pytest.fixture(scope="module")
def assorted(tmp_path_factory):
    folder = tmp_path_factory.mktemp("assorted")
    return make_dataset(folder, lengths=[50, 40], images=["still"], gop=12, b_frames=2, open_gop=True)


def test_a_mixture_of_sizes_and_weights(roots, large):
    def run(size):
        sources = [read(root, image_size=(32, 32)) for root in (roots[30], large)]
        mixture = ff.Mixture(sources, weights=[3, 1], samples=300)
        return pictures(mixture.to_dataloader(8, True, look_ahead=size)), mixture.counters.packets_decoded

    (expected, cold), (found, packets) = run(0), run("400kB")
    assert found == expected and packets < 0.5 * cold


def test_frames_stay_for_later_epochs_and_go_when_the_loader_is_closed(roots):
    def mapped():
        paths = [f"/proc/{each}/maps" for each in ("self", *(helper.pid for helper in helpers()))]
        return any(name in Path(path).read_text() for path in paths)

    dataset = read(roots[2])
    with dataset.to_dataloader(20, shuffle=True) as loader:
        first, second, third = (packets_a_sample(dataset, islice(loader, len(loader))) for _ in range(3))
        name = table_of(loader)._name
        assert first < 1.1 and second < 0.06 and third == 0 and mapped()
    assert eventually(lambda: not mapped(), 10)


def test_the_first_batch_decodes_what_it_would_without(roots, in_process):
    def packets(size):
        dataset = read(roots[30])
        batches = iter(dataset.to_dataloader(batch_sampler=[[40, 100], [41]], look_ahead=size))
        checked(batches)
        return dataset.counters.packets_decoded

    assert packets("auto") == packets(0) == 11 + 11 + 12


@pytest.mark.parametrize("order", [{"sampler": range(0, FRAMES, 2)}, {"look_ahead": 0, "shuffle": True}])
def test_no_memory_is_taken_where_no_frame_is_needed_again(roots, order):
    loader = read(roots[2]).to_dataloader(8, **order)
    checked(loader)
    assert table_of(loader) is None or table_of(loader).used_bytes == 0


@pytest.mark.parametrize(("gop", "is_held"), [(2, False), (30, True)])
def test_auto_holds_tiny_frames_only_where_that_pays(roots, monkeypatch, gop, is_held):
    monkeypatch.setattr(look_ahead, "AUTO_BYTES", 20 * FRAME_BYTES)
    loader = read(roots[gop]).to_dataloader(
        2, sampler=np.random.default_rng(0).permutation(FRAMES)[:80].tolist()
    )
    checked(loader)
    assert bool(table_of(loader).used_bytes) == is_held


@pytest.mark.parametrize(
    ("gop", "options", "least", "most"),
    [(30, {}, 5, 600 // 2 // 4 // 4), (30, {"prefetch_factor": 3}, 3, 3), (2, {}, 2, 2)],
)
def test_more_batches_decode_ahead_where_each_has_only_a_few_long_runs(
    roots, in_process, monkeypatch, gop, options, least, most
):
    begun, decode = [], BatchReader.decode
    monkeypatch.setattr(BatchReader, "decode", lambda self, task: begun.append(task) or decode(self, task))
    dataset = read(roots[gop], decode_parallelism=2)
    loader = dataset.to_dataloader(4, True, look_ahead=FRAMES // 2 * FRAME_BYTES, **options)
    ahead = [len(begun) - had for had, _ in enumerate(loader, 1)]
    assert least <= max(ahead) <= most


def test_arrays_are_not_held():
    frames = np.arange(40, dtype=np.uint8).repeat(8 * 8 * 3).reshape(40, 8, 8, 3)
    loader = ff.Dataset.from_episodes([{"cam": frames}], fps=10, array_type="numpy").to_dataloader(4, True)
    assert len(list(loader)) == 10 and table_of(loader).used_bytes == 0


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("transform", [None, halve])
@pytest.mark.parametrize("packet", [0, 2, 5, 9, 11])
def test_damage_costs_the_same_samples_as_without(tmp_path, in_process, packet, transform):
    root = make_dataset(tmp_path, lengths=[36], gop=12, b_frames=2)
    path = next(root.rglob("*.mp4"))
    index, content = ff.Video(path)._stream.index, bytearray(path.read_bytes())
    begin, size = int(index.offsets[12 + packet]), int(index.sizes[12 + packet])
    content[begin + 6 : begin + size] = bytes(size - 6)
    content[begin : begin + 6] = bytes(6) if packet % 2 else content[begin : begin + 6]
    path.write_bytes(content)

    def run(size):
        dataset = read(root, image_transforms=transform)
        return pictures(dataset.to_dataloader(1, True, on_error="skip", look_ahead=size))

    expected = run(0)
    assert run("auto") == expected and (len(expected) < 72 or packet % 2 == 0)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_frame_that_is_given_up_as_it_is_found_does_not_count_as_sound(tmp_path, in_process, monkeypatch):
    def pin_and_let_writers_end(table, slots, tick, pin=FrameTable.pin):
        pin(table, slots, tick)
        time.sleep(0.005)

    monkeypatch.setattr(FrameTable, "pin", pin_and_let_writers_end)
    test_damage_costs_the_same_samples_as_without(tmp_path, in_process, 0, halve)


@pytest.mark.parametrize("options", [{}, {"num_workers": 2}], ids=["helpers", "workers"])
def test_blocks_decode_each_frame_about_once_in_many_processes(roots, options, request):
    if options:
        request.getfixturevalue("torch")
    dataset = read(roots[30], decode_parallelism=4)
    loader = dataset.to_dataloader(4, "blocks", block_size=30, pool_blocks=4, look_ahead="2MB", **options)
    assert packets_a_sample(dataset, loader) < 1.3
    assert options or len(helpers()) >= 4


def test_blocks_keep_to_a_stated_size_and_decode_more(roots):
    def run(size):
        dataset = read(roots[30])
        loader = dataset.to_dataloader(4, "blocks", look_ahead=size)
        return checked(loader), dataset.counters.packets_decoded, table_of(loader).used_bytes

    (expected, fewest, _), (found, packets, used) = run("auto"), run(80 * FRAME_BYTES)
    assert found == expected and used <= 80 * FRAME_BYTES and 1.5 * fewest < packets < 8 * FRAMES


def test_auto_is_shared_by_a_ranks_loaders_and_shrinks_with_the_memory(roots, monkeypatch):
    gc.collect()
    monkeypatch.setattr(look_ahead, "AUTO_BYTES", total := 100 * FRAME_BYTES)
    one, other = (read(roots[30]).to_dataloader(8, True, seed=seed) for seed in range(2))
    checked(one)
    assert 0.9 * total < table_of(one).used_bytes <= total
    for pair in zip(one, other, strict=True):
        checked(pair)
        assert sum(table_of(each).used_bytes for each in (one, other) if table_of(each)) <= total
    assert min(table_of(each).used_bytes for each in (one, other)) > 0.4 * total

    def capacity(shuffle, available):
        monkeypatch.setattr(look_ahead, "available_memory", lambda: available)
        with read(roots[30]).to_dataloader(8, shuffle) as loader:
            next(batches := iter(loader))  # noqa: F841
            return table_of(loader).shape.capacity

    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    assert capacity(True, 1 << 30) == total and 0.8 * total < capacity(True, 8 * total) <= total
    assert capacity("blocks", 1 << 30) > 32 * 64 * FRAME_BYTES and capacity("blocks", 1 << 24) <= 1 << 21
    monkeypatch.delenv("LOCAL_WORLD_SIZE")
    assert capacity("blocks", 1 << 24) > 1 << 21
    for name, value in {"LOCAL_RANK": "0", "WORLD_SIZE": "2"}.items():  # As Lightning's launcher sets them.
        monkeypatch.setenv(name, value)
    assert capacity("blocks", 1 << 24) <= 1 << 21


@pytest.mark.parametrize("size", ["much", -1, True, 1.5j])
def test_a_bad_size_is_refused(painted, size):
    with pytest.raises(ValueError, match="look_ahead must be a number of bytes"):
        read(painted).to_dataloader(look_ahead=size)


def test_a_pickled_loader_holds_its_own(roots):
    loader = read(roots[30]).to_dataloader(20, True)
    checked(loader)
    copy = pickle.loads(pickle.dumps(loader))
    assert table_of(copy) is None and checked(copy) == checked(loader)


def test_a_pass_that_a_helper_dies_in_gives_the_right_frames(roots):
    loader = read(roots[300], decode_parallelism=2).to_dataloader(10, True, look_ahead="1MB")
    seen = checked(islice(batches := iter(loader), 5))
    helpers()[0].kill()
    assert sorted(np.concatenate(seen + checked(batches))) == list(range(FRAMES))


@pytest.mark.parametrize("options", [{}, {"cache": "1MB"}, {"image_size": {"next": (32, 48)}}], ids=str)
def test_one_camera_under_two_names_decodes_once(roots, options):
    dataset = read(roots[30], cameras={"now": "cam", "next": "cam"}, delta_steps={"next": [1]}, **options)
    item = dataset[50]
    assert [painted_numbers(item[key]) for key in ("now", "next")] == [code(0, 50), code(0, 51)]
    assert dataset.counters.packets_decoded == 22


def test_torchs_samplers_are_foreseen_and_their_generators_move_as_before(roots, torch):
    def run(make_loader):
        dataset, generator = read(roots[30]), torch.Generator().manual_seed(1)
        loader = make_loader(dataset, torch.utils.data.RandomSampler(dataset, generator=generator))
        return checked(islice(loader, 3)) + checked(loader) + checked(islice(loader, 1)), dataset.counters

    found, counters = run(lambda dataset, sampler: dataset.to_dataloader(20, sampler=sampler))
    generator = torch.Generator().manual_seed(1)
    sampler = torch.utils.data.BatchSampler(
        torch.utils.data.RandomSampler(range(FRAMES), generator=generator), 20, False
    )
    assert found == [*islice(sampler, 3), *sampler, *islice(sampler, 1)]
    assert counters.packets_decoded < 6 * FRAMES


@pytest.mark.parametrize("library", ["random", "numpy.random", "torch"])
def test_a_sharded_sampler_that_draws_with_the_trainer_is_not_foreseen(painted, library):
    module = pytest.importorskip(library)
    seed = module.manual_seed if library == "torch" else module.seed
    draw = (lambda: float(module.rand(1))) if library == "torch" else module.random

    class Lazy:
        def __len__(self):
            return 50

        def __iter__(self):
            return (int(50 * draw()) for _ in range(50))

    def run(**options):
        seed(0)
        loader = read(painted).to_dataloader(2, sampler=Lazy(), **options)
        return [(batch["index"].tolist(), draw()) for batch in loader]

    assert run(shard_sampler=True, look_ahead="1MiB") == run(look_ahead=0)


def test_any_other_sampler_is_read_three_batches_ahead_on_any_machine(painted):
    def sampler():
        for number in range(50):
            taken.append(number)
            yield number

    taken = []
    next(batches := iter(read(painted, decode_parallelism=4).to_dataloader(2, sampler=sampler())))
    assert len(taken) == 2 * (1 + 3) and len(checked(batches)) == 24


@pytest.mark.parametrize("version", ["v2.1", "v3.0"])
def test_many_helpers_fetch_nothing_twice_from_a_remote_dataset(tmp_path, version):
    def requests(threads):
        root = make_dataset(tmp_path / str(threads), version, lengths=[30] * 8, gop=1)
        with ObjectServer(tmp_path) as server:
            dataset = read(f"{server.url}/{root.name}", decode_parallelism=threads)
            server.seen.clear()
            checked(dataset.to_dataloader(4, True, look_ahead=0))
            sent = Counter()
            for each in server.seen:
                sent[Path(each.path).suffix] += each.sent
            return sent

    one, many = requests(1), requests(4)
    assert len(helpers()) >= 4 and many == one


def test_one_helper_fetches_a_remote_row_group_of_images_whole(tmp_path):
    root = make_dataset(
        tmp_path / "d", lengths=[40] * 2, videos=[], images=["cam"], size=(128, 192), image_format="BMP"
    )
    with ObjectServer(tmp_path) as server:
        dataset = read(f"{server.url}/{root.name}", decode_parallelism=4)
        checked(dataset.to_dataloader(4, True, look_ahead=0))
        whole = [each.headers["range"] for each in server.requests_for("data/") if each.sent > 1 << 16]
    assert len(helpers()) >= 4 and len(whole) == len(set(whole)) > 0


def test_a_slot_is_not_reused_while_a_batch_may_read_or_write_it():
    table, picture = FrameTable.new(TableShape(2 * 128, 8, 8)), np.zeros((1, 4, 4), np.uint8)

    def reserve(key, due, tick, delivered):
        keys = np.array([key])
        return table.reserve(keys, keys, np.array([due]), 128, Clock(tick, delivered)).tolist()

    (read_later,), (unwritten,) = reserve(1, 50, 0, 0), reserve(2, 60, 0, 0)
    assert table.write(read_later, 0, picture + 7) and table.load(read_later) is None
    table.publish([read_later])
    table.pin(table.find(np.array([1]), np.array([1])), 5)
    assert reserve(3, 9, 6, 5) == [] and (table.load(read_later) == 7).all()
    assert reserve(3, 70, 7, 6) == [] and reserve(3, 9, 7, 6) == [read_later]
    assert table.find(np.array([1, 2, 3, 4]), np.array([1, 2, 3, 3])).tolist() == [
        0,
        unwritten,
        read_later,
        0,
    ]


def test_passes_and_dead_helpers_leave_no_descriptor_open(roots):
    def passes(count):
        for seed in range(count):
            checked(islice(dataset.to_dataloader(30, True, seed=seed), 3 + seed % 2 * 100))
        for helper in helpers():
            helper.kill()
        checked(dataset.to_dataloader(300, True))
        gc.collect()
        return psutil.Process().num_fds()

    dataset = read(roots[2], decode_parallelism=1)
    before = passes(1)
    assert passes(4) <= before
