"""What every format must do.

A test module subclasses `Conformance`, imports `folder`, and supplies the fixture `entry`.
"""

import json
import pickle
import shutil
import time
from itertools import islice, pairwise

import numpy as np
import pytest
from PIL import Image

import framefeed as ff
from conformance.entries import ACTIONS, CAMERA, EDGES, FPS, FRAMES, LENGTHS
from framefeed.cli.app import main
from framefeed.dataset.parts import dataset_part
from support.media import painted_numbers
from support.tables import files_of

ROWS = list(range(len(FRAMES)))
ROW_OF_FRAME = {number: row for row, number in enumerate(FRAMES.tolist())}
AUGMENT = ff.Augment(crop_scale=(0.5, 0.9), brightness=0.4, hue=0.1)


def rows_of(batch):
    """The rows of an item or a batch, by their paint. Its action must be of the same rows."""
    rows = [ROW_OF_FRAME[number] for number in np.ravel(painted_numbers(batch[CAMERA]))]
    if "action" in batch:
        assert np.array_equal(np.reshape(batch["action"], (-1, 3)), ACTIONS[rows])
    return rows


def rows_in(batches):
    return [row for batch in batches for row in rows_of(batch)]


def pictures(dataset, rows=ROWS):
    """As (samples, C, H, W), without the time axis of a clip of one frame."""
    stacked = np.stack([item[CAMERA] for item in dataset.__getitems__(rows)])
    return stacked.reshape(len(rows), *stacked.shape[-3:])


def batched_pictures(batches):
    stacked = np.concatenate([batch[CAMERA] for batch in batches])
    return stacked.reshape(len(stacked), *stacked.shape[-3:])


def _inline(value):
    if isinstance(value, dict):
        return "{" + ", ".join(f"{json.dumps(key)} = {_inline(each)}" for key, each in value.items()) + "}"
    return json.dumps(value)


@pytest.fixture(scope="module")
def folder(entry, tmp_path_factory):
    """It holds the entry's data. Nothing may change it."""
    entry.write(folder := tmp_path_factory.mktemp("data"))
    before = files_of(folder)
    yield folder
    assert files_of(folder) == before


