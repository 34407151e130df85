import pytest

from conformance.entries import ENTRIES, TABLE_ENTRIES
from conformance.suite import Conformance, folder  # noqa: F401
from framefeed.formats.registry import FORMATS
from support.remote import isolated, serve  # noqa: F401


@pytest.fixture(scope="module", params=ENTRIES, ids=lambda entry: entry.name)
def entry(request):
    return request.param


@pytest.mark.usefixtures("in_process")
class TestFormat(Conformance):
    pass


def test_each_format_in_the_registry_has_an_entry():
    assert {entry.format for entry in ENTRIES + TABLE_ENTRIES} - {None} == set(FORMATS)
