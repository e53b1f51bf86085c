import os
import subprocess
from pathlib import Path

ROOT = Path(__file__).parents[2]


def get_tool_path(name):
    return str(Path(os.environ["STRICTSERVE_DEPLOY_TOOLS"], name))


def run_tool(name, *arguments, check=True, **options):
    command = [get_tool_path(name), *arguments]
    process = subprocess.run(command, capture_output=True, text=True, cwd=ROOT, timeout=120, **options)
    assert not (check and process.returncode), process.stdout + process.stderr
    return process
