"""Health probes, the model and task listings, `/metrics`, and the hooks that record logs and metrics."""

import time
from typing import Any

import fastapi
from fastapi import APIRouter, Response
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from serving.api.chat.exchange import resolve_model_name
from serving.api.http import build_json_response, get_pipeline
from serving.observability.logs import log_generation, log_http_error
from serving.observability.metrics import Metrics
from serving.pipeline.request import RequestRecord
from serving.types.error_codes import get_status_and_code

routes = APIRouter()
_START_TIME = int(time.time())
_CLIENT_CLOSED_REQUEST = 499


@routes.get("/healthz", name="healthz")
async def check_liveness() -> Response:
    """Return 200 while the process is running, even if its models are still loading."""
    return build_json_response({"status": "ok"})


@routes.get("/readyz", name="readyz", responses={503: {"description": "Not ready"}})
async def check_readiness(request: fastapi.Request) -> Response:
    """Return 200 if the default model is ready and the server is not draining, and 503 otherwise."""
    pipeline = get_pipeline(request)
    models = await pipeline.router.get_health()
    ready = models[pipeline.config.default_model].ready
    status = "draining" if request.app.state.drain_state.draining else "ready" if ready else "unavailable"
    # This route is unauthenticated, so it omits backend addresses and error messages.
    loaded = {name: model.ready for name, model in models.items() if model.loaded}
    return build_json_response({"status": status, "models": loaded}, 200 if status == "ready" else 503)


@routes.get("/v1/models")
async def list_models(request: fastapi.Request) -> Response:
    """List the models, with the default model first and the aliases last."""
    names = get_pipeline(request).config.model_by_alias
    return build_json_response({"object": "list", "data": [_build_model_object(name) for name in names]})


@routes.get("/v1/models/{model:path}")
async def get_model(model: str, request: fastapi.Request) -> Response:
    return build_json_response(_build_model_object(resolve_model_name(model, get_pipeline(request))))


@routes.get("/v1/tasks")
async def list_tasks(request: fastapi.Request) -> Response:
    tasks = [
        {"id": task.name, "description": task.config.description, "schema": task.contract.schema}
        for task in get_pipeline(request).tasks.values()
    ]
    return build_json_response({"object": "list", "data": tasks})


def _build_model_object(name: str) -> dict[str, Any]:
    return {"id": name, "object": "model", "created": _START_TIME, "owned_by": "strictserve"}


@routes.get("/metrics", response_class=Response, responses={200: {"content": {"text/plain": {}}}})
async def read_metrics(request: fastapi.Request) -> Response:
    """Return the metrics in the Prometheus text format."""
    pipeline, metrics = get_pipeline(request), request.app.state.metrics
    body = metrics.render_exposition(await pipeline.router.get_health(), pipeline.journal)
    return Response(body, media_type=CONTENT_TYPE_PLAIN_0_0_4)


def record_generation(metrics: Metrics, record: RequestRecord) -> None:
    if record.error:
        _, outcome = get_status_and_code(record.error)
    else:
        outcome = "valid" if record.request.contract else "text"
    metrics.count_generation(record, outcome)
    log_generation(record, outcome)


class ResponseMetricsMiddleware:
    """Counts every response, including those rejected before the pipeline, such as for an invalid key or schema."""

    def __init__(self, app: ASGIApp, metrics: Metrics) -> None:
        self._app = app
        self._metrics = metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        start: Message = {"status": _CLIENT_CLOSED_REQUEST}

        async def capture_response_start(message: Message) -> None:
            nonlocal start
            if message["type"] == "http.response.start":
                start = message
            await send(message)

        await self._app(scope, receive, capture_response_start)
        if scope["type"] == "http":
            # Label with the route template, never the path, which is client-controlled.
            route, status = getattr(scope.get("route"), "path", "other"), start["status"]
            self._metrics.count_response(route, status)
            if status >= 400 and "headers" in start and route != "/readyz":
                log_http_error(dict(start["headers"])[b"x-request-id"].decode(), scope["method"], route, status)
