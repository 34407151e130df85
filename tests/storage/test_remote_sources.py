"""Files behind each kind of URL: their frames, the requests that they cost, and their faults."""

# ruff: noqa: F811

import gc
import logging
import multiprocessing
import os
import pickle
import random
import time
import traceback
import warnings
from pathlib import Path

import numpy as np
import pytest

import framefeed as ff
from framefeed.engine.fetch import fetch_ranges
from framefeed.storage import byte_cache, cloud, mapping, retry
from framefeed.storage.locations import open_folder, open_source
from framefeed.storage.source import Access
from framefeed.storage.stored import IndexFormat, cache_home
from support.media import painted_numbers, write_video
from support.object_server import Fault, ObjectServer
from support.remote import SECRET, SERVICES, isolated, serve  # noqa: F401

BLOB = random.Random(0).randbytes(1 << 20)
ODD_NAME = "a b%2e#?+é.bin"
NOWHERE = {"endpoint": "http://127.0.0.1:9"}
# One service for each way of making a request.
ROUTES = ("http", "s3", "az")


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("files")
    write_video(folder / "last.mp4", 3000, b_frames=2, size=(32, 48))
    write_video(folder / "first.mp4", 3000, size=(32, 48), container_options={"movflags": "faststart"})
    write_video(folder / "parts.mp4", 600, container_options={"movflags": "frag_keyframe+empty_moov"})
    write_video(folder / "cam.mkv", 600)
    for name, content in (("blob", BLOB), (ODD_NAME, BLOB), ("empty", b"")):
        (folder / name).write_bytes(content)
    (folder / "pack").write_bytes(BLOB[:777] + (folder / "last.mp4").read_bytes() + BLOB[:99])
    return folder


def opened(served, name="blob", **options):
    return open_source(served.url(name), Access(storage_options=served.options | options))


def numbers(video, indices):
    return painted_numbers(video.frames_at_indices(indices).data)


def until(condition):
    deadline = time.monotonic() + 150
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


@pytest.mark.parametrize("service", SERVICES)
def test_frames_groups_and_spans(serve, files, service):
    served, wanted = serve(service, files), [2999, 7, 1500, 7]
    options = {"storage_options": served.options}
    assert numbers(ff.Video(served.url("last.mp4"), **options), wanted) == wanted
    span = ff.ByteSpan(served.url("pack"), 777, (files / "last.mp4").stat().st_size)
    groups = ff.gop_groups([(served.url("first.mp4"), wanted), (span, [5])], **options)
    frames = ff.scatter(groups, ff.Decoder().decode_groups(groups))
    assert [painted_numbers(each.data) for each in frames] == [wanted, [5]]
    assert SECRET not in repr((span, groups))
    assert opened(served, "empty").size == 0
    name = "a b%252e%23%3F+é.bin" if service == "http" else ODD_NAME
    assert opened(served, name).read(99_000, 5) == BLOB[99_000:99_005]


@pytest.mark.parametrize("cache", [0, "9MB"])
@pytest.mark.parametrize(
    ("name", "most"), [("last.mp4", 3), ("first.mp4", 3), ("parts.mp4", 6), ("cam.mkv", 6)]
)
def test_an_index_costs_few_requests_and_is_kept(serve, files, name, most, cache):
    served = serve("http", files)
    first = ff.Video(served.url(name), storage_options={"disk_cache": cache})
    assert len(served.server.seen) == first.counters.read_requests <= most
    again = ff.Video(served.url(name).replace("Signature=", "Signature=new"))
    assert again.counters.read_requests == 1
    assert np.array_equal(again.timestamps_ns, ff.Video(files / name).timestamps_ns)
    assert numbers(again, [599, 3]) == [599, 3]


@pytest.mark.parametrize(
    ("query", "is_signing"),
    [
        *((f"{name}=#", False) for name in ("skill", "sku", "policy", "expires", "st", "sig", "x-amz-id")),
        ("skill=#&sv=1&sig=a", False),
        ("versionId=#&X-Amz-Signature=a", False),
        ("se=#&Key-Pair-Id=K&Signature=a", False),
        ("X-Amz-Date=#&X-Amz-Credential=#&X-Amz-Security-Token=#&X-Amz-Signature=#", True),
        ("X-Goog-Date=#&X-Goog-Expires=#&X-Goog-Signature=#", True),
        ("AWSAccessKeyId=#&Expires=#&Signature=#", True),
        ("Policy=#&Key-Pair-Id=#&Signature=#", True),
        ("sv=#&se=#&skoid=#&sig=#", True),
    ],
)
def test_only_a_signature_is_left_out_of_an_identity(serve, files, query, is_signing):
    served = serve("http", files)
    one, other = (open_source(f"{served.base}/blob?{query.replace('#', n)}", Access()) for n in "12")
    assert (one.identity == other.identity) == is_signing


