"""The conformance suite, on tables that the Lance converter and pypaimon wrote."""

import pytest

from conformance.entries import TABLE_ENTRIES
from conformance.suite import Conformance, folder  # noqa: F401
from support.remote import isolated, serve  # noqa: F401
from support.tables import FolderServer


@pytest.fixture(scope="module", params=TABLE_ENTRIES, ids=lambda entry: entry.name)
def entry(request):
    return request.param


@pytest.fixture(autouse=True)
def a_server_that_lists_folders(monkeypatch):
    monkeypatch.setattr("support.remote.ObjectServer", FolderServer)


@pytest.mark.usefixtures("in_process")
class TestTable(Conformance):
    pass
