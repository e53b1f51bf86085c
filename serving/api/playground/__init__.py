"""The playground: static files for a page that calls the same routes as any other client."""

from collections.abc import Awaitable, Callable
from importlib.resources import files
from pathlib import PurePath

from fastapi import APIRouter, Response

_MEDIA_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
_HEADERS = {
    # With Trusted Types, every DOM API that parses a string as markup throws, which prevents HTML injection.
    "content-security-policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
        "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
        "require-trusted-types-for 'script'; trusted-types 'none'"
    ),
    "x-content-type-options": "nosniff",
    "cache-control": "no-cache",
}
_FILES = {
    "/" if file.name == "index.html" else f"/playground/{file.name}": file
    for file in (files(__name__) / "static").iterdir()
    if PurePath(file.name).suffix in _MEDIA_TYPES
}

PATHS = frozenset(_FILES)  # public: they contain no server data, and the page must load to prompt for a key
routes = APIRouter(include_in_schema=False)


def _create_file_endpoint(path: str) -> Callable[[], Awaitable[Response]]:
    content, media_type = _FILES[path].read_bytes(), _MEDIA_TYPES[PurePath(_FILES[path].name).suffix]

    async def send_file() -> Response:
        return Response(content, headers=_HEADERS, media_type=media_type)

    return send_file


for _path in _FILES:
    routes.get(_path)(_create_file_endpoint(_path))
