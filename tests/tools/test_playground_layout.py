"""The playground's layout and colours, as computed by Chromium."""

import pytest
from playwright.sync_api import expect

from serving.api.access import AccessControl
from tests.api.support import HANG, NOTE_SCHEMA, ScriptedBackend, ScriptedOutput, create_pipeline
from tests.tools.pages import (
    VERBATIM,
    build_edited_output,
    build_object_schema,
    read_displayed_value,
    select_preset,
    submit_request,
)

pytestmark = pytest.mark.tools

TITLE = "The design review in the Harbour Room"
TAGGED_OUTPUT = build_edited_output(
    {"title": TITLE},
    *[(kind, "/title", "x") for kind in ("quote_escaped", "span_restarted", "overridden")],
    ("overridden", "/title", "y"),
)
# Returns the texts whose WCAG contrast ratio against their background is below 4.5.
FIND_LOW_CONTRAST_SCRIPT = """() => {
  const canvas = new OffscreenCanvas(1, 1).getContext("2d", { willReadFrequently: true });
  const paintPixel = (colour) => {
    canvas.fillStyle = colour;
    canvas.fillRect(0, 0, 1, 1);
    const linearize = (value) => (value <= 0.04045 ? value / 12.92 : ((value + 0.055) / 1.055) ** 2.4);
    const [red, green, blue] = [...canvas.getImageData(0, 0, 1, 1).data].map((value) => linearize(value / 255));
    return 0.2126 * red + 0.7152 * green + 0.0722 * blue + 0.05;
  };
  const paintBackground = (node) => {
    if (node.parentElement) paintBackground(node.parentElement);
    return paintPixel(getComputedStyle(node).backgroundColor);
  };
  return [...document.querySelectorAll("body *")]
    .filter((node) => node.checkVisibility() && [...node.childNodes].some((child) => child.data?.trim()))
    .map((node) => [node.textContent, paintBackground(node) / paintPixel(getComputedStyle(node).color)])
    .filter(([, ratio]) => Math.max(ratio, 1 / ratio) < 4.5);
}"""


def has_no_horizontal_overflow(page):
    return page.evaluate("document.documentElement.scrollWidth <= innerWidth")


@pytest.mark.parametrize("width", [320, 390, 1024])
def test_row_with_many_tags_preserves_value_width(open_playground, width):
    viewport = {"width": width, "height": 700}
    with open_playground(create_pipeline({"m": ScriptedBackend(TAGGED_OUTPUT)}), viewport=viewport) as page:
        submit_request(page, build_object_schema(title=VERBATIM), TITLE)
        read_displayed_value(page, "Valid, but needs review")
        row = page.locator("[data-pointer='/title']")
        assert row.locator(".tag").all_text_contents() == ["quote kept", "second choice", "forced"]
        assert row.locator("> :first-child").bounding_box()["width"] > 0.65 * row.bounding_box()["width"]
        assert has_no_horizontal_overflow(page)


def test_status_and_stop_button_stay_in_narrow_viewport(open_playground):
    backend = ScriptedBackend(ScriptedOutput(['{"note": "', "word " * 600, HANG]))
    pipeline = create_pipeline({"a-model-with-a-very-long-name": backend}, tasks={"note": {"schema": NOTE_SCHEMA}})
    with open_playground(pipeline, AccessControl(["sesame"]), viewport={"width": 320, "height": 568}) as page:
        page.get_by_label("API key", exact=True).fill("sesame")
        page.keyboard.press("Enter")
        select_preset(page, "note")
        page.locator("#input").fill("text")
        page.get_by_role("button", name="Generate").click()
        expect(page.locator("#value")).to_contain_text("word word")
        expect(page.locator("#stop")).to_be_in_viewport(ratio=1)
        page.locator("#stop").click()
        expect(page.locator("#status-label")).to_have_text("Stopped")
        for distance in (0, 5000):
            page.evaluate("distance => scrollBy(0, distance)", distance)
            expect(page.locator("#status-label")).to_be_in_viewport(ratio=1)
        for tab in page.get_by_role("tab").all():
            tab.click()
            assert has_no_horizontal_overflow(page)


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_all_text_meets_wcag_contrast_ratio(open_playground, scheme):
    with open_playground(create_pipeline({"m": ScriptedBackend(TAGGED_OUTPUT)}), color_scheme=scheme) as page:
        submit_request(page, build_object_schema(title=VERBATIM), TITLE)
        page.locator(".has-span").hover()
        expect(page.locator("mark.highlighted")).to_be_visible()
        assert page.evaluate(FIND_LOW_CONTRAST_SCRIPT) == []
        submit_request(page, "42", "text")
        expect(page.locator("#error")).to_be_visible()
        assert page.evaluate(FIND_LOW_CONTRAST_SCRIPT) == []
