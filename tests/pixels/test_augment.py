"""`Augment` through datasets and loaders: its draws, and what must never change them."""

import pickle
from itertools import islice

import numpy as np
import pytest

import framefeed as ff
from framefeed.errors import UnavailableError
from framefeed.pixels import kernel
from framefeed.pixels.draws import Draws, sample_keys
from support.datasets import make_dataset
from support.loading import halve, read, run_script
from support.pixels import rendered
from support.recordings import Message, make_recording, tick_ns, write_recording

COLOUR = {"brightness": 0.3, "contrast": 0.4, "saturation": 0.5, "hue": 0.08, "sharpness": 0.5}
EVERYTHING = ff.Augment((0.5, 1), (0.8, 1.25), rotate_degrees=10, translate=0.1, **COLOUR)
G1_CAMERA = "observation.images.cam_high"


def programs(augment, count=4000, camera="cam", seed=0, epoch=0, whole=(480, 640), size=None):
    keys = sample_keys(seed, epoch, np.arange(count), np.zeros(count, int))
    return Draws(augment, camera, keys, 1).programs(whole, whole, size or whole)


def by_index(batches, key="cam"):
    return {int(n): each.tobytes() for batch in batches for n, each in zip(batch["index"], batch[key])}


@pytest.mark.parametrize(
    "name, value",
    [
        *(("crop_scale", value) for value in (0, 1.1, (0.9, 0.8), (0.5, 2), (0, 1), "0.9", (1, 1, 1), True)),
        *(("crop_ratio", value) for value in (0, (2, 1), (-1, 1), (0.75, 1.33))),
        *(("brightness", value) for value in (-0.1, (-1, 1), (1.2, 0.8), np.nan, np.inf, (0, np.inf), {})),
        *(("hue", value) for value in (0.6, (-0.6, 0), (np.nan, 0))),
        *((name, -1) for name in ("contrast", "saturation", "sharpness", "rotate_degrees", "translate")),
        ("rotate_degrees", 400),
        ("translate", 1.5),
        ("share_cameras", "yes"),
    ],
)
def test_nonsense_is_refused_by_name(name, value):
    with pytest.raises(ff.FramefeedError, match=name):
        ff.Augment(**{name: value})


def test_it_is_a_value():
    augment = ff.Augment(0.9, brightness=0.25, share_cameras=True)
    assert eval(f"ff.{augment!r}") == pickle.loads(pickle.dumps(augment)) == augment != EVERYTHING
    assert augment == ff.Augment([0.9, 0.9], brightness=np.array([0.75, 1.25]), share_cameras=True)


def test_draws_fill_their_ranges():
    drawn = programs(EVERYTHING)
    heights, widths = (drawn["length"] / (480, 640)).T
    spans = {
        (0.5, 1): heights * widths,
        (0.8, 1.25): widths / heights,
        (-10, 10): np.degrees(np.arcsin(drawn["sine"])),
        (-48, 48): drawn["shift"][:, 0],
        (-64, 64): drawn["shift"][:, 1],
        **dict(zip([(0.7, 1.3), (0.6, 1.4), (0.5, 1.5), (-0.08, 0.08)], drawn["amounts"].T[1:])),
    }
    for (low, high), values in spans.items():
        assert [values.min(), values.max()] == pytest.approx([low, high], abs=(high - low) / 40)
    assert abs(np.corrcoef(list(spans.values())) - np.eye(len(spans))).max() < 0.08
    ends = drawn["begin"] + drawn["length"]
    assert drawn["begin"].min(0).tolist() == [0, 0] and ends.max(0).tolist() == [480, 640]


def test_lerobots_default_takes_three_of_six_in_order():
    kinds = programs(ff.Augment.lerobot())["kinds"][:, :6]
    assert ((kinds == 0) | (kinds == np.arange(1, 7))).all() and ((kinds > 0).sum(1) == 3).all()
    _, counts = np.unique(kinds, axis=0, return_counts=True)
    assert len(counts) == 20 and counts.min() > 150 and counts.max() < 250


