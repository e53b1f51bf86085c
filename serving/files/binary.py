"""Size limits and error translation shared by the PDF, Word and Excel readers."""

import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from serving.errors import InvalidRequest, ServingError

_MAX_UNCOMPRESSED_BYTES = 256 * 2**20
_OLE_SIGNATURE = bytes.fromhex("d0cf11e0a1b11ae1")  # legacy Office container, also used for encrypted files


def check_office_archive(file: Path) -> None:
    """Reject `file` if it is encrypted, in a legacy Office format, or a zip archive that expands beyond the limit."""
    with file.open("rb") as stream:
        if stream.read(len(_OLE_SIGNATURE)) == _OLE_SIGNATURE:
            raise InvalidRequest(
                f"{file} is password-protected or in a legacy Office format: "
                f"save a copy as {file.suffix.lower()}, with no password"
            )
        if sum(member.file_size for member in zipfile.ZipFile(stream).infolist()) > _MAX_UNCOMPRESSED_BYTES:
            raise InvalidRequest(f"{file} exceeds the limit of {_MAX_UNCOMPRESSED_BYTES // 2**20} MiB uncompressed")


@contextmanager
def translate_read_errors(kind: str, file: Path) -> Iterator[None]:
    try:
        yield
    except ServingError:
        raise
    except Exception as error:  # parsers raise arbitrary exception types on corrupt files
        if isinstance(error, OSError) and error.strerror:
            raise InvalidRequest(f"{file}: {error.strerror}") from error
        raise InvalidRequest(f"{file} is corrupt or is not {kind} ({error})") from error
