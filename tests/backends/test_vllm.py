"""Cases that a real vLLM cannot reproduce on demand: other versions, restarts and failures."""

import asyncio
import json
import re
from dataclasses import asdict, dataclass, replace

import pytest
from aiohttp import web

import grammars
from benchmarks.fake_vllm import MODEL, OUTPUT_TEXT, OUTPUT_TOKENS, SCHEMA, FakeVllm, encode_event, encode_events
from serving.backends.vllm.backend import VllmBackend
from serving.backends.vllm.guarded_stream import generate_with_guard
from serving.backends.wire import ChunkParser
from serving.config.remote import VllmConfig
from serving.errors import BackendUnavailable, ContextLengthExceeded, InvalidRequest, Overloaded
from serving.types.generation import BackendRequest, Delta, FinishEvent, Message, SamplingParams, Usage
from tests.outcome import collect_events
from tests.router.support import make_request, wait_until

pytestmark = pytest.mark.anyio


@pytest.fixture
async def connect(fake):
    backends = []

    async def build_backend(**settings):
        backends.append(VllmBackend("vllm", MODEL, VllmConfig(url=fake.url, **settings), fake.url))
        await backends[-1].start()
        return backends[-1]

    yield build_backend
    for backend in backends:
        await backend.aclose()


@pytest.mark.parametrize("version", ["0.32.0", "0.12.0", "0.1.dev9000+g1a2b3c"])
async def test_grammar_is_sent_as_structured_outputs(fake, connect, version):
    fake.version = version
    assert (await collect_events((await connect()).generate(make_request()))).text == OUTPUT_TEXT
    assert "structured_outputs" in fake.requests[0]


async def test_server_that_ignores_grammars_is_never_ready(fake, connect):
    fake.constraint_field = "nothing"
    backend = await connect()
    health = await backend.get_health()
    assert not health.ready
    assert "did not enforce the probe's" in health.detail
    with pytest.raises(BackendUnavailable):
        await collect_events(backend.generate(make_request()))
    assert not fake.requests


@pytest.mark.parametrize("system", ["shown", "dropped", "refused"])
async def test_system_message_is_merged_if_template_lacks_system_role(fake, connect, system):
    fake.system = system
    await collect_events(
        (await connect()).generate(make_request(messages=(Message("system", "Schema"), Message("user", "Text"))))
    )
    capture_request_body = [(message["role"], message["content"]) for message in fake.requests[0]["messages"]]
    assert capture_request_body == (
        [("system", "Schema"), ("user", "Text")] if system == "shown" else [("user", "Schema\n\nText")]
    )


async def test_special_token_cache_is_isolated_per_tenant(fake, connect):
    backend, tokenize_counts = await connect(), []
    for tenant in ("a", "a", "b"):
        fake.tokenize_count = 0
        await collect_events(backend.generate(make_request("A <b> tag", tenant=tenant)))
        tokenize_counts.append(fake.tokenize_count)
    assert tokenize_counts == [1, 0, 1]


async def test_wrong_model_name_is_reported_in_health_detail(connect):
    assert "has the models fake, not other" in (await (await connect(model="other")).get_health()).detail


async def test_restart_between_health_checks_is_detected(fake, connect):
    backend = await connect()
    fake.started, fake.constraint_field = fake.started + 1, "nothing"

    async def is_unready():
        return not (await backend.get_health()).ready

    await wait_until(is_unready)


async def test_load_balanced_servers_remain_ready(fake, connect):
    backend = await connect()
    for check in range(30):
        fake.started = check % 3
        assert (await backend.get_health()).ready


async def test_restarted_server_is_probed_again(fake, connect):
    backend = await connect()
    probes = fake.probe_count
    assert (await backend.get_health()).ready
    assert fake.probe_count == probes

    await fake.stop()
    assert not (await backend.get_health()).ready
    await fake.start(int(fake.url.rpartition(":")[2]))
    assert not (await backend.get_health()).ready

    async def is_ready():
        return (await backend.get_health()).ready

    await wait_until(is_ready)
    assert fake.probe_count > probes
    assert (await collect_events(backend.generate(make_request()))).text == OUTPUT_TEXT


