"""Extract the examples from the READMEs and docs/, and run them as subprocesses."""

import re
import shlex
import subprocess
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
READMES = [ROOT / "README.md", ROOT / "README.zh.md"]
DOC_PAGES = sorted(ROOT.glob("docs/*.md"))
GUIDE = "guide.md"  # its steps depend on each other, so test_guide.py runs them in order
BASH = ["bash", "-euo", "pipefail"]
DOCUMENTED_URL = "http://127.0.0.1:8000"

# Pattern: skip reason. The first match wins. `pytest tests/docs -rs` lists the skipped examples.
SKIP_REASONS = {
    r"--model (\S+/|qwen)": "needs another model",
    r"STRICTSERVE_TEST_BACKEND=": "needs a GPU",
    r"\b(docker|kubectl|kustomize)\b|^export STRICTSERVE_API_KEY=": "needs Docker or a cluster",
    r"\bscripts/bench\b|-m benchmarks\.": "is a benchmark, which needs external data or an idle machine",
    r"\bscripts/test\b": "runs these tests",
    r"^pip install |^export CMAKE_ARGS=": "builds llama.cpp; scripts/test-wheel checks the install",
    r"(?m)^scrape_configs:": "configures Prometheus",
}

_FENCE = re.compile(r"^ *```(\w*)\n(.*?)^ *```$", re.MULTILINE | re.DOTALL)


def read_prose(page):
    return _FENCE.sub("", page.read_text(encoding="utf-8"))


def iter_code_blocks():
    """Yield `(page_name, line_number, language, text)` for each fenced code block."""
    for page in READMES + DOC_PAGES:
        text = page.read_text(encoding="utf-8")
        for fence in _FENCE.finditer(text):
            yield page.name, text.count("\n", 0, fence.start(2)) + 1, fence[1], fence[2]


def iter_examples(language):
    """Yield a pytest parameter for each `language` block, or for each command of a shell block."""
    for page, line, block_language, block in iter_code_blocks():
        if block_language == language and (page != GUIDE or language not in ("sh", "python")):
            for offset, code in _split_commands(block) if language == "sh" else [(0, block)]:
                reasons = [reason for pattern, reason in SKIP_REASONS.items() if re.search(pattern, code)]
                marks = [pytest.mark.skip(f"this example {reasons[0]}")] if reasons else []
                yield pytest.param(code, id=f"{page}:{line + offset}", marks=marks)


def iter_guide_steps():
    """Yield `(language, code)` for the guide's shell commands and Python blocks, in order."""
    for page, _, language, block in iter_code_blocks():
        if page == GUIDE and language == "sh":
            yield from ((language, command) for _, command in _split_commands(block))
        elif page == GUIDE and language == "python":
            yield language, block


def _split_commands(block):
    lines, start = block.splitlines(), 0
    for end in range(1, len(lines) + 1):
        command = "\n".join(lines[start:end])
        try:
            words = shlex.split(command, comments=True)
        except ValueError:  # an unclosed quote or trailing backslash continues the command
            continue
        if words:
            yield start, command
        start = end
    assert start == len(lines), f"unterminated shell command: {lines[start]}"


@contextmanager
def run_server(command, directory, environment):
    """Run `command`, a `serve` invocation, on a free port, and yield its URL."""
    with (
        tempfile.NamedTemporaryFile(dir=directory, suffix=".log") as stderr,
        subprocess.Popen([*command, "--port", "0"], cwd=directory, env=environment, stderr=stderr) as server,
    ):
        try:
            log, deadline = Path(stderr.name), time.monotonic() + 120
            while not (ready := [line for line in log.read_text().splitlines() if line.startswith("Serving")]):
                assert server.poll() is None and time.monotonic() < deadline, log.read_text()
                time.sleep(0.1)
            yield ready[0].split()[-1]
        finally:
            server.kill()


def run_example(interpreter, code, directory, environment, url, exit_codes=(0,)):
    command = [*interpreter, "-c", code.replace(DOCUMENTED_URL, url)]
    process = subprocess.run(
        command, cwd=directory, env=environment, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=240
    )
    assert process.returncode in exit_codes, code + process.stdout + process.stderr
    return process.stdout
