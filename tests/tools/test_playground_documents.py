"""Document upload and long inputs in the playground."""

import json

import pytest
from fpdf import FPDF
from PIL import Image
from playwright.sync_api import expect

from tests.api.support import NOTE_SCHEMA, ScriptedBackend, create_pipeline
from tests.tools.pages import VERBATIM, build_object_schema, read_displayed_value, submit_request

pytestmark = pytest.mark.tools

DROP_FILE_SCRIPT = """([name, text]) => {
  const dataTransfer = new DataTransfer();
  dataTransfer.items.add(new File([text], name));
  return document.body.dispatchEvent(new DragEvent("drop", { dataTransfer, bubbles: true, cancelable: true }));
}"""


def select_file(page, name, data):
    with page.expect_file_chooser() as chooser:
        page.get_by_role("button", name="Open a document").click()
    chooser.value.set_files({"name": name, "mimeType": "application/octet-stream", "buffer": bytes(data)})


def test_uploaded_pdf_with_scanned_pages_needs_review(open_playground):
    pdf = FPDF()
    pdf.add_page()
    pdf.image(Image.new("L", (8, 8)), x=0, y=0, w=pdf.w, h=pdf.h)
    pdf.add_page()
    pdf.set_font("helvetica")
    pdf.cell(text="Signed by Amara Okafor")
    with open_playground(create_pipeline({"m": ScriptedBackend('{"name": "Amara Okafor"}')})) as page:
        page.locator("#schema").fill(json.dumps(build_object_schema(name=VERBATIM)))
        select_file(page, "deed.pdf", pdf.output())
        expect(page.locator("#file-name")).to_contain_text("deed.pdf. Pages that are scans were not read: 1.")
        page.get_by_role("button", name="Generate").click()
        read_displayed_value(page, "Valid, but needs review")
        expect(page.locator("#notes")).to_have_text("Pages that are scans were not read: 1.")
        expect(page.locator("mark")).to_have_attribute("title", "/name, on page 2")


def test_dropped_file_replaces_input_until_removed(open_playground):
    with open_playground(create_pipeline({"m": ScriptedBackend()})) as page:
        page.locator("#input").fill("mine")
        assert not page.evaluate(DROP_FILE_SCRIPT, ["page.html", "<h1>合计 <b>40</b></h1>"])  # default prevented
        expect(page.locator("#input")).to_have_value("合计 40")
        page.reload()
        page.get_by_role("button", name="Remove").click()
        expect(page.locator("#input")).to_have_value("mine")


def test_unreadable_file_shows_error_and_preserves_input(open_playground):
    cases = [
        ("scan.png", b"x", "scan.png is an image"),
        ("empty.txt", b"", "empty.txt is empty"),
        ("big.pdf", b"x" * 7 * 2**20, "big.pdf is too large"),
        ("旧.txt", "合计".encode("gb18030"), "旧.txt is not UTF-8 text"),
    ]
    with open_playground(create_pipeline({"m": ScriptedBackend()})) as page:
        page.locator("#input").fill("mine")
        for name, data, cause in cases:
            select_file(page, name, data)
            expect(page.locator("#input-problem")).to_contain_text(cause)
            expect(page.locator("#input")).to_have_value("mine")
        page.get_by_label("Encoding").select_option("gb18030")
        expect(page.locator("#input")).to_have_value("合计")


def test_long_input_is_chunked_and_reports_disagreements(open_playground):
    backend = ScriptedBackend('{"note": "rare"}', '{"note": "common"}')
    with open_playground(create_pipeline({"m": backend})) as page:
        submit_request(page, NOTE_SCHEMA, "A sentence of no great weight. " * 7000)
        assert read_displayed_value(page, "Valid, but needs review") == {"note": "common"}
        expect(page.locator("#notes")).to_contain_text('"common" was kept, and not "rare"')
    assert len(backend.requests) > 100


def test_long_input_is_elided_outside_spans(open_playground):
    filler = "A sentence of no great weight. " * 100
    with open_playground(create_pipeline({"m": ScriptedBackend('{"name": "Amara"}')})) as page:
        submit_request(page, build_object_schema(name=VERBATIM), f"{filler}Amara signed. {filler}")
        read_displayed_value(page)
        expect(page.locator("#source")).to_contain_text("weight. Amara signed.")
        assert len(page.locator("#source").text_content()) < 400
