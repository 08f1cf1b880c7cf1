import pytest

from tests.gateway.harness import Site


@pytest.fixture
async def site(stack, tmp_path, tenant):
    async with Site(stack.broker, tmp_path, tenant).running() as running:
        yield running


@pytest.fixture
async def agent(site):
    return await site.enroll()
