"""`Preprocessor`: a live picture comes out as a stored one does in evaluation."""

import json
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from itertools import product

import numpy as np
import pytest

import framefeed as ff
from framefeed.errors import BadTypeError, BadValueError, MissingFileError
from framefeed.formats.lerobot_base.depth import DepthDistances, DepthVideoValues
from framefeed.samples.camera import DepthValues
from support.datasets import edit_column, make_dataset
from support.pictures import raw, still, write_pictures
from support.recordings import CAMERA, image_file

RANDOM = np.random.default_rng(0)
RGB = RANDOM.integers(0, 256, (2, 480, 848, 3), np.uint8)
PNGS = list(map(image_file, RGB))
JITTER = ff.Augment((0.7, 1), (0.8, 1.1), rotate_degrees=5, brightness=0.3)
TURNED = ff.Camera("cam", flip="vertical", crop=(10, 40, 400, 700))
LOOKS = {
    "plain": {},
    "resized": {"image_size": (96, 128), "return_uint8": True},
    "letterbox": {"image_size": (224, 224), "letterbox": True, "channels_last": True},
    "top left": {"image_size": (128, 128), "letterbox": "top_left", "augment": JITTER, "return_uint8": True},
    "crop to full size": {"augment": JITTER},
    "uncropped": {"image_size": (96, 96), "augment": ff.Augment(0.8, hue=0.1, evaluation_crop=False)},
    "camera": {"cameras": [TURNED], "image_size": (96, 128), "augment": JITTER, "channels_last": True},
    "mirrored": {"cameras": [ff.Camera("cam", flip="horizontal")], "image_size": (96, 128)},
}


def of_pictures(pictures, **options):
    return ff.Dataset.from_episodes([{"cam": pictures}], **{"array_type": "numpy"} | options)


def evaluated(options):
    return options | ({"augment": options["augment"].for_evaluation()} if "augment" in options else {})


def assert_same(ours, theirs):
    assert (ours.shape, ours.dtype, ours.flags.c_contiguous) == (theirs.shape, theirs.dtype, True)
    assert np.array_equal(ours, theirs)


@pytest.fixture(params=["arrays", "images", "image column", "raw topic", "BGR topic", "PNG topic"])
def stored(request, tmp_path):
    """Opens `RGB` as a dataset, in each way that pictures are stored without loss."""
    if request.param in ("arrays", "images"):
        return partial(of_pictures, RGB if request.param == "arrays" else PNGS)
    if request.param == "image column":
        root = make_dataset(tmp_path / "set", lengths=(2,), videos=(), images=["cam"], size=RGB.shape[1:3])
        edit_column(
            root / "data/chunk-000/file-000.parquet", "cam", lambda _: [{"bytes": each} for each in PNGS]
        )
        return partial(ff.LeRobotDataset, root, array_type="numpy")
    size = {"height": 480, "width": 848}
    messages = {
        "raw topic": [raw(each, "rgb8", **size) for each in RGB],
        "BGR topic": [raw(each[..., ::-1], "bgr8", **size) for each in RGB],
        "PNG topic": [still(each, "png") for each in PNGS],
    }
    path = write_pictures(tmp_path / "run.mcap", *messages[request.param])

    def opened(cameras=(ff.Camera("cam"),), **options):  # noqa: B008
        cameras = {"cam": replace(cameras[0], key=CAMERA)}
        return ff.RecordingDataset(path, 30, cameras, array_type="numpy", **options)

    return opened


def test_it_equals_evaluations_items_to_the_byte(stored, tmp_path):
    for look in LOOKS.values():
        stored(**look).preprocessor().save(tmp_path / "pictures.json")
        preprocessor = pickle.loads(pickle.dumps(ff.Preprocessor.load(tmp_path / "pictures.json")))
        results = [preprocessor(picture, "cam") for picture in (RGB[0], np.asfortranarray(RGB[1]))]
        for result, item in zip(results, stored(**evaluated(look))[:], strict=True):
            assert_same(result, item["cam"])


@pytest.mark.parametrize("pictures", [RGB, PNGS], ids=["arrays", "images"])
def test_it_takes_rgb_though_the_dataset_stores_bgr(pictures):
    dataset = of_pictures(pictures, cameras=[ff.Camera("cam", channels="bgr")], image_size=(32, 32))
    assert_same(dataset.preprocessor()(RGB[0, ..., ::-1], "cam"), dataset[0]["cam"])


