"""The playground, in Chromium, against the real server."""

import json
import os
import re
import subprocess
import sys
from typing import get_args

import pytest
from playwright.sync_api import expect

from serving.api.access import AccessControl
from serving.config import Config
from serving.pipeline.pipeline import Pipeline
from serving.types.generation import LosslessKind, LossyKind
from tests.api.support import (
    HANG,
    NOTE_SCHEMA,
    TAGS_SCHEMA,
    ScriptedBackend,
    ScriptedOutput,
    create_pipeline,
    wait_until,
)
from tests.tools.pages import (
    CLIPBOARD,
    VERBATIM,
    build_edited_output,
    build_object_schema,
    copy_to_clipboard,
    read_displayed_value,
    select_preset,
    submit_request,
)

pytestmark = pytest.mark.tools

SPECIAL_CHARACTERS = (
    "<img src=x onerror=alert(1)> it's \"q\" $(echo a) `b` !1 \\n '''\n海上明珠 😀 \u2028\u202e </script>"
)
NEEDS_REVIEW = "Valid, but needs review"


@pytest.fixture
def model_pipeline(gguf):
    model = {"source": str(gguf), "backends": [{"kind": "llamacpp", "threads": 1, "context": 2048}]}
    return Pipeline(Config(models={"small": model}))


def test_every_example_succeeds_on_real_model(open_playground, model_pipeline):
    with open_playground(model_pipeline) as page:
        for name in page.locator("#examples option").all_text_contents():
            select_preset(page, name)
            page.get_by_role("button", name="Generate").click()
            if "conflict" in name:
                expect(page.locator("#error")).to_contain_text('gives “250” for /boxes, but "maximum": 100 forbids it')
                page.get_by_role("button", name="Force to fit").click()
                expect(page.locator("#notes")).to_contain_text("/boxes was forced to fit the schema, in place of “250”")
            value = read_displayed_value(page, re.compile("Valid"))
            schema = json.loads(page.locator("#schema").input_value())
            assert list(value) == schema["required"]
            expect(page.locator(".confidence-bar").first).to_have_text(re.compile(r"<?\d+%"))
            assert page.locator("#source").text_content() == page.locator("#input").input_value()
            expect(page.locator("#status-details")).to_contain_text("small on llamacpp")


def test_token_limit_error_offers_truncation_and_tags_placeholders(open_playground, model_pipeline):
    with open_playground(model_pipeline) as page:
        page.get_by_label("Max tokens").fill("45")
        page.get_by_role("button", name="Generate").click()
        expect(page.locator("#error")).to_contain_text("Max tokens (45): allow more tokens, or choose “Shorten to fit”")
        expect(page.locator("#error")).not_to_contain_text("on_limit")
        page.get_by_role("button", name="Shorten to fit").click()
        assert read_displayed_value(page, NEEDS_REVIEW)["amount_paid"] == 0
        expect(page.locator("[data-pointer='/amount_paid'] .badges")).to_have_text("placeholder")
        expect(page.get_by_label("Shorten to fit")).to_be_checked()


def test_truncation_note_names_its_cause(open_playground):
    tags = {"type": "array", "maxItems": 1}
    schema = build_object_schema(title={"$ref": "#/$defs/title"}, tags=tags, note={"type": "string"})
    schema["$defs"] = {"title": {"anyOf": [{"type": "string", "maxLength": 12}, {"type": "null"}]}}
    value = {"title": "The review", "tags": ["a"], "note": "It was"}
    truncations = [[("shortened", "/title"), ("shortened", "/tags")], [("shortened", "/note")]]
    outputs = [build_edited_output(value, *interventions) for interventions in truncations]
    with open_playground(create_pipeline({"m": ScriptedBackend(*outputs)})) as page:
        submit_request(page, schema, "text")
        causes = [
            "/title was cut to fit its maxLength of 12.",
            "/tags stops at its maxItems of 1. There was more to list.",
        ]
        expect(page.locator("#notes li")).to_have_text(causes)
        page.get_by_label("Shorten to fit").check()
        submit_request(page, schema, "text")
        expect(page.locator("#notes li")).to_have_text(["/note was ended early, to fit the token limit."])


def test_every_intervention_kind_has_message(open_playground):
    kinds = sorted({*get_args(LosslessKind), *get_args(LossyKind)} - {"loop_cut"})  # occurs only in old journals
    output = build_edited_output({"note": "a"}, *[(kind, "/note", "<b>") for kind in kinds])
    with open_playground(create_pipeline({"m": ScriptedBackend(output)})) as page:
        submit_request(page, NOTE_SCHEMA, "text")
        expect(page.locator("#notes li")).to_have_count(len(kinds))
        expect(page.locator("#notes li.loss")).to_have_count(len({*kinds} & {*get_args(LossyKind)}))
        expect(page.locator("#notes")).not_to_contain_text("was changed:")
        expect(page.locator("#notes")).to_contain_text("/note is null, because the schema does not allow “<b>”.")


