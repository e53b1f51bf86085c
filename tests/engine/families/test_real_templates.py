"""End-to-end engine tests with each family's real chat template and vocabulary on a tiny model.

Both come from llama.cpp's source. It has no Mistral or gpt-oss vocabulary, so their tags are added to a similar one.
"""

import asyncio
import re
import struct
from contextlib import aclosing, closing
from dataclasses import replace
from importlib.metadata import version
from typing import NamedTuple

import pytest

import grammars
from benchmarks.llama_server import fetch_llama_source
from serving.backends.llamacpp import LlamaCppBackend, load_model
from serving.config.llamacpp import LlamaCppConfig
from serving.engine.kernels.isa import get_supported_isas
from serving.engine.template import ChatTemplate
from serving.types.generation import BackendRequest, Message
from tests.engine.families import tiny
from tests.engine.families.replay import compute_max_logit_error, record_logits
from tests.engine.scripted import COSTS, ScriptedModel, script_outputs
from tests.outcome import collect_events

pytestmark = [pytest.mark.slow, pytest.mark.anyio]


class Family(NamedTuple):
    architecture: str
    vocabulary: str
    template: str
    answer_suffix: str  # prompt suffix with thinking disabled
    reasoning_suffix: str  # prompt suffix with thinking enabled
    tags: str = ""  # special tokens that the vocabulary may lack


_QWEN = ("assistant\n<think>\n\n</think>\n\n", "assistant\n<think>\n", "<think> </think>")
_LLAMA = "assistant<|end_header_id|>\n\n"
FAMILIES = {
    "qwen": Family("qwen3", "qwen2", "Qwen-Qwen3-0.6B", *_QWEN),
    "hybrid": Family("qwen35", "qwen35", "Qwen3.5-4B", *_QWEN),
    "llama": Family("llama", "llama-bpe", "meta-llama-Llama-3.2-3B-Instruct", _LLAMA, _LLAMA),
    "gemma": Family("gemma3", "gemma-4", "google-gemma-4-31B-it", "thought\n<channel|>", "model\n<|channel>thought\n"),
    "mistral": Family(
        *("llama", "llama-spm", "mistralai-Ministral-3-14B-Reasoning-2512", "[/INST]", "[/INST]"),
        "[INST] [/INST] [SYSTEM_PROMPT] [/SYSTEM_PROMPT] [THINK] [/THINK]",
    ),
    "gpt-oss": Family(
        *("gpt-oss", "gpt-2", "openai-gpt-oss-120b"),
        *("<|start|>assistant<|channel|>final<|message|>", "<|start|>assistant<|channel|>analysis<|message|>"),
        "<|start|> <|channel|> <|message|> <|end|> <|return|> <|call|>",
    ),
}
CONFIG = LlamaCppConfig(context=1024, slots=3, threads=1, drafts=False)
SYSTEM_MESSAGE = Message("system", "Read the order, and write down each thing that the customer asks for. " * 5)
ORDER = {
    "type": "object",
    "properties": {
        "size": {"enum": ["small cup", "large mug"]},
        "gift": {"type": "boolean"},
        "note": {"maxLength": 30, "type": "string"},
    },
    "required": ["size", "gift", "note"],
}


@pytest.fixture(scope="session")
def models(request):
    release = version("llama-cpp-python")
    return fetch_llama_source(release, request.config.cache.mkdir(f"llama-cpp-python-{release}")) / "models"


def read_tokenizer_metadata(path):
    """The `gguf` package takes half a minute to read a large vocabulary."""
    with path.open("rb") as file:

        def read_value(value_type):
            if value_type == 8:
                return file.read(read_value(10))
            if value_type == 9:
                item = read_value(4)
                return [read_value(item) for _ in range(read_value(10))]
            code = "<" + "BbHhIif?..Qqd"[value_type]
            return struct.unpack(code, file.read(struct.calcsize(code)))[0]

        file.seek(16)
        keys = {read_value(8).decode(): read_value(read_value(4)) for _ in range(read_value(10))}
    return {key: value for key, value in keys.items() if key.startswith("tokenizer.ggml")}


@pytest.fixture(scope="module", params=FAMILIES.values(), ids=FAMILIES)
def family(request):
    return request.param


