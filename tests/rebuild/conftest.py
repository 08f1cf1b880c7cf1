import pytest

from stocktake.stores.clickhouse import schema
from stocktake.streams.topics import INVENTORY, INVENTORY_QUARANTINE
from tests.rebuild.support import make_anew
from tests.support.records import query
from tests.support.stack import Stack


@pytest.fixture(scope="module")
def servers(tmp_path_factory):
    with Stack(tmp_path_factory.mktemp("stack")) as started:
        yield started


@pytest.fixture
def site(servers):
    """Servers with an empty inventory topic and empty tables, which a test may damage."""
    make_anew(servers, INVENTORY, INVENTORY_QUARANTINE)
    query(servers, "DROP DATABASE IF EXISTS stocktake")
    schema.migrate(servers.clickhouse)
    yield servers
    servers.end_spawned()
