"""Which of a Hub dataset and its local copies is read. The Hub's has four episodes, and the copies two."""

import os
import shutil
import warnings
from pathlib import Path

import pytest

import framefeed as ff
from support.datasets import make_dataset
from support.loading import checked
from support.object_server import Fault
from support.remote import isolated, serve  # noqa: F401

NO_RETRIES = {"storage_options": {"retries": 0}}


@pytest.fixture(scope="module")
def old(tmp_path_factory):
    return make_dataset(tmp_path_factory.mktemp("old"), lengths=[4] * 2)


@pytest.fixture(scope="module")
def new(tmp_path_factory):
    return make_dataset(tmp_path_factory.mktemp("new"), lengths=[4] * 4)


@pytest.fixture
def hub(serve, new):  # noqa: F811
    return serve("hf", new).hub


def copied(source, path, is_download=False):
    shutil.copytree(source, path)
    if is_download:
        (path / ".cache/huggingface/download").mkdir(parents=True)
    return path


def lerobots(hub):
    return Path(os.environ["HF_HOME"], "lerobot", hub.repo)


def episodes_read(repo, root=None, **options):
    """After checking every frame."""
    dataset = ff.LeRobotDataset(repo, root, array_type="numpy", return_uint8=True, **options)
    with dataset.to_dataloader(16) as loader:
        return len(checked(loader)[0]) // 4


@pytest.fixture(autouse=True)
def _quietly(in_process):
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        yield


@pytest.mark.parametrize("has_root", [False, True])
def test_a_copy_is_read_unless_a_sync_is_forced(hub, old, tmp_path, has_root):
    copy = copied(old, tmp_path / "copy" if has_root else lerobots(hub), is_download=has_root)
    root, files = copy if has_root else None, sorted(copy.rglob("*"))
    assert episodes_read(hub.repo, root) == ff.LeRobotDatasetMetadata(hub.repo, root).total_episodes == 2
    assert not hub.seen
    assert episodes_read(hub.repo, root, force_cache_sync=True) == 4
    assert ff.LeRobotDatasetMetadata(hub.repo, root, None, True).total_episodes == 4
    assert sorted(copy.rglob("*")) == files
    hub.faults.append(Fault("reset", float("inf")))
    with pytest.raises(OSError, match="as it is, leave force_cache_sync out"):
        episodes_read(hub.repo, root, force_cache_sync=True, **NO_RETRIES)


def test_a_cached_commit_gives_way_to_a_moved_tag(hub, old):
    cache = Path(os.environ["HF_HOME"], "lerobot/hub/datasets--owner--robot")
    copied(old, cache / "snapshots" / ("b" * 40))
    (cache / "refs").mkdir()
    (cache / "refs/v3.0").write_text("b" * 40)
    hub.refs["v3.0"] = hub.refs["main"]
    assert episodes_read(hub.repo) == episodes_read(hub.repo, force_cache_sync=True) == 4
    hub.faults.append(Fault("reset", float("inf")))
    with pytest.warns(UserWarning, match="may be out of date"):
        assert episodes_read(hub.repo, **NO_RETRIES) == 2
    with pytest.raises(OSError, match="hf://datasets/owner/robot"):
        episodes_read(hub.repo, force_cache_sync=True, **NO_RETRIES)


def test_a_path_has_nothing_to_sync_with(hub, old):
    assert (
        episodes_read(old, force_cache_sync=True) == episodes_read("label", old, force_cache_sync=True) == 2
    )
    assert not hub.seen


def test_an_old_download_gives_way_to_the_hub_if_that_answers(hub, old, monkeypatch):
    copied(old, lerobots(hub), is_download=True)
    assert episodes_read(hub.repo) == 4
    hub.faults.append(Fault("reset", float("inf")))
    for offline in "01":
        monkeypatch.setenv("HF_HUB_OFFLINE", offline)
        with pytest.warns(UserWarning, match="may be out of date. The copy is read as it is"):
            assert episodes_read(hub.repo, **NO_RETRIES) == 2


@pytest.mark.parametrize("holds", [None, "", "meta", ".cache/huggingface/download"])
def test_a_root_with_no_dataset_is_read_from_the_hub(hub, tmp_path, holds):
    root = tmp_path / "root"
    if holds is not None:
        (root / holds).mkdir(parents=True)
    with pytest.warns(UserWarning, match=r"root holds no dataset, so hf://datasets/owner/robot@a+ is read"):
        assert episodes_read(hub.repo, root) == 4
    assert root.exists() == (holds is not None) and not [path for path in root.rglob("*") if path.is_file()]


def test_a_subfolder_that_the_root_lacks_is_read_from_the_hub(serve, old, new, tmp_path):  # noqa: F811
    for name in ("one", "two"):
        copied(new, tmp_path / "repo" / name)
    hub, root = serve("hf", tmp_path / "repo").hub, copied(old, tmp_path / "root/one").parent
    assert episodes_read(hub.repo, root, subfolder="one") == 2
    with pytest.warns(UserWarning, match="root/two holds no dataset"):
        meta = ff.LeRobotDatasetMetadata(hub.repo, root, subfolder="two")
    assert (meta.total_episodes, meta.subfolder, meta.url_root) == (4, "two", "hf://datasets/owner/robot/two")


@pytest.mark.parametrize("lacking", ["data/chunk-000/file-001.parquet", "videos/cam/chunk-000/file-001.mp4"])
def test_a_partial_download_serves_the_episodes_that_it_has(hub, new, tmp_path, lacking):
    root = copied(new, tmp_path / "root", is_download=True)
    (root / lacking).unlink()
    assert episodes_read(hub.repo, root, episodes=[0, 1]) == 2 and not hub.seen
    with pytest.warns(UserWarning, match=f"{lacking} was not downloaded, so hf://"):
        assert episodes_read(hub.repo, root, episodes=iter([1, 2, 3]), cameras=iter(["cam"])) == 3
    # One's own recording is never exchanged for the Hub's.
    shutil.rmtree(root / ".cache")
    hub.seen.clear()
    with pytest.raises(FileNotFoundError, match=lacking):
        episodes_read(hub.repo, root)
    assert not hub.seen


@pytest.mark.parametrize("offline", "01")
def test_a_mistyped_root_is_named_first(hub, tmp_path, monkeypatch, offline):
    monkeypatch.setenv("HF_HUB_OFFLINE", offline)
    with pytest.raises(
        FileNotFoundError, match=r"^\S+/typo/meta/info\.json does not exist, and the Hub.*root="
    ):
        episodes_read("me/mine", tmp_path / "typo")
    hub.seen.clear()
    for arguments in [("label", tmp_path / "typo"), (tmp_path / "typo",), (str(tmp_path / "typo"),)]:
        with pytest.raises(FileNotFoundError, match=r"typo/meta/info\.json does not exist\. Pass the folder"):
            episodes_read(*arguments)
    assert not hub.seen


def test_a_mistyped_relative_path_is_not_only_called_a_hub_id(hub, tmp_path, monkeypatch):
    (tmp_path / "data").mkdir()
    monkeypatch.chdir(tmp_path)
    with pytest.raises(OSError, match=r"hf://datasets/data/typo.*data/typo/meta does not exist either"):
        episodes_read("data/typo")


def test_a_root_of_another_format_is_not_passed_over(hub, tmp_path):
    (tmp_path / "root").mkdir()
    (tmp_path / "root/run.hdf5").write_bytes(b"\x89HDF\r\n\x1a\n" + bytes(100))
    with pytest.raises(FileNotFoundError, match="HDF5"):
        episodes_read(hub.repo, tmp_path / "root")
    assert not hub.seen
