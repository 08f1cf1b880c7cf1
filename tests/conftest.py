"""Fixtures that start real servers. One that cannot start fails the test."""

import os
import shutil
import signal
import uuid

import pytest
from hypothesis import HealthCheck, settings

from stocktake.local import describe
from stocktake.settings import SERVERS
from tests.support.stack import Stack

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=[HealthCheck.too_slow]
)
settings.load_profile("seeded")
signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job would pass on ignoring it.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # Or each of hundreds of commands would compile the source.


@pytest.fixture(scope="session")
def stack(tmp_path_factory):
    """Migrated servers that all tests share, with no workers. Do them no harm: use `own_stack`."""
    if home := os.environ.get("STOCKTAKE_TEST_HOME"):
        reused = Stack(home).__enter__()
        yield reused
        reused.end_spawned()
        return
    urls = {name: url for name in SERVERS if (url := os.environ.get(f"STOCKTAKE_TEST_{name.upper()}"))}
    with Stack(tmp_path_factory.mktemp("stack"), urls) as started:
        yield started
    _delete_data(started)


@pytest.fixture(scope="session")
def workers(stack):
    """The shared stack, with a worker of each kind."""
    running = {process.name for process in describe(stack.home) if process.pid}
    for kind, name in (("inventory", "inventory-1"), ("registry", "registry")):
        if name not in running:
            stack.worker(kind)
    return stack


@pytest.fixture
def own_stack(tmp_path_factory):
    """Migrated local servers for this test alone. For a wider scope, write `with Stack(home)`."""
    with Stack(tmp_path_factory.mktemp("stack")) as started:
        yield started
    _delete_data(started)


@pytest.fixture
def tenant():
    return f"t-{uuid.uuid4().hex[:12]}"


def _delete_data(stack):
    # Pytest keeps its last temporary directories, and only the logs are worth their space.
    for server in SERVERS:
        shutil.rmtree(stack.home / server, ignore_errors=True)
