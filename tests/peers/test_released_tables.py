"""On Lance and Paimon tables too, this code gives what the latest release gives."""

import pytest

from support import probes, stored_probes
from support.probed_sources import make_main_dataset
from support.released import changes, latest_release  # noqa: F401
from support.tables import to_lance, to_paimon

pytestmark = pytest.mark.filterwarnings("ignore:create_scalar_index", "ignore:optimize")


@pytest.fixture(scope="module")
def tables(tmp_path_factory):
    root = tmp_path_factory.mktemp("tables")
    dataset = make_main_dataset(root / "v3.0")
    to_lance(dataset, root / "lance")
    to_paimon(dataset, root / "warehouse")
    return root


@pytest.mark.parametrize("source", probes.TABLES)
@pytest.mark.parametrize("probe", [*probes.SOURCE_PROBES, probes.tensors])
def test_a_table_is_unchanged(changes, tables, probe, source):  # noqa: F811
    assert changes(probe, tables, source) == []


@pytest.mark.parametrize("path", ["lance", "warehouse/default.db/set", "warehouse/default.db/absent"])
def test_the_json_of_info_and_check_is_unchanged(changes, tables, path):  # noqa: F811
    assert changes(probes.commands, tables, path) == []


@pytest.mark.parametrize("source", probes.TABLES)
def test_a_frame_cache_that_the_release_filled_hits(latest_release, tables, tmp_path, source):  # noqa: F811
    arguments = tables, source, "resized", {"cache_dir": tmp_path, "cache": "16MiB"}
    cold, warm = latest_release(stored_probes.read_source, *arguments), stored_probes.read_source(*arguments)
    assert cold["packets_decoded"] and (warm["packets_decoded"], warm["content"]) == (0, cold["content"])