@pytest.mark.parametrize("name", ["lerobot/g1_v30", "droid_clips/2/1.mp4", "video/tc_nasa_13013_rotated.mp4"])
def test_on_video_it_is_within_a_level_and_a_half(data, name):
    plain = {"array_type": "numpy", "return_uint8": True} | ({"clip_len": 1} if "mp4" in name else {})
    full = ff.open_dataset(data / name, **plain, channels_last=True)
    picture = full[10][key := full.meta.camera_keys[0]].squeeze()
    for look in LOOKS.values():
        options = look | plain
        cameras = [
            replace(c, key=key, crop=c.crop and (10, 40, 150, 180)) for c in options.pop("cameras", [])
        ]

        def opened(options, cameras=cameras):
            dataset = ff.open_dataset(data / name, **options)
            return ff.Mixture([dataset], cameras=cameras) if cameras else dataset

        ours, theirs = (
            opened(options).preprocessor()(picture, key),
            opened(evaluated(options))[10][key].squeeze(),
        )
        assert ours.shape == theirs.shape and np.abs(ours.astype(int) - theirs).mean() <= 1.5, look


@pytest.mark.parametrize("unit", ["mm", "m"])
def test_depth_equals_evaluations(unit, tmp_path):
    depth = RANDOM.uniform(0, 5000, (1, 60, 80, 1)).astype(np.uint16)
    for augment in (None, JITTER):
        options = {"image_size": (32, 32), "letterbox": True, "depth_output_unit": unit}
        options["cameras"] = [ff.Camera("cam", flip="both")]
        of_pictures(depth, **options, augment={"cam": augment}).preprocessor().save(tmp_path / "depth.json")
        item = of_pictures(depth, **options, augment={"cam": augment and augment.for_evaluation()})[0]
        for picture in (depth[0], depth[0, ..., 0]):
            assert_same(ff.Preprocessor.load(tmp_path / "depth.json")(picture, "cam"), item["cam"])


def test_each_way_of_storing_depth_has_its_live_equal():
    def applied(values, plane):
        values(plane, out := np.empty(plane.shape, np.float32))
        return out.tolist()

    whole, floats = np.uint16([0, 7, 4321]), np.float32([0, 0.7, 4.321])
    for unit in ("mm", "m"):
        kinds = [
            DepthDistances(None, unit),
            DepthDistances("mm", unit),
            DepthValues(unit),
            DepthValues(unit, 2e-4),
        ]
        for values, plane in product(kinds, (whole, floats)):
            assert applied(values.for_live(), plane) == applied(values, plane)
        live = DepthDistances("m", unit).for_live()
        assert applied(live, floats) == applied(DepthDistances("m", unit), floats)
        assert applied(live, whole) == applied(DepthDistances("mm", unit), whole)
    # Video holds only this range, so evaluation never saw a value outside it.
    live = DepthVideoValues(0.1, 4, 3.5, True, "mm").for_live()
    assert (
        applied(live, np.uint16([0, 1500, 9000]))
        == applied(live, np.float32([0, 1.5, 9]))
        == [100, 1500, 4000]
    )


def test_each_source_of_a_mixture(tmp_path):
    small = RGB[:, :200, :200]
    sources = [
        of_pictures(RGB),
        of_pictures(small, cameras=[ff.Camera("cam", flip="both")]),
        of_pictures(small),
    ]
    options = {"rename": {"cam": "top"}, "image_size": (64, 64), "letterbox": True, "augment": JITTER}
    ff.Mixture(sources, **options).preprocessor().save(tmp_path / "mix.json")
    preprocessor, items = (
        ff.Preprocessor.load(tmp_path / "mix.json"),
        ff.Mixture(sources, **evaluated(options)),
    )
    for number, picture in enumerate((RGB[0], small[0], small[0])):
        assert_same(preprocessor(picture, "top", dataset_index=number), items[2 * number]["top"])
    with pytest.raises(BadValueError, match=r"'top'.* differently.* dataset_index from \[0, 1, 2\]"):
        preprocessor(RGB[0], "top")
    with pytest.raises(BadValueError, match="no dataset_index 3"):
        preprocessor(RGB[0], "top", dataset_index=3)
    alike = ff.Mixture(sources[::2], **options).select([0, 1]).preprocessor()
    assert_same(alike(RGB[0], "top"), items[0]["top"])
    assert_same(alike(small[0], "top"), items[4]["top"])