@pytest.mark.parametrize("fault", ["garbage", "error", "abort", "cut", "stall"])
async def test_stream_fault_raises_backend_unavailable(fake, connect, fault):
    backend = await connect(stall_seconds=1)
    fake.fault = fault
    with pytest.raises(BackendUnavailable):
        await collect_events(backend.generate(make_request()))


@pytest.mark.parametrize(
    ("status", "message", "error"),
    [
        (400, "This model's maximum context length is 1024 tokens.", ContextLengthExceeded),
        (400, "Invalid grammar specification.", InvalidRequest),
        (401, "Unauthorized", BackendUnavailable),
        (429, "Slow down", Overloaded),
        (503, "The engine is currently busy and cannot accept new requests.", Overloaded),
        (503, "The engine has reached its prefill token backlog limit.", Overloaded),
        (503, "no healthy upstream", BackendUnavailable),
        (500, "Engine dead", BackendUnavailable),
    ],
)
async def test_http_error_maps_to_exception_type(fake, connect, status, message, error):
    fake.script.append((status, message))
    with pytest.raises(error) as exc_info:
        await collect_events((await connect()).generate(make_request()))
    assert exc_info.type is error


async def test_max_tokens_above_context_length_is_retried_without_limit(fake, connect):
    fake.script.append((400, "'max_tokens' is too large. This model's maximum context length is 1024 tokens"))
    assert (await collect_events((await connect()).generate(make_request(max_tokens=5000)))).text == OUTPUT_TEXT
    assert [request["max_tokens"] for request in fake.requests] == [5000, None]


async def test_overloaded_backend_rejects_and_closed_stream_releases_slot(fake, connect):
    backend = await connect(slots=1, queue=5)
    fake.fault = "stall"
    stream = backend.generate(make_request(stream=True))
    await anext(stream)
    with pytest.raises(Overloaded):
        await collect_events(backend.generate(make_request()))
    await stream.aclose()
    await wait_until(lambda: fake.running == 0)
    fake.fault = ""
    assert (await collect_events(backend.generate(make_request()))).text == OUTPUT_TEXT

    fake.waiting = 5
    assert (await backend.get_health()).queued == 5
    with pytest.raises(Overloaded):
        await collect_events(backend.generate(make_request()))


async def test_sampling_params_and_hashed_tenant_are_sent(fake, connect):
    sampling = SamplingParams(temperature=0.5, top_p=0.9, top_k=7, min_p=0.1, repetition_penalty=1.1, seed=3)
    await collect_events((await connect()).generate(make_request(sampling=sampling, tenant="a/secret@key")))
    (body,) = fake.requests
    assert asdict(sampling).items() <= body.items()
    assert body["cache_salt"].isalnum()
    assert "secret" not in json.dumps(body)


@pytest.mark.parametrize(
    ("version", "requested", "budget"), [("0.32.0", 64, 64), ("0.32.0", 0, None), ("0.12.0", 64, None)]
)
async def test_thinking_is_disabled_unless_budget_is_enforceable(fake, connect, version, requested, budget):
    fake.version = version
    await collect_events((await connect()).generate(make_request(reasoning_tokens=requested)))
    (body,) = fake.requests
    assert body.get("thinking_token_budget") == budget
    assert body.get("chat_template_kwargs", {}).get("enable_thinking", True) is bool(budget)


