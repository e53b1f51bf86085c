"""The worker process that downloads and converts a model."""

import os
import signal
import sys
import threading
from pathlib import Path

from serving.errors import ConfigError
from serving.models.cache import BuildSpec
from serving.worker_process import serve_call


def _handle_build(build: BuildSpec, target: Path) -> Exception | None:
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    try:
        _build_model(build, target)
    except (ConfigError, OSError) as error:
        return error if isinstance(error, OSError) else ConfigError(str(error))
    except KeyboardInterrupt:
        sys.exit(1)
    return None


def _build_model(build: BuildSpec, target: Path) -> None:
    from serving.models.convert import convert_to_gguf

    if isinstance(build.source, Path):
        directory: Path | None = build.source
    else:
        from serving.models.hub import fetch_repository

        directory = fetch_repository(build, target)
    if directory:
        signal.signal(signal.SIGINT, signal.default_int_handler)  # the progress bar must restore the cursor
        file = target / f"{Path(build.source).name}-{build.quantization}.gguf"
        convert_to_gguf(str(build.source), directory, build.quantization, file)


def _exit_with_parent() -> None:
    os.read(sys.stdin.fileno(), 1)
    os.kill(os.getpid(), signal.SIGTERM)


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # the hub client would finish its downloads before handling Ctrl-C
    serve_call(_handle_build)
