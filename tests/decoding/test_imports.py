import subprocess
import sys
from pathlib import Path

SCRIPT = """
import importlib, pathlib, sys

sys.modules.update(dict.fromkeys(["pydantic", "pydantic_core", "fastapi", "llama_cpp"]))  # None blocks an import
paths = sorted(pathlib.Path("serving/decoding").rglob("*.py"))
assert paths
for path in paths:
    importlib.import_module(".".join(path.with_suffix("").parts).removesuffix(".__init__"))
"""


def test_decoding_imports_without_pydantic_fastapi_or_llama_cpp():
    subprocess.run([sys.executable, "-c", SCRIPT], cwd=Path(__file__).parents[2], check=True)
