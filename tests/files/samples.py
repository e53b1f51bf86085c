"""Writers for sample PDF, Word and Excel files."""

import docx
import openpyxl
from fpdf import FPDF
from PIL import Image

SCAN = object()


def write_pdf(path, *pages, password=None):
    document = FPDF()
    document.set_font("helvetica", size=10)
    if password:
        document.set_encryption(owner_password="owner", user_password=password)
    for page in pages:
        document.add_page()
        if page is SCAN:
            document.image(Image.new("L", (21, 29)), 0, 0, 210, 290)
            document.text(10, 10, "Scanned with a phone")
        else:
            document.multi_cell(0, 5, page)
    document.output(path)
    return path


def write_docx(path, *paragraphs):
    document = docx.Document()
    for paragraph in paragraphs:
        document.add_paragraph(paragraph)
    document.save(path)
    return path


def write_workbook(path, **sheets):
    """Write `sheets` to `path`. Each cell is a value or a `(value, number_format)` tuple."""
    book = openpyxl.Workbook()
    book.remove(book.active)
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for line, row in enumerate(rows, 1):
            for column, cell in enumerate(row, 1):
                value, format = cell if isinstance(cell, tuple) else (cell, "General")
                sheet.cell(line, column, value).number_format = format
    book.save(path)
    return path