@pytest.mark.filterwarnings("error::UserWarning")
class Conformance:
    @pytest.fixture
    def opened(self, entry, folder):
        return lambda **options: entry.open(folder, **options)

    @pytest.fixture
    def own_folder(self, entry, folder, tmp_path):
        """A copy that a test may change."""
        if not entry.last_pictures:
            pytest.skip("it has no files")
        return shutil.copytree(folder, tmp_path / "data")

    @pytest.fixture
    def toml_file(self, entry, folder, tmp_path):
        if not entry.format:
            pytest.skip("a TOML file cannot name it")
        keys = (
            {entry.format: entry.location(folder)}
            | entry.options
            | ({} if entry.has_columns else {"clip_len": 1})
        )
        lines = [f"{key} = {_inline(value)}" for key, value in keys.items()]
        (tmp_path / "mix.toml").write_text("\n".join(["[[source]]", *lines]))
        return tmp_path / "mix.toml"

    def test_items(self, opened):
        dataset = opened()
        assert isinstance(dataset, ff.Dataset) and len(dataset) == len(ROWS)
        assert rows_in(dataset.__getitems__([49, 3, 20, 3, 19])) == [49, 3, 20, 3, 19]
        assert rows_in([dataset[7], dataset[-1], *dataset[31:35]]) == [7, 49, 31, 32, 33, 34]
        with pytest.raises(IndexError):
            dataset[len(ROWS)]

    def test_the_caller_owns_what_it_gets(self, opened):
        dataset = opened(cache="2MiB")
        for _ in range(3):
            item = dataset[5]
            assert rows_of(item) == [5]
            for key in {CAMERA, "action"} & item.keys():
                assert item[key].flags.c_contiguous
                item[key][...] = 0

    def test_meta(self, entry, opened):
        meta = opened().meta
        assert (meta.fps, meta.total_frames, meta.total_episodes) == (FPS, len(ROWS), len(LENGTHS))
        assert (meta.camera_keys, meta.depth_keys) == ([CAMERA], [])
        assert list(meta.episodes["length"]) == list(LENGTHS)
        assert sorted(meta.shapes[CAMERA]) == [3, 64, 96]
        assert sorted(opened(image_size=(24, 40)).meta.shapes[CAMERA]) == [3, 24, 40]
        assert not entry.has_columns or tuple(meta.shapes["action"]) == (3,)

    def test_windows(self, entry, opened):
        if not entry.has_columns:
            clips = opened(delta_steps={CAMERA: [0, 1, 4]})
            firsts = [row for row in ROWS if not any(row < edge <= row + 4 for edge in EDGES)]
            assert [rows_of(each) for each in clips[:]] == [[row, row + 1, row + 4] for row in firsts]
            return
        steps = {CAMERA: [-2, 0, 15, 0], "action": [1, -1, 3]}
        seconds = {key: [step / FPS for step in each] for key, each in steps.items()}
        episodes = EDGES.searchsorted(ROWS, "right") - 1
        for dataset in (opened(delta_steps=steps), opened(delta_timestamps=seconds)):
            (batch,) = dataset.to_dataloader(len(ROWS))
            for key, stored in ((CAMERA, FRAMES), ("action", ACTIONS)):
                wanted = np.add.outer(ROWS, steps[key])
                rows = wanted.clip(EDGES[episodes, None], EDGES[episodes + 1, None] - 1)
                given = painted_numbers(batch[key]) if key == CAMERA else batch[key]
                assert np.array_equal(given, stored[rows])
                assert np.array_equal(batch[f"{key}_is_pad"], rows != wanted)

    def test_selection(self, entry, opened):
        part = opened().select([40, 2, 2, 21, 33, 19])
        assert rows_in(part.to_dataloader(4)) == [40, 2, 2, 21, 33, 19]
        assert rows_in(part.select(slice(None, None, -2))[:]) == [19, 21, 2]
        assert rows_in(opened().select(np.arange(50) % 25 == 1)[:]) == [1, 26]
        assert part.meta.total_frames == len(ROWS)
        if entry.has_columns:
            windowed = opened(delta_steps={CAMERA: [-1, 0, 1], "action": [-1, 0, 1]}).select([25, 20])
            assert [rows_of(item) for item in windowed[:]] == [[24, 25, 26], [20, 20, 21]]

    def test_mixing(self, opened):
        first, second = opened().select(range(10)), opened(image_size=(32, 32)).select(range(30, 50))
        mixture = ff.Mixture([first, second], [3, 1], samples=40, image_size=(48, 72))
        batches = list(mixture.to_dataloader(8, shuffle=True))
        rows, sources = rows_in(batches), np.concatenate([batch["dataset_index"] for batch in batches])
        assert sources.tolist() == [row >= 30 for row in rows] and len(set(rows)) == 20
        assert sorted(row for row in rows if row < 10) == sorted(ROWS[:10] * 3)
        assert rows_in((first + opened().select([44]))[8:]) == [8, 9, 44]

    @pytest.mark.parametrize("shuffle", [True, "blocks"])
    def test_ranks_and_resuming(self, opened, shuffle):
        dataset, blocks = opened(), {"block_size": 4, "pool_blocks": 3} if shuffle == "blocks" else {}

        def loaders(batch_size, world_size):
            return [
                dataset.to_dataloader(batch_size, shuffle, seed=2, rank=rank, world_size=world_size, **blocks)
                for rank in range(world_size)
            ]

        before, after = loaders(4, 2), loaders(3, 3)
        seen = [row for loader in before for row in rows_in(islice(loader, 2))]
        for loader in after:
            loader.load_state_dict(json.loads(json.dumps(before[0].state_dict())))
        rest = [list(loader) for loader in after]
        seen += [row for batches in rest for row in rows_in(batches)]
        assert len(set(map(len, rest))) == 1 and seen != ROWS and sorted(seen) == ROWS

    def test_helpers_give_the_same(self, opened, monkeypatch):
        dataset = opened(augment=AUGMENT)
        here = batched_pictures(dataset.to_dataloader(8, shuffle=True, seed=0))
        before = dataset.counters.packets_decoded
        monkeypatch.delenv("FRAMEFEED_HELPERS")
        # Nothing may be decoded in this process.
        monkeypatch.setattr("framefeed.counters.Counters._count_packets", None)
        with dataset.to_dataloader(8, shuffle=True, seed=0) as loader:
            assert np.array_equal(batched_pictures(loader), here)
        assert dataset.counters.packets_decoded >= before + len(ROWS) * bool(before)

    @pytest.mark.filterwarnings("ignore:.*fork")
    def test_torchs_workers_give_the_same(self, opened, torch):
        dataset = opened(array_type="torch")
        assert rows_in(dataset.to_dataloader(8, num_workers=1, multiprocessing_context="fork")) == ROWS
        loader = torch.utils.data.DataLoader(dataset, 8, num_workers=1, multiprocessing_context="fork")
        assert rows_in(loader) == ROWS

    def test_a_pickle_gives_the_same(self, opened):
        dataset = opened(augment=AUGMENT).select(ROWS[::-1])
        dataset.set_epoch(2)
        unread = pickle.loads(pickle.dumps(dataset))
        expected = pictures(dataset)
        assert np.array_equal(pictures(unread), expected)
        assert np.array_equal(pictures(pickle.loads(pickle.dumps(dataset))), expected)

    @pytest.mark.parametrize(
        "look", [{}, {"image_size": (24, 40), "augment": AUGMENT}], ids=["plain", "augment"]
    )
    def test_the_cache_changes_no_pixel_and_saves_all_decoding(self, opened, look):
        dataset, expected = opened(cache="3MiB", **look), pictures(opened(**look))
        dataset.set_epoch(0)
        assert np.array_equal(pictures(dataset), expected)
        decoded, hits = dataset.counters.packets_decoded, dataset.counters.cache_hits
        assert np.array_equal(pictures(dataset), expected)
        assert (dataset.counters.packets_decoded, dataset.counters.cache_hits) == (decoded, hits + len(ROWS))

    def test_a_cache_on_disk_serves_a_later_opening(self, entry, opened, tmp_path):
        if not entry.last_pictures:
            pytest.skip("it has no files")
        expected = pictures(opened(cache="3MiB", cache_dir=tmp_path))
        later = opened(cache="3MiB", cache_dir=tmp_path)
        assert np.array_equal(pictures(later), expected) and later.counters.cache_hits == len(ROWS)

    def test_picture_options(self, opened):
        plain = pictures(opened())
        assert plain.shape == (len(ROWS), 3, 64, 96)
        assert np.array_equal(pictures(opened(channels_last=True)), plain.transpose(0, 2, 3, 1))
        floats = pictures(opened(return_uint8=False))
        assert floats.dtype == np.float32
        assert np.allclose(floats, plain / 255 if plain.dtype == np.uint8 else plain, rtol=0, atol=1e-7)
        boxed = pictures(opened(image_size=(48, 48), letterbox=True))
        assert not boxed[..., :8, :].any() and not boxed[..., 40:, :].any()
        assert painted_numbers(boxed[..., 8:40, :]) == FRAMES.tolist()
        halved = opened(image_transforms=lambda window: window[..., ::2, ::2])
        assert np.array_equal(batched_pictures(halved.to_dataloader(16)), plain[..., ::2, ::2])

    def test_augmentation_goes_by_the_epoch_and_the_sample(self, opened):
        dataset = opened(augment=AUGMENT)
        first, second = pictures(dataset), pictures(dataset)
        dataset.set_epoch(0)
        assert np.array_equal(pictures(dataset), first)
        assert np.array_equal(batched_pictures(dataset.to_dataloader(7)), first)
        assert np.array_equal(pictures(dataset.select([33, 4]), [0, 1]), first[[33, 4]])
        dataset.set_epoch(1)
        assert np.array_equal(pictures(dataset), second)
        for other in (second, pictures(opened())):
            assert (other != first).any(axis=(1, 2, 3)).all()

    def test_a_camera_is_turned_and_cropped_and_cached_apart(self, opened, tmp_path):
        cache = {"cache": "3MiB", "cache_dir": tmp_path}
        plain = pictures(opened(**cache))
        camera = ff.Camera(CAMERA, channels="bgr", flip="vertical", crop=(3, 10, 41, 52))
        for _ in range(2):
            dataset = opened(cameras=[camera], **cache)
            assert np.array_equal(pictures(dataset), plain[:, ::-1, ::-1][..., 3:44, 10:62])
        assert sorted(dataset.meta.shapes[CAMERA]) == [3, 41, 52]

    def test_a_mixtures_camera_goes_over_its_sources_own(self, opened):
        plain, crop = pictures(opened()), (3, 10, 41, 52)
        own = opened(cameras=[ff.Camera(CAMERA, channels="bgr", flip="vertical", crop=(0, 0, 8, 8))])
        mixture = ff.Mixture([own], cameras=[ff.Camera(CAMERA, crop=crop)])
        assert np.array_equal(pictures(mixture), plain[:, ::-1, ::-1][..., 3:44, 10:62])
        outer = ff.Mixture([mixture], cameras=[ff.Camera(CAMERA, channels="rgb", flip="horizontal")])
        assert np.array_equal(pictures(outer), plain[..., ::-1][..., 3:44, 10:62])

    def test_statistics(self, entry, opened):
        dataset = opened()
        decoded = dataset.counters.packets_decoded
        for part, rows in ((dataset, ROWS), (dataset.select(range(15, 40, 2)), ROWS[15:40:2])):
            stats = part.compute_stats()
            assert CAMERA not in stats and ("action" in stats) == entry.has_columns
            for name in ("min", "max", "mean", "std") if entry.has_columns else ():
                assert np.allclose(stats["action"][name], getattr(np, name)(ACTIONS[rows], axis=0))
        assert dataset.counters.packets_decoded == decoded
        assert not entry.has_columns or dataset.meta.stats["action"]["mean"].shape == (3,)

    def test_remote_reading(self, entry, own_folder, serve):
        served = serve("s3", own_folder)
        shutil.rmtree(own_folder)
        dataset = entry.open(served.base, storage_options=served.options)
        assert sorted(rows_in(dataset.to_dataloader(8, shuffle=True))) == ROWS
        assert served.server.seen and {request.method for request in served.server.seen} <= {"GET", "HEAD"}

    @pytest.mark.parametrize("decode", [False, True])
    def test_check_finds_no_fault(self, opened, decode):
        assert ff.check(opened(), decode=decode).faults == []

    @pytest.mark.parametrize("harm", ["removed", "overwritten"])
    def test_a_file_that_is_bad_before_opening(self, entry, own_folder, harm):
        """It is an error on opening, or else on reading and in `check`. A folder of clips just has fewer."""
        paths = list(own_folder.glob(entry.last_pictures))
        for path in paths:
            path.unlink() if harm == "removed" else path.write_bytes(b"not pictures " * 100)
        if harm == "removed" and not entry.has_columns:
            assert rows_in(entry.open(own_folder)[:]) == ROWS[:33]
            return
        dataset = None
        with pytest.raises(ff.FramefeedError) as caught:
            dataset = entry.open(own_folder)
            dataset[-1]
        assert caught.value.kind and (entry.is_table or caught.value.file == str(paths[0]))
        if dataset is not None:
            report = ff.check(dataset, decode=True)
            assert 2 in report.unsafe_episodes and any(fault.stops_training for fault in report.faults)
        if dataset is not None and not entry.is_table:
            assert report.safe_episodes == [0, 1]
            with pytest.warns(UserWarning):
                kept = rows_in(dataset.to_dataloader(8, on_error="skip"))
            assert (
                kept[:33] == ROWS[:33]
                and 49 not in kept
                and dataset.counters.samples_skipped == 50 - len(kept)
            )

    @pytest.mark.parametrize("change", ["removed", "replaced"])
    def test_a_file_that_changes_after_opening(self, entry, own_folder, change):
        """The dataset gives the right frame, if it still holds that, or else an error."""
        dataset = entry.open(own_folder)
        assert rows_of(dataset[-1]) == [49]
        time.sleep(0.02)  # Files' times come from a clock that ticks only every few milliseconds.
        for path in list(own_folder.glob(entry.last_pictures)):
            sibling = min(each for each in path.parent.glob(f"*{path.suffix}") if each.is_file())
            other = sibling.read_bytes() if sibling != path else bytes(path.stat().st_size)
            path.unlink()
            if change == "replaced":
                path.write_bytes(other)
        for reader in (dataset, pickle.loads(pickle.dumps(dataset))):
            for row in (49, 41, 33):
                try:
                    assert rows_of(reader[row]) == [row]
                except ff.FramefeedError as error:
                    assert error.kind == "changed" or entry.is_table

    @pytest.mark.parametrize("edges", [(0, 50), (0, 7, 21, 22, 38, 50)])
    def test_rays_parts_have_each_sample_once(self, opened, edges):
        copies = (pickle.loads(pickle.dumps(opened())) for _ in edges)
        blocks = [
            rows_of(block)
            for span, copy in zip(pairwise(edges), copies)
            for block in dataset_part(copy, *span, 8)
        ]
        assert [row for block in blocks for row in block] == ROWS and max(map(len, blocks)) <= 8
        assert {0, 20, 33} <= {block[0] for block in blocks}

    def test_a_toml_file(self, toml_file):
        mixture = ff.open_dataset(toml_file, array_type="numpy")
        assert isinstance(mixture, ff.Mixture) and rows_in(mixture.to_dataloader(16)) == ROWS
        report = ff.check(toml_file)
        assert report.faults == [] and len(report.sources) == 1

    def test_the_commands(self, entry, folder, tmp_path, capsys):
        if entry.path is None:
            pytest.skip("no path leads to it")
        location = entry.location(folder)

        def run(command, *arguments):
            status = main(
                [command, location if isinstance(location, str) else location[0], "--json", *arguments]
            )
            output, complaints = capsys.readouterr()
            assert (status, complaints) == (0, "")
            return json.loads(output)

        assert CAMERA in json.dumps(run("info")) and run("check", "--decode")["faults"] == []
        run("show", "--count", "2", "-o", str(tmp_path / "sheet.png"))
        assert (tmp_path / "sheet.png").stat().st_size
        source = ["--dataset-index", "0"] * entry.path.endswith(".toml") if entry.format is None else []
        run("frames", "--indices", "3,-1", "-o", str(tmp_path / "out"), *source)
        exported = [np.asarray(Image.open(path)) for path in sorted(tmp_path.glob("out/**/*.png"))]
        assert painted_numbers(np.transpose(exported, (0, 3, 1, 2))) == FRAMES[[3, 19]].tolist()
