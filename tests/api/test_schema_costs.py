"""The compiled-schema cache, and the cost of compiling a new schema."""

import asyncio
import gc
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

import grammars
from grammars import cache, contract
from grammars.lexemes import patterns
from serving.api.access import AccessControl
from serving.backends.vllm.request_builder import build_suffix_gbnf
from serving.pipeline.contracts import schema_sandbox
from serving.pipeline.contracts.schema_cache import SchemaCache, TenantSchemaCache
from tests.api.support import (
    NOTE_SCHEMA,
    ScriptedBackend,
    build_chat_body,
    build_function_tool,
    create_pipeline,
    run_test_server,
)

PATTERN_SCHEMA = {"properties": {"note": {"pattern": "^h"}}}


def post_generate(http, schema, **options):
    http.post("/v1/generate", json={"schema": schema, "input": "hi"}, **options).raise_for_status()


def test_cache_is_bounded_by_bytes_and_entry_count():
    lru_cache = cache.LruCache(1000)
    for key in "abc":
        lru_cache.put(key, key, 400)
        lru_cache.get("a")
    assert [lru_cache.get(key) for key in "abc"] == ["a", None, "c"]
    lru_cache.put("huge", "huge", 5000)
    assert [lru_cache.get(key) for key in ("a", "c", "huge")] == [None, None, "huge"]
    for number in range(257):
        lru_cache.put(number, number, 1)
    assert [lru_cache.get(0), lru_cache.get(1)] == [None, 1]


def test_memory_estimate_includes_validator_regexes():
    schema = {"properties": {name: {"pattern": rf"^\p{{L}}{{1,99}}{name}$"} for name in "abcd"}}  # 19 MiB
    assert grammars.json_schema(schema).memory_bytes > 6 * 2**20


@pytest.mark.anyio
async def test_schema_is_compiled_once_until_evicted():
    contracts, calls = TenantSchemaCache(SchemaCache(2**21), ""), []

    def compile_and_record_call(source):
        calls.append(source)
        compiled_schema = grammars.json_schema({})
        compiled_schema.memory_bytes = 100 * 2**20
        return compiled_schema

    await asyncio.gather(*(contracts.compile_schema("a", "schema", compile_and_record_call) for _ in range(20)))
    for source in "abacab":
        await contracts.compile_schema(source, "schema", compile_and_record_call)
    assert calls == list("abcb")
    contracts.cache.close()


def test_evicted_contract_is_garbage_collected(monkeypatch):
    monkeypatch.setattr(cache, "_MAX_ENTRIES", 1)
    backend = ScriptedBackend('{"note": "hi"}')
    with run_test_server(create_pipeline({"m": backend})) as http:
        post_generate(http, NOTE_SCHEMA)
        first = weakref.ref(backend.requests.pop().contract)
        first().byte_matcher()
        post_generate(http, NOTE_SCHEMA | {"title": "Another"})
        gc.collect()
        assert first() is None


@pytest.mark.parametrize(
    ("path", "body", "output"),
    [
        ("/v1/generate", {"schema": NOTE_SCHEMA, "input": "hi"}, '{"note": "hi"}'),
        ("/v1/chat/completions", build_chat_body(guided_json=NOTE_SCHEMA), '{"note": "hi"}'),
        ("/v1/chat/completions", build_chat_body(guided_regex="h."), "hi"),
        ("/v1/chat/completions", build_chat_body(guided_choice=["hi"]), "hi"),
        ("/v1/chat/completions", build_chat_body(guided_grammar='root ::= "hi"'), "hi"),
        ("/v1/chat/completions", build_chat_body(tools=[build_function_tool("note", NOTE_SCHEMA)]), '{"answer": "hi"}'),
        ("/v1/responses", {"input": "hi", "text": {"format": {"type": "json_object"}}}, "{}"),
    ],
)
def test_contract_cache_is_per_tenant(path, body, output):
    backend = ScriptedBackend(output)
    with run_test_server(create_pipeline({"m": backend}), AccessControl(["one", "two"])) as http:
        for key in ("one", "two", "one"):
            http.post(path, json=body, headers={"authorization": f"Bearer {key}"}).raise_for_status()
    first, other, repeated = (request.contract for request in backend.requests)
    assert first is repeated
    assert first is not other


def test_pattern_cache_is_per_tenant(monkeypatch):
    parsed_patterns, parser = [], patterns._Parser
    monkeypatch.setattr(patterns, "_Parser", lambda *args: parsed_patterns.append(args[0]) or parser(*args))
    counts = []
    pipeline = create_pipeline({"m": ScriptedBackend('{"note": "hi"}')})
    with run_test_server(pipeline, AccessControl(["one", "two"], local=False)) as http:
        for title, key in enumerate(("one", "one", "two", "two")):
            schema = {"title": str(title), "properties": {"note": {"pattern": "^hi|unseen"}}}
            post_generate(http, schema, headers={"authorization": f"Bearer {key}"})
            counts.append(parsed_patterns.count("^hi|unseen"))
    assert counts == [1, 1, 2, 2]


@pytest.mark.anyio
async def test_gbnf_is_serialized_lazily_off_the_event_loop(monkeypatch):
    serializer_threads, store = [], SchemaCache(1000)
    monkeypatch.setattr(contract, "to_gbnf", lambda _: serializer_threads.append(threading.current_thread()))
    schema = await TenantSchemaCache(store, "").compile_schema({"type": "string", "x-verbatim": True}, "schema")
    grounded = await store.bind_input(schema, "a few words")
    store.close()
    assert not serializer_threads
    await build_suffix_gbnf(grounded.relaxed_grammar, "")
    [serializer_thread] = serializer_threads
    assert serializer_thread is not threading.current_thread()


@pytest.mark.parametrize(
    ("schema", "uses_worker"),
    [
        (NOTE_SCHEMA, False),
        ({"properties": {"day": {"format": "date"}, "age": {"minimum": 0, "maximum": 120.5}}}, False),
        (PATTERN_SCHEMA, True),
        ({"maximum": 1e300}, True),
        ({"anyOf": [NOTE_SCHEMA]}, True),
        ({"additionalProperties": {"type": "string"}}, True),
        ({"$defs": {"note": NOTE_SCHEMA}, "$ref": "#/$defs/note"}, True),
        (NOTE_SCHEMA | {"description": "long " * 1000}, True),
    ],
)
def test_only_small_simple_schemas_skip_compile_worker(monkeypatch, schema, uses_worker):
    worker_jobs = []
    monkeypatch.setattr(schema_sandbox._CompileWorkerPool, "check_limits", lambda *job: worker_jobs.append(job))
    with run_test_server(create_pipeline({"m": ScriptedBackend()})) as http:
        http.post("/v1/grammar", json={"schema": schema}).raise_for_status()
    assert len(worker_jobs) == uses_worker


def test_sequential_requests_reuse_one_compile_worker(monkeypatch):
    existing_children = set(psutil.Process().children())
    schemas = [PATTERN_SCHEMA | {"title": str(number)} for number in range(9)]
    with run_test_server(create_pipeline({"m": ScriptedBackend('{"note": "hi"}')})) as http:
        for schema in schemas[:3]:
            post_generate(http, schema)
        assert len(set(psutil.Process().children()) - existing_children) == 1
        with ThreadPoolExecutor() as executor:
            list(executor.map(lambda schema: post_generate(http, schema), schemas[3:8]))
        monkeypatch.setattr(schema_sandbox, "_IDLE_TIMEOUT_SECONDS", 0)
        post_generate(http, schemas[8])
        assert len(set(psutil.Process().children()) - existing_children) == 1
