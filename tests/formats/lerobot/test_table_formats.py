"""What is said of Lance and Paimon tables without their libraries. tests/peers reads real ones."""

import pickle
import shutil
import sys

import pytest

import framefeed as ff
from framefeed.formats.lance.table import _connection
from framefeed.formats.paimon.warehouse import s3_options
from framefeed.storage.options import remote_options
from support.datasets import edit_json
from support.loading import read, run_script
from support.remote import SECRET, isolated, serve  # noqa: F401


@pytest.fixture(autouse=True)
def without_the_extras(monkeypatch):
    for name in ("lancedb", "pypaimon", "pypaimon.multimodal"):
        monkeypatch.setitem(sys.modules, name, None)


def touch(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("{}")


def said_to_be(storage_format, painted, root):
    shutil.copytree(painted / "meta", root / "meta")
    edit_json(root / "meta/info.json", lambda info: info.update(storage_format=storage_format))
    return root


def test_lance_without_lancedb_gives_the_pip_line_but_its_metadata_opens(painted, tmp_path):
    root = said_to_be("lance", painted, tmp_path / "set")
    with pytest.raises(
        RuntimeError, match=r"set is a LeRobot dataset in the Lance layout.*'framefeed\[lance\]'"
    ):
        read(root)
    meta = pickle.loads(pickle.dumps(ff.LeRobotDatasetMetadata(root)))
    assert (meta.storage_format, meta.total_frames) == ("lance", 50)


def test_paimon_without_pypaimon_gives_the_pip_line(tmp_path):
    touch(tmp_path / "default.db/set/schema/schema-0")
    with pytest.raises(RuntimeError, match=r"set is a Paimon table.*`pip install 'framefeed\[paimon\]'`"):
        ff.PaimonDataset(tmp_path / "default.db/set")


def test_an_ordinary_dataset_imports_neither_library(painted):
    script = "read(root)[0]; ff.PaimonDataset; print({'lancedb', 'pypaimon', 'pycurl'} & set(sys.modules))"
    assert run_script(script, painted) == "set()\n"


def test_another_storage_format_is_named(painted, tmp_path):
    with pytest.raises(
        ValueError, match="storage_format is 'vortex', and only 'lerobot' and 'lance' are read"
    ):
        read(said_to_be("vortex", painted, tmp_path / "set"))


@pytest.mark.parametrize("service", ["local", "s3"])
def test_a_folder_of_the_wrong_kind_is_described(service, painted, tmp_path, serve):  # noqa: F811
    top = tmp_path / "top"
    for name in ("warehouse/default.db/set", "warehouse/default.db/set__info", "alone"):
        touch(top / name / "schema/schema-0")
    touch(top / "frames.lance/_versions/1.manifest")
    shutil.copytree(painted / "meta", top / "ordinary/meta")
    served = serve("s3", top)
    base, options = (top, None) if service == "local" else (served.base, served.options)
    for kind, name, message in [
        (ff.LeRobotDataset, "warehouse/default.db/set", r"it is a Paimon table\..* to ff\.PaimonDataset"),
        (ff.LeRobotDataset, "frames.lance", r"it is a Lance table\..* the folder that holds frames\.lance"),
        (ff.PaimonDataset, "warehouse", r"it holds default\.db/set, which is a Paimon table"),
        (ff.PaimonDataset, "frames.lance", "it is a Lance table"),
        (ff.PaimonDataset, "ordinary", r"it is a LeRobot dataset\. Use ff\.LeRobotDataset"),
        (ff.PaimonDataset, "alone", "alone is a Paimon table, but not in a warehouse"),
        (ff.PaimonDataset, "nothing", "nothing is not a Paimon table"),
    ]:
        with pytest.raises(ff.FramefeedError, match=message):
            kind(f"{base}/{name}", storage_options=options, array_type="numpy")


def test_what_is_no_table_is_refused():
    with pytest.raises(TypeError, match=r"get_table\(NAME\) gives.* not dict"):
        ff.PaimonDataset({})


@pytest.mark.parametrize(
    "catalog, expected",
    [
        ({"s3.access-key": "a", "s3.secret-key": "b"}, {"access_key_id": "a", "secret_access_key": "b"}),
        ({"fs.s3.endpoint": "http://127.0.0.1:9"}, {"endpoint": "http://127.0.0.1:9"}),
        ({"fs.s3.endpoint": "s3.test", "s3.path.style.access": True}, {"endpoint": "https://s3.test"}),
        (
            {"fs.s3.endpoint": "s3.test"},
            {"endpoint": "https://b.s3.test", "virtual_hosted_style_request": True},
        ),
    ],
)
def test_a_catalogs_s3_settings_mean_what_they_do_to_pypaimon(catalog, expected):
    assert s3_options(catalog, "b") == expected


def test_lancedb_gets_the_settings_that_the_metadata_was_read_with(monkeypatch):
    given = {
        "endpoint_url": "http://127.0.0.1:9",
        "key": "a",
        "secret": SECRET,
        "retries": 2,
        "timeout_s": 1.5,
    }
    uri, settings = _connection("s3a://bucket/set", remote_options(given))
    expected = {"endpoint": "http://127.0.0.1:9", "access_key_id": "a", "secret_access_key": SECRET}
    expected |= {"region": "us-east-1", "client_max_retries": "2", "timeout": "1500ms"}
    assert uri == "s3://bucket/set" and expected.items() <= settings.items()

    on_the_hub = f"hf://datasets/owner/name@{'a' * 40}/part"
    with pytest.raises(ValueError, match="cannot be read from a mirror of the Hub"):
        _connection(on_the_hub, remote_options(None))
    monkeypatch.delenv("HF_ENDPOINT")
    for token, sent in ((None, {"token": SECRET}), ("other", {"token": "other"}), (False, {})):
        uri, settings = _connection(on_the_hub, remote_options({"token": token}))
        assert (uri, settings) == ("hf://datasets/owner/name/part", {"revision": "a" * 40} | sent)