def test_headers_and_user_names_are_part_of_an_identity(serve, files):
    served = serve("http", files)
    sources = [opened(served, headers={"X-Robot": name}) for name in "ab"]
    sources += [opened(served), open_source(served.url("blob").replace("user:", "other:"), Access())]
    assert len({source.identity for source in sources}) == 4
    assert not any(SECRET in source.identity for source in sources)


def test_a_kept_index_is_dropped_when_damaged_or_outdated(serve, files):
    served = serve("http", files)
    ff.Video(served.url("last.mp4"))
    (kept,) = cache_home().rglob("*.index")
    good = kept.read_bytes()
    for bad in (b"", good[:-4], good[:-4] + b"\1\1\1\1"):
        kept.write_bytes(bad)
        assert numbers(ff.Video(served.url("last.mp4")), [2999]) == [2999]
        assert kept.read_bytes() == good
    os.replace(served.folder / "parts.mp4", served.folder / "last.mp4")
    assert len(ff.Video(served.url("last.mp4"))) == 600
    os.utime(kept, (1, 1))
    IndexFormat(kept.parent.name).prune(len(good))
    assert [path != kept for path in kept.parent.iterdir()] == [True]


def test_nothing_is_kept_of_an_object_without_a_version(serve, files):
    served = serve("http", files)
    served.server.etags = False
    assert numbers(ff.Video(served.url("last.mp4"), storage_options={"disk_cache": "9MB"}), [9]) == [9]
    assert not cache_home().exists()


def test_an_unwritable_cache_folder_costs_only_speed(serve, files):
    cache_home().write_text("a file")
    video = ff.Video(serve("http", files).url("last.mp4"), storage_options={"disk_cache": "9MB"})
    assert numbers(video, [2000]) == [2000]


@pytest.mark.parametrize("service", ROUTES)
def test_passing_faults_are_retried(serve, files, service):
    served = serve(service, files)
    # On a busy machine, a sound answer may miss a short timeout too.
    patient, hasty = opened(served, timeout_s=999), opened(served, timeout_s=0.2, retries=99)
    state = random.getstate()
    for kind in (429, 500, 503, "reset", "stall", "short", "stall_body", "wrong_range"):
        source, times = (hasty, 1) if "stall" in str(kind) else (patient, 3)
        served.server.faults[:] = [fault := Fault(kind, times)]
        assert source.start_read(70_000, 30_000)() == BLOB[70_000:100_000], kind
        assert fault.times == 0
    served.server.faults[:] = [Fault(503), Fault("reset"), Fault("short")]
    assert opened(served).size == len(BLOB)
    assert random.getstate() == state


@pytest.mark.parametrize("service", SERVICES)
def test_lasting_faults_have_their_own_errors_without_secrets(serve, files, service, caplog):
    caplog.set_level(logging.DEBUG)
    served = serve(service, files)
    source = opened(served, retries=2)
    for kind, error, text in [
        (503, OSError, "answered 503, on the last of 3 tries"),
        (429, OSError, "limits the rate"),
        ("reset", OSError, "connection broke"),
        (403, PermissionError, "access is denied"),
        (404, FileNotFoundError, "no such object"),
        (400, OSError, "answered 400"),
        ("ignore_range", OSError, "ignores Range"),
    ]:
        served.server.faults[:] = [Fault(kind, float("inf"))]
        for read in (lambda: source.start_read(70_000, 9)(), lambda: opened(served, retries=2)):
            before = len(served.server.seen)
            with pytest.raises(error, match=f"blob: .*{text}") as caught:
                read()
            assert isinstance(caught.value, ff.FramefeedError)
            assert len(served.server.seen) - before <= 6
            told = "".join(traceback.format_exception(caught.value)) + caplog.text
            assert SECRET not in told and "Signature" not in told


@pytest.mark.parametrize("service", ["s3-public", "gs", "az"])
@pytest.mark.parametrize("name", ["credentials/a", "a/api/token", "redirect", "status code: 503 a"])
def test_words_in_a_key_do_not_change_its_error(serve, files, service, name):
    served = serve(service, files)
    for kind, text in ((404, "no such object"), (400, "answered 400"), ("reset", "connection broke")):
        served.server.faults[:] = [Fault(kind, float("inf"))]
        with pytest.raises(OSError, match=text):
            opened(served, name, retries=0)
    folder = open_folder(served.url(name), Access(storage_options=served.options | {"retries": 0}))
    with pytest.raises(OSError, match="connection broke"):
        folder.files_under("meta")
    for odd in ("\udcff",) if service == "s3-public" else ("//a", "\udcff"):
        with pytest.raises(OSError, match="its key has"):
            opened(served, name + odd)


