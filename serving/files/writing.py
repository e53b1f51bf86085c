"""Output file helpers. Outputs contain input data, so they inherit input permissions and never overwrite an input."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import BinaryIO

from serving.atomic_write import rename_on_success
from serving.errors import InvalidRequest, ServingError


def check_distinct_files(output: Path, input: Path) -> None:
    if output.exists() and output.samefile(input):
        raise InvalidRequest(f"--output {output} is the input file: choose another path")


def check_writable(output: Path) -> None:
    """Raise `InvalidRequest` if `output` is not writable. Call this before long-running work."""
    if output.is_dir() or not os.access(output if output.exists() else output.parent, os.W_OK):
        raise InvalidRequest(f"cannot write {output}: choose another --output")


def derive_file_mode(*inputs: Path) -> int:
    """Return a file mode that grants access only to users who can read all `inputs`."""
    mode = 0o666
    for status in map(os.stat, inputs):
        if not status.st_mode & 0o004:
            shared_group = status.st_mode & 0o040 and status.st_gid == os.getegid()
            mode &= 0o660 if shared_group else 0o600
    return mode


def open_for_append(path: Path, mode: int) -> BinaryIO:
    """Open `path` unbuffered for reading and appending. An existing file's permissions are restricted to `mode`."""
    file = open(path, "a+b", buffering=0, opener=partial(os.open, mode=mode))  # noqa: SIM115
    if (current_mode := os.fstat(file.fileno()).st_mode & 0o666) & ~mode:
        os.fchmod(file.fileno(), current_mode & mode)
    return file


@contextmanager
def write_atomically(path: Path, mode: int) -> Iterator[BinaryIO]:
    """Yield a temporary file that replaces `path` on success, with permissions no wider than the old file's."""
    with translate_write_errors(path):
        if path.exists() and not path.is_file():  # such as /dev/stdout
            with path.open("wb") as device:
                yield device
            return
        target = path.resolve()
        temporary_path = target.with_name(f".{target.name}.{os.getpid()}.new")
        mode &= derive_file_mode(target) if target.exists() else mode
        temporary_path.unlink(missing_ok=True)
        opener = partial(os.open, mode=mode)
        with rename_on_success(temporary_path, target), open(temporary_path, "xb", opener=opener) as file:
            yield file


@contextmanager
def translate_write_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ServingError(f"cannot write {path}: {error.strerror}") from error