def test_the_draws_of_a_seed_stay_as_they_are():
    drawn = programs(EVERYTHING, 3, seed=7, epoch=2)[2]
    assert [*drawn["begin"], *drawn["length"], *drawn["shift"]] == [79, 4, 399, 460, 7, -31]
    assert drawn["amounts"][1] == pytest.approx(0.879192)


def test_for_evaluation_is_the_centre_crop(painted):
    centred = ff.Augment((0.2, 0.3), rotate_degrees=30, **COLOUR).for_evaluation()
    dataset = read(painted, augment=centred, image_size=(32, 48))
    dataset.set_epoch(3)
    assert np.array_equal(dataset[7]["cam"], read(painted)[7]["cam"][:, 16:48, 24:72])


def test_doing_nothing_changes_nothing(painted):
    assert np.array_equal(read(painted, augment=ff.Augment())[3]["cam"], read(painted)[3]["cam"])


@pytest.mark.parametrize(
    "made",
    [
        {},
        {"pix_fmt": "yuv444p", "size": (67, 99)},
        {"pix_fmt": "yuv420p10le"},
        {"codec": "mjpeg"},
        {"codec": "vp9", "size": (65, 97)},
        {"tags": {"colorspace": 1, "color_range": 2}},
        {"videos": (), "images": ("cam",), "size": (65, 97)},
        {"videos": (), "images": ("cam",), "image_format": "JPEG"},
    ],
    ids=str,
)
def test_each_kind_of_picture_gets_its_samples_program_on_each_path(tmp_path, made, monkeypatch):
    root = make_dataset(tmp_path, lengths=(4,), **made)
    plain = [item["cam"] for item in read(root).__getitems__(range(4))]
    results = []
    for path in kernel.paths():
        monkeypatch.setenv("FRAMEFEED_SIMD", path)
        dataset = read(root, augment=EVERYTHING, image_size=(37, 45))
        results.append([item["cam"] for item in dataset.__getitems__(range(4))])
        assert np.array_equal(results[-1], results[0])
    drawn = programs(EVERYTHING, 4, whole=plain[0].shape[1:], size=(37, 45))
    for ours, picture, each in zip(results[0], plain, drawn):
        assert abs(ours - rendered(picture, each, (37, 45))).mean() < 1.5


def test_an_instruction_set_that_is_not_there_is_named(painted, monkeypatch):
    monkeypatch.setenv("FRAMEFEED_SIMD", "mmx")
    with pytest.raises(UnavailableError, match="portable"):
        read(painted, augment=EVERYTHING)[0]


@pytest.mark.parametrize("size", [None, (224, 224), (96, 96)])
def test_real_footage_is_within_the_tolerance_cached_or_not(data, size):
    root, augment, rows = data / "lerobot/g1_v30", ff.Augment((0.8, 1), (0.9, 1.1)), [5, 900, 2000]
    cold, cached = (read(root, augment=augment, image_size=size, cache=cache) for cache in (None, "64MiB"))
    drawn = programs(augment, 2001, G1_CAMERA, size=size)
    for row, plain in zip(rows, read(root).__getitems__(rows)):
        ours = cold[row][G1_CAMERA]
        assert abs(ours - rendered(plain[G1_CAMERA], drawn[row], size or (480, 640))).mean() < 1
        assert all(np.array_equal(cached[row][G1_CAMERA], ours) for _ in range(2))
    assert cached.counters.cache_hits == 3


def test_a_cache_keeps_small_frames_for_small_crops(tmp_path):
    root = make_dataset(tmp_path, lengths=(40,), size=(480, 640))
    dataset = read(root, augment=ff.Augment(0.9), image_size=(96, 96), cache="6MiB")  # 13 at full size.
    for _ in range(2):
        dataset.__getitems__(range(40))
    assert dataset.counters.packets_decoded == 40


def test_a_window_shares_a_draw_and_cameras_may(tmp_path):
    root = make_dataset(tmp_path, lengths=(6,), videos=("cam", "wrist"))
    (video,) = root.glob("videos/cam/*/*.mp4")
    next(root.glob("videos/wrist/*/*.mp4")).write_bytes(video.read_bytes())
    window = {"cam": [-1 / 30, 0], "wrist": [-1 / 30, 0]}
    for is_shared in (False, True):
        augment = ff.Augment((0.5, 1), share_cameras=is_shared, **COLOUR)
        first, second = read(root, augment=augment, delta_timestamps=window).__getitems__([0, 1])
        assert np.array_equal(first["cam"][0], first["cam"][1])  # Both are frame 0.
        assert not np.array_equal(first["cam"][0], second["cam"][0])
        assert np.array_equal(first["cam"], first["wrist"]) == is_shared


