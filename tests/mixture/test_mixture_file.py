"""A mixture's TOML file."""

# ruff: noqa: F811

import shutil
from types import SimpleNamespace

import numpy as np
import pytest

import framefeed as ff
from framefeed.errors import BadValueError, MissingFileError
from framefeed.integrations.lerobot.relative import take_relative_stats, with_absolute_actions
from framefeed.mixture.file import read_mixture_file
from support.datasets import edit_json
from support.hdf5 import write_hdf5
from support.mixtures import checked_pass, other  # noqa: F401
from support.remote import SECRET, isolated, serve  # noqa: F401

TWO = """
version = 1
samples = 40
return_uint8 = true
array_type = "numpy"

[[source]]
lerobot = "../sets/first"
weight = 3

[[source]]  # La deuxième
lerobot = "../sets/second"
weight = 1.0
cameras = ["top", "left"]
rename = {top = "cam"}
drop = ["left"]
"""


@pytest.fixture(scope="module")
def home(tmp_path_factory, painted, other):
    home = tmp_path_factory.mktemp("ho[m]e")
    shutil.copytree(painted, home / "sets/first")
    shutil.copytree(other, home / "sets/second")
    (home / "files").mkdir()
    return home


@pytest.fixture
def write(home):
    def write(text, encoding="utf-8"):
        (path := home / "files/mix.toml").write_bytes(text.encode(encoding))
        return path

    return write


@pytest.mark.parametrize("text", [TWO, "\ufeff" + TWO.replace("\n", "\r\n")], ids=["plain", "windows"])
def test_a_file_gives_its_mixture_from_any_working_folder(write, text, in_process):
    mixture = ff.Mixture.from_file(write(text))
    samples = checked_pass(mixture.to_dataloader(16, True))
    assert np.bincount([source for source, _ in samples]).tolist() == [30, 10]
    assert mixture.meta.camera_keys == ["cam", "wrist"]


def test_options_beat_the_file(write):
    windows = "[delta_timestamps]\naction = [0, 0.1]\ncam = [-0.1, 0]\n"
    windows += "[delta_steps]\nobservation.state = {stop = 4}\n"
    path = write(TWO.replace("[[source]]", f"image_size = [8, 12]\n{windows}[[source]]", 1))
    shapes = {key: np.shape(value) for key, value in ff.Mixture.from_file(path)[0].items()}
    assert (shapes["action"], shapes["observation.state"], shapes["cam"]) == ((2, 5), (4, 3), (2, 3, 8, 12))
    options = {"delta_steps": {"action": range(7)}, "image_size": (16, 16), "return_uint8": False}
    mixture = ff.Mixture.from_file(path, size_power=0, cache=None, frames_by="position", **options)
    item = mixture[0]
    assert (item["action"].shape, item["observation.state"].shape) == ((7, 5), (4, 3))
    assert (item["cam"].shape, item["cam"].dtype) == ((2, 3, 16, 16), np.float32)
    assert mixture.weights == [0.5, 0.5] and [each.frames_by for each in mixture.datasets] == ["position"] * 2
    with pytest.raises(BadValueError, match=r"from_file takes no 'imagesize'\. Did you mean 'image_size'"):
        ff.Mixture.from_file(path, imagesize=(8, 8))


def test_every_form_of_value_is_read_with_no_source_opened(write, home):
    (home / "files/runs").mkdir(exist_ok=True)
    for name in "ba":
        (home / f"files/runs/{name}.mcap").touch()
    file = read_mixture_file(
        write("""
cache_dir = "frames"
token = false
augment.observation.images.top = {crop_scale = [0.9, 1], hue = 0.1}
augment.wrist = "lerobot"
augment.depth = false
[[source]]
lerobot = "owner/name"
episodes = {start = 2, stop = 9, step = 3}
rename.observation.images.up = "observation.images.top"
augment = {brightness = 0.2}
[[source]]
lerobot = "any name"
root = "s3://user:secret@bucket/set"
[[source]]
recordings = ["runs/*.mcap", "/far/c.mcap"]
fps = 10
features.observation.state = ["/joints.position", {latest = "/grip.data"}]
features.action = {latest = "/cmd.data"}
task = {latest = "/say.data"}
""")
    )
    folder, (hub, bucket, runs) = home / "files", file.sources
    augments = {
        "observation.images.top": ff.Augment((0.9, 1), hue=0.1),
        "wrist": ff.Augment.lerobot(),
        "depth": None,
    }
    assert file.options == {"cache_dir": f"{folder}/frames", "augment": augments}
    assert (hub.kind, hub.location, hub.weight) == ("lerobot", "owner/name", None)
    assert hub.options == {"token": False, "episodes": range(2, 9, 3), "augment": ff.Augment(brightness=0.2)}
    assert hub.rename == {"observation.images.up": "observation.images.top"}
    assert bucket.location == "any name" and "secret" in bucket.options["root"] and "secret" not in repr(file)
    assert runs.location == [f"{folder}/runs/a.mcap", f"{folder}/runs/b.mcap", "/far/c.mcap"]
    features = {
        "observation.state": ["/joints.position", ff.Latest("/grip.data")],
        "action": ff.Latest("/cmd.data"),
    }
    assert runs.options == {"fps": 10, "features": features, "task": ff.Latest("/say.data")}


