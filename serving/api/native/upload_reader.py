"""The worker process that parses one uploaded file under a memory limit."""

import os
import re
import threading
import time
from pathlib import Path

import psutil

from serving.errors import InvalidRequest
from serving.files.documents import Document, read_document
from serving.types.inputs import is_blank
from serving.worker_process import serve_call

_MAX_RSS_BYTES = 2**30
_POLL_INTERVAL_SECONDS = 0.02


def read_upload(directory: str, name: str, data: bytes, encoding: str) -> Document | InvalidRequest:
    """Parse `data`. Only the extension of `name` is used on disk, and error messages show `name`, not the path."""
    extension = re.search(r"\.[A-Za-z0-9]{1,10}\Z", name)
    file = Path(directory, f"upload{extension[0] if extension else ''}")
    file.write_bytes(data)
    try:
        document = read_document(file, encoding)
    except InvalidRequest as error:
        message = str(error).replace("--encoding", "`encoding`").replace(str(file), name)
        return InvalidRequest(message, param="encoding" if "--encoding" in str(error) else "data")
    return InvalidRequest(f"{name} has no text", param="data") if is_blank(document.text) else document


def _enforce_memory_limit() -> None:
    while psutil.Process().memory_info().rss < _MAX_RSS_BYTES:
        time.sleep(_POLL_INTERVAL_SECONDS)
    os._exit(1)


if __name__ == "__main__":
    threading.Thread(target=_enforce_memory_limit, daemon=True).start()
    serve_call(read_upload)