@pytest.mark.parametrize("variable", ["AWS_METADATA_ENDPOINT", "AWS_EC2_METADATA_SERVICE_ENDPOINT"])
def test_a_failed_search_for_credentials_is_denied_access(serve, files, monkeypatch, isolated, variable):
    served = serve("s3", files)
    # Were the variable ignored, the request would end at this closed port.
    monkeypatch.setenv("http_proxy", isolated)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.delenv("AWS_EC2_METADATA_DISABLED")
    monkeypatch.setenv(variable, served.server.url)
    served.options = {"endpoint": served.server.url}
    with pytest.raises(PermissionError, match="AWS_ACCESS_KEY_ID"):
        opened(served)
    assert served.server.seen[0].path == "/latest/api/token" and not served.server.requests_for("blob")


@pytest.mark.parametrize("service", SERVICES)
@pytest.mark.parametrize("content", [BLOB[::-1], BLOB[:500]], ids=["same size", "shorter"])
def test_a_replaced_object_is_an_error(serve, files, service, content):
    served = serve(service, files)
    source = opened(served)
    (served.folder / "new").write_bytes(content)
    os.replace(served.folder / "new", served.folder / "blob")
    for read in (lambda: source.read(70_000, 9), source.start_read(70_000, 9)):
        with pytest.raises(OSError, match="replaced after it was opened"):
            read()


@pytest.mark.parametrize("headers", [{"Retry-After": "9999"}, {"RateLimit": '"resolvers";r=0;t=9999'}])
def test_a_wait_past_the_bound_is_refused_at_once(serve, files, headers):
    served = serve("http", files)
    served.server.faults.append(Fault(429, headers=headers))
    with pytest.raises(OSError, match="last of 1 tries"):
        opened(served)
    later = {"retry-after": "Fri, 01 Jan 2100 00:00:00 GMT"}
    assert retry._asked_wait_s(retry.Response(503, later)) > retry.MAX_TOTAL_WAIT_S


def test_headers_stay_with_their_host_and_redirects_end(serve, files):
    served = serve("http", files)
    with ObjectServer(served.folder) as other:
        served.server.faults.append(Fault(302, headers={"Location": f"{other.url}/blob"}))
        source = opened(served, headers={"X-Key": SECRET})
        assert source.read(70_000, 9) == BLOB[70_000:70_009]
        assert [request.headers["x-key"] for request in served.server.seen] == [SECRET]
        assert len(other.seen) == 2 and not {"x-key", "authorization"} & set().union(
            *(r.headers for r in other.seen)
        )
    for target, text in (("blob", "more than 10 times"), (f"file://{files}/blob", "less secure")):
        served.server.faults[:] = [Fault(302, 99, headers={"Location": target})]
        with pytest.raises(OSError, match=text):
            opened(served)


def test_s3_links_are_signed_again_and_follow_the_region(serve, files):
    served = serve("s3", files)
    served.server.faults.append(Fault(301, headers={"x-amz-bucket-region": "eu-west-3"}))
    source = opened(served)
    served.server.faults.append(Fault(403, 2))
    assert source.start_read(70_000, 9)() == BLOB[70_000:70_009]
    assert served.server.seen[-1].signer[1] == "eu-west-3"


def test_s3_credentials_come_from_variables_or_a_profile(serve, files, monkeypatch):
    served = serve("s3", files)
    served.options = {}
    monkeypatch.setenv("AWS_ENDPOINT_URL", served.server.url)
    with pytest.raises(PermissionError, match="no credentials"):
        opened(served)
    with monkeypatch.context() as patch:
        patch.setenv("AWS_ACCESS_KEY_ID", "variable")
        patch.setenv("AWS_SECRET_ACCESS_KEY", SECRET)
        assert SECRET.encode() not in pickle.dumps(opened(served))
    assert served.server.seen[-1].signer[0] == "variable"
    (Path.home() / ".aws").mkdir(parents=True)
    (Path.home() / ".aws/credentials").write_text(
        f"[lab]\naws_access_key_id=file\naws_secret_access_key={SECRET}"
    )
    monkeypatch.setenv("AWS_PROFILE", "lab")
    opened(served)
    assert served.server.seen[-1].signer[0] == "file"