def test_a_path_like_a_hub_id_counts_from_the_file(write, home, monkeypatch):
    text = '[[source]]\nlerobot = "sets/first"'
    (home / "beside.toml").write_text(text)
    assert len(ff.Mixture.from_file(home / "beside.toml", array_type="numpy")) == 50
    monkeypatch.chdir(home)
    assert read_mixture_file("beside.toml").sources[0].location == f"{home}/sets/first"
    with pytest.raises(
        BadValueError, match="lies in the working folder, but paths count from the file's own"
    ):
        read_mixture_file(write(text))


ONE = '[[source]]\nlerobot = "../sets/first"\n'


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", r"has no \[\[source\]\] table"),
        (ONE.replace("[[", "[").replace("]]", "]"), "in double brackets"),
        ("version = 2\n" + ONE, "its version is 2, not 1"),
        ("version = '1'\n" + ONE, "version must be a number, with no quotes"),
        ("sample = 4\n" + ONE, "takes no 'sample'. Did you mean 'samples'"),
        (ONE + "wieght = 1", "source 0: a lerobot source takes no 'wieght'. Did you mean 'weight'"),
        (ONE + "image_transforms = 'x'", "takes no 'image_transforms'"),
        (ONE + "samples = 4", r"Move it above the first \[\[source\]\]"),
        (ONE + "weight = 1\n" + ONE, "source 1 has no weight"),
        (ONE + "weight = '1'", "weight must be a number"),
        (ONE + "return_uint8 = 'false'", "return_uint8 must be true or false, with no quotes"),
        ("return_uint8 = 'false'\n" + ONE, "return_uint8 must be one of"),
        ("size_power = '0.5'\n" + ONE, "size_power must be a number"),
        (ONE + "weight = nan", "weight must be a number"),
        (ONE + "weight = 0", "not all 0"),
        (ONE + "clips = 'a'", "exactly one of lerobot, paimon, .*clips, and has 2"),
        ("[[source]]\npath = 'a'", "and has 0"),
        ("[[source]]\nlerobot = 3", "lerobot must be a path or a URL"),
        ("[[source]]\nlerobot = './nowhere'\n", "source 0: .*nowhere"),
        ("[[source]]\nrecordings = 'a.mcap'", "a recordings source needs fps"),
        ("[[source]]\nrecordings = []\nfps = 1", "recordings must be a path"),
        ("[[source]]\nrecordings = 'none/*.mcap'\nfps = 1", "nothing matches"),
        ("[[source]]\nrecordings = 'a'\nfps = 1\ntask = {newest = 'a'}", "must be {latest = "),
        (ONE + "rename = ['a']", "rename must be a table"),
        (ONE + "rename = {'a.b' = 'c', a.b = 'd'}", "rename has 'a.b' twice"),
        (ONE + "rename = {top = 'cam'}", "rename names 'top'"),
        (ONE + "drop = 'cam'", "drop must be a list"),
        (ONE + "drop = ['cam']\nrename = {cam = 'a'}", "both rename and drop name 'cam'"),
        (ONE + "delta_steps = {action = {stop = 1.5}}", "the range for 'action' must have whole numbers"),
        (ONE + "delta_steps = {action = {stop = 2, by = 1}}", "the range for 'action' takes no 'by'"),
        (ONE + "augment = {brigthness = 0.1}", "Did you mean 'brightness'"),
        (ONE + "augment = 'openpi'", 'augment must be "lerobot", or a table'),
        (ONE + "episodes = 2020-01-01", "source 0: .*episodes"),
        (ONE + "cameras = [{key = 'cam', flipp = 1}]", "a camera takes no 'flipp'. Did you mean 'flip'"),
        (ONE + "cameras = [{flip = 'both'}]", "a camera needs key"),
        (ONE + "cameras = [{key = 'cam', crop = [1, 2]}]", "crop must be"),
        (ONE + "episodes = {start = 1}", "must have whole numbers"),
        (ONE + "weight = ", "is not a TOML file that can be used: .*end of document"),
        pytest.param("a = " + "[" * 5000 + "]" * 5000, "nested more than 64 deep", id="deep list"),
        pytest.param("a" + ".a" * 200_000 + " = 1", "nested more than 64 deep", id="deep key"),
    ],
)
def test_mistakes_are_named_with_the_file(write, text, message):
    with pytest.raises(ff.FramefeedError, match=rf"mix\.toml.*{message}"):
        ff.Mixture.from_file(write(text), array_type="numpy")


