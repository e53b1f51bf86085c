"""A fake Hugging Face hub on loopback, with one repository, for the real hub client."""

import hashlib
import json
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

REPOSITORY = "lab/tiny"
_COMMIT = "1" * 40


class FakeHub(ThreadingHTTPServer):
    def __init__(self, remote):
        """`remote` is the directory with the repository's files."""
        super().__init__(("127.0.0.1", 0), _Handler)
        self.remote = remote
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.paths = []
        self.downloaded = []
        self.error_response = None  # (status, headers) to return for every request
        self.stalls = False  # whether weight downloads stall halfway
        self.stalled = threading.Event()

    def list_files(self):
        return {str(file.relative_to(self.remote)): file for file in self.remote.rglob("*") if file.is_file()}


def _compute_digest(file):
    return hashlib.sha1(file.read_bytes()).hexdigest()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, unquote(urlsplit(self.path).path)
        hub.paths.append(path)
        files, name = hub.list_files(), path.partition(f"/{REPOSITORY}/resolve/{_COMMIT}/")[2]
        if hub.error_response:
            self._send_response(b"{}", *hub.error_response)
        elif name in files:
            if self.command == "GET":
                hub.downloaded.append(name)
            headers = {"ETag": _compute_digest(files[name]), "X-Repo-Commit": _COMMIT}
            self._send_response(
                files[name].read_bytes(), 200, headers, stall=hub.stalls and name.endswith(".safetensors")
            )
        elif path.startswith(f"/api/models/{REPOSITORY}/tree/"):
            tree = [
                {"type": "file", "path": n, "size": f.stat().st_size, "oid": _compute_digest(f)}
                for n, f in files.items()
            ]
            self._send_response(json.dumps(tree).encode(), 200, {})
        elif path.startswith(f"/api/models/{REPOSITORY}"):
            self._send_response(json.dumps({"id": REPOSITORY, "sha": _COMMIT}).encode(), 200, {})
        else:
            self._send_response(b"{}", 401, {"X-Error-Message": "Invalid username or password."})

    do_HEAD = do_GET

    def _send_response(self, body, status, headers, stall=False):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body[: len(body) // 2] if stall else body)
            if stall:
                self.server.stalled.set()
                with suppress(ConnectionError):
                    self.rfile.read(1)  # block until the client disconnects

    def log_message(self, *_):
        pass
