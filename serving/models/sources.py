"""Resolves a model source: a GGUF file, a directory or a hub repository."""

import os
import re
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

from serving.errors import ConfigError
from serving.models import gguf_files
from serving.models.cache import DISK_FULL_ERRNOS, BuildSpec, get_entry_directory, get_or_build

_HUB = r"(?:(?:https://)?(?:hf|huggingface)\.co/)?"
_REPOSITORY = re.compile(_HUB + r"(?P<repository>\w[\w.-]*/[\w.-]+)(?<!\.gguf)(?::latest|:(?P<choice>.+))?")


class _BuildPlan(NamedTuple):
    entry: Path
    build: BuildSpec


def prepare_model(source: str, quantization: str) -> Path:
    """Return the GGUF file for `source`, downloading, converting and quantizing it on a cache miss."""
    try:
        resolved = _resolve_source(source, quantization)
        return resolved if isinstance(resolved, Path) else get_or_build(resolved.entry, resolved.build.run_in_worker)
    except OSError as error:
        if error.errno in DISK_FULL_ERRNOS:
            hint = "free some space, or move the caches with STRICTSERVE_CACHE and HF_HOME"
            raise ConfigError(f"the disk is too full to prepare {source}: {hint}") from error
        raise ConfigError(f"cannot prepare {source}: {error}") from error


def download_model(source: str, quantization: str) -> bool:
    """Run only the download step of `prepare_model`, which needs no llama.cpp. Return False if none is needed."""
    from serving.models.hub import fetch_repository

    resolved = _resolve_source(source, quantization)
    if isinstance(resolved, Path) or isinstance(resolved.build.source, Path) or resolved.entry.exists():
        return False
    with TemporaryDirectory() as link_directory:
        fetch_repository(resolved.build, Path(link_directory))
    return True


def find_entry_directory(source: str, quantization: str) -> Path | None:
    """Return the cache directory for `source`, which may not exist, or None if `source` is not cacheable."""
    try:
        resolved = _resolve_source(source, quantization)
    except (ConfigError, OSError):
        return None
    return None if isinstance(resolved, Path) else resolved.entry


def _resolve_source(source: str, quantization: str) -> Path | _BuildPlan:
    path = Path(os.path.expanduser(source))  # noqa: PTH111  (pathlib's raises on an unknown ~user)
    if path.is_file():
        return gguf_files.validate_gguf(path.absolute())
    if source and path.is_dir():
        return _resolve_directory(path.resolve(), quantization)
    if match := _REPOSITORY.fullmatch(source):
        return _resolve_repository(match["repository"], match["choice"], quantization)
    raise ConfigError(f"no model at {source!r}: pass a .gguf file, a directory or a hub repository (owner/name)")


def _resolve_repository(repository: str, tag: str | None, quantization: str) -> _BuildPlan:
    """Return the build plan for `repository`. `tag` is a file name or a llama.cpp or Ollama quantization tag."""
    if tag and not gguf_files.is_gguf(tag):
        # An uppercase key separates this entry from the one for `quantization`, which may contain a fallback.
        key, build = f"{repository}:{tag.upper()}", BuildSpec(repository, tag.lower(), tagged=True)
    else:
        key, build = f"{repository}:{tag or quantization}", BuildSpec(repository, quantization, tag)
    return _BuildPlan(get_entry_directory(key, key), build)


def _resolve_directory(directory: Path, quantization: str) -> Path | _BuildPlan:
    files = sorted(file for file in directory.iterdir() if file.is_file())
    if selected := gguf_files.select_gguf(str(directory), [file.name for file in files], quantization):
        return gguf_files.validate_gguf(directory / selected)

    # Include sizes and modification times in the key, so that a model retrained in place is converted again.
    inputs = [file for file in files if file.suffix in (".safetensors", ".json", ".jinja")]
    file_stats = [(file.name, file.stat().st_size, file.stat().st_mtime_ns) for file in inputs]
    entry = get_entry_directory(f"{directory.name}-{quantization}", f"{directory}:{file_stats}:{quantization}")
    return _BuildPlan(entry, BuildSpec(directory, quantization))