def test_files_that_cannot_be_read(write, home):
    with pytest.raises(MissingFileError, match=r"none\.toml cannot be read"):
        ff.Mixture.from_file(home / "none.toml")
    with pytest.raises(ff.FramefeedError, match="cannot be read: Is a directory"):
        ff.Mixture.from_file(home)
    for encoding in ("utf-16", "cp1252"):
        with pytest.raises(BadValueError, match="not in UTF-8"):
            ff.Mixture.from_file(write(TWO, encoding))
    with pytest.raises(BadValueError, match="past the limit of 16 MiB"):
        ff.Mixture.from_file(write(" " * (1 << 24) + TWO))


def test_cameras_may_be_tables(write):
    text = ONE + 'cameras.observation.up = {key = "cam", flip = "vertical", crop = [0, 8, 32, 40]}\n'
    text += 'cameras.side = "wrist"\n' + ONE + 'cameras = ["wrist", {key = "cam", channels = "bgr"}]'
    first, second = (each.options["cameras"] for each in read_mixture_file(write(text)).sources)
    assert first == {
        "observation.up": ff.Camera("cam", flip="vertical", crop=(0, 8, 32, 40)),
        "side": "wrist",
    }
    assert second == ["wrist", ff.Camera("cam", channels="bgr")]


@pytest.mark.parametrize("service", ["http", "s3", "hf"])
def test_the_paths_in_a_remote_file_count_from_its_url(write, home, serve, service, in_process):
    write(TWO)
    (home / "beside.toml").write_text('[[source]]\nlerobot = "sets/first"\n[[source]]\nlerobot = "on/hub"')
    served = serve(service, home)
    mixture = ff.open_dataset(served.url("files/mix.toml"), storage_options=served.options)
    assert np.bincount([source for source, _ in checked_pass(mixture.to_dataloader(16))]).tolist() == [30, 10]
    file = read_mixture_file(served.url("beside.toml"), served.options)
    assert [each.location for each in file.sources] == [served.url("sets/first"), "on/hub"]
    assert SECRET not in repr(file) + repr(mixture) + file.sources[0].name


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('cache_dir = "frames"\n' + ONE, "a remote file cannot set cache_dir"),
        (ONE + "storage_options = {anon = true}", "a remote file cannot set storage_options"),
        ('[[source]]\nclips = "~/videos"', "clips names a path on this machine"),
        ('[[source]]\nclips = "file:///videos"', "clips names a path on this machine"),
    ],
)
def test_a_remote_file_has_no_say_on_this_machine(write, home, serve, text, message):
    write(text)
    with pytest.raises(BadValueError, match=message) as raised:
        ff.open_dataset(serve("http", home / "files").url("mix.toml"))
    assert raised.value.kind == "bad_mixture" and SECRET not in str(raised.value)


DERIVED = """
array_type = "numpy"
cameras = []
delta_steps = {action = [0, 1], "observation.state" = [-1, 0]}

[[source]]
lerobot = "../sets/first"
add = {grip = "grip*.npy"}
join = {action = ["action", "grip"]}
relative = {action = "observation.state"}
absolute = ["GRIP"]
"""


@pytest.fixture
def derived(home, write):
    for number, grip in enumerate(np.split(np.arange(50, dtype=np.float32) * 7, [20, 33])):
        np.save(home / f"files/grip{number}.npy", grip)
    edit_json(
        home / "sets/first/meta/info.json", lambda info: info["features"]["action"].update(names=list("xyz"))
    )
    return write


