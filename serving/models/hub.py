"""Downloads from the Hugging Face hub. Only weights, JSON and templates are fetched, never code or pickles."""

import glob
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import get_args

import huggingface_hub
from filelock import FileLock, Timeout
from huggingface_hub import constants
from huggingface_hub.errors import GatedRepoError, HfHubHTTPError, HFValidationError
from huggingface_hub.file_download import repo_folder_name

from serving.config.llamacpp import Quantization
from serving.errors import ConfigError
from serving.models import gguf_files
from serving.models.architecture import read_architecture
from serving.models.cache import DISK_FULL_ERRNOS, BuildSpec
from serving.models.vocabulary import read_vocabulary
from serving.models.weights import SAFETENSORS_INDEX, read_shard_names

_TOKENIZER_FILES = ["tokenizer.json", "tokenizer_config.json", "chat_template.jinja", "chat_template.json"]
_METADATA_FILES = ["config.json", "generation_config.json", *_TOKENIZER_FILES, SAFETENSORS_INDEX]


def fetch_repository(build: BuildSpec, target: Path) -> Path | None:
    """Symlink the repository's GGUF files into the directory `target`, or return its safetensors directory."""
    repository, file = str(build.source), build.file
    names = _list_files(repository)
    print(f"Downloading {repository}, once", file=sys.stderr)
    _remove_incomplete_downloads(repository)
    if file and file not in names:
        choices = ", ".join(name for name in names if name.endswith(".gguf")) or "it has no GGUF files"
        raise ConfigError(f"{repository} has no file {file}: check the name ({choices})")
    if selected := file or gguf_files.select_gguf(repository, names, build.quantization, tagged=build.tagged):
        print(f"Taking {selected}", file=sys.stderr)
        shards = gguf_files.list_shards(selected)
        snapshot = _download_files(repository, shards)
        gguf_files.validate_gguf(snapshot / selected)
        for shard in shards:
            (target / Path(shard).with_suffix(".gguf").name).symlink_to((snapshot / shard).absolute())
        return None

    if build.quantization not in (supported := get_args(Quantization)):
        choices = ", ".join(supported)
        raise ConfigError(f"{repository} has no {build.quantization} file, and conversion supports only {choices}")
    # Download the metadata first, so that an unsupported model fails before its weights are downloaded.
    snapshot = _download_files(repository, _METADATA_FILES)
    read_vocabulary(repository, snapshot, read_architecture(repository, snapshot).vocab_size)
    return _download_files(repository, [*_METADATA_FILES, *read_shard_names(repository, snapshot)])


def _list_files(repository: str) -> list[str]:
    with _translate_hub_errors(repository):
        try:
            return huggingface_hub.list_repo_files(repository)
        except Exception:
            # When offline, cached safetensors can still be converted to another quantization.
            config = huggingface_hub.try_to_load_from_cache(repository, "config.json")
            if isinstance(config, str) and (cached_files := list(Path(config).parent.glob("*.safetensors"))):
                return [file.name for file in cached_files]
            raise


def _remove_incomplete_downloads(repository: str) -> None:
    """Delete the temporary files of interrupted downloads, which the hub client never reuses or removes."""
    cache, directory = Path(constants.HF_HUB_CACHE), repo_folder_name(repo_id=repository, repo_type="model")
    for file in (cache / directory / "blobs").glob("*.*.incomplete"):
        lock = cache / ".locks" / directory / f"{file.name.partition('.')[0]}.lock"
        with suppress(Timeout), FileLock(lock, blocking=False):  # held during a download
            file.unlink(missing_ok=True)


def _download_files(repository: str, names: Sequence[str]) -> Path:
    with _translate_hub_errors(repository):
        return Path(huggingface_hub.snapshot_download(repository, allow_patterns=list(map(glob.escape, names))))


@contextmanager
def _translate_hub_errors(repository: str) -> Iterator[None]:
    try:
        yield
    except GatedRepoError as error:
        raise ConfigError(f"{repository} is gated: accept its licence on the hub, and set HF_TOKEN") from error
    except Exception as error:  # the hub client propagates arbitrary HTTP and Xet transport errors
        if isinstance(error, OSError) and (error.filename or error.errno in DISK_FULL_ERRNOS):
            raise  # a local file system error
        if isinstance(error, HfHubHTTPError) and "Invalid credentials" in (error.server_message or ""):
            raise ConfigError(f"cannot download {repository}: HF_TOKEN is not valid, so renew or unset it") from error
        is_rejected = isinstance(error, HfHubHTTPError) and error.response.status_code in (401, 403, 404)
        if is_rejected or isinstance(error, HFValidationError):
            hint = "check the name, or set HF_TOKEN if it is private"
            raise ConfigError(f"{repository} is neither a directory nor a hub repository: {hint}") from error
        reason = str(error).strip().partition("\n")[0]
        raise ConfigError(f"cannot download {repository}: check the network, then try again ({reason})") from error
