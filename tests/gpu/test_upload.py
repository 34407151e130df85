"""The `cpu` route on a stand-in: helpers decode, uint8 is uploaded ahead, and the pixels are the CPU's."""

import io
import pickle
import threading
from contextlib import suppress
from unittest import mock

import numpy as np
import pytest
from PIL import Image

import framefeed as ff
from framefeed.loader.helpers.pool import HelperReader
from support.datasets import make_dataset
from support.loading import eventually, halve
from support.media import painted_numbers, write_video
from support.streams import encode, flagged, mux

torch = pytest.importorskip("torch")

from framefeed.gpu import backend, nvdec  # noqa: E402
from support.stand_in_gpu import HAS_NVDEC, stand_in_gpu  # noqa: E402

nvdec_only = pytest.mark.skipif(not HAS_NVDEC, reason="this av is too old for NVDEC")
STEPS = {"cam": [-2, 0], "action": [0, 1]}
AUGMENT = ff.Augment((0.6, 1), rotate_degrees=10, brightness=0.3, hue=0.1, sharpness=0.5)


@pytest.fixture(autouse=True)
def gpu():
    with stand_in_gpu() as stand_in:
        yield stand_in


@pytest.fixture(scope="module")
def short(tmp_path_factory):
    return make_dataset(tmp_path_factory.mktemp("short"), lengths=(9, 7), images=("still",), codec="av1")


@pytest.fixture(scope="module")
def clips(tmp_path_factory):
    folder = tmp_path_factory.mktemp("clips")
    encodings = {"long": {"gop": 16}, "short": {"gop": 15}, "av1": {"gop": 16, "codec": "av1"}}
    return {name: write_video(folder / f"{name}.mp4", 32, **each) for name, each in encodings.items()}


def assert_same(found, expected):
    assert type(found) is type(expected)
    if isinstance(found, dict):
        assert list(found) == list(expected)
        assert_same(list(found.values()), list(expected.values()))
    elif isinstance(found, list):
        for pair in zip(found, expected, strict=True):
            assert_same(*pair)
    elif torch.is_tensor(found):
        assert found.dtype == expected.dtype and found.is_contiguous() and torch.equal(found, expected)
    else:
        assert found == expected


def assert_as_on_the_cpu(open_on, **options):
    """Gives the dataset that is on the GPU."""
    on_gpu, on_cpu = open_on("cuda"), open_on("cpu")
    assert_same(*(list(each.to_dataloader(5, True, seed=1, **options)) for each in (on_gpu, on_cpu)))
    assert_same(on_gpu[3], on_cpu[3])
    return on_gpu


def routes(reader):
    return sorted(each.partition(":")[0] for each in reader.decode_routes.values())


def of_clips(*paths, **options):
    return ff.Dataset.from_episodes([{"cam": path} for path in paths], fps=30, **options)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"return_uint8": True},
        {"image_size": (40, 40), "letterbox": True, "channels_last": True},
        {"image_size": (32, 40), "augment": AUGMENT},
        {"image_transforms": halve},
    ],
)
def test_batches_equal_the_cpus(short, anywhere, options):
    dataset = assert_as_on_the_cpu(
        lambda on: ff.LeRobotDataset(short, delta_steps=STEPS, device=on, **options)
    )
    assert routes(dataset) == ["cpu"] * 2


def test_items_mapped_columns_and_episodes_equal_the_cpus(short):
    def double(batch):
        assert isinstance(batch["action"], np.ndarray)
        return batch | {"action": 2 * batch["action"]}

    assert_as_on_the_cpu(lambda on: ff.LeRobotDataset(short, device=on), collate_fn=list)
    assert_as_on_the_cpu(lambda on: ff.LeRobotDataset(short, device=on).map_columns(double))
    assert_same(*(ff.LeRobotDataset(short, device=on).episode(1) for on in ("cuda", "cpu")))


@pytest.mark.parametrize("augment", [None, AUGMENT])
def test_depth_equals_the_cpus(augment):
    depth = np.random.default_rng(0).integers(0, 1 << 16, (6, 24, 32, 1), np.uint16)
    episodes = [{"depth": [png(each[..., 0]) for each in depth]}]
    options = {"fps": 30, "depth_output_unit": "m", "augment": augment}
    dataset = assert_as_on_the_cpu(lambda on: ff.Dataset.from_episodes(episodes, device=on, **options))
    assert dataset[0]["depth"].max() > 1