@pytest.mark.parametrize(
    ("url", "options", "text"),
    [
        ("ftp://127.0.0.1/a", {}, "ftp:// cannot be read"),
        (f"http://u:{SECRET}@127.0.0.1:x/a", {}, "no valid host"),
        (Path(f"http://127.0.0.1:9/a?sig={SECRET}"), {}, "Path drops a slash"),
        (f"s3://key:{SECRET}@bucket/a", {}, "credentials in storage_options"),
        (f" http://u:{SECRET}@127.0.0.1:9/a?sig={SECRET}", {}, r"127.0.0.1:9/a' is neither"),
        (f"simplecache::http://127.0.0.1:9/a?{SECRET}", {}, "is neither"),
        (f"127.0.0.1:9/a?sig={SECRET}", {}, "is neither"),
        (f"s3://bucket/a?X-Amz-Signature={SECRET}", NOWHERE, "s3://bucket/a is followed by a query"),
        (f"hf://datasets/owner/name/a?token={SECRET}", {}, "followed by a query"),
        (f"file:///a?sig={SECRET}", {}, "followed by a query"),
        *((url, {}, "cannot hold") for url in ("a\0b", "file:///a%00b", "a\ud800", "hf://datasets/a/b/\0")),
        ("s3://bucket", {}, "is a bucket"),
        ("s3://bucket/a", {"anon": True, "endpoint": "http://127.0.0.1:9", "sekret": SECRET}, "'sekret'"),
        ("hf://owner/name/a", {}, "is not of the form"),
        ("http://127.0.0.1:9/a", {"retrys": 1}, "unknown key 'retrys'"),
        ("http://127.0.0.1:9/a", {"headers": {"A": f"{SECRET}\r\nB: c"}}, "one line"),
        ("http://127.0.0.1:9/a", {"disk_cache": "lots"}, "number of bytes"),
        ("http://127.0.0.1:9/a", {"timeout_s": 0}, "positive number"),
    ],
)
def test_bad_urls_and_options(url, options, text):
    with pytest.raises(ValueError, match=text) as caught:
        ff.Video(url, storage_options=options)
    assert SECRET not in str(caught.value) and caught.value.__context__ is None


def test_arguments_of_the_wrong_kind():
    with pytest.raises(TypeError, match="client_kwargs in storage_options must be a dict") as caught:
        ff.Video("s3://bucket/a", storage_options=NOWHERE | {"client_kwargs": SECRET})
    assert SECRET not in str(caught.value)
    for options in ({"revision": 3}, {"subfolder": 3}, {"subfolder": "a\0"}):
        with pytest.raises(ff.FramefeedError, match=r"not (3|int)|cannot hold"):
            open_folder("hf://datasets/owner/name", Access(), **options)


def test_a_path_that_exists_may_look_like_a_url(tmp_path):
    (tmp_path / "http:").mkdir()
    (tmp_path / "http:/a?b=c").write_bytes(b"abc")
    assert open_source(tmp_path / "http:/a?b=c", Access()).read(0, 3) == b"abc"


@pytest.mark.parametrize("size", [0, 1000, len(BLOB)])
def test_a_pickled_local_file_takes_a_copy_but_no_other_content(tmp_path, size):
    path, content = tmp_path / "file", BLOB[:size]

    def put(data):
        (tmp_path / "new").write_bytes(data)
        os.replace(tmp_path / "new", path)

    put(content)
    source = open_source(path, Access())
    pickled = pickle.dumps(source)
    put(content)
    assert pickle.loads(pickled).read(0, size) == content
    for other in (b"?" + content[1:], content[:-1] + b"?", content + b"?"):
        put(other)
        with pytest.raises(OSError, match="changed after it was opened"):
            pickle.loads(pickled).read(0, size)
    path.unlink()
    passed_on = pickle.dumps(pickle.loads(pickled))
    put(content)
    assert pickle.loads(passed_on).read(0, size) == content


def test_a_local_file_replaced_before_it_is_pickled_stays_an_error(tmp_path):
    for name in ("file", "new"):
        (tmp_path / name).write_text(name[:3])
    source = open_source(tmp_path / "file", Access())
    os.replace(tmp_path / "new", tmp_path / "file")
    with pytest.raises(OSError, match="changed after it was opened"):
        pickle.loads(pickle.dumps(source)).read(0, 3)


@pytest.mark.skipif(not mapping.HAS_MEMORY_FILES, reason="needs Linux")
def test_obstore_is_loaded_afresh_without_a_temporary_folder_on_condas_python(monkeypatch):
    first = cloud.obstore.get()
    monkeypatch.delattr(os, "memfd_create", raising=False)
    monkeypatch.setattr("tempfile.tempdir", "/nowhere")
    assert cloud._load() is not first