def test_only_the_named_cameras_are_augmented(painted):
    item, plain = read(painted, augment={"wrist": EVERYTHING})[4], read(painted)[4]
    assert np.array_equal(item["cam"], plain["cam"]) and not np.array_equal(item["wrist"], plain["wrist"])
    with pytest.raises(ff.FramefeedError, match=r"names \['hand'\]"):
        read(painted, augment={"hand": EVERYTHING})
    with pytest.raises(ff.FramefeedError, match=r"ff\.Augment"):
        read(painted, augment=halve)


def test_nothing_but_the_seed_epoch_and_sample_changes_a_draw(painted, anywhere):
    def pictures(epoch=1, batch_size=7, shuffle=True, dataset=(), **options):
        augmented = read(painted, augment=EVERYTHING, **dict(dataset))
        loader = augmented.to_dataloader(batch_size, shuffle, **{"seed": 5} | options)
        loader.set_epoch(epoch)
        return by_index(loader)

    expected = pictures()
    assert len(set(expected.values())) == 50
    assert pictures(batch_size=50, shuffle=False, dataset={"decode_parallelism": 1}) == expected
    assert pictures(shuffle="blocks", block_size=4, pool_blocks=3) == expected
    assert pictures(dataset={"image_transforms": np.copy}) == expected
    assert pictures(rank=0, world_size=2) | pictures(rank=1, world_size=2) == expected
    for other in (pictures(epoch=2), pictures(seed=6)):
        assert not set(other.values()) & set(expected.values())


def test_workers_change_no_draw(painted, torch):
    dataset = read(painted, augment=EVERYTHING)
    with dataset.to_dataloader(7, True, num_workers=1, persistent_workers=True) as loader:
        plain = dataset.to_dataloader(7, True)
        assert [by_index(loader) for _ in range(2)] == [by_index(plain) for _ in range(2)]


def test_a_warm_epoch_has_fresh_draws_and_the_same_pixels_as_a_cold_one(painted, anywhere):
    cached = read(painted, augment=EVERYTHING, cache="16MiB")
    warm, cold = cached.to_dataloader(8, True), read(painted, augment=EVERYTHING).to_dataloader(8, True)
    first, decoded = by_index(warm), cached.counters.packets_decoded
    assert [first, by_index(warm)] == [by_index(cold), second := by_index(cold)]
    assert cached.counters.packets_decoded == decoded and first[0] != second[0]


def test_a_repeated_sample_gets_another_draw_and_resuming_keeps_it(painted, anywhere):
    def loader():
        return read(painted, augment=EVERYTHING).to_dataloader(2, sampler=[3, 3, 4, 3, 3, 4])

    whole = np.concatenate([batch["cam"] for batch in loader()])
    assert len({each.tobytes() for each in whole}) == 6
    stopped, resumed = loader(), loader()
    list(islice(stopped, 2))
    resumed.load_state_dict(stopped.state_dict())
    assert np.array_equal([batch["cam"] for batch in resumed], [whole[4:]])


def test_outside_a_loader_the_seed_is_0_and_set_epoch_moves_on(painted):
    dataset = read(painted, augment=EVERYTHING)
    loader = dataset.to_dataloader(50)
    for epoch in range(2):
        dataset.set_epoch(epoch)
        assert by_index(loader)[9] == dataset[9]["cam"].tobytes() == dataset[9]["cam"].tobytes()


def test_a_subclass_gets_the_loaders_draws(painted):
    class Relative(ff.LeRobotDataset):
        def __getitem__(self, index):
            return super().__getitem__(index) | {"extra": 1}

    ours, plain = (
        read(painted, kind, augment=EVERYTHING).to_dataloader(9, seed=4) for kind in (Relative, None)
    )
    assert by_index(ours) == by_index(plain)


