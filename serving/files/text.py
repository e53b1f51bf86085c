"""Line-by-line reading of text files."""

from collections.abc import Iterator
from pathlib import Path

from serving.errors import InvalidRequest

JSON_LINES_SUFFIXES = (".jsonl", ".ndjson")
_MAX_LINE_CHARACTERS = 8 * 2**20  # far above any model's context length
_ENCODING_HINT = (
    "pass --encoding (Excel writes gb18030 on Chinese Windows, cp1252 on English Windows, "
    'and utf-16 for "Unicode Text"), or save it as UTF-8'
)


def read_lines(file: Path, encoding: str) -> Iterator[str]:
    """Yield each line of `file` with its original line ending."""
    try:
        with file.open(encoding=encoding, newline="") as stream:
            for line_number, line in enumerate(iter(lambda: stream.readline(_MAX_LINE_CHARACTERS), ""), start=1):
                if len(line) == _MAX_LINE_CHARACTERS:
                    raise InvalidRequest(f"{file}, line {line_number}: must be under {_MAX_LINE_CHARACTERS} characters")
                if line_number == 1 and "\0" in line:
                    raise UnicodeError("line 1 contains a NUL character")
                yield line.removeprefix("\ufeff")  # strip a BOM from every line, since files are often concatenated
    except UnicodeError as error:
        cause = error.reason if isinstance(error, UnicodeDecodeError) else error
        raise InvalidRequest(f"{file} is not {encoding} text ({cause}): {_ENCODING_HINT}") from error
    except LookupError as error:
        raise InvalidRequest(f"--encoding: {error}") from error
    except OSError as error:
        raise InvalidRequest(f"{file}: {error.strerror}") from error


def read_nonblank_lines(file: Path, encoding: str) -> Iterator[tuple[int, str]]:
    """Yield `(line_number, stripped_line)` for each non-blank line of `file`."""
    for line_number, line in enumerate(read_lines(file, encoding), start=1):
        if text := line.strip():
            yield line_number, text
