"""Text extraction from PDF, Word, HTML and plain-text documents."""

import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from serving.errors import InvalidRequest
from serving.files.binary import translate_read_errors
from serving.files.text import read_lines
from serving.types.inputs import is_blank
from serving.types.reply import Reply

T = TypeVar("T")

PLAIN_TEXT_SUFFIXES = (".txt", ".md")
_MAX_FILE_BYTES = 64 * 2**20
_MAX_TEXT_BYTES = 8 * 2**20
_UNSUPPORTED = (".doc", ".rtf", ".odt", ".pages", ".ppt", ".pptx", ".xls", ".xlsx", ".ods", ".epub", ".msg", ".zip")
_IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg", ".tif", ".tiff", ".gif", ".webp", ".heic", ".bmp")


@dataclass(frozen=True, slots=True)
class Document:
    text: str  # for a PDF, each page ends in a form feed
    unread_pages: tuple[int, ...] = ()  # 1-based numbers of scanned pages, which have no extractable text

    def annotate_reply(self, reply: Reply[T]) -> Reply[T]:
        """Return `reply` with `unread_pages` and `needs_review` set if the document has scanned pages."""
        update = {"unread_pages": self.unread_pages, "needs_review": True}
        return reply.model_copy(update=update) if self.unread_pages else reply


def read_document(path: str | os.PathLike[str], encoding: str = "utf-8") -> Document:
    """Extract the text of a PDF, Word or HTML file, by extension. Other files are read as plain text."""
    file = Path(path)
    suffix = file.suffix.lower()
    if suffix in _IMAGE_SUFFIXES:
        raise InvalidRequest(f"{file} is an image and has no extractable text: run OCR on it first")
    if suffix in _UNSUPPORTED:
        raise InvalidRequest(f"{file}: unsupported document format {suffix}: save it as .pdf, .docx, .html or .txt")
    kind, reader, max_bytes = _READERS.get(suffix, ("text", _read_plain_text, _MAX_TEXT_BYTES))
    with translate_read_errors(kind, file):
        if file.stat().st_size > max_bytes:
            raise InvalidRequest(f"{file} exceeds the limit of {max_bytes // 2**20} MiB")
        document = reader(file, encoding)
    if len(document.text.encode()) > _MAX_TEXT_BYTES:
        raise InvalidRequest(f"{file} exceeds the limit of {_MAX_TEXT_BYTES // 2**20} MiB of extracted text")
    if suffix in _READERS and is_blank(document.text):
        raise InvalidRequest(f"{file} has no text. If it is a scan or contains only images, run OCR on it first")
    return document


def _read_plain_text(file: Path, encoding: str) -> Document:
    """Read `file` with normalized line endings, so that the prompt is platform-independent."""
    return Document("\n".join(line.rstrip("\r\n") for line in read_lines(file, encoding)).rstrip())


def _read_html(file: Path, encoding: str) -> Document:
    from inscriptis import get_text

    lines = get_text(_read_plain_text(file, encoding).text).split("\n")
    # inscriptis aligns table columns with spaces, which waste tokens.
    return Document(_collapse_blank_lines("\n".join(re.sub(" {2,}", "\t", line.strip()) for line in lines)))


def _read_docx(file: Path, _: str) -> Document:
    from serving.files.word import read_word

    return Document(_collapse_blank_lines(read_word(file)))


def _read_pdf(file: Path, _: str) -> Document:
    from serving.files.pdf import read_pdf

    return Document(*read_pdf(file))


def _collapse_blank_lines(text: str) -> str:
    return re.sub(r"\n{3,}", "\n\n", text).strip()


_READERS: dict[str, tuple[str, Callable[[Path, str], Document], int]] = {
    ".pdf": ("a PDF file", _read_pdf, _MAX_FILE_BYTES),
    ".docx": ("a Word file", _read_docx, _MAX_FILE_BYTES),
    ".html": ("HTML", _read_html, _MAX_TEXT_BYTES),
    ".htm": ("HTML", _read_html, _MAX_TEXT_BYTES),
}
DOCUMENT_SUFFIXES = (*PLAIN_TEXT_SUFFIXES, *_READERS)
