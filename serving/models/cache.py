"""The model cache. Each entry is a directory that `serving.models.builder` fills, and is created atomically."""

import errno
import hashlib
import os
import re
import shutil
import sys
import uuid
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from serving.atomic_write import rename_on_success
from serving.errors import ConfigError
from serving.worker_process import WorkerExited, WorkerProcess

DISK_FULL_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)

# Part of every cache key. Increment it when the same source would convert to a different file.
_FORMAT_VERSION = 1
_active_builders: set[WorkerProcess] = set()


def get_cache_directory() -> Path:
    """Return the cache directory for models, cost models and kernels. It may not exist yet."""
    if configured := os.environ.get("STRICTSERVE_CACHE"):
        return Path(configured).expanduser().absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "strictserve"


def get_entry_directory(name: str, key: str) -> Path:
    digest = hashlib.sha256(f"{_FORMAT_VERSION}:{key}".encode()).hexdigest()[:12]
    return get_cache_directory() / "models" / f"{re.sub(r'[^A-Za-z0-9._]+', '-', name)[:80]}-{digest}"


def _find_gguf(entry: Path) -> Path | None:
    files = sorted(entry.glob("*.gguf"))
    # Downloaded files are symlinks into the hub client's cache, which the user may have cleared.
    return files[0] if files and all(file.exists() for file in files) else None


def get_or_build(entry: Path, build: Callable[[Path], None]) -> Path:
    """Return the GGUF file in `entry`. On a cache miss, call `build` to fill an empty directory first."""
    if cached := _find_gguf(entry):
        return cached
    from filelock import FileLock, Timeout

    entry.parent.mkdir(parents=True, exist_ok=True)
    lock = FileLock(f"{entry}.lock")  # the OS releases it if the process is killed
    try:
        lock.acquire(blocking=False)
    except Timeout:
        print("Waiting for another process that is preparing this model", file=sys.stderr)
        lock.acquire()
    try:
        return _find_gguf(entry) or _build_entry(entry, build)
    finally:
        lock.release()


def _build_entry(entry: Path, build: Callable[[Path], None]) -> Path:
    for stale in [entry, *entry.parent.glob(f"{entry.name}.partial-*")]:
        shutil.rmtree(stale, ignore_errors=True)
    # Use a unique name, so that the orphaned quantizer of a killed run cannot write into this directory.
    with rename_on_success(Path(f"{entry}.partial-{uuid.uuid4().hex}"), entry) as temporary_directory:
        temporary_directory.mkdir()
        build(temporary_directory)
        files = sorted(temporary_directory.glob("*.gguf"))
    return entry / files[0].name


@dataclass(frozen=True, slots=True)
class BuildSpec:
    source: Path | str  # a safetensors directory or a hub repository
    quantization: str
    file: str | None = None  # a file in the repository
    tagged: bool = False  # the source's tag specifies the quantization, so there is no fallback

    def run_in_worker(self, target: Path) -> None:
        """Write the GGUF files into `target` in a subprocess, which unlike a thread can be killed mid-download."""
        environment = {"HF_HUB_DISABLE_TELEMETRY": "1"} | os.environ
        with WorkerProcess("serving.models.builder", env=environment) as builder:
            _active_builders.add(builder)
            try:
                builder.call_handler(self, target)
                builder.wait()  # before closing its stdin, which would terminate it
            except WorkerExited:
                raise ConfigError(f"preparing {self.source} was interrupted: run the same command again") from None
            finally:
                _active_builders.discard(builder)


def stop_builds() -> None:
    """Terminate all running downloads and conversions. Ctrl-C in a terminal already signals them directly."""
    for builder in list(_active_builders):
        builder.terminate()