def test_value_streams_and_escape_cancels_generation(open_playground):
    backend = ScriptedBackend(ScriptedOutput(['{"note": "', "half way", HANG]))
    with open_playground(create_pipeline({"m": backend})) as page:
        submit_request(page, NOTE_SCHEMA, "text")
        expect(page.locator("#value")).to_contain_text("half way")
        page.keyboard.press("Escape")
        expect(page.locator("#status-label")).to_have_text("Stopped")
        wait_until(lambda: backend.active == 0)


def test_markup_is_escaped_and_numbers_keep_precision(open_playground):
    value = {SPECIAL_CHARACTERS: SPECIAL_CHARACTERS, "2": 2**63 - 1, "1": [[], None]}
    backend = ScriptedBackend(build_edited_output(value, ("repaired", "/1")))
    with open_playground(create_pipeline({"m": backend}), permissions=CLIPBOARD) as page:
        submit_request(page, {"type": "object"}, f"{value['2']} {SPECIAL_CHARACTERS}")
        assert list(read_displayed_value(page).items()) == list(value.items())
        assert page.locator("main img").count() == 0
        expect(page.locator("[data-pointer='/1'] .tag")).to_have_text("repaired")
        expect(page.locator("#notes")).to_contain_text("/1 had its JSON syntax mended")
        assert json.loads(copy_to_clipboard(page)) == value


def test_span_offsets_count_code_points(open_playground):
    schema = {"type": "object", "properties": {"a/b": VERBATIM, "c": VERBATIM}, "required": ["a/b", "c"]}
    with open_playground(create_pipeline({"m": ScriptedBackend('{"a/b": "海上明珠", "c": "明珠产自"}')})) as page:
        submit_request(page, schema, "😀𠮷 海上明珠产自南海")
        read_displayed_value(page)
        assert page.locator("mark").all_text_contents() == ["海上", "明珠", "产自"]
        page.locator("[data-pointer='/a~1b']").focus()
        assert page.locator("mark.highlighted").all_text_contents() == ["海上", "明珠"]


def test_curl_and_python_snippets_send_same_authenticated_request(open_playground):
    backend = ScriptedBackend('{"note": "hello"}')
    schema = NOTE_SCHEMA | {"description": SPECIAL_CHARACTERS, "default": {"2": None, "1": 2**63 - 1, "0": "a/b"}}
    with open_playground(create_pipeline({"m": backend}), AccessControl(["sesame"])) as page:
        for key in ("wrong", "sesame"):
            page.get_by_label("API key", exact=True).fill(key)
            page.keyboard.press("Enter")
            if key == "wrong":
                expect(page.locator("#key-problem")).to_have_text("The server refused that key.")
        expect(page.get_by_role("dialog")).to_be_hidden()
        page.get_by_label("Temperature").fill("0.5")
        submit_request(page, json.dumps(schema).replace("a/b", r"a\/b"), SPECIAL_CHARACTERS)
        read_displayed_value(page)
        for tab, command in {"curl": ["bash"], "Python": [sys.executable]}.items():
            page.get_by_role("tab", name=tab).click()
            code = page.locator(f"#{tab.lower()}").text_content()
            assert "sesame" not in code
            environment = os.environ | {"STRICTSERVE_API_KEY": "sesame"}
            assert "hello" in subprocess.check_output(command, input=code, env=environment, encoding="utf-8")
        page.reload()
        expect(page.locator("#change-key")).to_be_visible()
        expect(page.locator("#input")).to_have_value(SPECIAL_CHARACTERS)
        expect(page.get_by_role("dialog")).to_be_hidden()
    assert len(backend.requests) == 3
    for backend_request in backend.requests:
        assert (backend_request.messages[-1].content, backend_request.sampling.temperature) == (SPECIAL_CHARACTERS, 0.5)
        assert json.dumps(backend_request.contract.schema) == json.dumps(schema)


def test_task_accepts_named_fields(open_playground):
    backend = ScriptedBackend('{"note": "hello"}')
    task = {"schema": NOTE_SCHEMA, "prompt": "Note {{ input.title }}", "description": "<b>Takes a note</b>"}
    with open_playground(create_pipeline({"m": backend}, tasks={"note": task})) as page:
        page.get_by_label("Task or example").select_option(label="note")
        expect(page.locator("#about")).to_have_text(task["description"])
        expect(page.locator("#grammar")).to_contain_text("note")
        page.get_by_label("Named fields").check()
        page.locator("#input").fill('{"title": "标题"}')
        page.get_by_role("button", name="Generate").click()
        assert read_displayed_value(page) == {"note": "hello"}
        assert backend.requests[0].messages[-1].content == "Note 标题"


