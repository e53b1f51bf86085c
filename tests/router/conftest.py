import pytest

from serving.router import Router
from tests.router.support import FAST_ROUTER_CONFIG


@pytest.fixture
async def make_router():
    """A factory for routers whose model `m` has the given backends."""
    routers = []

    def build_router(*backends, **settings):
        routers.append(Router({"m": backends}, FAST_ROUTER_CONFIG.model_copy(update=settings)))
        return routers[-1]

    yield build_router
    for router in routers:
        await router.aclose()
