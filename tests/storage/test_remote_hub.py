"""The Hub's signed links and its quota, and what any service is asked again."""

# ruff: noqa: F811

import os
import shutil
import warnings
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

import framefeed as ff
from dataset.test_remote_datasets import assert_same, dataset, epoch, expected, local  # noqa: F401
from framefeed.storage import retry
from framefeed.storage.hub import LINKS
from framefeed.storage.locations import open_folder, open_source
from framefeed.storage.source import Access
from framefeed.storage.stored import cache_home
from support.object_server import Fault, SignedServer
from support.remote import COMMIT, SECRET, SERVICES, isolated, serve  # noqa: F401

VIDEO = "videos/cam/chunk-000/file-000.mp4"


def folder_of(served, **options):
    return open_folder(served.url(), Access(storage_options=served.options | options))


def read(served, folder=None):
    return (folder or folder_of(served)).open(VIDEO).read(30_000, 9) == (served.folder / VIDEO).read_bytes()[
        30_000:
    ][:9]


def resolves(served):
    """Of each file, since this was last called."""
    counts = Counter(request.path for request in served.hub.resolves)
    served.hub.seen.clear()
    return counts


def test_links_are_resolved_without_a_range(serve, local, expected):
    served = serve("hf", local)
    assert_same(epoch(dataset(served.hub.repo)), expected)
    url = f"{served.hub.url}/datasets/{served.hub.repo}/resolve/{COMMIT}/{VIDEO}"
    source = open_source(url, Access(storage_options={"headers": {"Authorization": f"Bearer {SECRET}"}}))
    assert [len(call()) for call in [source.start_read(n * 1000, 9) for n in range(20, 40)]] == [9] * 20
    assert not any("range" in request.headers for request in served.hub.resolves)
    assert Counter(resolves(served).values()).keys() == {1, 2}


def test_a_request_with_no_headers_has_none_of_an_earlier_ones(serve, local):
    served = serve("hf", local)
    assert read(served)
    served.hub.token = None
    served.hub.seen.clear()
    assert read(served, folder_of(served, token=False)) and served.hub.resolves
    assert not [each for each in served.hub.resolves if {"range", "authorization"} & each.headers.keys()]


def test_a_mirror_may_serve_files_itself(serve, local, expected):
    served = serve("hf", local)
    hub, usual = served.hub, served.hub.respond

    def respond(request):
        path = request.path.partition("/resolve")[2]
        return hub.file(request, hub.folder + path) if path else usual(request)

    hub.respond = respond
    assert_same(epoch(dataset(hub.repo)), expected)
    assert not served.server.seen


@pytest.mark.parametrize("kind", ["dataset", "bucket"])
def test_workers_and_epochs_share_links(serve, local, expected, torch, kind):
    served = serve("hf", local)
    shutil.copytree(local, served.folder.parent / "bucket")
    remote = dataset(served.hub.repo, repo_type=kind)
    for options in ({"num_workers": 2}, {"num_workers": 2}, {}):
        assert_same(epoch(remote, **options), expected)
    assert set(resolves(served).values()) == {1}
    served.server.signature = "renewed"
    assert_same(epoch(remote, num_workers=2), expected)
    assert set(resolves(served).values()) == {1}


def test_readers_that_start_together_resolve_once(serve, local):
    served = serve("hf", local)
    folders = [folder_of(served, timeout_s=999) for _ in range(8)]
    served.hub.latency_s = 0.05
    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(lambda folder: read(served, folder), folders))
    assert list(resolves(served).values()) == [1]


@pytest.mark.parametrize("cache", ["disk_cache", "cache_dir"])
def test_nothing_that_is_cached_is_resolved(serve, local, expected, tmp_path, cache):
    served = serve("hf", local)
    options = {"storage_options": {cache: "9MB"}} if cache == "disk_cache" else {cache: tmp_path / "frames"}
    epoch(dataset(served.hub.repo, **options))
    served.server.signature = "a day later"
    resolves(served)
    assert_same(epoch(dataset(served.hub.repo, **options)), expected)
    assert not [path for path in resolves(served) if cache == "disk_cache" or path.endswith(".mp4")]


def test_a_bucket_is_read_as_it_is_now(serve, local):
    served = serve("hf", local)
    (bucket := served.folder.parent / "bucket").mkdir()
    for content in (b"old", b"newer"):
        (bucket / "file").write_bytes(content)
        source = open_source(
            f"hf://buckets/{served.hub.repo}/file", Access(storage_options={"disk_cache": "9MB"})
        )
        assert source.read(0, source.size) == content and len(resolves(served)) == 1


def test_what_is_kept_of_a_file_is_dropped_if_the_hub_disagrees(serve, local):
    served = serve("hf", local)
    assert read(served)
    os.utime(served.folder / VIDEO, (1, 1))
    with pytest.raises(OSError, match="Open it again"):
        read(served)
    assert read(served)


