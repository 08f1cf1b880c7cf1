"""Liveness, readiness and metrics, the same for every long-running command."""

from collections.abc import Callable

from aiohttp import web
from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, generate_latest


def operations_routes(
    why_not_ready: Callable[[], str | None], metrics: CollectorRegistry
) -> list[web.RouteDef]:
    async def liveness(request: web.Request) -> web.Response:
        return web.json_response({"status": "alive"})

    async def readiness(request: web.Request) -> web.Response:
        if reason := why_not_ready():
            return web.json_response({"status": reason}, status=503, headers={"Retry-After": "5"})
        return web.json_response({"status": "ready"})

    async def exposition(request: web.Request) -> web.Response:
        return web.Response(body=generate_latest(metrics), headers={"Content-Type": CONTENT_TYPE_LATEST})

    return [web.get("/healthz", liveness), web.get("/readyz", readiness), web.get("/metrics", exposition)]
