"""`/v1/text`, which extracts the text of an uploaded file for clients that cannot parse documents."""

import asyncio
from base64 import b64decode
from concurrent.futures import ThreadPoolExecutor
from tempfile import TemporaryDirectory

from fastapi import APIRouter, Response
from pydantic import BaseModel, Field

from serving.api.http import StrictJSONRoute, build_json_response
from serving.errors import InvalidRequest, Overloaded
from serving.worker_process import WorkerExited, WorkerProcess

routes = APIRouter(route_class=StrictJSONRoute)

_WORKER_ARGS = ("serving.api.native.upload_reader",)
_READ_TIMEOUT_SECONDS = 60
_MAX_CONCURRENT_READS = 4
_active_reads: set[object] = set()
_executor = ThreadPoolExecutor(_MAX_CONCURRENT_READS, "upload")  # long reads must not starve the default executor


class Upload(BaseModel, extra="forbid"):
    name: str = Field(min_length=1, max_length=255, description="The file name, whose extension selects the format")
    data: str = Field(description="The file, in Base64", json_schema_extra={"contentEncoding": "base64"})
    encoding: str = Field(default="utf-8", max_length=40, description="The encoding of a text or HTML file")


class UploadText(BaseModel):
    text: str = Field(description="For a PDF, each page ends with a form feed")
    unread_pages: tuple[int, ...] = Field(description="The numbers of the scanned pages, which have no text")


@routes.post("/v1/text", name="text", response_model=UploadText)
async def extract_text(body: Upload) -> Response:
    """Extract the model's input text from a PDF, Word, HTML or text file. No model is called, and nothing is stored."""
    if len(_active_reads) >= _MAX_CONCURRENT_READS:
        raise Overloaded(f"the limit of {_MAX_CONCURRENT_READS} concurrent uploads is reached: retry later")
    _active_reads.add(read_token := object())
    try:
        return build_json_response(await _read_in_worker(body))
    finally:
        _active_reads.remove(read_token)


async def _read_in_worker(upload: Upload) -> UploadText:
    """Parse `upload` in a subprocess, since a small file can take minutes or gigabytes, or crash the parser."""
    try:
        data = await asyncio.to_thread(b64decode, upload.data, validate=True)
    except ValueError as error:
        raise InvalidRequest(f"`data` is not valid Base64: {error}", param="data") from error
    if not data:
        raise InvalidRequest(f"{upload.name} is empty: `data` has 0 bytes", param="data")
    with TemporaryDirectory() as directory, WorkerProcess(*_WORKER_ARGS, start_new_session=True) as worker:
        arguments = (directory, upload.name, data, upload.encoding)
        call = asyncio.get_running_loop().run_in_executor(_executor, worker.call_handler, *arguments)
        try:
            document = await asyncio.wait_for(asyncio.shield(call), _READ_TIMEOUT_SECONDS)
        except TimeoutError:
            message = f"{upload.name} exceeded the timeout of {_READ_TIMEOUT_SECONDS} seconds to read"
            raise InvalidRequest(message, param="data") from None
        except WorkerExited:
            raise InvalidRequest(f"{upload.name} is corrupt, or needs too much memory to read", param="data") from None
        finally:
            worker.kill()
            await asyncio.gather(call, return_exceptions=True)
    return UploadText(text=document.text, unread_pages=document.unread_pages)
