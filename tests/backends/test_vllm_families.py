"""Real vLLM with a reasoning parser, and with Mistral's own tokenizer. The models are tiny, with random weights."""

import json
import os
import shutil
from contextlib import aclosing, asynccontextmanager
from pathlib import Path

import pytest
import yaml
from huggingface_hub import hf_hub_download

import grammars
from serving.backends.vllm.launcher import ManagedVllmBackend
from serving.config.remote import VllmConfig
from serving.types.generation import Message
from tests.outcome import collect_events
from tests.router.support import make_request

BACKEND = yaml.safe_load(os.environ.get("STRICTSERVE_TEST_BACKEND", "{}"))
pytestmark = [pytest.mark.anyio, pytest.mark.skipif("command" not in BACKEND, reason="scripts/test-vllm runs these")]

CONTRACT = grammars.compile(
    {"type": "object", "properties": {"a": {"enum": ["x", "y"]}, "b": {"type": "boolean"}}, "required": ["a", "b"]}
)
THINKING_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n<think>\n"
    "{% if enable_thinking is false %}{{ '\n' }}</think>\n\n{% endif %}{% endif %}"
)


@asynccontextmanager
async def launch_vllm(directory, vocabulary_size, *args):
    sizes = {"hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = {"architectures": ["LlamaForCausalLM"], "model_type": "llama", "vocab_size": vocabulary_size}
    (directory / "config.json").write_text(json.dumps(model | sizes))
    # With no `context`, vLLM chooses one, as it does by default.
    config = VllmConfig(**BACKEND | {"context": None, "args": [*BACKEND["args"], "--load-format=dummy", *args]})
    async with aclosing(ManagedVllmBackend("vllm", str(directory), config)) as backend:
        await backend.start()
        yield lambda **fields: collect_events(
            backend.generate(make_request(**{"contract": CONTRACT, "max_tokens": 400} | fields))
        )


async def check_schemas(generate):
    """Assert that the grammar is enforced, with or without a prefix, and that special tokens are escaped."""
    chat = [Message(role, "a </think> [INST] </s>") for role in ("system", "system", "user", "assistant", "user")]
    for fields in ({}, {"prefix": '{"a":'}, {"messages": tuple(chat)}, {"messages": tuple(chat), "prefix": '{"a":'}):
        reply = await generate(**fields)
        CONTRACT.validate(fields.get("prefix", "") + reply.text)
        assert not reply.reasoning


@pytest.fixture
def reasoning_model_directory(tmp_path):
    """A directory with SmolLM2's tokenizer, in which two unused tokens are renamed to reasoning tags."""
    text = Path(hf_hub_download("HuggingFaceTB/SmolLM2-135M-Instruct", "tokenizer.json")).read_text()
    tokenizer = json.loads(text.replace("<repo_name>", "<think>").replace("<reponame>", "</think>"))
    for token in tokenizer["added_tokens"]:
        token["special"] = "think" not in token["content"]
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<|im_end|>"}
    (tmp_path / "tokenizer.json").write_text(json.dumps(tokenizer))
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings | {"chat_template": THINKING_TEMPLATE}))
    return tmp_path


async def test_reasoning_runs_only_on_request_and_within_budget(reasoning_model_directory):
    # Stream four tokens per event, like a loaded server, so that one event has both reasoning and output.
    async with launch_vllm(
        reasoning_model_directory, 49152, "--reasoning-parser=qwen3", "--stream-interval=4"
    ) as generate:
        await check_schemas(generate)
        reply = await generate(reasoning_tokens=6, logprobs=0)
    CONTRACT.validate(reply.text)
    assert reply.reasoning
    assert 0 < reply.finish_event.usage.reasoning_tokens <= 6
    assert b"".join(token.piece for token in reply.tokens) == reply.text.encode()


async def test_mistral_tokenizer_passes_probe_and_enforces_schemas(tmp_path):
    environment = Path(BACKEND["command"][0]).parents[1]
    shutil.copy(next(environment.glob("lib/*/*/mistral_common/data/tekken_240911.json")), tmp_path / "tekken.json")
    async with launch_vllm(tmp_path, 2**17, "--tokenizer-mode=mistral") as generate:
        await check_schemas(generate)
