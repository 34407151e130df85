"""LeRobot datasets in buckets, behind HTTP and on the Hub."""

# ruff: noqa: F811

import os
import shutil
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import framefeed as ff
from framefeed.storage.locations import open_folder
from framefeed.storage.remote import HEAD_BYTES
from framefeed.storage.source import Access
from support.datasets import edit_json, make_dataset
from support.object_server import Fault
from support.remote import COMMIT, SECRET, SERVICES, isolated, serve  # noqa: F401

WINDOWS = {"cam": [-1 / 30, 0], "action": [0, 1 / 30]}


@pytest.fixture(scope="module")
def local(tmp_path_factory):
    """Its videos outgrow a first request, and its episodes are listed in three files of two chunks."""
    root = tmp_path_factory.mktemp("v3")
    make_dataset(
        root, lengths=(40, 33, 37, 30), videos=("cam", "wrist"), size=(128, 192), options={"qp": "1"}
    )
    assert all(path.stat().st_size > 3 * HEAD_BYTES for path in root.rglob("*.mp4"))
    table = pq.read_table(root / "meta/episodes/chunk-000/file-000.parquet")
    (root / "meta/episodes/chunk-001").mkdir()
    for name, rows in (("000/file-000", [0, 1]), ("000/file-001", [2]), ("001/file-000", [3])):
        pq.write_table(table.take(rows), root / f"meta/episodes/chunk-{name}.parquet")
    return root


def dataset(location, **options):
    return ff.LeRobotDataset(location, array_type="numpy", delta_timestamps=WINDOWS, **options)


def epoch(data, shuffle=True, **options):
    return list(data.to_dataloader(16, shuffle, seed=1, **options))


def assert_same(batches, expected):
    assert len(batches) == len(expected)
    for batch, other in zip(batches, expected):
        assert batch.keys() == other.keys()
        assert all(np.array_equal(batch[key], other[key]) for key in batch)


@pytest.fixture(scope="module")
def expected(local):
    return epoch(dataset(local))


@pytest.mark.parametrize("service", SERVICES)
def test_an_epoch_with_faults_equals_the_local_one(serve, local, expected, service):
    served = serve(service, local)
    (served.hub or served.server).page_size = 2
    served.server.faults += [Fault(503, 2), Fault("short", 3, ".mp4"), Fault("reset", 2, "data/")]
    remote = dataset(served.url(), storage_options=served.options)
    assert_same(epoch(remote), expected)
    assert remote.meta.stats.keys() == {"observation.state", "action"}
    assert SECRET not in repr((remote, remote.meta, remote.root, remote.repo_id))
    kept = [path for path in Path(os.environ["FRAMEFEED_CACHE_HOME"]).rglob("*") if path.is_file()]
    assert sum(path.suffix == ".index" for path in kept) == 4 and (service == "hf" or len(kept) == 4)
    assert not any(SECRET.encode() in path.read_bytes() for path in kept)


def test_a_real_s3_server(local, expected):
    moto = pytest.importorskip("moto.server")
    boto3 = pytest.importorskip("boto3")
    server = moto.ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    try:
        url = "http://{}:{}".format(*server.get_host_and_port())
        keys = {"aws_access_key_id": "dummy", "aws_secret_access_key": SECRET}
        client = boto3.client("s3", endpoint_url=url, region_name="us-east-1", **keys)
        client.create_bucket(Bucket="robots")
        for path in filter(Path.is_file, local.rglob("*")):
            client.put_object(Bucket="robots", Key=f"a b/{path.relative_to(local)}", Body=path.read_bytes())
        remote = dataset("s3://robots", subfolder="a b", storage_options=keys | {"aws_endpoint_url": url})
        assert_same(epoch(remote), expected)
        client.put_object(Bucket="robots", Key="a b/videos/cam/chunk-000/file-000.mp4", Body=bytes(999_999))
        with pytest.raises(OSError, match=r"episode [01], camera 'cam'.* replaced"):
            epoch(remote)
    finally:
        server.stop()


def test_old_layouts_images_and_block_shuffling(serve, tmp_path):
    root = make_dataset(tmp_path / "v2", "v2.1", (60, 50), images=("still",))
    remote = dataset(serve("http", root).url())
    for shuffle in (True, "blocks"):
        assert_same(epoch(remote, shuffle), epoch(dataset(root), shuffle))


def test_a_bucket_that_forbids_listing(serve, local):
    served = serve("s3", local)
    served.server._listing = lambda request: (403, {}, b"")
    served.server.faults += [Fault(403, 9, name) for name in ("000/file-002", "001/file-001", "chunk-002")]
    assert len(dataset(served.url(), storage_options=served.options)) == 140


