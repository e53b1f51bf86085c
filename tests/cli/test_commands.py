"""The CLI as a subprocess."""

import json
import os
import signal
import socket
import subprocess
import sys
from contextlib import contextmanager

import httpx2
import pytest

from examples.product import ProductInfo
from tests.api.support import assert_error, build_chat_body, wait_until

COMMAND = [sys.executable, "-m", "serving"]
ENVIRONMENT = {name: value for name, value in os.environ.items() if name != "STRICTSERVE_API_KEY"}


def run_cli(*args, input=None):
    command = [*COMMAND, *map(str, args)]
    return subprocess.run(command, input=input, capture_output=True, encoding="utf-8", env=ENVIRONMENT, timeout=300)


@pytest.fixture
def config(tmp_path, gguf):
    model_config = {"source": str(gguf), "backends": [{"kind": "llamacpp", "threads": 1}]}
    tasks = {"colour": {"schema": {"enum": ["红"]}}}
    (tmp_path / "models.yaml").write_text(json.dumps({"models": {"small": model_config}, "tasks": tasks}))
    return tmp_path / "models.yaml"


@contextmanager
def start_server(config, **environment):
    command = [*COMMAND, "serve", "--config", config, "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=ENVIRONMENT | environment) as process:
        try:
            url = next(line for line in process.stderr if line.startswith("Serving")).split()[-1]
            with httpx2.Client(base_url=url, timeout=300) as http:
                yield process, http
        finally:
            process.kill()


def test_cli_import_loads_no_heavy_dependencies():
    code = "import sys, serving.cli; print(*{'pydantic', 'fastapi', 'aiohttp', 'numpy', 'grammars'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == ""
    assert "extract" in run_cli("--help").stdout


def test_extract_prints_valid_value(config):
    text = "Steel flask, 500 ml, keeps drinks hot for 24 hours, 99-199 yuan, a best seller"
    result = run_cli("extract", "--config", config, "--schema", "examples/product.py:ProductInfo", text)
    assert result.returncode == 0, result.stderr
    assert "steel" in ProductInfo.model_validate_json(result.stdout).product_name.lower()


def test_extract_does_not_launch_vllm(tmp_path, gguf):
    started = tmp_path / "started"
    vllm = {"kind": "vllm", "command": [sys.executable, "-c", f"open({str(started)!r}, 'w')"]}
    model = {"source": str(gguf), "backends": [vllm, {"kind": "llamacpp", "drafts": False}]}
    tasks = {"t": {"schema": {"const": 1}}}
    (tmp_path / "models.yaml").write_text(json.dumps({"models": {"m": model}, "tasks": tasks}))
    assert run_cli("extract", "--config", tmp_path / "models.yaml", "--task", "t", "x").stdout == "1\n"
    assert not started.exists()


def test_extract_reads_stdin(config):
    assert run_cli("extract", "--config", config, "--task", "colour", "-", input="\ufeff红色").stdout == '"红"\n'


def test_load_exits_cleanly_without_close(config):
    code = f"import serving; print(serving.load(config={str(config)!r}).generate(bool, 'Is ice cold?'))"
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=300)
    assert result.stdout.strip() in ("True", "False")
    assert (result.returncode, "Traceback" in result.stderr) == (0, False)


def test_pull_prints_gguf_path(gguf):
    assert run_cli("pull", gguf).stdout.splitlines()[-1] == str(gguf.resolve())


def test_grammar_prints_gbnf():
    assert "root ::=" in run_cli("grammar", "examples.emotion:EmotionAnalysis").stdout


@pytest.mark.parametrize(
    ("args", "expected_hint"),
    [
        (["serve", "--model", "smollm2"], "use one of smollm2-135m"),
        (["pull", "~nobody-at-all/model"], "no model at"),
        (["extract", "--task", "product", " "], "the input is empty"),
        (["extract", "--schema", '{"type": "string"}', "x"], "pass the path of a JSON or YAML file"),
        (["batch", "in.csv", "-o", "out.csv", "--task", "t", "--url", "localhost:8000"], "a URL such as http://"),
        (["batch", "in.csv", "-o", "out.csv", "--task", "t", "--url", "http://localhost:x"], "a URL such as http://"),
        (["serve", "--host", "0.0.0.0"], "set STRICTSERVE_API_KEY, or pass --no-auth"),
        (["serve", "--config", "nowhere.yaml"], "nowhere.yaml: No such file"),
        (["serve", "--port", "0", "--model", "README.md"], "GGUF"),
        (["extract", "--schema", "nowhere.json", "x"], "nowhere.json: No such file"),
    ],
    ids=lambda value: " ".join(value) if isinstance(value, list) else "",
)
@pytest.mark.slow
def test_user_error_prints_single_line_message(args, expected_hint):
    result = run_cli(*args)
    [line] = result.stderr.splitlines()
    assert (result.returncode, result.stdout) == (1, "")
    assert expected_hint in line


def test_port_in_use_prints_single_line_message():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
        assert run_cli("serve", "--port", port).stderr == f"error: port {port} is in use: choose another with --port\n"


@pytest.mark.slow
def test_sigterm_drains_in_flight_requests(config):
    with start_server(config, STRICTSERVE_API_KEY="first, second") as (process, http):
        assert http.get("/readyz").json() == {"status": "ready", "models": {"small": True}}
        assert_error(http.get("/v1/models"), 401, "invalid_api_key")
        http.headers["authorization"] = "Bearer second"
        body = build_chat_body("Tell a long story.", stream=True, guided_regex="[a-z ]{300}", temperature=1, seed=1)
        with http.stream("POST", "/v1/chat/completions", json=body) as response:
            process.send_signal(signal.SIGTERM)
            wait_until(lambda: http.get("/readyz").status_code == 503)
            assert http.get("/healthz").status_code == 200
            assert_error(http.post("/v1/chat/completions", json=build_chat_body()), 503, "backend_unavailable")
            assert response.read().endswith(b"data: [DONE]\n\n")
        assert process.wait(30) == 0
