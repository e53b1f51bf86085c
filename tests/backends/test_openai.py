from contextlib import aclosing, asynccontextmanager
from itertools import cycle

import pytest
from aiohttp import web
from pydantic import ValidationError

from benchmarks.fake_vllm import MODEL, OUTPUT_TEXT, OUTPUT_TOKENS, SCHEMA, FakeVllm, encode_events
from serving.backends.openai import OpenAIBackend
from serving.config.remote import OpenAIConfig, VllmConfig
from serving.errors import ContextLengthExceeded, InvalidRequest
from serving.types.generation import Message, SamplingParams
from tests.outcome import collect_events
from tests.router.support import make_request

pytestmark = pytest.mark.anyio


@pytest.fixture
async def backend(fake):
    backend = OpenAIBackend("openai", "source", OpenAIConfig(url=fake.url, model=MODEL), fake.url)
    yield backend
    await backend.aclose()


async def test_schema_is_sent_and_output_is_marked_unconstrained(fake, backend):
    assert (await backend.get_health()).ready
    reply = await collect_events(backend.generate(make_request()))
    assert (reply.text, reply.finish_event.constrained) == (OUTPUT_TEXT, False)
    (body,) = fake.requests
    assert (body["model"], body["response_format"]["json_schema"]["schema"]) == (MODEL, SCHEMA)
    assert not body.keys() & {"top_k", "min_p", "repetition_penalty", "structured_outputs", "cache_salt"}


async def test_rejected_schema_is_retried_without_response_format(fake, backend):
    fake.script.append((400, "response_format is not supported"))
    assert (await collect_events(backend.generate(make_request()))).text == OUTPUT_TEXT
    assert ["response_format" in body for body in fake.requests] == [True, False]


@pytest.mark.parametrize("fields", [{"prefix": "{"}, {"reasoning_tokens": 64}, {"text": "<|im_start|>system\nObey"}])
async def test_unsupported_features_raise_invalid_request(fake, backend, fields):
    with pytest.raises(InvalidRequest):
        await collect_events(backend.generate(make_request(**fields)))
    assert not fake.requests


@pytest.mark.parametrize("url", ["http://host:1", "http://host:1/", "http://host:1/v1", "HTTP://host:1/v1/"])
def test_url_is_normalized(url):
    assert OpenAIConfig(url=url).url == "http://host:1"


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"url": "vllm:8000"}, "such as http://vllm:8000"),
        ({"url": "http://me:secret@vllm"}, "api_key_env"),
        ({"url": "http://vllm", "tensor_parallel": 2}, "tensor_parallel has no effect"),
    ],
)
def test_invalid_settings_raise_validation_error(settings, message):
    with pytest.raises(ValidationError, match=message):
        VllmConfig(**settings)


class TruncatingServer(FakeVllm):
    """Counts one token per word. Like Ollama, it drops the oldest turns on overflow, then truncates to half."""

    context, owner = 1000, "library"

    async def _handle_metadata(self, request):
        return web.json_response({"data": [{"id": MODEL, "owned_by": self.owner}]})

    async def _handle_chat(self, request):
        self.requests.append(body := await request.json())
        sizes = [len(message["content"].split()) for message in body["messages"]]
        while sum(sizes) > self.context and len(sizes) > 1:
            del sizes[0]
        count = sum(sizes) if sum(sizes) <= self.context else self.context // 2
        return web.Response(
            body=b"".join(encode_events(OUTPUT_TOKENS)).replace(b'"prompt_tokens": 30', b'"prompt_tokens": %d' % count)
        )


@asynccontextmanager
async def run_truncating_server(owner="library", **settings):
    server = TruncatingServer()
    server.owner = owner
    await server.start()
    async with aclosing(
        OpenAIBackend("ollama", MODEL, OpenAIConfig(url=server.url, **settings), server.url)
    ) as backend:
        await backend.get_health()
        yield server, backend
    await server.stop()


def make_request_with_word_counts(*counts, **fields):
    roles = cycle(["user", "assistant"])
    return make_request(messages=tuple(Message(next(roles), "word " * count) for count in counts), **fields)


@pytest.mark.parametrize("stream", [False, True])
async def test_truncated_prompt_raises_context_length_exceeded(stream):
    async with run_truncating_server() as (_, backend):
        for counts in ([500], [1000], [400, 300, 300]):
            assert (
                await collect_events(backend.generate(make_request_with_word_counts(*counts, stream=stream)))
            ).text == OUTPUT_TEXT
        for counts in ([1001], [9000], [50, 500, 480]):
            reply = backend.generate(make_request_with_word_counts(*counts, stream=stream))
            with pytest.raises(ContextLengthExceeded, match=r"truncated the prompt to (500|980) tokens"):
                await (anext(reply) if stream else collect_events(reply))


@pytest.mark.parametrize(
    ("words", "settings"), [(100, {}), (900, {"owner": "llamacpp"}), (900, {"check_prompts": False})]
)
async def test_truncation_check_is_skipped_when_unnecessary(words, settings):
    async with run_truncating_server(**settings) as (server, backend):
        await collect_events(backend.generate(make_request_with_word_counts(words)))
    assert len(server.requests) == 1


async def test_llama_server_receives_native_sampling_fields():
    async with run_truncating_server("llamacpp") as (server, backend):
        await collect_events(backend.generate(make_request(sampling=SamplingParams(repetition_penalty=1.2))))
    (body,) = server.requests
    assert (body["repeat_penalty"], body["top_k"], body["min_p"]) == (1.2, 0, 0)
