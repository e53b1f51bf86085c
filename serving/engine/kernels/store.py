"""Cache files that are expensive to build. Each is written atomically and memory-mapped."""

import hashlib
import logging
import mmap
import os
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

import numpy as np

from serving.atomic_write import rename_on_success

logger = logging.getLogger(__name__)

ChunkGenerator = Callable[[], Iterable[bytes | memoryview]]
_HUGE_PAGE_BYTES = 2 << 20


def compute_digest(*key: object) -> str:
    return hashlib.sha256(repr(key).encode()).hexdigest()[:16]


def map_cached_file(path: Path, generate_chunks: ChunkGenerator, is_valid: Callable[[mmap.mmap], bool]) -> mmap.mmap:
    """Map `path`, first writing it if it is missing or invalid. Fall back to an in-memory file if that fails.

    The file name is `key.version`, and writing one version deletes the other versions of that key.
    """
    try:
        return _map_if_valid(path, is_valid) or _create_file(path, generate_chunks, is_valid)
    except OSError as error:
        logger.warning("Cannot write the cache file %s, so it will be rebuilt at every startup: %s", path, error)
    with os.fdopen(os.memfd_create(path.name), "w+b") as file:
        _write_chunks(file, generate_chunks)
        return _map_file(file)


def _map_if_valid(path: Path, is_valid: Callable[[mmap.mmap], bool]) -> mmap.mmap | None:
    with suppress(OSError, ValueError), path.open("rb") as file:  # mmap raises ValueError for an empty file
        if is_valid(mapping := _map_file(file)):
            return mapping
    return None


def _create_file(path: Path, generate_chunks: ChunkGenerator, is_valid: Callable[[mmap.mmap], bool]) -> mmap.mmap:
    from filelock import FileLock

    path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(path.with_name(f"{path.stem}-lock")):
        if mapping := _map_if_valid(path, is_valid):
            return mapping
        for stale_path in path.parent.glob(f"{path.stem}.*"):
            stale_path.unlink()
        with rename_on_success(path.with_suffix(".partial"), path) as partial_path, partial_path.open("w+b") as file:
            _write_chunks(file, generate_chunks)
            return _map_file(file)


def _write_chunks(file: BinaryIO, generate_chunks: ChunkGenerator) -> None:
    """Write in multiples of the huge page size, so that Linux can cache and map `file` with huge pages."""
    pending = bytearray()
    for chunk in generate_chunks():
        pending += chunk
        if aligned_size := len(pending) - len(pending) % _HUGE_PAGE_BYTES:
            file.write(pending[:aligned_size])
            del pending[:aligned_size]
    file.write(pending)
    file.flush()


def _map_file(file: BinaryIO) -> mmap.mmap:
    return advise_huge_pages(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))


def advise_huge_pages(mapping: mmap.mmap) -> mmap.mmap:
    with suppress(OSError):  # Linux may be built without transparent huge pages
        mapping.madvise(mmap.MADV_HUGEPAGE)
    return mapping


def get_address(mapping: mmap.mmap) -> int:
    return int(np.frombuffer(mapping, np.uint8).ctypes.data)
