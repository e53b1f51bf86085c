"""Long texts and documents, through the API, the clients and the commands."""

import json

import pytest

import serving
from serving.client.blocking import BlockingClient
from serving.client.local import LocalSession
from serving.errors import InvalidRequest, ValidationFailed
from tests.api.support import assert_error, build_chat_body, create_pipeline, parse_sse_events, run_test_server
from tests.cli.support import command_fixture  # noqa: F401
from tests.files import samples
from tests.pipeline.chunking.support import CONTRACT, FILLER, ContractBackend

PAGES = [
    f"{FILLER * 2}{sentence}\n\n{FILLER}"
    for sentence in ("Dr Ann signs.", "The fee is 40.", "Dr Bob and Dr Ann agree.")
]
TEXT = "\f".join(PAGES)
VALUE = {"people": ["Ann", "Bob"], "fee": 40}


@pytest.fixture(scope="module")
def http():
    with run_test_server(create_pipeline({"m": ContractBackend()})) as http:
        yield http


@pytest.fixture(params=["remote", "local"])
def client(request, http):
    local = request.param == "local"
    with (
        BlockingClient(LocalSession(create_pipeline({"m": ContractBackend()})))
        if local
        else serving.Client(str(http.base_url)) as client
    ):
        yield client


def test_context_overflow_error_suggests_split(http):
    body = {"schema": CONTRACT, "input": TEXT}
    assert (
        "split: true" in assert_error(http.post("/v1/generate", json=body), 400, "context_length_exceeded")["message"]
    )
    reply = http.post("/v1/generate", json=body | {"split": True}).json()
    assert (reply["data"], reply["pages"], "needs_review" in reply) == (
        VALUE,
        {"/people/0": 1, "/fee": 2, "/people/1": 3},
        False,
    )
    assert [TEXT[start:stop] for start, stop in reply["spans"].values()] == ["Ann", "40", "Bob"]
    [(name, last_event)] = parse_sse_events(http.post("/v1/generate", json=body | {"split": True, "stream": True}))
    assert (name, last_event["data"]) == ("result", VALUE)
    assert_error(http.post("/v1/generate", json=body | {"input": TEXT * 300, "part_size": 200}), 413, "too_large")
    assert_error(http.post("/v1/chat/completions", json=build_chat_body(split=True)), 400, "invalid_request")


def test_only_oversized_input_is_split_and_chunks_run_concurrently():
    backend = ContractBackend(context_length=10_000)
    with BlockingClient(LocalSession(create_pipeline({"m": backend}))) as client:
        assert (client.generate(CONTRACT, TEXT, split=True), len(backend.requests)) == (VALUE, 1)
        assert client.generate(CONTRACT, TEXT, part_size=1000) == VALUE
        assert backend.max_active == 8
        backend.context_length = 600
        assert client.generate(CONTRACT, TEXT, split=True) == VALUE


def test_conflicting_chunk_values_are_reported(client):
    text = f"{TEXT}\n\nThe fee is 55."
    with pytest.warns(serving.LossWarning, match=r"/fee: parts disagree \(kept 40, not 55\)") as recorded_warnings:
        assert client.generate(CONTRACT, text, split=True) == VALUE
    reply = recorded_warnings[0].message.reply
    [(start, stop)] = reply.disagreements["/fee"][1].parts
    assert (reply.needs_review, "55" in text[start:stop]) == (True, True)


def test_field_missing_from_all_chunks_is_not_generated(client):
    with pytest.raises(ValidationFailed, match=r"merged from all chunks is invalid: /fee"):
        client.generate(CONTRACT, TEXT.replace("fee is", "fee was"), split=True)


def test_item_classified_negative_is_dropped_and_reported():
    backend, text = ContractBackend(), f"Dr Who waits. {TEXT} Dr Who leaves."
    with BlockingClient(LocalSession(create_pipeline({"m": backend}))) as client:
        reply = client.reply(CONTRACT, text, split=True)
    assert (reply.data, reply.losses) == (VALUE, ["/people: dropped (the model wanted 'Who')"])
    assert {pointer: text[slice(*span)] for pointer, span in reply.spans.items()} == {
        "/people/0": "Ann",
        "/people/1": "Bob",
        "/fee": "40",
    }
    assert (reply.needs_review, len(backend.questions)) == (True, 3)  # one per distinct name
    assert reply.usage.completion_tokens == len(backend.requests) + 3


def test_chunked_input_is_null_only_if_no_chunk_is_relevant(client):
    nullable_schema = {"anyOf": [CONTRACT, {"type": "null"}]}
    assert client.generate(nullable_schema, TEXT, part_size=1000) == VALUE
    assert client.generate(nullable_schema, TEXT.replace("fee is", "fee was"), part_size=1000) is None


def test_path_input_is_chunked_by_default(client, tmp_path):
    file = samples.write_pdf(tmp_path / "a.pdf", *PAGES, samples.SCAN)
    reply, missing, word = client.batch(
        CONTRACT, [file, tmp_path / "b.pdf", samples.write_docx(tmp_path / "c.docx", *PAGES)]
    )
    assert (reply.data, word.data, type(missing)) == (VALUE, VALUE, InvalidRequest)
    for actual_reply in (reply, client.reply(CONTRACT, file)):
        assert (actual_reply.pages["/people/1"], actual_reply.unread_pages, actual_reply.needs_review) == (
            3,
            (4,),
            True,
        )
    assert serving.read_document(file).text[slice(*reply.spans["/people/1"])] == "Bob"


def test_chunked_file_has_one_journal_entry(command, tmp_path):
    command.use_backend(ContractBackend())
    command.write_config(schema=CONTRACT)
    samples.write_pdf(tmp_path / "a.pdf", *PAGES, "The fee is 55.")
    command_result = command("extract", "--task", "t", "--file", "a.pdf", "--details")
    assert (json.loads(command_result.stdout)["pages"]["/people/1"], "parts disagree" in command_result.stderr) == (
        3,
        True,
    )
    entry = json.loads(command("review", "list", "--json").stdout)  # one entry; none for a chunk or the first attempt
    assert (entry["reason"], entry["input"].count("\f"), json.loads(entry["value"])) == ("disagreement", 4, VALUE)
    assert json.loads(command("review", "replay", 1).stdout) == VALUE
    with pytest.raises(InvalidRequest, match="--split"):
        command("extract", "--task", "t", "--file", "a.pdf", "--no-split")


def test_batch_reads_directory_of_documents(command, tmp_path):
    command.use_backend(ContractBackend())
    command.write_config(schema=CONTRACT)
    (tmp_path / "in").mkdir()
    samples.write_pdf(tmp_path / "in/a.pdf", *PAGES)
    samples.write_pdf(tmp_path / "in/b.pdf", samples.SCAN)
    command.write_file("in/c.html", "".join(f"<p>{page}</p>" for page in PAGES))
    command.write_file("in/~$d.docx", "")
    assert command("batch", "in", "-o", "out.jsonl", "--task", "t").exit_code == 3
    pdf, scan, html = command.read_json_lines("out.jsonl")
    assert (pdf["data"], pdf["pages"]["/people/1"], html["data"]) == (VALUE, 3, VALUE)
    assert scan["error"]["message"].startswith("b.pdf is a scan")
