"""Shared fixtures. With FRAMEFEED_REQUIRE_DATA=1, missing sample data fails a test instead of skipping it."""

import os
from pathlib import Path

import pytest
from hypothesis import settings

from support.datasets import make_dataset

os.environ |= {
    "AWS_EC2_METADATA_DISABLED": "true",
    "NO_GCE_CHECK": "true",
    "HF_ENDPOINT": "http://127.0.0.1:9",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "RAY_USAGE_STATS_ENABLED": "0",
}
pytest.register_assert_rewrite("conformance.suite")
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def data():
    """The public datasets, videos and recordings, which are not part of the repository."""
    path = Path(os.environ.get("FRAMEFEED_DATA") or Path(__file__).parents[2] / "shared/data")
    if not path.is_dir():
        (pytest.fail if os.environ.get("FRAMEFEED_REQUIRE_DATA") else pytest.skip)(
            f"no sample data in {path}"
        )
    return path


@pytest.fixture(scope="session")
def torch():
    return pytest.importorskip("torch")


@pytest.fixture(scope="session")
def painted(tmp_path_factory):
    """A v3.0 dataset with episodes of 20, 13 and 17 frames, in videos "cam" and "wrist". Do not change it."""
    return make_dataset(tmp_path_factory.mktemp("painted"), videos=("cam", "wrist"))


@pytest.fixture(scope="session", autouse=True)
def _private_cache_home(tmp_path_factory):
    os.environ["FRAMEFEED_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache_home"))


@pytest.fixture(scope="session")
def large(tmp_path_factory):
    """40 frames of "cam", each big enough to travel in a memory file. Do not change it."""
    return make_dataset(tmp_path_factory.mktemp("large"), lengths=(20, 20), size=(192, 256))


@pytest.fixture
def in_process(monkeypatch):
    """Loaders decode in this process, where a test's patches reach them."""
    monkeypatch.setenv("FRAMEFEED_HELPERS", "0")


@pytest.fixture(params=["helpers", "in_process"])
def anywhere(request):
    if request.param == "in_process":
        request.getfixturevalue("in_process")
