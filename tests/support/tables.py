"""LeRobot v3.0 datasets as Lance and Paimon tables, written by their own tools. These need the peers."""

import contextlib
import io
import shutil
import tempfile
from pathlib import Path
from xml.sax.saxutils import escape

import pyarrow.parquet as pq

from support.object_server import ObjectServer


def to_lance(root, out):
    from lerobot_lancedb.convert import convert

    with contextlib.redirect_stdout(io.StringIO()):
        convert(Path(out), root=Path(root))
    return Path(out)


def connect(warehouse, **options):
    from pypaimon import multimodal

    return multimodal.connect(options={"warehouse": str(warehouse), **options})


def to_paimon(root, warehouse, name="set", **options):
    """The table's folder. `options` go to `load_from_lerobot`."""
    with tempfile.TemporaryDirectory() as scratch:
        tasks = pq.read_table(Path(root, "meta/tasks.parquet"))
        if not tasks.schema.pandas_metadata:  # pypaimon takes the texts only from a pandas index.
            root = shutil.copytree(root, Path(scratch, "set"))
            tasks.to_pandas().set_index("task").to_parquet(root / "meta/tasks.parquet")
        # With a plain path, pypaimon needs an older lerobot.
        connect(warehouse).load_from_lerobot(name, f"file://{root}", **options)
    return Path(warehouse, "default.db", name)


class FolderServer(ObjectServer):
    """Lists one level at a time, with the count by which PyArrow tells that a folder exists."""

    def respond(self, request):
        if request.method == "HEAD" and request.path.strip("/") == "bucket":
            return 200, {}, b""
        if "list-type" not in request.query:
            return super().respond(request)
        prefix, is_level = request.query.get("prefix", ""), "delimiter" in request.query
        entries = set()
        for name, size in self.page(self.folder + request.path, prefix, 0)[0]:
            below, slash, _ = name.removeprefix(prefix).partition("/")
            entries.add(
                f"<CommonPrefixes><Prefix>{escape(prefix + below)}/</Prefix></CommonPrefixes>"
                if slash and is_level
                else f"<Contents><Key>{escape(name)}</Key><Size>{size}</Size>"
                "<LastModified>2023-11-14T22:13:20.000Z</LastModified></Contents>"
            )
        head = f"<KeyCount>{len(entries)}</KeyCount><IsTruncated>false</IsTruncated>"
        return 200, {}, f"<ListBucketResult>{head}{''.join(sorted(entries))}</ListBucketResult>".encode()


def files_of(folder):
    """Each file and folder below it, with its size and time."""
    return {path: (path.stat().st_size, path.stat().st_mtime_ns) for path in Path(folder).rglob("*")}


def ways_to_log_in(served, tmp_path, monkeypatch):
    """Each time with a new key, and `storage_options` that lead to it, however the environment is set."""
    endpoint, secret = served.server.url, served.options["secret_access_key"]
    monkeypatch.setenv("AWS_ENDPOINT_URL_S3", "http://127.0.0.1:9")
    keys = {"access_key_id": "PROVIDED", "secret_access_key": secret, "token": None, "expires_at": None}
    yield "PROVIDED", {"endpoint": endpoint, "credential_provider": lambda: keys}
    monkeypatch.delenv("AWS_ENDPOINT_URL_S3")
    profile = f"aws_access_key_id=PROFILED\naws_secret_access_key={secret}\nendpoint_url={endpoint}\n"
    (tmp_path / "config").write_text(f"[profile robots]\n{profile}")
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    yield "PROFILED", {"profile": "robots"}
    for name, value in {
        "ENDPOINT_URL": endpoint,
        "ACCESS_KEY_ID": "SET",
        "SECRET_ACCESS_KEY": secret,
    }.items():
        monkeypatch.setenv(f"AWS_{name}", value)
    yield "SET", None


def keys_used(server):
    """The access keys of the requests since the last call."""
    seen, server.seen = server.seen, []
    signed = (each.query.get("X-Amz-Credential") or each.headers.get("authorization", "") for each in seen)
    return {each.partition("/")[0].rpartition("=")[2] for each in signed}


# For `run_script`, after a definition of `opened()`. The parent has read before each of the others does.
EVERY_PROCESS = """
import multiprocessing, pickle
warnings.filterwarnings("ignore", ".*lancedb.*fork")
dataset = opened()
everything = list(range(len(dataset)))
def all_of(dataset, **options):
    assert sum(checked(dataset.to_dataloader(7, **options)), []) == everything
def in_process(dataset):
    os.environ["FRAMEFEED_HELPERS"] = "0"
    all_of(dataset)
assert painted_numbers(dataset[1]["cam"]) == 1
loader = dataset.to_dataloader(7)
assert sum(checked(loader), []) == everything and helpers()
assert dataset.counters.packets_decoded >= len(dataset) and dataset.counters.bytes_read
children = [multiprocessing.get_context("fork").Process(target=in_process, args=(dataset,)) for _ in "ab"]
for child in children:
    child.start()
in_process(dataset)
for child in children:
    child.join()
assert [child.exitcode for child in children] == [0, 0]
all_of(pickle.loads(pickle.dumps(dataset)))
"""
