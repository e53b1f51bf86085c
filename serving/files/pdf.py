"""PDF text extraction."""

import re
import threading
from contextlib import closing
from pathlib import Path
from typing import Any

import pypdfium2
from pypdfium2 import raw

from serving.errors import InvalidRequest

_MAX_PAGES = 2000
_MAX_SCAN_CHARACTERS = 80  # scanners and fax machines may stamp a short text on a page image
_ENCRYPTION_ERRORS = (raw.FPDF_ERR_PASSWORD, raw.FPDF_ERR_SECURITY)
_PDFIUM_LOCK = threading.Lock()  # PDFium is not thread-safe, even across documents


def read_pdf(file: Path) -> tuple[str, tuple[int, ...]]:
    """Return the text of `file`, with a form feed after each page, and the 1-based numbers of scanned pages."""
    with _PDFIUM_LOCK, file.open("rb") as stream, closing(_open_pdf(stream, file)) as document:
        if len(document) > _MAX_PAGES:
            raise InvalidRequest(f"{file} has {len(document):,} pages, and the limit is {_MAX_PAGES:,}")
        document.init_forms()
        pages = [_read_page(document, index) for index in range(len(document))]
    scans = tuple(number for number, (_, is_scan) in enumerate(pages, 1) if is_scan)
    if scans and all(is_scan or not text for text, is_scan in pages):
        raise InvalidRequest(f"{file} is a scan with no text layer: run OCR on it first")
    return "".join(f"{text}\n\f" for text, _ in pages), scans


def _open_pdf(stream: Any, file: Path) -> Any:
    try:
        return pypdfium2.PdfDocument(stream)
    except pypdfium2.PdfiumError as error:
        if error.err_code in _ENCRYPTION_ERRORS:
            raise InvalidRequest(f"{file} is password-protected: save an unencrypted copy") from error
        raise


def _read_page(document: Any, index: int) -> tuple[str, bool]:
    if document.formenv:  # form field values are not page content until the page is flattened
        with closing(document[index]) as page:
            page.flatten()
    with closing(document[index]) as page:
        # PDFium joins hyphenated lines and replaces the hyphen with a marker character.
        text = re.sub("[\x02\ufffe]", "-", page.get_textpage().get_text_bounded())
        text = re.sub(r"\r\n?|\f", "\n", text).strip()
        return text, len(text) <= _MAX_SCAN_CHARACTERS and _compute_image_coverage(page) > 1 / 2


def _compute_image_coverage(page: Any) -> float:
    boxes = (image.get_bounds() for image in page.get_objects([raw.FPDF_PAGEOBJ_IMAGE]))
    width, height = page.get_size()
    return float(sum((right - left) * (top - bottom) for left, bottom, right, top in boxes) / (width * height))
