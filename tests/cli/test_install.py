"""Build messages, progress reporting and model prefetching in scripts/install.py."""

import importlib
import sys
import time
from pathlib import Path

import pytest

from serving.models import hub, sources

ROOT = Path(__file__).resolve().parents[2]
FAILING_BUILD = """
from pathlib import Path

def prepare_metadata_for_build_wheel(directory, *arguments, **options):
    Path(directory, "tiny-1.dist-info").mkdir()
    Path(directory, "tiny-1.dist-info/METADATA").write_text("Metadata-Version: 2.1\\nName: tiny\\nVersion: 1")
    return "tiny-1.dist-info"

def build_wheel(*arguments, **options):
    print("[1/4] c++ -c first.cpp", "[3/4] c++ -c third.cpp", "third.cpp:7: error: no such luck", sep="\\n", flush=True)
    raise SystemExit(1)
"""


@pytest.fixture
def import_script(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "scripts")
    return importlib.import_module


@pytest.fixture
def announce_build(tmp_path, monkeypatch, import_script):
    """The installer's build check, with no compiler, an empty virtual environment and an empty pip cache."""
    (tmp_path / "lib/python3/site-packages").mkdir(parents=True)
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/python").write_text(f'#!/bin/sh\nexec "{sys.executable}" "$@"\n')
    (tmp_path / "bin/python").chmod(0o755)
    (tmp_path / "lock.txt").write_text("llama-cpp-python==1.2.3\n")
    for name in ("CXX", "PIP_NO_CACHE_DIR"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    monkeypatch.setenv("PIP_CACHE_DIR", str(tmp_path / "cache"))
    return lambda: import_script("install").announce_build(tmp_path, tmp_path / "lock.txt")


def test_missing_compiler_exits_with_single_line_message(announce_build):
    with pytest.raises(SystemExit, match=r"^strictserve needs a C\+\+ compiler.*: install one.*$"):
        announce_build()


def test_source_build_prints_time_estimate(announce_build, monkeypatch, capsys):
    monkeypatch.setenv("CXX", "c++")
    assert announce_build() == "llama-cpp-python==1.2.3"
    assert "3 minutes" in capsys.readouterr().out


def test_cached_wheel_skips_compiler_check(announce_build, tmp_path, capsys):
    (tmp_path / "cache/wheels/ab").mkdir(parents=True)
    (tmp_path / "cache/wheels/ab/llama_cpp_python-1.2.3-py3-none-any.whl").touch()
    assert announce_build() is None
    assert capsys.readouterr().out == ""


def test_failed_build_reports_progress_and_error(announce_build, import_script, tmp_path):
    (package := tmp_path / "package").mkdir()
    (package / "backend.py").write_text(FAILING_BUILD)
    build_system = '[build-system]\nrequires = []\nbuild-backend = "backend"\nbackend-path = ["."]'
    (package / "pyproject.toml").write_text(build_system)
    progress = import_script("progress").Progress()
    with pytest.raises(SystemExit, match="error: no such luck") as failure:
        import_script("install").run_pip_install(tmp_path, progress, "--no-index", "--no-build-isolation", str(package))
    assert (progress.stage, progress.fraction) == ("Compiling", 0.75)
    assert "first.cpp" not in str(failure.value)
    assert "first.cpp" in (tmp_path / "install.log").read_text()


@pytest.mark.parametrize("step", ["  [50/200] Building CXX object", "  [ 25%] Building CXX object"])
def test_progress_uses_bar_on_tty_and_periodic_lines_otherwise(import_script, monkeypatch, capsys, step):
    def capture_progress(is_tty):
        monkeypatch.setattr(sys.stdout, "isatty", lambda: is_tty)
        monkeypatch.setattr(time, "monotonic", iter([0, 1, 20, 21]).__next__)
        progress = import_script("progress").Progress()
        progress.parse_line(step)
        for _ in range(3):
            progress.print_status()
        monkeypatch.undo()
        return capsys.readouterr().out

    assert capture_progress(is_tty=False) == "  0:20 Compiling 25%\n"
    assert capture_progress(is_tty=True).split("\r")[-1] == "  0:21 Compiling [#####---------------] 25%\033[K"


@pytest.mark.parametrize(
    ("command", "expected_model"),
    [
        ("serve", ("lab/first", "q4_k_m")),
        ("extract --task t text", ("lab/second-GGUF", "q8_0")),
        ("extract --task t --model=lab/other text", ("lab/other", "q4_k_m")),
        ("eval cases.jsonl --model second --model first", ("lab/second-GGUF", "q8_0")),
        ("pull second", ("lab/second-GGUF", "q8_0")),
        ("serve --model remote", None),
        ("batch in.csv -o out.csv --url http://127.0.0.1:8000", None),
        ("serve --help", None),
        ("grammar schema.json", None),
        ("", None),
    ],
)
def test_prefetch_selects_model_that_command_loads(import_script, tmp_path, monkeypatch, command, expected_model):
    monkeypatch.chdir(tmp_path)
    Path("models.yaml").write_text("""
        models:
          first: {source: lab/first}
          second: {source: lab/second, backends: [{kind: llamacpp, source: lab/second-GGUF, quantization: q8_0}]}
          remote: {source: lab/remote, backends: [{kind: vllm, url: "http://127.0.0.1:8001"}]}
        tasks:
          t: {schema: {type: string}, model: second}
    """)
    monkeypatch.setattr("serving.router.build.find_vllm_command", tuple)
    assert import_script("prefetch").find_required_model(*command.split()) == expected_model


def test_download_skips_local_and_cached_models(gguf, monkeypatch):
    fetched_sources = []
    monkeypatch.setattr(hub, "fetch_repository", lambda build, _: fetched_sources.append(build.source))
    for source in (str(gguf), "HuggingFaceTB/SmolLM2-135M-Instruct", "lab/new"):
        assert sources.download_model(source, "q8_0") == (source == "lab/new")
    assert fetched_sources == ["lab/new"]
