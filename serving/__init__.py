"""Schema-constrained generation: the public Python API."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from serving.client.blocking import Client, load
    from serving.client.remote import AsyncClient
    from serving.errors import ServingError
    from serving.files.documents import read_document
    from serving.types.reply import LossWarning, Partial, Reply

__all__ = ["AsyncClient", "Client", "LossWarning", "Partial", "Reply", "ServingError", "load", "read_document"]

# Imported lazily, so that the CLI starts quickly and the server never imports a client.
_MODULE_BY_EXPORT = {
    "AsyncClient": "serving.client.remote",
    "Client": "serving.client.blocking",
    "load": "serving.client.blocking",
    "LossWarning": "serving.types.reply",
    "read_document": "serving.files.documents",
    "Partial": "serving.types.reply",
    "Reply": "serving.types.reply",
    "ServingError": "serving.errors",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULE_BY_EXPORT:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_MODULE_BY_EXPORT[name]), name)