def test_only_the_needed_files_and_columns_are_read(serve, local):
    served = serve("http", local)
    path = served.folder / "data/chunk-000/file-001.parquet"
    table, noise = pq.read_table(path), np.random.default_rng(0)
    table = table.add_column(1, "unused", pa.array([noise.bytes(20_000) for _ in range(len(table))]))
    pq.write_table(table, path)
    remote = dataset(served.url(), episodes=[2], cameras=["cam"])
    assert not served.server.requests_for("/data/") + served.server.requests_for("/videos/")
    epoch(remote)
    paths = {request.path.split("/", 3)[3] for request in served.server.seen if "/meta/" not in request.path}
    assert paths == {"data/chunk-000/file-001.parquet", "videos/cam/chunk-000/file-001.mp4"}
    requests = served.server.requests_for("/data/")
    assert len(requests) <= 4 and sum(request.sent for request in requests) < path.stat().st_size / 8


def test_batches_are_fetched_ahead_and_a_stall_can_be_left(serve, local, anywhere):
    served = serve("http", local)
    remote = dataset(served.url(), decode_parallelism=1, storage_options={"timeout_s": 999})
    epoch(remote)
    served.server.hold_until = 20
    list(remote.to_dataloader(1, sampler=range(139, 0, -3)))
    assert served.server.hold_until == 0
    served.server.faults.append(Fault("stall", float("inf"), "file-001"))
    # Too few to take every connection, should they be planned before the first.
    batches = iter(loader := remote.to_dataloader(1, sampler=[60] + [130] * 15))
    assert next(batches)["index"] == [60]
    loader.close()
    assert list(batches) == [] and remote.counters._decoding == 0


def test_the_disk_cache_makes_later_epochs_local(serve, local, expected):
    served = serve("s3", local)
    remote = dataset(served.url(), storage_options=served.options | {"disk_cache": "9MB"})
    epoch(remote, False)
    served.server.seen.clear()
    assert_same(epoch(remote), expected)
    assert not served.server.seen


@pytest.mark.parametrize(("service", "method"), [("s3", "fork"), ("gs", "fork"), ("hf", "spawn")])
def test_worker_processes(serve, local, expected, torch, service, method):
    served = serve(service, local)
    remote = dataset(served.url(), storage_options=served.options | {"disk_cache": "9MB"})
    remote[0]
    workers = 2 if method == "fork" else 1
    assert_same(epoch(remote, num_workers=workers, multiprocessing_context=method), expected)


@pytest.mark.parametrize(
    "template", ["../{file_index}.mp4", "/{file_index}", "%2e%2e/{file_index}", "a?/{file_index}"]
)
def test_metadata_cannot_leave_the_root(serve, local, template):
    served = serve("http", local)
    edit_json(served.folder / "meta/info.json", lambda info: info.update(video_path=template))
    shutil.copy(local / "videos/cam/chunk-000/file-000.mp4", served.folder.parent / "0.mp4")
    with pytest.raises(ff.FramefeedError, match=r"leaves the dataset's folder|no such object"):
        dataset(served.url())[0]
    paths = [request.path for request in served.server.seen]
    assert all(path.startswith("/bucket/in here/") and ".." not in path for path in paths)


def second_commit(served):
    other = shutil.copytree(served.folder, served.folder.with_name("b" * 40))
    edit_json(other / "meta/info.json", lambda info: info.update(robot_type="newer"))
    return other.name


def test_the_hub_is_read_at_one_commit(serve, local, expected):
    served = serve("hf", local)
    hub, newer = served.hub, second_commit(served)
    remote = dataset(hub.repo)
    hub.refs |= {"main": newer, "refs/pr/1": newer}
    assert_same(epoch(remote), expected)
    assert remote.root == f"hf://datasets/{hub.repo}@{COMMIT}" and not hub.requests_for(newer)
    assert len(hub.requests_for(".mp4")) == 4
    assert not any("authorization" in request.headers for request in served.server.seen)
    served.server.signature = "renewed"
    assert_same(epoch(remote), expected)

    hub.refs["v3.0"] = COMMIT
    assert dataset(hub.repo).meta.robot_type == "painted"
    for location, revision in ((hub.repo, "main"), (hub.repo, newer), (f"{served.base}@refs/pr/1", None)):
        assert dataset(location, revision=revision).meta.robot_type == "newer"
    with pytest.raises(FileNotFoundError, match="no revision 'gone'"):
        dataset(hub.repo, revision="gone")


def test_hub_tokens_and_buckets(serve, local, expected, monkeypatch):
    served = serve("hf", local)
    with pytest.raises(PermissionError, match="hf auth login"):
        dataset(served.hub.repo, token=False)
    monkeypatch.setenv("HF_TOKEN", "wrong")
    with pytest.raises(PermissionError):
        dataset(served.hub.repo)
    shutil.copytree(local, served.folder.parent / "bucket/part")
    assert_same(epoch(dataset(served.hub.repo, token=SECRET, repo_type="bucket", subfolder="part")), expected)


