import pytest

from tests.coordinator.sessions.stores import SqliteFile, ValkeyServer


@pytest.fixture(scope="module", params=[SqliteFile, ValkeyServer], ids=["sqlite", "valkey"])
def store(request, tmp_path_factory):
    store = request.param(tmp_path_factory.mktemp("store"))
    yield store
    store.stop()


@pytest.fixture
def valkey(tmp_path):
    server = ValkeyServer(tmp_path)
    yield server
    server.stop()