@pytest.mark.parametrize("service", ROUTES)
def test_announced_reads_overlap_within_their_budget(serve, files, service):
    served = serve(service, files)
    source, server = opened(served, fetch_ahead=50_000, timeout_s=999), served.server
    server.hold_until = 5
    starts = range(100_000, 300_000, 10_000)
    reads = [source.start_read(start, 10_000) for start in starts]
    until(lambda: server.hold_until == 0)
    assert reads[-1]() == BLOB[290_000:300_000]
    assert len(server.seen) == 1 + 5 + 1
    assert [read() for read in reads[:8]] == [BLOB[start:][:10_000] for start in starts[:8]]
    del reads
    gc.collect()
    whole_budget = source.start_read(500_000, 50_000)
    until(lambda: any(request.sent == 50_000 for request in server.seen))
    assert whole_budget() == BLOB[500_000:550_000]


def test_merging_adds_few_bytes(serve, files):
    source = opened(serve("http", files))
    counters, before = source._counters, source._counters.bytes_read
    starts = sorted(random.Random(1).sample(range(20_000, len(BLOB) - 1000, 1000), 400))
    calls = fetch_ranges(source, [[(start, 1000)] for start in starts])
    assert [call() for call in calls] == [[BLOB[start:][:1000]] for start in starts]
    assert counters.bytes_read - before <= 1.2 * 400_000 and counters.read_requests < 250


def cached_bytes():
    return sum(path.stat().st_blocks * 512 for path in cache_home().rglob("*.blocks"))


def read_about(source, seed):
    choose = random.Random(seed)
    for start in choose.sample(range(0, len(BLOB), 9000), len(BLOB) // 9000 + 1):
        length = min(choose.randrange(9000, 40_000), len(BLOB) - start)
        assert source.start_read(start, length)() == BLOB[start : start + length]


def test_the_disk_cache_serves_any_range_and_survives_damage(serve, files):
    served = serve("http", files)
    read_about(opened(served, disk_cache="auto"), 0)
    served.server.seen.clear()
    read_about(opened(served, disk_cache="2MB"), 1)
    assert len(served.server.seen) == 1
    (path,) = cache_home().rglob("*.blocks")
    content = path.read_bytes()
    assert SECRET.encode() not in content
    path.write_bytes(content[:300_000] + b"damage" + content[300_006:-50_000])
    source = opened(served, disk_cache="2MB")
    read_about(source, 2)
    served.server.seen.clear()
    read_about(source, 3)
    assert not served.server.seen


def test_the_disk_cache_is_bounded_and_gives_up_idle_files(serve, files, monkeypatch):
    monkeypatch.setattr(byte_cache, "_RECOUNT_S", 0)
    served = serve("http", files)
    read_about(opened(served, disk_cache=400_000), 0)
    (old,) = cache_home().rglob("*.blocks")
    assert 360_000 < cached_bytes() <= 400_000
    os.utime(old, (1, 1))
    os.replace(served.folder / ODD_NAME, served.folder / "blob")
    read_about(opened(served, disk_cache=400_000), 1)
    assert not old.exists() and 360_000 < cached_bytes() <= 400_000


def test_the_disk_cache_misses_no_read_while_it_first_counts_its_size(monkeypatch):
    space, answers = byte_cache._DiskUsage(cache_home() / "bytes", 1 << 20), []
    ledger = space.usage_file

    def as_another_thread_asks():
        monkeypatch.setattr(space, "usage_file", ledger)
        answers.append(space.has_room())
        return ledger()

    monkeypatch.setattr(space, "usage_file", as_another_thread_asks)
    assert space.has_room() and answers == [True]


def read_in_child(video, url, options):
    assert numbers(video, [2500, 40]) == [2500, 40]
    assert numbers(ff.Video(url, storage_options=options), [599]) == [599]


@pytest.mark.parametrize(("service", "method"), [*((each, "fork") for each in SERVICES), ("s3", "spawn")])
def test_children_read_after_their_parent(serve, files, service, method):
    served = serve(service, files)
    video = ff.Video(served.url("last.mp4"), storage_options=served.options)
    assert numbers(video, [1000]) == numbers(pickle.loads(pickle.dumps(video)), [1000]) == [1000]
    arguments = video, served.url("parts.mp4"), served.options
    child = multiprocessing.get_context(method).Process(target=read_in_child, args=arguments, daemon=True)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)
        child.start()
    child.join(150)
    assert child.exitcode == 0
    assert numbers(video, [2000]) == [2000]
