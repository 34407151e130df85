import pytest

from support.probed_sources import write_sources
from support.released import changes, first_release, latest_release  # noqa: F401


@pytest.fixture(scope="session")
def sources(tmp_path_factory):
    """The folder that the probes read. Do not change it."""
    return write_sources(tmp_path_factory.mktemp("sources"))