@pytest.mark.parametrize("augment", [None, EVERYTHING])
@pytest.mark.parametrize("size", [None, (40, 40)])
def test_floats_channels_last_and_transforms_come_after(painted, augment, size):
    options = {"augment": augment, "image_size": size, "delta_timestamps": {"cam": [-1 / 30, 0]}}
    expected = read(painted, **options)[5]["cam"]
    dataset = read(painted, **options, return_uint8=False, channels_last=True)
    for window in (dataset[5]["cam"], next(iter(dataset.to_dataloader(6)))["cam"][5]):
        assert window.flags.c_contiguous
        assert np.array_equal(window, expected.transpose(0, 2, 3, 1) / np.float32(255))
    assert np.array_equal(read(painted, **options, image_transforms=halve)[5]["cam"], halve(expected))


@pytest.mark.parametrize("augment", [None, ff.Augment(0.9, **COLOUR)])
def test_a_letterbox_pads_in_the_middle_or_at_the_left_and_top(painted, augment):
    for size, fitted, corner in (((48, 48), (32, 48), (16, 0)), ((32, 60), (32, 48), (0, 12))):
        inner = read(painted, augment=augment, image_size=fitted)[2]["cam"]
        for letterbox, before in (("top_left", np.array(corner)), (True, np.array(corner) // 2)):
            padded = np.pad(inner, [(0, 0), *zip(before, corner - before)])
            assert np.array_equal(
                read(painted, augment=augment, image_size=size, letterbox=letterbox)[2]["cam"], padded
            )


def test_recordings_are_augmented_too(tmp_path):
    path, options = make_recording(tmp_path / "run.mcap"), {"array_type": "numpy", "return_uint8": True}
    plain, dataset = (ff.RecordingDataset(path, 30, augment=each, **options) for each in (None, EVERYTHING))
    (key,) = (key for key, value in plain[0].items() if np.ndim(value) == 3)
    expected = rendered(plain[8][key], programs(EVERYTHING, 9, key, whole=(64, 96))[8], (64, 96))
    assert abs(next(iter(dataset.to_dataloader(9)))[key][8] - expected).mean() < 1.5


def raw_recording(path, encoding, picture):
    fields = {
        "height": len(picture),
        "width": len(picture[0]),
        "encoding": encoding,
        "data": picture.tobytes(),
    }
    return write_recording(
        path, [Message("/raw", "sensor_msgs/Image", "cdr", tick_ns(n), fields) for n in range(5)]
    )


def test_depth_gets_geometry_only_by_name_and_never_colour(tmp_path):
    depth = np.arange(1000, 1000 + 7 * 24 * 32, 7, dtype=np.uint16).reshape(24, 32)
    path = raw_recording(tmp_path / "depth.mcap", "16UC1", depth)

    def picture(augment, **options):
        return ff.RecordingDataset(path, 30, augment=augment, array_type="numpy", **options)[2]["/raw"][0]

    assert np.array_equal(picture(EVERYTHING), depth)
    assert np.array_equal(picture({"/raw": ff.Augment(**COLOUR)}), depth)
    centre = picture({"/raw": ff.Augment(0.25).for_evaluation()}, depth_output_unit="m")
    assert np.allclose(centre * 1000, depth[6:18, 8:24].repeat(2, 0).repeat(2, 1))
    drawn = picture({"/raw": EVERYTHING}, image_size=(17, 19))
    assert set(drawn.flat) <= {0, *depth.flat} and len(set(drawn.flat)) > 100


def test_without_the_kernel_only_augment_refuses(painted, tmp_path):
    script = """
assert ff.pixels.kernel.why_missing
print(read(root)[3]["cam"].tobytes().hex())
try:
    ff.Augment(0.9)
except ff.FramefeedError as error:
    print(error.remedy)
"""
    (tmp_path / "sitecustomize.py").write_text("import sys; sys.modules['framefeed.pixels._kernel'] = None")
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(tmp_path)
        pixels, remedy = run_script(script, painted).splitlines()
    assert pixels == read(painted)[3]["cam"].tobytes().hex() and "C compiler" in remedy