def test_threads_share_one():
    preprocessor = of_pictures(RGB, **LOOKS["top left"]).preprocessor()
    wanted = [preprocessor(picture, "cam") for picture in RGB]
    with ThreadPoolExecutor(4) as pool:
        results = pool.map(lambda n: preprocessor(RGB[n % 2], "cam"), range(40))
    assert all(np.array_equal(result, wanted[n % 2]) for n, result in enumerate(results))


def test_transforms_are_refused_also_in_a_source():
    dataset = of_pictures(RGB, image_transforms=np.copy)
    for each in (dataset, ff.Mixture([dataset])):
        with pytest.raises(BadValueError, match="has image_transforms"):
            each.preprocessor()
    dataset.clear_image_transforms()
    assert dataset.preprocessor().cameras == ["cam"]


def test_pictures_that_cannot_be_the_cameras_are_refused():
    preprocessor = of_pictures(RGB, image_size=(96, 96), augment=JITTER).preprocessor()
    for picture in (RGB[0] / 255, RGB[0].transpose(2, 0, 1), RGB, RGB[0, ..., 0], RGB[0, :0], None):
        with pytest.raises(BadTypeError, match=r"'cam'.* uint8 RGB"):
            preprocessor(picture, "cam")
    with pytest.raises(BadValueError, match=r"no camera 'top'. Choose from \['cam'\]"):
        preprocessor(RGB[0], "top")
    assert preprocessor(RGB[0, ::2, ::2], "cam").shape == (3, 96, 96)
    with pytest.raises(BadValueError, match="still to be cropped"):  # It has been prepared already.
        preprocessor(RGB[0, :96, :96], "cam")
    with pytest.raises(BadValueError, match=r"those in the dataset are \(480, 848\)"):
        of_pictures(RGB, cameras=[TURNED]).preprocessor()(RGB[0].repeat(2, 0).repeat(2, 1), "cam")


VERSION_1 = {
    "camera": "cam", "dataset_index": None, "stored_sizes": [[480, 848]], "stored_as": "raw",
    "flip": "vertical", "crop": [10, 40, 400, 700], "evaluation_crop": [0.81, 1.0], "image_size": [64, 64],
    "letterbox": True, "channels_last": False, "dtype": "float32", "depth": None,
}  # fmt: skip


def test_the_file_keeps_its_form_and_needs_no_torch(tmp_path):
    options = {"cameras": [TURNED], "image_size": (64, 64), "letterbox": True, "augment": ff.Augment(0.81)}
    of_pictures(RGB, **options).preprocessor().save(path := tmp_path / "pictures.json")
    assert json.loads(path.read_text()) == {"version": 1, "cameras": [VERSION_1]}
    program = "import sys, numpy, framefeed as ff; picture = numpy.zeros((480, 848, 3), 'u1')\n"
    program += (
        "ff.Preprocessor.load(sys.argv[1])(picture, 'cam'); assert not {'torch', 'pyarrow'} & {*sys.modules}"
    )
    subprocess.run([sys.executable, "-c", program, path], check=True)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"version": 2, "views": []}, "its version is 2, not 1. Look for a newer"),
        ({"cameras": []}, "missing required field `version`"),
        ({"version": 1, "cameras": [VERSION_1 | {"gamma": 2}]}, "unknown field `gamma`"),
        ({"version": 1, "cameras": [VERSION_1 | {"image_size": [0, 5]}]}, "image_size"),
        ({"version": 1, "cameras": [VERSION_1 | {"image_size": [60000, 60000]}]}, "past the limit"),
        ({"version": 1, "cameras": [VERSION_1 | {"crop": [0, 0, 481, 5]}]}, "reaches outside"),
        ("{", "not JSON"),
    ],
)
def test_a_bad_file_is_named(tmp_path, content, message):
    with pytest.raises(MissingFileError, match=r"pictures\.json"):
        ff.Preprocessor.load(path := tmp_path / "pictures.json")
    path.write_text(content if isinstance(content, str) else json.dumps(content))
    with pytest.raises(BadValueError, match=rf"pictures\.json: .*{message}") as raised:
        ff.Preprocessor.load(path)
    assert raised.value.file == str(path)