def download(local, ref, cache="hub"):
    """Put the dataset into a cache as the Hub's library does, and return its snapshot."""
    folder = Path(os.environ["HF_HOME"], cache, "datasets--owner--robot")
    for part in ("refs", "blobs"):
        (folder / part).mkdir(parents=True)
    (folder / "refs" / ref).write_text(COMMIT)
    for number, path in enumerate(filter(Path.is_file, local.rglob("*"))):
        link = folder / "snapshots" / COMMIT / path.relative_to(local)
        link.parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(os.path.relpath(shutil.copy(path, folder / f"blobs/{number}"), link.parent))
    return folder / "snapshots" / COMMIT


@pytest.mark.parametrize("cache", ["hub", "lerobot/hub"])
def test_the_hub_cache_is_used_and_completed(serve, local, expected, monkeypatch, cache):
    served = serve("hf", local)
    served.hub.refs["v3.0"] = COMMIT
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    with pytest.raises(FileNotFoundError, match="HF_HUB_OFFLINE"):
        dataset(served.hub.repo)
    snapshot = download(local, "v3.0", cache)
    assert_same(epoch(dataset(served.hub.repo)), expected)
    assert not served.hub.seen

    lacking = ["videos/cam/chunk-000/file-001.mp4", "meta/episodes/chunk-001/file-000.parquet"]
    (snapshot / lacking[0]).unlink()
    with pytest.raises(FileNotFoundError, match=r"file-001.mp4.*HF_HUB_OFFLINE"):
        epoch(dataset(served.hub.repo))
    (snapshot / lacking[1]).unlink()
    with pytest.warns(UserWarning, match=r"hold 110.*HF_HUB_OFFLINE"):
        dataset(served.hub.repo)

    monkeypatch.delenv("HF_HUB_OFFLINE")
    assert_same(epoch(dataset(served.hub.repo)), expected)
    assert {each.path.partition(f"{COMMIT}/")[2] for each in served.hub.resolves} == {*lacking}


@pytest.mark.parametrize("offline", ["HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"])
@pytest.mark.parametrize("cache", ["HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE", "HF_HOME"])
def test_the_hubs_settings_are_its_librarys(serve, local, monkeypatch, offline, cache):
    served = serve("hf", local)
    monkeypatch.setenv("PLACE", str(download(local, "v3.0", "other/hub").parents[3]))
    monkeypatch.setenv(cache, "$PLACE" if cache == "HF_HOME" else "$PLACE/hub")
    monkeypatch.setenv(offline, "1")
    assert len(dataset(served.hub.repo)) == 140 and not served.hub.seen


def test_a_download_stands_in_only_while_the_hub_cannot_be_asked(serve, local):
    served = serve("hf", local)
    download(local, "v3.0")
    served.hub.refs["v3.0"] = second_commit(served)
    assert dataset(served.hub.repo).meta.robot_type == "newer"
    for kind in ("reset", 503, 401):
        served.hub.faults[:] = [Fault(kind, float("inf"))]
        with pytest.warns(UserWarning, match=f"download at commit {COMMIT} is read"):
            assert dataset(served.hub.repo).meta.robot_type == "painted"
    served.hub.faults[:] = [Fault("reset", float("inf"))]
    with pytest.raises(OSError, match="set HF_HUB_OFFLINE=1"):
        open_folder(served.base, Access(), default_revisions=["v3.0"], must_be_current=True)


def test_a_named_revision_is_looked_up_unless_offline(serve, local, monkeypatch):
    served = serve("hf", local)
    download(local, "main")
    assert dataset(served.hub.repo, revision="main")[0] and not served.hub.requests_for("/resolve/")
    served.hub.refs["main"] = second_commit(served)
    for offline, robot_type in (("0", "newer"), ("1", "painted")):
        monkeypatch.setenv("HF_HUB_OFFLINE", offline)
        for location, revision in ((served.hub.repo, "main"), (f"{served.base}@main", None)):
            assert dataset(location, revision=revision).meta.robot_type == robot_type


@pytest.mark.parametrize("service", ["http", "s3"])
def test_only_the_hub_has_revisions(serve, local, service):
    served = serve(service, local)
    with pytest.raises(ValueError, match=r"in here/? has no revisions") as caught:
        dataset(served.url(), revision="v3.0", storage_options=served.options)
    assert SECRET not in str(caught.value) and not served.server.seen


def test_the_local_copy_comes_first_unless_a_revision_is_named(serve, local):
    served = serve("hf", local)
    copy = shutil.copytree(local, Path(os.environ["HF_HOME"], "lerobot", served.hub.repo))
    assert dataset(served.hub.repo).root == copy and not served.hub.seen
    assert dataset(served.hub.repo, revision=second_commit(served)).meta.robot_type == "newer"