def test_links_stay_with_their_user_and_token(serve, local, monkeypatch):
    served = serve("hf", local)
    umask = os.umask(0)
    try:
        assert read(served) and resolves(served)
    finally:
        os.umask(umask)
    notes = cache_home() / "hub/v1"
    (link,) = notes.glob("*.link")
    assert not any(path.stat().st_mode & 0o077 for path in (notes.parent, notes, *notes.iterdir()))
    with pytest.raises(PermissionError):
        open_source(f"{served.base}@{COMMIT}/{VIDEO}", Access(storage_options={"token": "another"}))
    good = link.read_bytes()
    served.server.signature = "never-stored"
    for path, mode in ((link, 0o644), (notes, 0o755)):
        before = path.stat().st_mode
        path.chmod(mode)
        assert read(served) and link.read_bytes() == good
        path.chmod(before)
    monkeypatch.setattr(os, "geteuid", lambda: link.stat().st_uid + 1)
    assert read(served) and link.read_bytes() == good


def test_a_useless_stored_link_costs_one_resolve(serve, local):
    served = serve("hf", local)
    with SignedServer(served.server.folder) as gone:
        served.hub.network = gone
        assert read(served) and resolves(served)
    served.hub.network = served.server
    (link,) = cache_home().rglob("*.link")
    for spoil in (
        lambda: None,
        lambda: link.write_bytes(link.read_bytes().replace(b"file-000", b"file-001")),
        lambda: link.write_bytes(b"\xff" * 99_999),
        lambda: os.utime(link, (1, 1)),
    ):
        spoil()
        assert read(served) and read(served) and list(resolves(served).values()) == [1]
    os.utime(link, (1, 1))
    LINKS.prune()
    assert [path.suffix for path in link.parent.iterdir()] == [".file"]
    shutil.rmtree(cache_home())
    cache_home().write_text("a file")
    assert read(served)


def test_a_spent_quota_is_waited_for_with_a_warning(serve, local, expected, monkeypatch, anywhere):
    served = serve("hf", local)
    remote = dataset(served.hub.repo, storage_options={"retries": 1, "timeout_s": 999})
    served.hub.quota, served.hub.window_s = len(served.hub.resolves) + 3, 0.9
    with pytest.warns(UserWarning, match=r"quota .* used up \(429\), so framefeed waits 1 s .* until \d\d:"):
        assert_same(epoch(remote), expected)
    assert served.hub.refused


def test_each_wait_for_a_quota_is_bounded_by_itself(serve, local, monkeypatch):
    served = serve("hf", local)
    monkeypatch.setattr(retry, "RESET_MARGIN_S", 0.05)
    monkeypatch.setattr(retry, "MAX_TOTAL_WAIT_S", 0.12)
    served.hub.faults.append(Fault(429, 4, "/resolve/", {"RateLimit": '"resolvers";r=0;t=0'}))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert read(served)
    assert [each.message.fault.kind for each in caught if each.category is UserWarning] == [
        "rate_limited"
    ] * 4


@pytest.mark.parametrize("service", SERVICES)
@pytest.mark.parametrize("part", [VIDEO, "data/chunk-000/file-000.parquet"])
def test_a_404_that_passes_is_asked_again(serve, local, service, part):
    served = serve(service, local)
    remote = dataset(served.url(), storage_options=served.options)
    served.server.faults.append(Fault(404, float("inf"), part))
    with pytest.raises(FileNotFoundError):
        remote[0]
    served.server.faults.clear()
    assert remote[0]["index"] == 0


def test_what_a_commit_lacks_is_asked_for_once(serve, local):
    served = serve("hf", local)
    for _ in range(3):
        with pytest.raises(FileNotFoundError):
            folder_of(served).open("absent")
    assert list(resolves(served).values()) == [1]


@pytest.mark.parametrize("service", ["s3", "gs", "az", "hf"])
def test_listings(serve, local, service):
    served = serve(service, local)
    (served.hub or served.server).page_size = 2
    for name in "abc":
        (served.folder / name).write_text(name)
    for subfolder in (None, "meta"):
        here = open_folder(served.folder, Access(), subfolder)
        there = open_folder(served.url(), Access(storage_options=served.options), subfolder)
        assert there.files_under("") == here.files_under("")
        assert (
            there.files_at_top() == here.files_at_top() == [n for n in here.files_under("") if "/" not in n]
        )


@pytest.mark.parametrize("cache", [0, "9MB"])
def test_a_file_that_will_be_read_whole_costs_one_request(serve, local, cache):
    served = serve("http", local)
    source = folder_of(served, disk_cache=cache).open(VIDEO, head_bytes=1 << 22)
    assert source.read(0, source.size) == (local / VIDEO).read_bytes() and len(served.server.seen) == 1


def test_a_file_url_with_one_slash(local):
    assert len(ff.Video(f"file:{local}/{VIDEO}")) == len(ff.Video(local / VIDEO))
