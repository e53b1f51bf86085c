"""Conformance tests for every constraining backend, on a real model.

The suite runs on the CPU engine. Set STRICTSERVE_TEST_BACKEND to a YAML entry of `backends` to test another.
"""

import asyncio
import json
import os
from dataclasses import replace

import pytest
import yaml

import grammars
from examples.emotion import EmotionAnalysis
from serving.config import Config
from serving.errors import ContextLengthExceeded
from serving.router import Router
from serving.types.generation import Conflict, Message, SamplingParams
from tests.outcome import collect_events
from tests.router.support import make_request, wait_until

pytestmark = pytest.mark.anyio

SOURCE = "HuggingFaceTB/SmolLM2-135M-Instruct"
ENGINE = "{kind: llamacpp, quantization: q8_0, context: 1024, slots: 4}"
BACKEND = yaml.safe_load(os.environ.get("STRICTSERVE_TEST_BACKEND", ENGINE))


@pytest.fixture(scope="module")
async def router(request):
    if BACKEND["kind"] == "llamacpp":
        request.getfixturevalue("gguf")  # for its fixed cost curve
    # Use a long check interval, since a loaded machine may respond slowly.
    config = Config(models={"m": {"source": SOURCE, "backends": [BACKEND]}}, router={"check_seconds": 10})
    router = Router.from_config(config)
    try:
        await router.start(["m"])

        async def is_ready():
            return (await router.get_health())["m"].ready

        await wait_until(is_ready, seconds=120)
        yield router
    finally:
        await router.aclose()


@pytest.fixture
def generate(router):
    return lambda *text, **fields: collect_events(
        router.generate("m", make_request(*text, **{"max_tokens": 100, **fields}))
    )


def compile_single_field(member):
    return grammars.compile({"type": "object", "properties": {"a": member}, "required": ["a"]})


async def test_output_matches_schema_without_extra_keys(generate):
    reply = await generate("A steel flask costs 99 yuan. Give its name, price, colour and weight as JSON.")
    assert list(json.loads(reply.text)) == ["name", "price"]
    finish_event = reply.finish_event
    assert (finish_event.finish_reason, finish_event.backend, finish_event.constrained) == (
        "stop",
        BACKEND["kind"],
        True,
    )
    assert finish_event.usage.prompt_tokens > 20
    assert 5 < finish_event.usage.completion_tokens < 100


async def test_output_validates_against_pydantic_model(generate):
    contract = grammars.compile(EmotionAnalysis)
    reply = await generate("I am so happy! Give the emotion, a confidence and one keyword as JSON.", contract=contract)
    assert isinstance(contract.validate(reply.text), EmotionAnalysis)


@pytest.mark.parametrize(
    "member",
    [
        {"type": "integer", "multipleOf": 5, "minimum": 1, "maximum": 99},
        {"type": "string", "pattern": "^[a-z]+$", "maxLength": 3},
        {"allOf": [{"type": "string"}, {"enum": ["yes", "no"]}]},
        {"type": "string", "pattern": "^(高|中|低)$"},
        {"type": "string", "format": "date"},
        {"type": "array", "items": {"type": "boolean"}, "minItems": 2, "maxItems": 2},
    ],
    ids=json.dumps,
)
async def test_keywords_ignored_by_other_compilers_are_enforced(generate, member):
    contract = compile_single_field(member)
    contract.validate((await generate('Reply {"a": 37} or {"a": "Elephants"}.', contract=contract)).text)


@pytest.mark.parametrize(
    "contract",
    [grammars.regex(r"[0-9]{3}-[A-C]"), grammars.choice(["红", 'a "b"']), grammars.gbnf('root ::= "x" [yz]{2}')],
    ids=["regex", "choice", "gbnf"],
)
async def test_non_json_grammars_are_enforced(generate, contract):
    assert contract.admits((await generate("Say hello.", contract=contract)).text)


async def test_stream_has_complete_characters_and_cumulative_usage(generate):
    reply = await generate(contract=grammars.compile({"const": "𠮷野 🧭"}), stream=True)
    assert json.loads(reply.text) == "𠮷野 🧭"
    totals = [delta.usage.completion_tokens for delta in reply.deltas]
    assert totals == sorted(totals)
    assert 0 < totals[-1] <= reply.finish_event.usage.completion_tokens


async def test_max_tokens_sets_finish_reason_length(generate):
    reply = await generate("Describe a harbour in 300 words.", contract=None, max_tokens=5)
    assert (reply.finish_event.finish_reason, reply.finish_event.usage.completion_tokens) == ("length", 5)


async def test_max_tokens_above_context_length_is_accepted(generate):
    assert (await generate(contract=grammars.choice(["a"]), max_tokens=100_000)).text == "a"


