import json
import logging
import os
import pty
import subprocess
import sys

from serving.api.access import AccessControl
from serving.errors import BackendUnavailable
from serving.observability.logs import log_to_stderr
from tests.api.support import (
    NOTE_SCHEMA,
    TAGS_SCHEMA,
    ScriptedBackend,
    ScriptedOutput,
    create_pipeline,
    run_test_server,
)

SECRET = "the-secret-" + "recipe"  # split, since a traceback quotes source lines


def test_requests_are_logged_by_id_without_content(capfd):
    outputs = json.dumps({"note": SECRET}), json.dumps([SECRET, SECRET]), ScriptedOutput([KeyError(SECRET)])
    backend = ScriptedBackend(*outputs)
    with log_to_stderr("info"), run_test_server(create_pipeline({"m": backend}), AccessControl(["sesame"])) as http:

        def post_generate(id, key="sesame", **body):
            headers = {"x-request-id": id, "authorization": f"Bearer {key}"}
            return http.post("/v1/generate", json={"input": SECRET, "retries": 0} | body, headers=headers).status_code

        assert post_generate("good", schema=NOTE_SCHEMA) == 200
        assert post_generate("invalid", schema=TAGS_SCHEMA) == 422
        assert post_generate("bug", schema=NOTE_SCHEMA) == 500
        backend.set_outputs(ScriptedOutput([BackendUnavailable(f"failed with status 500: {SECRET}")]))
        assert post_generate("down", schema=NOTE_SCHEMA) == 503
        assert post_generate("lost", schema=NOTE_SCHEMA, model=SECRET) == 404
        assert post_generate("stranger", key=SECRET, schema=NOTE_SCHEMA) == 401
        assert http.get(f"/{SECRET}?{SECRET}", headers={"authorization": "Bearer sesame"}).status_code == 404
    log = capfd.readouterr().err
    assert SECRET not in log
    assert "sesame" not in log
    assert "failed with status 500" in log
    lines = [json.loads(line) for line in log.splitlines()]
    generations = {line["request_id"]: line for line in lines if line["message"] == "generation"}
    assert {id: line["outcome"] for id, line in generations.items()} == {
        "good": "valid",
        "invalid": "validation_failed",
        "bug": "internal_error",
        "down": "backend_unavailable",
        "lost": "not_found",
    }
    assert generations["good"].items() >= {"model": "m", "backend": "scripted", "tenant": "key-1"}.items()
    assert any(line.get("request_id") == "stranger" and line["status"] == 401 for line in lines)
    [error_entry] = [line for line in lines if line["level"] == "error"]
    assert "bug" in error_entry["message"]
    assert "support.py" in error_entry["traceback"]
    assert error_entry["traceback"].endswith("KeyError\n")


def test_warning_level_suppresses_request_logs(capfd):
    with log_to_stderr("warning"), run_test_server(create_pipeline({"m": ScriptedBackend('{"note": ""}')})) as http:
        http.post("/v1/generate", json={"schema": NOTE_SCHEMA, "input": "text"}).raise_for_status()
        logging.getLogger("serving.router").warning("two\nlines")
    assert [json.loads(line)["message"] for line in capfd.readouterr().err.splitlines()] == ["two\nlines"]


def build_logging_command(body):
    preamble = "import logging\nfrom serving.observability.logs import *\nwith log_to_stderr('info'):\n    "
    return [sys.executable, "-c", preamble + body]


def test_full_stderr_pipe_blocks_neither_logging_nor_exit():
    command = build_logging_command("for _ in range(20_000): logging.getLogger('serving').info('x' * 1000)")
    with subprocess.Popen(command, stderr=subprocess.PIPE) as process:
        assert process.wait(120) == 0


def test_terminal_output_is_text_with_escaped_control_sequences():
    controller_fd, terminal_fd = pty.openpty()
    body = r"log_http_error('abc', 'GET', '/v1/models', 401); logging.getLogger('serving').warning('\x1b[2J')"
    subprocess.run(build_logging_command(body), stderr=terminal_fd, check=True)
    output = os.read(controller_fd, 4096).decode()
    os.close(controller_fd)
    os.close(terminal_fd)
    assert "info http_error request_id=abc method=GET route=/v1/models status=401" in output
    assert r"'\x1b[2J'" in output