@dataclass
class FakeVllmWithTokenizer(FakeVllm):
    """Has a tokenizer and a chat template, and accepts prompts as token IDs."""

    tags: str = "<think> </think>"
    prompt_suffix: str = ""  # the end of the rendered prompt when thinking is disabled
    rejected_field: str = "thinking_token_budget"  # like a server without a reasoning parser

    def detokenize(self, tokens):
        return "".join(self.tags.split()[-token - 1] if token < 0 else chr(token) for token in tokens)

    async def _handle_tokenize(self, request):
        body, tags = await request.json(), self.tags.split()
        text = body.get("prompt") or "".join(m["content"] for m in body["messages"]) + "AI:" + self.prompt_suffix
        pieces = re.findall("|".join([*map(re.escape, tags), "(?s:.)"]), text)
        tokens = [-tags.index(piece) - 1 if piece in tags else ord(piece) for piece in pieces]
        token_strings = [piece.replace("\n", "Ċ") for piece in pieces]
        return web.json_response(
            {"count": len(tokens), "tokens": tokens, "token_strs": token_strings, "max_model_len": 999}
        )

    async def _handle_chat(self, request):
        if self.rejected_field in await request.json():
            return web.json_response({"error": {"message": f"{self.rejected_field} is not supported"}}, status=400)
        return await super()._handle_chat(request)

    async def _handle_metadata(self, request):
        if request.path != "/v1/completions":
            return await super()._handle_metadata(request)
        body = await request.json()
        if self.detokenize(body["prompt"]).startswith("Say hello."):
            return self._handle_probe(body)
        self.requests.append(body)
        return web.Response(body=b"".join(encode_events(["Hi"])), content_type="text/event-stream")


async def capture_request_body(server, **options):
    """Return the body that `server` receives for a choice request, modified by `options`."""
    await server.start()
    backend = VllmBackend("vllm", MODEL, VllmConfig(url=server.url), server.url)
    try:
        await backend.start()
        choice = grammars.choice(["Hi", "Oh <think>Hi"])
        await collect_events(backend.generate(replace(BackendRequest((Message("user", "Go."),), choice), **options)))
    finally:
        await backend.aclose()
        await server.stop()
    return server.requests[0]


EMPTY_REASONING_BLOCK = "<think>\n\n</think>\n\n"
CHANNELS = "<|channel|> <|message|>"


@pytest.mark.parametrize(
    ("settings", "options", "expected_suffix"),
    [
        pytest.param({"prompt_suffix": "<think>\n"}, {}, EMPTY_REASONING_BLOCK, id="a template that always opens"),
        pytest.param(
            {"prompt_suffix": EMPTY_REASONING_BLOCK, "rejected_field": ""},
            {"prefix": "H"},
            EMPTY_REASONING_BLOCK + "H",
            id="resumed, with a parser",
        ),
        pytest.param({"rejected_field": ""}, {}, "<think>\n</think>\n\n", id="left to the model, with a parser"),
        pytest.param({}, {"contract": None}, "<think>\n</think>\n\n", id="left to the model, in plain text"),
        pytest.param({"tags": CHANNELS}, {"prefix": "H"}, "<|channel|>final<|message|>H", id="gpt-oss, resumed"),
    ],
)
async def test_prompt_ends_after_reasoning_block(settings, options, expected_suffix):
    server = FakeVllmWithTokenizer(**settings)
    assert server.detokenize((await capture_request_body(server, **options))["prompt"]) == f"Go.AI:{expected_suffix}"


async def test_special_token_in_prefix_is_tokenized_as_text():
    prompt = (
        await capture_request_body(FakeVllmWithTokenizer(prompt_suffix=EMPTY_REASONING_BLOCK), prefix="Oh <think>")
    )["prompt"]
    assert prompt[-10:] == list(map(ord, "Oh <think>"))


@pytest.mark.parametrize("prompt_suffix", [EMPTY_REASONING_BLOCK, ""])
async def test_grammar_disables_thinking_through_chat_template_kwargs(prompt_suffix):
    assert (await capture_request_body(FakeVllmWithTokenizer(prompt_suffix=prompt_suffix)))["chat_template_kwargs"][
        "enable_thinking"
    ] is False


async def test_mistral_tokenizer_receives_no_chat_template_kwargs():
    assert "chat_template_kwargs" not in await capture_request_body(
        FakeVllmWithTokenizer(tags="[INST]", rejected_field="chat_template_kwargs")
    )


