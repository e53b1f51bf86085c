import json
import shlex
import sys

import httpx2
import pytest
import yaml

from serving.config import load_config
from serving.config.loader import read_yaml
from serving.config.root import Config
from serving.pipeline.prompts.tasks import TaskRegistry
from tests.docs.pages import BASH, DOC_PAGES, ROOT, iter_code_blocks, iter_examples


def test_code_blocks_use_only_tested_languages():
    languages = {language for _, _, language, _ in iter_code_blocks()}
    assert languages - {"", "text"} == {"python", "sh", "yaml", "json"}


def test_readme_links_every_doc_page():
    table = (ROOT / "README.md").read_text(encoding="utf-8").partition("## Docs")[2]
    assert [page.name for page in DOC_PAGES if f"(docs/{page.name})" not in table] == []


@pytest.mark.parametrize("code", list(iter_examples("python")))
@pytest.mark.slow
def test_python_example_runs(run, code):
    run([sys.executable], code)


@pytest.mark.parametrize("command", list(iter_examples("sh")))
@pytest.mark.slow
def test_shell_example_runs(run, url, command):
    match shlex.split(command, comments=True):
        case ["scripts/run" | "strictserve", "serve"]:  # the server that the other examples call
            assert httpx2.get(f"{url}/readyz", trust_env=False).status_code == 200
        case ["scripts/run" | "strictserve", subcommand, *_] if subcommand != "serve":
            run(BASH, command)
        case ["curl", *_]:
            assert "error" not in json.loads(run(BASH, command))  # curl itself succeeds on a 400
        case _:
            pytest.fail(f"no runner for {command!r}: add a case here, or a pattern to SKIP_REASONS in pages.py")


@pytest.mark.parametrize("text", list(iter_examples("yaml")))
def test_yaml_example_loads(tmp_path, text):
    """A block is a complete models.yaml, some of its top-level keys, or some keys of a task."""
    file = tmp_path / "models.yaml"
    file.write_text(text, encoding="utf-8")
    config = read_yaml(file)
    if not config.keys() & Config.model_fields.keys():
        config = {"tasks": {"task": {"schema": {"type": "string"}} | config}}
    file.write_text(yaml.safe_dump({"models": {"model": {"source": "owner/name"}}, "directory": str(ROOT)} | config))
    assert TaskRegistry(load_config(file)).keys() == config.get("tasks", {}).keys()


@pytest.mark.parametrize("text", list(iter_examples("json")))
def test_json_example_parses(text):
    """A block may contain several values, as in JSON Lines."""
    while text := text.lstrip():
        _, end = json.JSONDecoder().raw_decode(text)
        text = text[end:]
