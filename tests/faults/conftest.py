import shutil

import pytest

from stocktake.settings import SERVERS
from tests.faults.scene import Scene
from tests.support.stack import Stack


@pytest.fixture(scope="session")
def harmed_stack(tmp_path_factory):
    """One stack for all fault tests. Each heals what it breaks."""
    with Stack(tmp_path_factory.mktemp("faults")) as stack:
        yield stack
    for server in SERVERS:
        shutil.rmtree(stack.home / server, ignore_errors=True)


@pytest.fixture
def scene(harmed_stack, tenant):
    scene = Scene(harmed_stack, tenant)
    yield scene
    scene.close()
