import io
from base64 import b64encode
from concurrent.futures import ThreadPoolExecutor

import docx
import pytest
from fpdf import FPDF

import grammars
from serving.api.access import AccessControl
from serving.api.native import upload
from serving.api.playground import PATHS
from tests.api.support import (
    NOTE_SCHEMA,
    TAGS_SCHEMA,
    ScriptedBackend,
    assert_error,
    create_pipeline,
    run_test_server,
    wait_until,
)


def test_only_static_files_skip_authentication():
    with run_test_server(create_pipeline({"m": ScriptedBackend()}), AccessControl(["secret"])) as http:
        assert {"/", "/playground/main.js"} < PATHS
        for path in PATHS:
            policy = http.get(path).raise_for_status().headers["content-security-policy"]
            assert policy.startswith("default-src 'none';")
            assert "unsafe" not in policy
        assert_error(http.get("/playground/__init__.py"), 401, "invalid_api_key")
        assert_error(http.post("/v1/grammar", json={"schema": NOTE_SCHEMA}), 401, "invalid_api_key")
        assert_error(upload_file(http, "a.txt", b"Hello"), 401, "invalid_api_key")


def test_grammar_route_accepts_schema_or_task(http, backend):
    expected = {"gbnf": grammars.compile(NOTE_SCHEMA).gbnf, "deferred": [], "warnings": []}
    assert http.post("/v1/grammar", json={"task": "note"}).json() == expected
    deferred = http.post("/v1/grammar", json={"schema": TAGS_SCHEMA}).json()["deferred"]
    assert deferred == [{"pointer": "", "keyword": "uniqueItems"}]
    assert_error(http.post("/v1/grammar", json={"schema": {"$ref": "#/nowhere"}}), 400, "unsupported_schema")
    assert_error(http.post("/v1/grammar", json={}), 400, "invalid_request")
    assert backend.requests == []


@pytest.mark.parametrize(
    ("schema", "expected_hint"),
    [
        ({"type": "strng"}, '"strng" is not a type (did you mean "string"?): the types are object, array, string'),
        (
            {"properties": {"a": {"type": ["int", "null"]}}},
            'type at /properties/a: "int" is not a type (did you mean "integer"?)',
        ),
        ({"type": "object", "properties": {"a": {"type": "date"}}}, 'write "type": "string", "format": "date"'),
        ({"type": "object", "properties": {"a": "number"}}, 'write an object, such as {"type": "number"}'),
        ({"type": "array", "items": "string"}, 'expected a schema, such as {"type": "string"}, not "string"'),
        ({"type": "string", "maxLength": -1.5}, "expected a non-negative integer, not -1.5"),
        ({"anyOf": []}, "expected a list of one or more schemas"),
        ([], "schema: [] is not a JSON Schema: write an object"),
        (42, "schema: 42 is not a JSON Schema: write an object"),
    ],
)
def test_malformed_schema_error_suggests_fix(http, schema, expected_hint):
    response = http.post("/v1/grammar", json={"schema": schema})
    assert response.status_code == 400
    assert expected_hint in response.json()["error"]["message"]


def upload_file(http, name, data, **fields):
    return http.post("/v1/text", json={"name": name, "data": b64encode(data).decode()} | fields)


def test_upload_is_converted_to_text(http):
    pdf, word = FPDF(), docx.Document()
    pdf.add_page()
    pdf.set_font("helvetica")
    pdf.cell(text="Total: 40")
    word.add_paragraph("合计 40")
    word.save(docx_buffer := io.BytesIO())
    assert upload_file(http, "Bill.PDF", pdf.output()).json() == {"text": "Total: 40\n\f", "unread_pages": []}
    assert upload_file(http, "账单.docx", docx_buffer.getvalue()).json()["text"] == "合计 40"
    html = "<p>合计 <b>40".encode("gb18030")
    assert upload_file(http, "in/a folder.html", html, encoding="gb18030").json()["text"] == "合计 40"


@pytest.mark.parametrize(
    ("name", "data", "param", "cause"),
    [
        ("bill.pdf", b"%PDF-1.4", "data", "bill.pdf is corrupt or is not a PDF file"),
        ("bill.txt", "合计".encode("gb18030"), "encoding", "bill.txt is not utf-8 text"),
        ("bill.txt", b" \n", "data", "bill.txt has no text"),
        ("bill.txt", b"", "data", "bill.txt is empty"),
    ],
)
def test_unreadable_upload_error_names_file_and_cause(http, name, data, param, cause):
    error = assert_error(upload_file(http, name, data), 400, "invalid_request")
    assert (error["param"], error["message"][: len(cause)]) == (param, cause)
    assert "--" not in error["message"]


def test_upload_limits_are_enforced(http, monkeypatch):
    assert_error(upload_file(http, "a.txt", b"a" * 7 * 2**20), 413, "too_large")
    response = http.post("/v1/text", json={"name": "a", "data": "好"})
    assert assert_error(response, 400, "invalid_request")["param"] == "data"
    monkeypatch.setattr(upload, "_WORKER_ARGS", ("no_such_module",))
    assert "too much memory" in assert_error(upload_file(http, "a.pdf", b"a"), 400, "invalid_request")["message"]
    hanging_worker = ("timeit", "import time; time.sleep(600)")
    for name, value in {"_WORKER_ARGS": hanging_worker, "_READ_TIMEOUT_SECONDS": 1, "_MAX_CONCURRENT_READS": 1}.items():
        monkeypatch.setattr(upload, name, value)
    with ThreadPoolExecutor() as executor:
        pending_upload = executor.submit(upload_file, http, "a.pdf", b"a")
        wait_until(lambda: upload._active_reads)
        assert_error(upload_file(http, "b.pdf", b"b"), 429, "overloaded")
        assert "seconds to read" in assert_error(pending_upload.result(), 400, "invalid_request")["message"]
    assert not upload._active_reads