def png(pixels):
    Image.fromarray(pixels).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def test_grey_pictures_of_8_and_16_bits_share_a_batch_as_on_the_cpu(tmp_path):
    def grey(number, size, image_format):
        return {"bytes": png(np.full(size, 200 + number, np.uint16 if number % 2 else np.uint8)), "path": ""}

    with mock.patch("support.datasets._image", grey):
        root = make_dataset(tmp_path, lengths=(6,), videos=(), images=("grey",))
    dataset = assert_as_on_the_cpu(lambda on: ff.LeRobotDataset(root, device=on))
    assert dataset[0]["grey"].max() < 1 < dataset[1]["grey"].max()


def test_a_mixtures_missing_camera_is_uploaded_as_uint8(gpu, short, painted):
    mixture = assert_as_on_the_cpu(
        lambda on: ff.Mixture([ff.LeRobotDataset(each, device=on) for each in (short, painted)])
    )
    gpu.cuda.uploads.clear()
    (batch,) = mixture.to_dataloader(batch_sampler=[[0, 20]])
    assert not batch["wrist"][0].any() and batch["wrist"][1].any()
    assert {dtype.name for *_, dtype, size in gpu.cuda.uploads if size > 1000} == {"uint8"}


def test_helpers_decode_and_two_batches_of_uint8_are_uploaded_ahead(gpu, large):
    def pictures():
        return [each for each in gpu.cuda.uploads.copy() if each[3] > 1000]

    dataset = ff.LeRobotDataset(large, device="cuda")
    with dataset.to_dataloader(4, prefetch_factor=6) as loader, gpu.cuda.stream(side := gpu.cuda.Stream()):
        first = next(batches := iter(loader))
        assert [type(each) for each in batches._readers] == [HelperReader]
        eventually(lambda: dataset.counters.packets_decoded >= 24 and len(pictures()) >= 3)
        assert len(pictures()) == 3 and first["cam"].dtype == torch.float32
        assert (first["action"].data_ptr(), side) in gpu.cuda.recorded
        assert len(list(batches)) == 9 and len(pictures()) == 10
    assert {dtype.name for _, _, dtype, _ in pictures()} == {"uint8"}
    threads, streams, *_ = map(set, zip(*gpu.cuda.uploads))
    assert threading.current_thread() not in threads
    assert len(streams) == 1 and not streams & {side, gpu.cuda.default}


def test_an_upload_is_not_there_until_it_is_received(gpu):
    array = np.arange(5)
    first, second = gpu.send([array, array + 5])
    array[:] = 0
    assert gpu.receive(first).tolist() == [0, 1, 2, 3, 4]
    assert second.tensor.tolist() != [5, 6, 7, 8, 9] == gpu.receive(second).tolist()


def test_the_cache_and_look_ahead_are_the_cpus(clips, tmp_path):
    options = {"cache": "16MiB", "cache_dir": tmp_path, "image_size": (32, 40)}
    expected = list(of_clips(clips["av1"], **options).to_dataloader(4, True, seed=0))
    cached = of_clips(clips["av1"], device="cuda", **options)
    assert_same(list(cached.to_dataloader(4, True, seed=0)), expected)
    assert (cached.counters.packets_decoded, cached.counters.cache_hits) == (0, 32)
    cold, held = (of_clips(clips["av1"], device="cuda", image_size=(32, 40)) for _ in range(2))
    assert_same(list(cold.to_dataloader(4, True, seed=0, look_ahead=0)), expected)
    assert_same(list(held.to_dataloader(4, True, seed=0)), expected)
    assert held.counters.packets_decoded < cold.counters.packets_decoded


def test_a_failed_upload_is_its_batchs_error(gpu, short):
    batches = iter(ff.LeRobotDataset(short, device="cuda").to_dataloader(2))
    with mock.patch.object(type(gpu), "_pinned", side_effect=MemoryError), pytest.raises(MemoryError):
        next(batches)
    with suppress(MemoryError):  # The second was begun with the first.
        next(batches)
    assert next(batches)["index"].tolist() == [4, 5]


def test_an_old_av_needs_no_argument(monkeypatch, clips):
    monkeypatch.setattr("framefeed.gpu.device.AV_MAJOR", 15)
    monkeypatch.setattr("support.stand_in_gpu.HAS_NVDEC", False)
    (route,) = assert_as_on_the_cpu(lambda on: of_clips(clips["long"], device=on)).decode_routes.values()
    assert route.startswith("cpu: av ") and "too old" in route


