"""`prefetch.py ARGS` downloads the model that `strictserve ARGS` will load, without importing llama.cpp.

It prints one progress line at a time. Errors are left for the command itself to report.
"""

import io
import sys
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import redirect_stdout, suppress
from pathlib import Path

import typer
from huggingface_hub import constants

from serving.cli import app
from serving.cli.options import load_command_config
from serving.models.sources import download_model
from serving.router.build import build_pool_specs

_MODEL_COMMANDS = ("extract", "serve", "pull", "batch", "eval", "tune")


def find_required_model(command: str = "", *arguments: str) -> tuple[str, str] | None:
    """Return `(source, quantization)` of the first model that `command` loads on the CPU engine, or None."""
    if command not in _MODEL_COMMANDS:
        return None
    try:
        with redirect_stdout(io.StringIO()):
            params = typer.main.get_command(app).commands[command].make_context(command, list(arguments)).params
    except typer.Exit:  # after --help
        return None
    model_name = params["model"] if isinstance(params["model"], str) else next(iter(params["model"] or ()), None)
    config = load_command_config(params["config"], model_name)
    task = config.tasks.get(params.get("task"))
    model = config.models[(task and task.model) or config.default_model]
    on_cpu = build_pool_specs(model.source, model.backends)[0].name == "llamacpp" and not params.get("url")
    return model.gguf_sources[0] if on_cpu or command == "pull" else None


def count_downloaded_bytes() -> int:
    """Return the size of the Hugging Face cache in bytes, including incomplete downloads."""
    total = 0
    for file in Path(constants.HF_HUB_CACHE).glob("*/blobs/*"):
        with suppress(FileNotFoundError):  # a completed download was renamed after the glob
            total += file.stat().st_blocks * 512
    return total


def main(source: str, quantization: str) -> None:
    initial_bytes = count_downloaded_bytes()
    with ThreadPoolExecutor() as executor:
        future = executor.submit(download_model, source, quantization)
        while wait([future], timeout=0.5).not_done:
            print(f"{max(count_downloaded_bytes() - initial_bytes, 0) / 1e6:,.0f} MB of the model so far", flush=True)
    if future.result():
        print("the model is downloaded", flush=True)


if __name__ == "__main__" and (required := find_required_model(*sys.argv[1:])):
    main(*required)