def test_selecting_example_preserves_user_input(open_playground):
    with open_playground(create_pipeline({"m": ScriptedBackend('"a"')})) as page:
        submit_request(page, '{"type": "string", "format": "poem"}', "mine")
        expect(page.locator("#schema-problem")).to_contain_text("poem")
        for label in ("Calendar event", "Your own schema"):
            page.get_by_label("Task or example").select_option(label=label)
        expect(page.locator("#schema")).to_have_value('{"type": "string", "format": "poem"}')
        expect(page.locator("#input")).to_have_value("mine")


def test_errors_are_displayed_and_clear_the_value(open_playground):
    with open_playground(create_pipeline({"m": ScriptedBackend('["<i>", "<i>"]')})) as page:
        causes = {'{"type": ': "not valid JSON", '{"$ref": "#/nowhere"}': "$ref", '{"type":"strng"}': 'mean "string"?'}
        for schema, cause in (causes | dict.fromkeys(["[]", "42"], "is not a JSON Schema: write an object")).items():
            submit_request(page, schema, "text")
            expect(page.locator("#schema-problem")).to_contain_text(cause)
            expect(page.locator("#error")).to_contain_text(cause)
        submit_request(page, TAGS_SCHEMA, "text")
        expect(page.locator("#error .row code")).to_have_text("validation_failed")
        assert page.locator("#error pre").all_text_contents() == ['["<i>", "<i>"]'] * 3
        expect(page.locator("#value")).to_be_empty()
        expect(page.locator("#deferred")).to_contain_text("uniqueItems")


def test_page_supports_keyboard_ime_theme_and_narrow_viewport(open_playground):
    backend = ScriptedBackend()
    viewport = {"width": 360, "height": 700}
    with open_playground(create_pipeline({"m": backend}), color_scheme="dark", viewport=viewport) as page:
        page.locator("#input").dispatch_event("keydown", {"key": "Enter", "ctrlKey": True, "isComposing": True})
        expect(page.locator("#welcome")).to_be_visible()
        page.locator("#run").focus()
        for key in ("Tab", "ArrowRight"):
            page.keyboard.press(key)
        expect(page.locator("#grammar")).to_be_visible()
        assert page.evaluate("document.documentElement.scrollWidth") <= 360

        def is_dark():
            return int(re.search(r"\d+", page.evaluate("getComputedStyle(document.body).backgroundColor"))[0]) < 128

        assert is_dark()
        page.get_by_label("Switch between light and dark").click()
        page.reload()
        assert not is_dark()


def test_empty_input_shows_validation_error(open_playground):
    backend = ScriptedBackend('{"note": "made up"}')
    with open_playground(create_pipeline({"m": backend}, tasks={"note": {"schema": NOTE_SCHEMA}})) as page:
        for preset, text in {"note": "", "Support ticket": " \n"}.items():
            select_preset(page, preset)
            page.locator("#input").fill(text)
            page.get_by_role("button", name="Generate").click()
            expect(page.locator("#input-problem")).to_contain_text("Type or paste a text")
            expect(page.locator("#input")).to_be_focused()
            expect(page.locator("#welcome")).to_be_visible()
    assert backend.requests == []


def test_user_schema_persists_across_presets_and_reloads(open_playground):
    with open_playground(create_pipeline({"m": ScriptedBackend()}, tasks={"note": {"schema": NOTE_SCHEMA}})) as page:
        page.locator("#schema").fill(user_schema := json.dumps(TAGS_SCHEMA))
        for preset in ("note", "Calendar event"):
            select_preset(page, preset)
            page.reload()
            expect(page.locator("#preset :checked")).to_have_text(preset)
        page.locator("#schema").press("Space")
        edited_schema = page.locator("#schema").input_value()
        page.reload()
        for label, schema in {"Your own schema": user_schema, "Your own schema 2": edited_schema}.items():
            select_preset(page, label)
            expect(page.locator("#schema")).to_have_value(schema)


def test_task_schema_is_read_only_and_copyable(open_playground):
    with open_playground(create_pipeline({"m": ScriptedBackend()}, tasks={"note": {"schema": NOTE_SCHEMA}})) as page:
        select_preset(page, "note")
        expect(page.get_by_text("Read-only")).to_be_visible()
        page.locator("#schema").dispatch_event("paste")
        expect(page.locator("#read-only")).to_have_class(re.compile("refused"))
        page.get_by_role("button", name="Edit a copy").click()
        expect(page.locator("#schema")).to_be_editable()
        assert json.loads(page.locator("#schema").input_value()) == NOTE_SCHEMA