@nvdec_only
def test_auto_takes_nvdec_only_for_long_gops(gpu, clips):
    videos = {name: ff.Video(path, device="cuda") for name, path in clips.items()}
    assert painted_numbers(videos["short"].frames_at_indices([9]).data) == [9]
    assert list(videos["short"].decode_routes.values()) == ["cpu: its GOPs are shorter than 16 frames"]
    assert backend.sessions_of(gpu).created == 0
    videos["required"] = ff.Video(clips["short"], device="cuda", hardware_decode="require")
    for name, route in (("long", "nvdec"), ("av1", "cpu"), ("required", "nvdec")):
        assert painted_numbers(videos[name].frames_at_indices([31]).data) == [31]
        assert routes(videos[name]) == [route]


@nvdec_only
def test_one_camera_or_source_that_needs_the_cpu_keeps_the_helpers_for_all(clips):
    both = [{"cam": clips["long"], "wrist": clips["av1"]}]
    for open_on in (
        lambda on: ff.Dataset.from_episodes(both, fps=30, device=on),
        lambda on: ff.Mixture([of_clips(clips[name], device=on) for name in ("long", "av1")]),
    ):
        dataset = assert_as_on_the_cpu(open_on)
        assert routes(dataset) == ["cpu"] * 2
        assert all("av1.mp4" in each for each in dataset.decode_routes.values())
        assert not pickle.loads(pickle.dumps(dataset)).batch_driver().engine.may_use_nvdec


@nvdec_only
@pytest.mark.parametrize("mode", ["auto", "require"])
def test_a_mixture_of_long_gops_takes_nvdec(clips, mode):
    mixture = ff.Mixture([of_clips(clips["long"], device="cuda", hardware_decode=mode) for _ in range(2)])
    assert painted_numbers(mixture[40]["cam"][None]) == [8] and routes(mixture) == ["nvdec"]


@nvdec_only
@pytest.mark.parametrize("options", [{"image_size": (30, 50)}, {"image_size": (32, 40), "augment": AUGMENT}])
def test_a_stream_keeps_its_converter_in_any_company_and_from_any_store(clips, tmp_path, options):
    def read(paths, place="cuda", loader=None, **more):
        dataset = of_clips(*paths, device=place, **options, **more)
        batches = list(dataset.to_dataloader(8, True, seed=0, **loader or {}))
        order = torch.cat([each["index"] for each in batches]).argsort()
        return torch.cat([each["cam"] for each in batches])[order], dataset

    paths, cache = [clips["long"], clips["av1"]], {"cache": "16MiB", "cache_dir": tmp_path}
    (expected, dataset), (on_cpu, _) = read(paths, loader={"look_ahead": 0}), read(paths, "cpu", **cache)
    assert routes(dataset) == ["cpu", "nvdec"]
    assert torch.equal(expected[32:], on_cpu[32:]) and not torch.equal(expected[:32], on_cpu[:32])
    assert torch.equal(read(paths[:1])[0], expected[:32])
    for more in ({}, {"image_transforms": torch.clone}, cache, cache):
        found, dataset = read(paths, **more)
        assert torch.equal(found, expected)
    assert dataset.counters.packets_decoded == 0
    with mock.patch.object(nvdec.Sessions, "take", return_value=None):
        found, dataset = read(paths)
    assert torch.equal(found, expected) and "no NVDEC decoder was free" in str(dataset.decode_routes)


@nvdec_only
def test_a_rebuilt_index_does_not_change_the_converter(tmp_path):
    packets = flagged(encode("h264", gop=24), lambda n, key: n % 8 == 0)
    video = ff.Video(mux(tmp_path / "a.mp4", "h264", packets), device="cuda")
    assert len(video.keyframes) == 3
    first, again = (video.frames_at_indices([13], (30, 50)).data for _ in range(2))
    assert len(video.keyframes) == 1 and torch.equal(first, again) and routes(video) == ["cpu"]


@nvdec_only
def test_a_missing_first_video_is_the_error_of_its_samples_alone(tmp_path):
    next(make_dataset(tmp_path, gop=16).rglob("file-000.mp4")).unlink()
    dataset = ff.LeRobotDataset(tmp_path, device="cuda")
    assert dataset[40]["index"] == 40 and routes(dataset) == ["cpu"]
    with pytest.raises(FileNotFoundError, match="episode 0"):
        dataset[0]