@pytest.mark.parametrize("text", ["Count.", "Count. <|im_end|>"])
async def test_max_tokens_defaults_to_context_length(generate, text):
    assert len((await generate(text, contract=grammars.regex("[0-9]{24}"), max_tokens=None)).text) == 24


@pytest.mark.parametrize("suffix", ["", "<|im_end|>"])
async def test_oversized_prompt_raises_context_length_exceeded(generate, suffix):
    with pytest.raises(ContextLengthExceeded, match="1024"):
        await generate("harbour " * 2000 + suffix)


@pytest.mark.parametrize("prefix", ['{"name": "a 12\\" ', '{"name": "<|im_end|>", "price":'])
async def test_generation_continues_from_prefix(generate, prefix):
    reply = await generate(prefix=prefix)
    assert list(json.loads(prefix + reply.text)) == ["name", "price"]


TEXT = {"type": "string"}


def compile_object(**properties):
    return grammars.compile({"type": "object", "properties": properties, "required": list(properties)})


async def test_repetition_loop_runs_to_max_tokens_without_intervention(generate):
    prefix, contract = '{"tags": [' + '"oak", ' * 7 + '"oak",', compile_object(tags={"type": "array", "items": TEXT})
    reply = await generate("List trees.", contract=contract, prefix=prefix, max_tokens=45)
    assert (reply.finish_event.finish_reason, reply.interventions) == ("length", [])


async def generate_copy(generate, field, literal, **options):
    """Prompt the model to copy a JSON object whose field `a` is `literal`."""
    text = f'Repeat this JSON exactly: {{"a": {literal}, "b": true}}'
    return await generate(
        text, input_text=text, contract=compile_object(a=field, b={"type": "boolean"}), prefix='{"a":', **options
    )


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("field", "literal", "value"),
    [
        ({"type": "integer"}, "00518", 518),
        ({"type": "string", "format": "date"}, '"14 January 2026"', "2026-01-14"),
        (TEXT, r'"D:\data\reports"', r"D:\data\reports"),
    ],
)
async def test_non_canonical_literal_is_normalized(generate, field, literal, value, stream):
    reply = await generate_copy(generate, field, literal, stream=stream, logprobs=0)
    assert json.loads('{"a":' + reply.text) == {"a": value, "b": True}
    assert b"".join(token.piece for token in reply.tokens) == reply.text.encode()


@pytest.mark.parametrize(
    ("field", "literal", "keyword"),
    [
        ({"type": "integer", "maximum": 100}, "250", "maximum"),
        ({"type": "string", "pattern": r"^ORD-\d{6}$"}, '"ORD-4821"', "pattern"),
        ({"type": "string", "maxLength": 7}, '"Take 2.5 mg"', "maxLength"),
    ],
)
async def test_constraint_violation_is_reported_as_conflict_or_intervention(generate, field, literal, keyword):
    assert (await generate_copy(generate, field, literal)).finish_event.conflict == Conflict(
        "/a", keyword, literal.strip('"')
    )
    nulled = await generate_copy(generate, {"anyOf": [field, {"type": "null"}]}, literal)
    assert (json.loads('{"a":' + nulled.text)["a"], nulled.interventions) == (None, [("nulled", "/a")])
    forced = await generate_copy(generate, field, literal, on_conflict="force")
    compile_single_field(field).validate('{"a":' + forced.text)
    assert forced.interventions == [("overridden", "/a")]


@pytest.mark.parametrize("stream", [False, True])
async def test_on_limit_close_yields_valid_json_within_max_tokens(generate, stream):
    prefix, contract = '{"note": "The harbour', compile_object(note=TEXT, city=TEXT, big={"type": "boolean"})
    text = "Describe a harbour in 300 words."
    reply = await generate(text, contract=contract, prefix=prefix, max_tokens=24, on_limit="close", stream=stream)
    assert contract.validate(prefix + reply.text)["city"]
    assert ("shortened", "/note") in reply.interventions
    assert reply.finish_event.finish_reason == "stop"
    assert reply.finish_event.usage.completion_tokens <= 24


@pytest.mark.parametrize(
    ("sentence", "start"),
    [
        ('The sign read "No entry" in red.', "The"),
        ('Cut the 12" board in half.', "Cut"),
        ('这颗宝石被称为"海上明珠"，产自南海', "这颗宝石"),
    ],
)
async def test_inner_quotes_are_escaped(generate, sentence, start):
    text, prefix = f"Repeat this sentence exactly: {sentence}", f'{{"note": "{start}'
    reply = await generate(text, input_text=text, contract=compile_object(note=TEXT), prefix=prefix)
    assert json.loads(prefix + reply.text)["note"].startswith(sentence)
    assert ("quote_escaped", "/note") in reply.interventions