def test_side_files_joined_columns_and_relative_actions(derived, painted):
    mixture = ff.Mixture.from_file(derived(DERIVED))
    plain = ff.LeRobotDataset(painted, cameras=[], delta_steps={"action": [0, 1]}, array_type="numpy")
    (batch,), (stored,) = mixture.to_dataloader(50), plain.to_dataloader(50)
    assert np.array_equal(batch["action"][..., :3], stored["action"] - stored["observation.state"][:, None])
    assert batch["action"][[0, 19], :, 3].tolist() == [[0, 7], [133, 133]]
    assert mixture.meta.names["action"] == ["x", "y", "z", "grip"]
    assert mixture.features.keys() - plain.features.keys() == {"grip", "dataset_index"}
    np.testing.assert_allclose(
        mixture.meta.stats["action"]["mean"], batch["action"][~batch["action_is_pad"]].mean(0), 1e-5
    )
    assert not [fault for fault in ff.check(derived(DERIVED)).faults if fault.stops_training]


@pytest.mark.parametrize("place", ["runs", "runs/*.hdf5"])
def test_a_pattern_of_side_files_pairs_up_with_numbered_episodes(tmp_path, place):
    (folder := tmp_path / "runs").mkdir()
    for number in range(12):
        write_hdf5(folder / f"episode_{number}.hdf5", {"action": np.full((20, 2), float(number))})
        np.save(folder / f"episode_{number}.npy", np.full(20, number))
    (path := tmp_path / "mix.toml").write_text(f'[[source]]\nhdf5 = "{place}"\nadd = {{z = "runs/*.npy"}}')
    mixture = ff.Mixture.from_file(path, array_type="numpy")
    assert mixture.column("z")[::20].tolist() == mixture.column("action")[::20, 0].tolist() == [*range(12)]
    path.write_text('[[source]]\nclips = "runs/*.hdf5"')
    assert read_mixture_file(path).sources[0].location[2].endswith("episode_10.hdf5")
    for number in range(12):
        np.save(tmp_path / f"{number:02}.npy", np.full(20, number))
    for clips, add in (("runs", "runs/*.npy"), ("runs/*.hdf5", "*.npy")):
        path.write_text(f'[[source]]\nclips = "{clips}"\nadd = {{z = "{add}"}}')
        with pytest.raises(BadValueError, match=r"episode_10\.\w+ comes before .*episode_2\..*List the"):
            read_mixture_file(path)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('absolute = ["GRIP"]', "", "'observation.state' does not have joint 3"),
        ("GRIP", "wrist", "'wrist', which is in no name"),
        ('"action", "grip"]', '"action", "grap"]', "has no column 'grap'"),
        ('["action", "grip"]', "[]", "join must give each key a list"),
        ("grip*.npy", "grip0.npy", "20 values, but the dataset has 50 rows"),
        ("grip*.npy", "mix.toml", "add takes .npy files"),
        ('relative = {action = "observation.state"}', "", "absolute is for relative"),
    ],
)
def test_derived_columns_that_cannot_be_made_are_refused(derived, old, new, message):
    with pytest.raises(BadValueError, match=rf"mix\.toml.*source 0.*{message}"):
        ff.Mixture.from_file(derived(DERIVED.replace(old, new)))


def test_the_trainer_leaves_relative_actions_to_lerobots_own_step(derived):
    def config(**policy):
        return SimpleNamespace(trainable_config=SimpleNamespace(**policy), rename_map={})

    file = read_mixture_file(derived(DERIVED.replace(', "observation.state" = [-1, 0]', "")))
    for refused, message in (
        (config(), "train pi0"),
        (config(use_relative_actions=False, relative_exclude_joints=[]), "use_relative_actions=true"),
        (config(use_relative_actions=True, relative_exclude_joints=[]), "relative_exclude_joints"),
    ):
        with pytest.raises(BadValueError, match=message):
            with_absolute_actions(refused, file)
    pi0 = config(use_relative_actions=True, relative_exclude_joints=["GRIP"])
    served, relative = (ff.Mixture(**each.arguments()) for each in (with_absolute_actions(pi0, file), file))
    take_relative_stats(pi0, served)
    assert (
        served[5]["action"][0, 0]
        == served.datasets[0].get_raw_item(5)["action"][0]
        != relative[5]["action"][0, 0]
    )
    for name, values in relative.compute_stats()["action"].items():
        np.testing.assert_allclose(served.meta.stats["action"][name], values)
