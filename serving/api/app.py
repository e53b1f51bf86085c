"""Builds the FastAPI application, and adds per-task response types to its OpenAPI document."""

import re
from collections.abc import Iterable
from functools import cache, partial
from importlib.metadata import version
from typing import Any

import fastapi
from fastapi import APIRouter, FastAPI, Response
from fastapi.exceptions import RequestValidationError
from fastapi.openapi.utils import get_openapi
from starlette.exceptions import HTTPException

from serving.api import anthropic, ollama, playground, status
from serving.api.access import AccessControl
from serving.api.bodies import ErrorBody, build_error_responses, format_error_for_path
from serving.api.http import StrictJSONRoute, build_error_response, build_json_response
from serving.api.middleware import AdmissionMiddleware, DrainState
from serving.api.native import generate, upload
from serving.api.openai import chat, completions, responses
from serving.config.loader import format_validation_errors
from serving.errors import InvalidRequest, NotFound
from serving.observability.metrics import Metrics
from serving.pipeline.pipeline import Pipeline
from serving.pipeline.prompts.tasks import Task

_COMPONENTS = "#/components/schemas/"
_DATA_KEYWORDS = frozenset({"const", "enum", "default", "examples"})
_NAMED_SCHEMAS = frozenset({"properties", "patternProperties", "dependentSchemas", "$defs", "definitions"})


def create_app(pipeline: Pipeline, access: AccessControl | None = None) -> FastAPI:
    """Create the app. The caller starts and closes `pipeline`, whose schema cache must sandbox untrusted schemas."""
    app = FastAPI(
        docs_url=None,  # the docs pages load scripts from a CDN
        redoc_url=None,
        telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False},
        responses=build_error_responses(ErrorBody),
        exception_handlers={RequestValidationError: _handle_validation_error, HTTPException: _handle_http_exception},
    )
    app.state.pipeline = pipeline
    app.state.message_cache = responses.MessageCache()
    app.state.drain_state = drain_state = DrainState()
    limits = pipeline.config.limits
    app.add_middleware(AdmissionMiddleware, access=access or AccessControl(), limits=limits, drain_state=drain_state)
    app.state.metrics = metrics = Metrics()
    app.add_middleware(status.ResponseMetricsMiddleware, metrics=metrics)
    pipeline.recorders.append(partial(status.record_generation, metrics))
    for routes in (chat.routes, generate.routes, responses.routes, _create_task_routes(pipeline)):
        app.include_router(routes)
    for module in (completions, anthropic, ollama, upload, status, playground):
        app.include_router(module.routes)

    @cache
    def build_openapi() -> dict[str, Any]:
        document = get_openapi(title="strictserve", version=version("strictserve"), routes=app.routes)
        _add_task_types(document, pipeline.tasks.values())
        return document

    app.openapi = build_openapi  # type: ignore[method-assign]  # as in FastAPI's documentation
    return app


def _create_task_routes(pipeline: Pipeline) -> APIRouter:
    routes = APIRouter(route_class=StrictJSONRoute)
    for name, task in pipeline.tasks.items():
        register = routes.post(f"/v1/tasks/{name}", name=name, operation_id=name, description=task.config.description)
        register(generate.create_task_endpoint(name))
    return routes


async def _handle_validation_error(request: fastapi.Request, error: RequestValidationError) -> Response:
    errors = [detail | {"loc": detail["loc"][1:]} for detail in error.errors()]  # all are under "body"
    param = ".".join(map(str, errors[0]["loc"])) or None
    return build_error_response(InvalidRequest(format_validation_errors(errors), param=param), request.scope["path"])


async def _handle_http_exception(request: fastapi.Request, error: HTTPException) -> Response:
    error_class, path = NotFound if error.status_code == 404 else InvalidRequest, request.scope["path"]
    serving_error = error_class(f"{request.method} {path}: {error.detail}; /openapi.json lists the routes")
    return build_json_response(format_error_for_path(path, serving_error), error.status_code, dict(error.headers or {}))


def _add_task_types(document: dict[str, Any], tasks: Iterable[Task]) -> None:
    components = document["components"]["schemas"]
    generic_reply = components["Reply_Any_"]
    for task in tasks:
        name = "task." + re.sub(r"[^A-Za-z0-9._-]", lambda match: f"{ord(match[0]):x}", task.name)
        components[name] = _rebase_refs(task.contract.schema, _COMPONENTS + name)
        properties = generic_reply["properties"] | {"data": {"$ref": _COMPONENTS + name}}
        components[f"{name}.reply"] = generic_reply | {"title": f"{task.name} reply", "properties": properties}
        success = document["paths"][f"/v1/tasks/{task.name}"]["post"]["responses"]["200"]
        success["content"]["application/json"]["schema"] = {"$ref": f"{_COMPONENTS}{name}.reply"}


def _rebase_refs(schema: Any, base_pointer: str) -> Any:
    """Return `schema` with its local `$ref`s prefixed by `base_pointer`, since few code generators resolve `$id`."""
    if isinstance(schema, list):
        return [_rebase_refs(item, base_pointer) for item in schema]
    if not isinstance(schema, dict) or "$id" in schema:
        return schema
    rebased = {}
    for keyword, value in schema.items():
        if keyword == "$ref" and (value == "#" or value.startswith("#/")):
            rebased[keyword] = base_pointer + value[1:]
        elif keyword in _NAMED_SCHEMAS:
            rebased[keyword] = {name: _rebase_refs(member, base_pointer) for name, member in value.items()}
        else:
            rebased[keyword] = value if keyword in _DATA_KEYWORDS else _rebase_refs(value, base_pointer)
    return rebased
