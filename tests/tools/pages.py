"""Page actions and builders shared by the playground tests."""

import json

from playwright.sync_api import expect

from serving.types.generation import Delta, Intervention
from tests.api.support import ScriptedOutput

VERBATIM = {"type": "string", "x-verbatim": True}
CLIPBOARD = ["clipboard-read", "clipboard-write"]
expect.set_options(timeout=60_000)


def submit_request(page, schema, text):
    page.get_by_label("Schema", exact=True).fill(schema if isinstance(schema, str) else json.dumps(schema))
    page.get_by_label("Text", exact=True).fill(text)
    page.keyboard.press("Control+Enter")


def read_displayed_value(page, expected_status="✓ Valid"):
    expect(page.locator("#status-label")).to_have_text(expected_status)
    return json.loads("".join(page.locator("#value .line > :first-child").all_text_contents()))


def select_preset(page, label):
    page.get_by_label("Task or example").select_option(label=label)


def copy_to_clipboard(page):
    page.get_by_role("button", name="Cop").click()
    return page.evaluate("navigator.clipboard.readText()")


def build_object_schema(**properties):
    return {"type": "object", "properties": properties, "required": list(properties)}


def build_edited_output(value, *interventions):
    """Build a scripted output that carries `interventions`, as if the guard had edited it."""
    text = json.dumps(value, ensure_ascii=False)
    return ScriptedOutput([Delta(text, interventions=tuple(Intervention(*fields) for fields in interventions))])