async def test_eos_during_reasoning_triggers_second_request():
    async def stream_completion(request):
        usage = Usage(prompt_tokens=9, completion_tokens=3)
        yield Delta(reasoning="Hm.", usage=usage) if request.reasoning_tokens else Delta("true", usage=usage)
        yield FinishEvent("stop", usage, "vllm")

    reply = await collect_events(
        generate_with_guard(
            stream_completion, make_request(contract=grammars.compile({"type": "boolean"}), reasoning_tokens=9), "vllm"
        )
    )
    assert (reply.reasoning, reply.text, reply.finish_event.usage.completion_tokens) == ("Hm.", "true", 6)


async def test_started_generation_is_resumed_despite_full_queue(fake, connect):
    backend = await connect(slots=1, queue=1)
    fake.script += [encode_events([*OUTPUT_TOKENS[:5], '"', " flask", "..."]), encode_events(OUTPUT_TOKENS[6:])]
    stream = backend.generate(make_request(stream=True))
    first = await anext(stream)
    fake.waiting = 5
    await backend.get_health()
    assert json.loads(first.text + (await collect_events(stream)).text) == {"name": 'steel" flask...', "price": 99}
    assert fake.requests[1]["messages"][-1] == {"role": "assistant", "content": '{"name": "steel\\" flask...'}


def test_chunk_parser_accepts_single_byte_reads():
    stream = b": ping\r\n\r\n" + b"".join(encode_events(["海", "𠮷\u2028"])).replace(b"\n", b"\r\n")
    parser = ChunkParser("vllm", 0)
    deltas = [parser.parse_delta(stream[offset : offset + 1]) for offset in range(len(stream))]
    assert "".join(delta.text for delta in deltas if delta) == "海𠮷\u2028"
    assert parser.build_finish_event(True).usage.completion_tokens == 3


@pytest.mark.parametrize("name", ["reasoning", "reasoning_content"])
def test_reasoning_is_excluded_from_text_and_tokens(name):
    def encode_chunk(delta, token):
        choice = {"delta": delta, "logprobs": {"content": [{"token": token, "logprob": -1}]}}
        return f"data: {json.dumps({'choices': [choice]})}\n\n".encode()

    delta = ChunkParser("vllm", 0).parse_delta(
        encode_chunk({name: "Hm"}, "Hm") + encode_chunk({"content": "7"}, "7") + encode_event(finish_reason="stop")
    )
    assert (delta.reasoning, delta.text, [token.piece for token in delta.tokens]) == ("Hm", "7", [b"7"])


@pytest.mark.parametrize("end", [[], ["<|im_end|>"]])
def test_merged_event_yields_only_output_tokens(end):
    logprobs = [{"token": token, "logprob": -1} for token in ("Hm", "</think>", "", "é", ">", *end)]
    choice = {"delta": {"reasoning": "Hm", "content": "é>"}, "logprobs": {"content": logprobs}}
    delta = ChunkParser("vllm", 0).parse_delta(f"data: {json.dumps({'choices': [choice]})}\n\n".encode())
    assert [token.piece.decode() for token in delta.tokens] == ["", "é", ">"]


def test_alternatives_are_sorted_by_descending_logprob():
    top_logprobs = [{"token": "7", "logprob": -3}, {"token": "8", "logprob": -1}]  # vLLM starts with the sampled token
    choice = {"delta": {"content": "7"}, "logprobs": {"content": [top_logprobs[0] | {"top_logprobs": top_logprobs}]}}
    delta = ChunkParser("vllm", 2).parse_delta(f"data: {json.dumps({'choices': [choice]})}\n\n".encode())
    assert delta.tokens[0].alternatives == ((b"8", -1), (b"7", -3))


async def test_schema_is_sent_as_relaxed_grammar(fake, connect):
    await collect_events((await connect()).generate(make_request()))
    assert fake.requests[0]["structured_outputs"] == {"grammar": grammars.compile(SCHEMA).relaxed_grammar.gbnf}


async def test_requests_reuse_connections(fake, connect, monkeypatch):
    backend = await connect()
    loop, opened_connections = asyncio.get_running_loop(), []
    create_connection = loop.create_connection
    monkeypatch.setattr(
        loop, "create_connection", lambda *a, **k: opened_connections.append(a) or create_connection(*a, **k)
    )
    for _ in range(5):
        await collect_events(backend.generate(make_request()))
    assert not opened_connections
