"""Lists, measures and removes cache entries."""

import shutil
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock, Timeout

from serving.engine.kernels.store import compute_digest
from serving.errors import ConfigError
from serving.models.cache import get_cache_directory


@dataclass(frozen=True, slots=True)
class CacheEntry:
    """A prepared model, or another subdirectory of the cache."""

    path: Path

    def list_files(self) -> set[Path]:
        return {file.resolve() for file in [*self.path.rglob("*"), *self.list_packed_weights()] if file.is_file()}

    def list_packed_weights(self) -> list[Path]:
        """Return the kernels' repacked weight files, which are named by the digest of the GGUF path."""
        kernels = get_cache_directory() / "kernels"
        digests = (compute_digest(gguf.resolve()) for gguf in self.path.glob("*.gguf"))
        return [file for digest in digests for file in kernels.glob(f"{digest}*")]

    def list_download_links(self) -> dict[Path, Path]:
        """Map each GGUF symlink's target in the hub client's cache to the blob that it resolves to."""
        return {link.readlink(): link.resolve() for link in self.path.glob("*.gguf") if link.is_symlink()}


def list_entries() -> list[CacheEntry]:
    models = get_cache_directory() / "models"
    directories = [*sorted(models.glob("*")), *sorted(get_cache_directory().glob("*"))]
    return [CacheEntry(directory) for directory in directories if directory.is_dir() and directory != models]


def compute_entry_sizes() -> dict[CacheEntry, int]:
    """Return each entry's size in bytes. A shared file is counted for the first entry only."""
    counted_files: set[Path] = set()
    sizes = {}
    for entry in list_entries():
        files = entry.list_files() - counted_files
        sizes[entry] = sum(file.stat().st_size for file in files)
        counted_files |= files
    return sizes


def remove_entry(entry: CacheEntry) -> None:
    """Delete `entry`, its packed weights, and the downloads that no other entry links to."""
    shared = {file for other in list_entries() if other != entry for file in other.list_download_links().values()}
    try:
        with FileLock(f"{entry.path}".partition(".partial-")[0] + ".lock", blocking=False):
            for file in entry.list_packed_weights():
                file.unlink(missing_ok=True)
            for link, file in entry.list_download_links().items():
                if file not in shared:
                    file.unlink(missing_ok=True)
                    link.unlink(missing_ok=True)
            shutil.rmtree(entry.path)
    except Timeout:
        raise ConfigError(f"another process is preparing {entry.path.name}: stop that process first") from None
    except OSError as error:
        raise ConfigError(f"cannot remove {entry.path.name}: {error}") from error
