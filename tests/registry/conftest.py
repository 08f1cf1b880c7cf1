import asyncio
import uuid
from urllib.parse import urlsplit

import pytest

from stocktake.stores import postgres
from tests.registry.making import run_sql


@pytest.fixture
def new_database(stack):
    """Makes the registry of another site, and returns its URL."""
    names = []

    def make(migrated=True):
        names.append(name := f"site_{uuid.uuid4().hex}")
        run_sql(stack.postgres, f"CREATE DATABASE {name}")
        url = urlsplit(stack.postgres)._replace(path=f"/{name}").geturl()
        if migrated:
            asyncio.run(postgres.migrate(url))
        return url

    yield make
    for name in names:
        run_sql(stack.postgres, f"DROP DATABASE {name} WITH (FORCE)")


@pytest.fixture
def database(new_database):
    return new_database()


@pytest.fixture
def save(tmp_path):
    def write(name, data):
        (path := tmp_path / name).write_bytes(data)
        return path

    return write
