"""Lossy interventions, conflicts and empty inputs are reported by every command and client."""

import json
import warnings

import pytest

import serving
from serving.client.blocking import BlockingClient
from serving.client.local import LocalSession
from serving.errors import InvalidRequest, ValueConflict
from serving.types.generation import Delta, Intervention
from tests.api.support import (
    NOTE_SCHEMA,
    ScriptedBackend,
    ScriptedOutput,
    assert_error,
    create_pipeline,
    run_test_server,
)

LOSS = ScriptedOutput([Delta('{"note": "x"}', interventions=(Intervention("overridden", "/note", "250"),))])
NORMALIZED = ScriptedOutput([Delta('{"note": "x"}', interventions=(Intervention("respelt", "/note"),))])
CONFLICT = ScriptedOutput([ValueConflict("/note: 250 is too long", pointer="/note", keyword="maxLength", text="250")])
LOSS_MESSAGE = "/note: overridden (the model wanted '250')"


def test_extract_reports_loss_in_warning_and_journal(command):
    backend = command.use_backend(ScriptedBackend(LOSS, NORMALIZED))
    assert command("extract", "--task", "t", "--on-conflict", "force", "250").stderr == f"warning: {LOSS_MESSAGE}\n"
    assert backend.requests[0].on_conflict == "force"
    assert command("extract", "--task", "t", "250").stderr == "note: /note: respelt\n"
    entry = json.loads(command("review", "list", "--json").stdout)
    assert (entry["reason"], entry["message"]) == ("overridden", LOSS_MESSAGE)
    assert command("review", "show", 1).stdout.count(LOSS_MESSAGE) == 2


def test_conflict_is_journaled_and_replayable_with_force(command):
    backend = command.use_backend(ScriptedBackend(CONFLICT, CONFLICT, LOSS))
    for arguments in (["extract", "--task", "t", "250"], ["review", "replay", 1]):
        with pytest.raises(ValueConflict):
            command(*arguments)
    assert "value_conflict" in command("review", "list").stdout
    assert LOSS_MESSAGE in command("review", "replay", 1, "--on-conflict", "force").stderr
    assert backend.requests[-1].on_conflict == "force"


def test_batch_counts_losses_and_isolates_conflicts(command):
    command.use_backend(ScriptedBackend(LOSS, CONFLICT, NORMALIZED))
    command.write_file("in.jsonl", '"a"\n"b"\n"c"\n')
    for _ in range(2):  # the second run reads the counts from the progress file
        result = command("batch", "in.jsonl", "-o", "out.jsonl", "--task", "t", "--concurrency", 1)
        assert "3 rows, of which 1 failed, and 1 had something lost or replaced" in result.stderr
    lossy_row, conflict, _ = command.read_json_lines("out.jsonl")
    assert (lossy_row["needs_review"], lossy_row["interventions"][0]["wanted"]) == (True, "250")
    assert conflict["error"].items() >= {"code": "value_conflict", "pointer": "/note", "text": "250"}.items()


def test_batch_preserves_number_precision_and_parses_nan_as_null(command):
    backend = command.use_backend(ScriptedBackend('{"note": "x"}'))
    command.write_file("in.jsonl", '{"eth": 1.000000000000000001, "stars": NaN}\n{"eth": Infinity}\n')
    command("batch", "in.jsonl", "-o", "out.jsonl", "--task", "t")
    assert backend.requests[0].messages[-1].content == '{"eth": 1.000000000000000001, "stars": null}'
    first, second = command.read_json_lines("out.jsonl")
    assert (first["stars"], "infinity" in second["error"]["message"]) == (None, True)
    with run_test_server(create_pipeline({"m": backend}, tasks={"t": {"schema": NOTE_SCHEMA}})) as http:
        command("batch", "in.jsonl", "-o", "remote.jsonl", "--task", "t", "--url", http.base_url)
    assert command.read_json_lines("remote.jsonl") == [first, second]


def test_eval_fails_conflict_and_skips_empty_case(command):
    command.use_backend(ScriptedBackend(CONFLICT))
    command.write_file("cases.jsonl", '{"input": "250", "expected": {"note": "x"}}\n{"input": " ", "expected": null}')
    result = command("eval", "cases.jsonl", "--task", "t", "--format", "json")
    [score] = json.loads(result.stdout)["scores"]
    assert (score["cases"], score["valid"], score["worst"][0]["got"]) == (1, 0, "250")
    assert "their input is empty: 1" in result.stderr


def test_generate_emits_loss_warning_only_for_losses():
    backend = ScriptedBackend()
    with run_test_server(create_pipeline({"m": backend})) as http:
        local_client = BlockingClient(LocalSession(create_pipeline({"m": backend})))
        for client in (serving.Client(str(http.base_url)), local_client):
            backend.set_outputs(LOSS, LOSS, NORMALIZED)
            with (
                client,
                warnings.catch_warnings(
                    record=True, action="always", category=serving.LossWarning
                ) as recorded_warnings,
            ):
                assert client.generate(NOTE_SCHEMA, "250", on_conflict="force") == {"note": "x"}
                assert client.reply(NOTE_SCHEMA, "250").losses == [LOSS_MESSAGE]
                client.generate(NOTE_SCHEMA, "250")
            [warning] = [item for item in recorded_warnings if item.category is serving.LossWarning]
            assert (warning.filename, LOSS_MESSAGE in str(warning.message)) == (__file__, True)
            assert (warning.message.reply.needs_review, backend.requests[0].on_conflict) == (True, "force")


def test_empty_input_is_rejected_by_api_and_client():
    backend, empty_inputs = (
        ScriptedBackend('{"note": "x"}'),
        ["", " \n\u3000\u200b", {}, {"a": " ", "b": None, "c": [{}]}],
    )
    pipeline = create_pipeline({"m": backend}, tasks={"t": {"schema": NOTE_SCHEMA, "prompt": "Note: {{ input }}"}})
    with run_test_server(pipeline) as http, serving.Client(str(http.base_url)) as client:
        for blank in empty_inputs:
            assert_error(http.post("/v1/tasks/t", json={"input": blank, "stream": True}), 400, "invalid_request")
            with pytest.raises(InvalidRequest, match="the input is empty"):
                client.generate(NOTE_SCHEMA, blank)
        body = {"messages": [{"role": "user", "content": ""}]}
        assert_error(http.post("/v1/tasks/t", json=body), 400, "invalid_request")
        *rejected, zero_reply = client.batch("t", [*empty_inputs, {"a": 0}])
    assert [type(item) for item in rejected] == [InvalidRequest] * 4
    assert (zero_reply.data, len(backend.requests)) == ({"note": "x"}, 1)
