"""Write-then-rename, so that a reader never sees a partially written file or directory."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def rename_on_success(temporary_path: Path, target: Path) -> Iterator[Path]:
    """Rename the file or directory that the block creates at `temporary_path` to `target`, or delete it on error."""
    try:
        yield temporary_path
        for path in temporary_path.iterdir() if temporary_path.is_dir() else [temporary_path]:
            with path.open("rb") as file:
                os.fsync(file.fileno())  # otherwise a power failure could persist the rename but not the data
        temporary_path.replace(target)
    finally:
        if temporary_path.is_dir():
            shutil.rmtree(temporary_path, ignore_errors=True)
        else:
            temporary_path.unlink(missing_ok=True)
