"""The registry of formats, and `open_dataset`."""

# ruff: noqa: F811

import shutil
import subprocess
import sys

import pytest

import framefeed as ff
from framefeed.errors import BadTypeError, BadValueError, MissingFileError
from framefeed.formats.registry import FORMATS, recognise
from support import recordings
from support.datasets import code
from support.media import painted_numbers, write_video
from support.remote import SECRET, isolated, serve  # noqa: F401

PLAIN = {"array_type": "numpy", "return_uint8": True}


@pytest.fixture(scope="module")
def shelf(tmp_path_factory, painted):
    """One of each kind of data."""
    folder = tmp_path_factory.mktemp("shelf")
    shutil.copytree(painted, folder / "set")
    (folder / "videos").mkdir()
    write_video(folder / "videos/a.mp4", 20)
    write_video(folder / "videos/b.mp4", range(100, 118))
    messages = recordings.video_messages(recordings.painted_packets(30))
    recordings.write_recording(folder / "run.mcap", messages)
    recordings.write_bag(folder / "bag", messages, [12])
    (folder / "mix.toml").write_text('[[source]]\nlerobot = "./set"\n[[source]]\nlerobot = "./set"')
    return folder


KINDS = [
    ("set", {}, "LeRobotDataset", 50),
    ("videos", {"clip_len": 4}, "ClipDataset", 32),
    ("videos/b.mp4", {}, "ClipDataset", 3),
    ("run.mcap", {"fps": 30}, "RecordingDataset", 30),
    ("bag", {"fps": 30}, "RecordingDataset", 30),
    ("mix.toml", {}, "Mixture", 100),
]


@pytest.mark.parametrize("where", ["path", "relative", "s3", "hf"])
def test_each_kind_opens_as_its_own_class(shelf, serve, monkeypatch, where):
    monkeypatch.chdir(shelf)
    served = serve(where, shelf) if where in ("s3", "hf") else None
    for name, options, kind, length in KINDS:
        location = served.url(name) if served else name if where == "relative" else shelf / name
        dataset = ff.open_dataset(location, **options, **PLAIN, storage_options=served and served.options)
        assert (type(dataset), len(dataset)) == (getattr(ff, kind), length)
        assert dataset[0][dataset.meta.camera_keys[0]].any()


@pytest.mark.parametrize(("name", "kind"), [("set", "LeRobotDataset"), ("videos", "ClipDataset")])
def test_a_hub_id_may_name_any_format(shelf, serve, name, kind):
    dataset = ff.open_dataset(serve("hf", shelf / name).hub.repo, **PLAIN)
    assert type(dataset) is getattr(ff, kind) and dataset[0]


def test_lists_spans_and_files_with_other_names(shelf, tmp_path):
    first, second = shelf / "videos/a.mp4", shelf / "videos/b.mp4"
    assert painted_numbers(ff.open_dataset([second, first], clip_len=1, **PLAIN)[0]["video"][0]) == 100
    assert len(ff.open_dataset(ff.ByteSpan(str(first), 0, first.stat().st_size), **PLAIN)) == 5
    assert len(ff.open_dataset((shelf / "run.mcap", shelf / "bag"), fps=30, **PLAIN)) == 60
    assert len(ff.open_dataset(shutil.copy(shelf / "run.mcap", tmp_path / "log"), fps=30, **PLAIN)) == 30
    assert len(ff.open_dataset(shutil.copy(first, tmp_path / "film.bin"), **PLAIN)) == 5


def test_with_a_root_the_location_is_a_name(shelf):
    dataset = ff.open_dataset("any name", root=shelf, subfolder="set", episodes=[1], **PLAIN)
    assert painted_numbers(dataset[0]["cam"]) == code(1, 0)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("run.mcap", {}, r"run\.mcap is a recording, which needs fps"),
        ("set", {"fps": 5}, "set is a LeRobot dataset, which takes no 'fps'"),
        ("videos", {"imagesize": (8, 8)}, "takes no 'imagesize'. Did you mean 'image_size'"),
        ("mix.toml", {"clip_len": 2}, "takes no 'clip_len'"),
    ],
)
def test_a_wrong_or_missing_option_is_named(shelf, name, options, message):
    with pytest.raises(BadValueError, match=message):
        ff.open_dataset(shelf / name, **options)


def test_what_is_in_no_format_is_refused(shelf, tmp_path, serve):
    (tmp_path / "notes").mkdir()
    (tmp_path / "notes/a.txt").write_text("Nothing to train on.")
    with pytest.raises(MissingFileError, match=r"notes is not a LeRobot dataset, .* or a set of videos"):
        ff.open_dataset(tmp_path / "notes")
    with pytest.raises(ff.FramefeedError, match=r"a\.txt"):
        ff.open_dataset(tmp_path / "notes/a.txt")
    with pytest.raises(MissingFileError, match="nowhere"):
        ff.open_dataset(tmp_path / "nowhere")
    with pytest.raises(MissingFileError) as raised:
        ff.open_dataset(serve("http", tmp_path / "notes").url("inner"))
    assert SECRET not in str(raised.value)
    for location, error in [(3, BadTypeError), ([], BadValueError), ([shelf / "set"] * 2, BadTypeError)]:
        with pytest.raises(error):
            ff.open_dataset(location)


def test_a_dataset_that_lost_its_metadata_is_not_a_folder_of_videos(shelf, tmp_path):
    shutil.rmtree(shutil.copytree(shelf / "set", tmp_path / "set") / "meta")
    with pytest.raises(MissingFileError, match=r"meta/info\.json does not exist"):
        ff.open_dataset(tmp_path / "set")


def test_a_paimon_table_is_known_by_its_schema(tmp_path):
    (tmp_path / "arm/schema").mkdir(parents=True)
    (tmp_path / "arm/schema/schema-0").write_text("{}")
    (tmp_path / "arm/rows.parquet").touch()
    assert recognise(tmp_path / "arm", {}) == (FORMATS["paimon"], str(tmp_path / "arm"), False)


def test_every_formats_names_are_the_packages_and_load_pyarrow_only_when_used():
    for each in FORMATS.values():
        assert getattr(ff, next(iter(each.public_names))) is each.dataset_class
        assert set(each.public_names) <= set(ff.__all__) & set(dir(ff))
    program = (
        "import sys, framefeed as ff; ff.ClipDataset; ff.open_dataset; sys.exit('pyarrow' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", program], check=True)