@pytest.fixture(scope="module")
def path(family, models, tmp_path_factory):
    keys = read_tokenizer_metadata(models / f"ggml-vocab-{family.vocabulary}.gguf")
    for tag in family.tags.encode().split():
        if tag not in keys["tokenizer.ggml.tokens"]:
            for key, value in {"tokens": tag, "token_type": 3, "scores": 0.0}.items():
                keys.get(f"tokenizer.ggml.{key}", []).append(value)
    keys["tokenizer.chat_template"] = (models / "templates" / f"{family.template}.jinja").read_text()
    path = tiny.write_gguf(tmp_path_factory.mktemp("family") / "model.gguf", family.architecture, keys)
    yield str(path)
    path.unlink()


async def test_prefix_cache_and_drafts_match_uncached_logits(path, family):
    loaded = load_model(path, CONFIG)
    assert (loaded.model.kernels is not None) == bool(get_supported_isas())
    rows, supports_rollback = record_logits(loaded.model), loaded.model.supports_rollback
    loaded = replace(loaded, costs=COSTS if supports_rollback else None)
    backend = LlamaCppBackend("tiny", path, CONFIG, lambda *_: loaded)

    async def send_order_request(number, **options):
        messages = (SYSTEM_MESSAGE, Message("user", f"Order {number}: a large mug, as a gift. " * 4))
        request = BackendRequest(messages, grammars.compile(ORDER), max_tokens=80, **options)
        return await collect_events(backend.generate(request))

    async with aclosing(backend):
        outcomes = [
            await send_order_request(0),
            *await asyncio.gather(*map(send_order_request, range(1, 6))),
            await send_order_request(0),
        ]
        with_reasoning = await send_order_request(0, reasoning_tokens=8)
    assert all(re.match(r'{"size": ?"(small cup|large mug)",', outcome.text) for outcome in (*outcomes, with_reasoning))
    assert not any(outcome.reasoning for outcome in outcomes)
    assert bool(with_reasoning.reasoning) == (family.reasoning_suffix != family.answer_suffix)
    _, *concurrent, repeated = (outcome.finish_event.usage.cached_tokens for outcome in outcomes)
    # The first concurrent request to reach the engine may have to compute the shared prefix.
    assert min(*sorted(concurrent)[1:], repeated) > 60
    assert any(outcome.finish_event.usage.drafted_tokens for outcome in outcomes) == supports_rollback

    assert compute_max_logit_error(rows, path, CONFIG) < tiny.TOLERANCE


def test_prompt_ends_with_answer_or_reasoning_suffix(path, family):
    loaded = load_model(path, CONFIG)
    with closing(loaded.model) as model:
        vocabulary = model.vocabulary
        for think, suffix in ((False, family.answer_suffix), (True, family.reasoning_suffix)):
            prompt = loaded.template.render([SYSTEM_MESSAGE, Message("user", "Hello.")], think=think)
            text = b"".join(vocabulary.special_tokens.get(token) or vocabulary.pieces[token] for token in prompt.tokens)
            assert text.decode().endswith(suffix)
        assert (prompt.reasoning_format is None) == (family is FAMILIES["llama"])


@pytest.mark.parametrize(
    "name",
    [
        *(family.template for family in FAMILIES.values()),
        "deepseek-ai-DeepSeek-R1-Distill-Qwen-32B",
        "google-gemma-2-2b-it",
        "ibm-granite-granite-4.0",
        "LFM2.5-Instruct",
        "microsoft-Phi-3.5-mini-instruct",
        "mistralai-Mistral-Nemo-Instruct-2407",
    ],
)
def test_template_renders_every_system_message(models, name):
    vocabulary = ScriptedModel(script_outputs("")).vocabulary
    roles = ["system", "system", "user", "assistant", "system", "user"]
    messages = [Message(role, f"Message {number}.") for number, role in enumerate(roles)]
    template = ChatTemplate((models / "templates" / f"{name}.jinja").read_text(), vocabulary)
    text = vocabulary.decode(template.render(messages, think=False).tokens).decode()
    assert all(text.count(message.content) == 1 for message in messages)