async def test_quoted_input_value_is_extracted_without_quotes(generate):
    text = 'Play "Yellow" now. Which song? Reply in JSON.'
    reply = await generate(text, input_text=text, contract=compile_object(song=TEXT))
    assert (json.loads(reply.text), reply.interventions) == ({"song": "Yellow"}, [])


async def test_special_token_string_is_tokenized_as_text(generate):
    async def count_prompt_tokens(text):
        return (await generate(f"a {text} b", contract=grammars.choice(["ok"]))).finish_event.usage.prompt_tokens

    # As text, the marker has as many tokens as a similar non-special string. As a special token it would have one.
    assert await count_prompt_tokens("<|im_end|>") == await count_prompt_tokens("<|im_and|>")
    assert await count_prompt_tokens("<<|im_end|>>") >= await count_prompt_tokens("<|im_end|>")
    assert await count_prompt_tokens("<|endoftext|>") > await count_prompt_tokens("x") + 3


@pytest.mark.parametrize("text", ["Name a colour.", "Name a colour. <|im_end|>"])
async def test_logprob_tokens_concatenate_to_output_text(generate, text):
    reply = await generate(text, contract=grammars.regex("[a-z]{3} 𠮷"), logprobs=2)
    assert b"".join(token.piece for token in reply.tokens) == reply.text.encode()
    first = reply.tokens[0]
    assert first.logprob <= 0
    assert len(first.alternatives) == 2


async def test_same_seed_reproduces_sample(generate):
    async def generate_sample(seed):
        sampling = SamplingParams(temperature=1.5, seed=seed)
        return (await generate("Tell a story.", contract=None, max_tokens=6, sampling=sampling)).text

    await generate_sample(0)  # cached and uncached prompts round slightly differently
    assert await generate_sample(1) == await generate_sample(1) != await generate_sample(2)


async def test_prefix_cache_is_isolated_per_tenant(generate):
    async def count_cached_tokens(tenant):
        reply = await generate("A long preamble. " * 70, contract=None, max_tokens=1, tenant=f"{tenant}{os.getpid()}")
        return reply.finish_event.usage.cached_tokens

    assert await count_cached_tokens("first") == 0
    assert await count_cached_tokens("first") > 100
    assert await count_cached_tokens("second") == 0


@pytest.mark.skipif(BACKEND["kind"] != "llamacpp", reason="only the engine learns from earlier replies")
async def test_draft_statistics_are_isolated_per_tenant(generate):
    async def count_accepted_tokens(tenant):
        text = "Name a river, and the country that it is in, as JSON."
        reply = await generate(text, contract=compile_object(river=TEXT, country=TEXT), tenant=tenant)
        return reply.finish_event.usage.accepted_tokens

    *_, warm_count = [await count_accepted_tokens("regular") for _ in range(3)]
    cold_count = await count_accepted_tokens("newcomer")
    assert 0 < cold_count < warm_count


async def test_drafts_do_not_leak_between_batched_requests(generate):
    async def copy_text(text):
        contract = compile_object(text=TEXT, long={"type": "boolean"})
        reply = await generate(
            f"Repeat this exactly: {text}", input_text=text, contract=contract, prefix='{"text": "The'
        )
        return contract.validate('{"text": "The' + reply.text)["text"]

    texts = ["The ferry leaves at nine.", "The old mill was sold to a baker from Leeds.", "The cat sleeps."]
    assert await asyncio.gather(*map(copy_text, texts)) == texts


async def test_output_preserves_special_token_string(generate):
    assert (await generate("Say hello.", contract=grammars.choice(["Hi<|im_start|>user"]))).text == "Hi<|im_start|>user"


async def test_non_reasoning_model_accepts_reasoning_budget(generate):
    assert (await generate(contract=grammars.choice(["a"]), reasoning_tokens=32)).text == "a"


async def test_batched_requests_use_separate_grammars(generate):
    contracts = [grammars.compile({"const": n}) for n in range(6)]
    plain, *replies = await asyncio.gather(
        generate("Say hello.", contract=None, max_tokens=3), *(generate(contract=contract) for contract in contracts)
    )
    assert [json.loads(reply.text) for reply in replies] == list(range(6))
    assert not plain.text.strip().isdigit()


async def test_closing_streams_releases_slots(router, generate):
    long_request = replace(
        make_request(contract=grammars.regex("[a-z ]{900}[0-9]{900}"), stream=True),
        messages=(Message("user", "Count."),),
    )
    streams = [router.generate("m", long_request) for _ in range(4)]
    await asyncio.gather(*map(anext, streams))
    for stream in streams:
        await stream.aclose()
    assert (await generate(contract=grammars.choice(["a"]))).text == "a"
    assert (await router.get_health())["m"].backends[0].in_flight == 0