def test_task_selection_persists_after_listing_error_and_reports_removal(open_playground):
    backend = ScriptedBackend('{"note": "hello"}')
    tasks = {"note": {"schema": NOTE_SCHEMA, "prompt": "Note {{ input }}"}}
    with open_playground(create_pipeline({"m": backend}, tasks=tasks)) as page:
        select_preset(page, "note")
        page.route("**/v1/tasks", lambda route: route.fulfill(status=502))
        page.reload()
        expect(page.locator("#notice")).to_contain_text("could not be listed")
        expect(page.locator("#preset")).to_have_value("task:note")
        page.unroute("**/v1/tasks")
        page.locator("#input").fill("milk")
        expect(page.locator("#notice")).to_be_hidden()
        page.get_by_role("button", name="Generate").click()
        read_displayed_value(page)
        assert backend.requests[0].messages[-1].content == "Note milk"
        page.route("**/v1/tasks", lambda route: route.fulfill(json={"data": []}))
        page.reload()
        expect(page.locator("#notice")).to_contain_text("no longer has the task “note”")
        assert json.loads(page.locator("#schema").input_value()) == NOTE_SCHEMA


def test_response_persists_across_reload_and_is_marked_stale(open_playground):
    with open_playground(create_pipeline({"m": ScriptedBackend('{"note": "hello"}')})) as page:
        submit_request(page, build_object_schema(note=VERBATIM), "Say hello")
        read_displayed_value(page)
        page.reload()
        assert read_displayed_value(page) == {"note": "hello"}
        expect(page.locator("mark")).to_have_text("hello")
        select_preset(page, "Calendar event")
        assert read_displayed_value(page, "Old reply") == {"note": "hello"}
        page.reload()
        read_displayed_value(page, "Old reply")
        select_preset(page, "Your own schema")
        read_displayed_value(page)


def test_copy_button_copies_visible_text_or_is_disabled(open_playground):
    backend = ScriptedBackend(ScriptedOutput([HANG]), ScriptedOutput(['{"note": "', "half way", HANG]))
    with open_playground(create_pipeline({"m": backend}), permissions=CLIPBOARD) as page:
        expect(page.locator("#copy")).to_be_disabled()
        submit_request(page, NOTE_SCHEMA, "text")
        wait_until(lambda: backend.active)
        page.keyboard.press("Escape")
        expect(page.locator("#status-label")).to_have_text("Stopped")
        expect(page.locator("#copy")).to_be_disabled()
        submit_request(page, NOTE_SCHEMA, "text")
        expect(page.locator("#value")).to_contain_text("half way")
        page.keyboard.press("Escape")
        assert json.loads(copy_to_clipboard(page)) == {"note": "half way"}
        submit_request(page, "42", "text")
        expect(page.locator("#error")).to_be_visible()
        assert "42 is not a JSON Schema" in copy_to_clipboard(page)


def test_only_valid_api_key_is_stored_and_clears_error(open_playground):
    def submit_key(key):
        page.get_by_label("API key", exact=True).fill(key)
        page.keyboard.press("Enter")

    backend = ScriptedBackend('{"note": "hello"}')
    with open_playground(create_pipeline({"m": backend}), AccessControl(["sesame"])) as page:
        page.get_by_role("button", name="Cancel").click()
        submit_request(page, NOTE_SCHEMA, "text")
        expect(page.locator("#error")).to_contain_text("needs an API key")
        submit_key("sesame")
        for selector in ("#error", "#notice", "#key-dialog"):
            expect(page.locator(selector)).to_be_hidden()
        page.get_by_role("button", name="API key").click()
        submit_key("wrong")
        expect(page.locator("#key-problem")).to_have_text("The server refused that key.")
        page.keyboard.press("Escape")
        page.get_by_role("button", name="Generate").click()
        assert read_displayed_value(page) == {"note": "hello"}


def test_only_stop_button_cancels_even_with_invalid_form(open_playground):
    backend = ScriptedBackend(ScriptedOutput(['{"note": "', "half way", HANG]))
    with open_playground(create_pipeline({"m": backend})) as page:
        page.locator("#schema").fill(json.dumps(NOTE_SCHEMA))
        page.get_by_role("button", name="Generate").dblclick()
        expect(page.locator("#value")).to_contain_text("half way")
        page.get_by_label("Max tokens").press("Enter")
        page.get_by_label("Temperature").fill("7")
        expect(page.locator("#status-label")).to_have_text("Writing…")
        assert (len(backend.requests), backend.active) == (1, 1)
        page.get_by_role("button", name="Stop").click()
        wait_until(lambda: backend.active == 0)
        page.get_by_label("Temperature").fill("")
        expect(page.locator("#status-label")).to_have_text("Stopped")
    assert len(backend.requests) == 1
