import pytest

from serving.config import Config
from serving.pipeline.pipeline import Pipeline
from tests.api.support import NOTE_SCHEMA, ScriptedBackend, create_pipeline, run_test_server


@pytest.fixture(scope="package")
def scripted_server():
    backend = ScriptedBackend()
    tasks = {
        "note": {"schema": NOTE_SCHEMA, "prompt": "Note this: {{ input }}", "description": "Takes a note"},
        "emotion": {"schema": "examples/emotion.py:EmotionAnalysis"},
    }
    with run_test_server(create_pipeline({"m": backend}, tasks=tasks)) as http:
        yield backend, http


@pytest.fixture
def backend(scripted_server):
    scripted_server[0].set_outputs('{"note": "hello"}')
    return scripted_server[0]


@pytest.fixture
def http(scripted_server, backend):
    return scripted_server[1]


@pytest.fixture(scope="package")
def model_http(gguf):
    """An HTTP client for a server that runs smollm2-135m as the model `small`."""
    model_config = {"source": str(gguf), "backends": [{"kind": "llamacpp", "threads": 1, "context": 4096}]}
    with run_test_server(Pipeline(Config(models={"small": model_config}))) as http:
        yield http
