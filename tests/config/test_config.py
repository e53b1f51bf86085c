import json
from pathlib import Path

import pytest

from grammars import lossless_json
from serving.config import load_config
from serving.config.schemas import load_schema
from serving.errors import ConfigError, NotFound
from serving.pipeline.prompts.tasks import TaskRegistry

MINIMAL_CONFIG = "models: {a: {source: lab/a}}\n"


@pytest.fixture
def load_text(tmp_path):
    def load_text(text, encoding="utf-8"):
        (tmp_path / "mine.yaml").write_text(text, encoding)
        return load_config(tmp_path / "mine.yaml")

    return load_text


def test_packaged_config_is_default_unless_cwd_has_one(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    config = load_config()
    assert config.default_model == "smollm2-1.7b"
    assert [backend.kind for backend in config.models["smollm2-135m"].backends] == ["vllm", "llamacpp"]
    assert "product" in TaskRegistry(config)
    Path("models.yaml").write_text(MINIMAL_CONFIG)
    assert load_config().default_model == "a"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "models"),
        ("models: [", "line 1"),
        (MINIMAL_CONFIG + "version: 2\nnew_key: 1", "expected 1, got 2"),
        (MINIMAL_CONFIG + "default: b", "default: no model is named 'b'"),
        (MINIMAL_CONFIG + "tasks: {t: {schema: {}, fallback: b}}", "tasks.t.fallback"),
        (MINIMAL_CONFIG + "tasks: {t: {schema: {}, temprature: 1}}", "tasks.t.temprature"),
        ("models: {a: {sorce: lab/a}}", "models.a.sorce"),
        ("models: {a: {source: x, backends: [{kind: llamacpp, slots: 0}]}}", r"models\.a\.backends\.0\..*slots"),
        ("models:\n  a: {source: x}\n  a: {source: y}", "duplicate key 'a'.*line 3"),
        (MINIMAL_CONFIG + "default: !!python/object/apply:os.getcwd []", "python/object"),
    ],
)
def test_config_error_names_the_key(load_text, text, message):
    with pytest.raises(ConfigError, match=message):
        load_text(text)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_config_with_bom_and_crlf_is_parsed(load_text, encoding):
    assert load_text("models:\r\n  模型: {source: lab/a}\r\n", encoding).default_model == "模型"


def test_plain_scalars_follow_json_semantics(load_text):
    config = load_text(
        MINIMAL_CONFIG + "tasks: {t: {schema: {enum: [no, on, 2024-01-31, 12:30, 010, 1e3, 1, true, null]}}}"
    )
    assert config.tasks["t"].schema_["enum"] == ["no", "on", "2024-01-31", "12:30", "010", 1000.0, 1, True, None]


def test_paths_are_relative_to_config_file(load_text, tmp_path):
    (tmp_path / "a.gguf").touch()
    (tmp_path / "s.json").write_text('{"type": "null"}')
    config = load_text("models: {a: {source: a.gguf}}\ntasks: {t: {schema: s.json}}")
    assert config.models["a"].source == str(tmp_path / "a.gguf")
    assert TaskRegistry(config)["t"].contract.schema == {"type": "null"}


def test_with_single_model_accepts_name_repository_or_path(load_text, tmp_path):
    config = load_text("models: {a: {source: x}, b: {source: y}}\ntasks: {t: {schema: {}, model: a, fallback: a}}")
    assert list(config.with_single_model("b").models) == ["b"]
    assert config.with_single_model("b").tasks["t"].model is None
    assert config.with_single_model("lab/c").models["lab/c"].source == "lab/c"
    (tmp_path / "tiny.gguf").touch()
    assert config.with_single_model(str(tmp_path / "tiny.gguf")).default_model == "tiny"
    with pytest.raises(NotFound, match="one of a, b, a hub repository or a path"):
        config.with_single_model("c")


def test_load_schema_reads_files_and_classes(tmp_path):
    schema = {"type": "string", "description": "名字"}
    (tmp_path / "s.json").write_text(json.dumps(schema, ensure_ascii=False, indent="\t"), "utf-8-sig")
    (tmp_path / "s.YML").write_text("type: string\ndescription: 名字", "utf-8")
    assert load_schema("s.json", tmp_path) == load_schema("s.YML", tmp_path) == schema
    tree = "from pydantic import BaseModel\nclass Tree(BaseModel):\n    kids: 'list[Tree]'"
    (tmp_path / "types.py").write_text(tree)
    assert load_schema("types.py:Tree", tmp_path)(kids=[{"kids": []}]).kids[0].kids == []
    assert load_schema("examples.product:ProductInfo").__name__ == "ProductInfo"


@pytest.mark.parametrize(
    ("reference", "content", "message"),
    [
        ("s.json", "{", "not valid JSON"),
        ("s.json", '{"type": "string", "type": "null"}', "duplicate key 'type'"),
        ("s.yaml", "- a", "must be a mapping"),
        ("s.py", "", "missing class name"),
        ("s.py:Missing", "", "Missing"),
        ("s.py:A", "1 / 0", "ZeroDivisionError"),
    ],
)
def test_invalid_schema_file_raises_config_error(tmp_path, reference, content, message):
    (tmp_path / reference.partition(":")[0]).write_text(content)
    with pytest.raises(ConfigError, match=message):
        load_schema(reference, tmp_path)


def test_high_precision_number_is_preserved(load_text):
    config = load_text(
        MINIMAL_CONFIG + "tasks: {t: {schema: {enum: [0.1234567890123456789012, +.30000000000000000001, 1., 2.5]}}}"
    )
    expected = "[0.1234567890123456789012, 0.30000000000000000001, 1.0, 2.5]"
    assert lossless_json.dumps(config.tasks["t"].schema_["enum"]) == expected
