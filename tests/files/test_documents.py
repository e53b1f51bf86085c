"""Text extraction from documents, and the errors for unreadable files."""

import docx
import pytest
from docx.oxml import parse_xml
from docx.oxml.ns import nsdecls

from serving.errors import InvalidRequest
from serving.files import binary, documents, pdf
from serving.files.documents import read_document
from tests.files import samples
from tests.files.samples import SCAN

FORM = b"""%PDF-1.4
1 0 obj <</Type/Catalog/Pages 2 0 R/AcroForm<</Fields[4 0 R]/DA(/F 9 Tf)/DR<</Font<</F 5 0 R>>>>>>>> endobj
2 0 obj <</Type/Pages/Kids[3 0 R]/Count 1>> endobj
3 0 obj <</Type/Page/Parent 2 0 R/MediaBox[0 0 300 300]/Annots[4 0 R]>> endobj
4 0 obj <</Type/Annot/Subtype/Widget/FT/Tx/T(name)/V(Amara Okafor)/F 4/Rect[20 200 200 220]/DA(/F 9 Tf)>> endobj
5 0 obj <</Type/Font/Subtype/Type1/BaseFont/Helvetica>> endobj
trailer <</Root 1 0 R>>"""


def test_pdf_has_page_breaks_and_reports_scanned_pages(tmp_path):
    document = read_document(samples.write_pdf(tmp_path / "a.PDF", "Café Müller\nAnne-\nMarie", "", SCAN, "Last"))
    first, blank, _, last, _ = document.text.split("\f")
    assert (first, blank.strip(), last) == ("Café Müller\nAnne-Marie\n", "", "Last\n")
    assert document.unread_pages == (3,)


def test_pdf_form_field_values_are_extracted(tmp_path):
    (tmp_path / "form.pdf").write_bytes(FORM)
    assert "Amara Okafor" in read_document(tmp_path / "form.pdf").text


def test_docx_includes_tables_headers_and_tracked_changes(tmp_path):
    document = docx.Document()
    document.sections[0].header.paragraphs[0].text = "Invoice 17"
    paragraph = document.add_paragraph("Pay ")
    for markup in (
        "<w:del {}><w:r><w:delText>100</w:delText></w:r></w:del>",
        "<w:ins {}><w:r><w:t>250</w:t></w:r></w:ins>",
        "<w:sdt {}><w:sdtContent><w:r><w:t> to 王伟</w:t></w:r></w:sdtContent></w:sdt>",
    ):
        paragraph._p.append(parse_xml(markup.format(nsdecls("w"))))
    table = document.add_table(2, 2)
    for index, text in enumerate(["Item", "Price", "Mug", "4.50"]):
        table.cell(*divmod(index, 2)).text = text
    document.add_paragraph("Thanks")
    document.save(tmp_path / "a.docx")
    text = "Invoice 17\n\nPay 250 to 王伟\n\nItem\tPrice\nMug\t4.50\n\nThanks"
    assert read_document(tmp_path / "a.docx").text == text


def test_html_markup_is_stripped(tmp_path):
    page = "<style>p {}</style><script>x()</script><p>Caf&eacute; <b>很好</b></p><table><tr><td>Mug<td>4.50</table>"
    (tmp_path / "a.html").write_text(page, encoding="gb18030")
    assert read_document(tmp_path / "a.html", "gb18030").text.split("\n\n") == ["Café 很好", "Mug\t4.50"]
    with pytest.raises(InvalidRequest, match="--encoding"):
        read_document(tmp_path / "a.html")


@pytest.mark.parametrize(
    ("name", "create_file", "message"),
    [
        ("a.pdf", lambda path: samples.write_pdf(path, SCAN, ""), "is a scan"),
        ("a.pdf", lambda path: samples.write_pdf(path, ""), "has no text"),
        ("a.pdf", lambda path: samples.write_pdf(path, "Secret", password="x"), "password-protected"),
        ("a.pdf", lambda path: path.write_text("<html>"), "is corrupt or is not a PDF file"),
        ("a.pdf", lambda path: None, "No such file"),
        ("a.docx", lambda path: path.write_bytes(bytes.fromhex("d0cf11e0a1b11ae1") * 9), "password-protected"),
        ("a.docx", lambda path: samples.write_workbook(path, a=[[1]]), "is not a Word file"),
        ("a.docx", samples.write_docx, "has no text"),
        ("a.doc", lambda path: None, "save it as .pdf, .docx"),
        ("a.jpg", lambda path: None, "run OCR"),
    ],
)
def test_unreadable_file_raises_specific_error(tmp_path, name, create_file, message):
    create_file(tmp_path / name)
    with pytest.raises(InvalidRequest, match=message):
        read_document(tmp_path / name)


def test_size_limits_are_enforced(tmp_path, monkeypatch):
    with (tmp_path / "huge.pdf").open("wb") as file:
        file.truncate(64 * 2**20 + 1)
    files = [samples.write_pdf(tmp_path / "a.pdf", "1", "2"), samples.write_docx(tmp_path / "a.docx", "A")]
    monkeypatch.setattr(pdf, "_MAX_PAGES", 1)
    monkeypatch.setattr(binary, "_MAX_UNCOMPRESSED_BYTES", 1000)
    monkeypatch.setattr(documents, "_MAX_TEXT_BYTES", 5)
    for file in [tmp_path / "huge.pdf", *files, samples.write_pdf(tmp_path / "b.pdf", "Long text")]:
        with pytest.raises(InvalidRequest, match="the limit"):
            read_document(file)
