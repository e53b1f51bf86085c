"""Batching, the queue, cancellation and the prefix cache."""

import asyncio
import json

import pytest

import grammars
from serving.decoding.buffer import OutputBuffer
from serving.engine.costs import BatchCostModel
from serving.engine.scheduler import Scheduler
from serving.engine.sequence import Sequence
from serving.engine.template import Prompt
from serving.errors import BackendUnavailable, ContextLengthExceeded, Overloaded
from serving.types.generation import BackendRequest, Message
from tests.engine.scripted import END_TOKEN, ScriptedModel, generate_output, run_backend, script_outputs

pytestmark = pytest.mark.anyio


def reverse_prompt(prompt, output):
    """Generate the prompt reversed, which no draft predicts and which exposes any misplaced KV cell."""
    return {prompt[::-1][len(output) : len(output) + 1] or END_TOKEN: 1.0}


def generate_unbounded_output(prompt, output):
    return {b"x": 1.0}


def count_computed_tokens(model):
    return sum(size for batch in model.batches for _, size, _ in batch)


async def wait_until(condition):
    async with asyncio.timeout(5):
        while not await condition():  # noqa: ASYNC110 - the engine's thread has no event to wait on
            await asyncio.sleep(0.005)


async def wait_for_queue_depth(backend, count):
    async def has_queue_depth():
        return (await backend.get_health()).queued == count

    await wait_until(has_queue_depth)


async def test_constrained_and_unconstrained_requests_share_batches():
    model = ScriptedModel(reverse_prompt)
    async with run_backend(model) as backend:
        schemas = [{"enum": [f"{n}a", f"{n}b"]} if n % 3 else None for n in range(24)]
        outcomes = await asyncio.gather(
            *(generate_output(backend, f"request number {n}", s and grammars.compile(s)) for n, s in enumerate(schemas))
        )
    for n, (schema, outcome) in enumerate(zip(schemas, outcomes, strict=True)):
        assert outcome.text in ([f'"{n}a"', f'"{n}b"'] if schema else [f"request number {n}"[::-1]])
    assert max(map(len, model.batches)) > 1


async def test_chunked_prefill_interleaves_with_decode():
    model = ScriptedModel(generate_unbounded_output)
    async with run_backend(model, drafts=False) as backend:
        stream = backend.generate(BackendRequest((Message("user", "short"),), stream=True))
        await anext(stream)
        await generate_output(backend, "y" * 600, max_tokens=1)
        await stream.aclose()
    chunks = [batch for batch in model.batches if any(outputs == 0 for _, _, outputs in batch)]
    assert len(chunks) >= 8
    assert all(any(outputs for _, _, outputs in batch) for batch in chunks)


async def test_short_prefills_do_not_starve_long_prefill():
    async with run_backend(ScriptedModel(generate_unbounded_output, context=4096), drafts=False, slots=8) as backend:
        request_count = 0

        async def send_requests(client):
            nonlocal request_count
            while not long_request.done() and request_count < 400:
                request_count += 1
                await generate_output(backend, f"{client} {request_count} " + "s" * 200, max_tokens=1)

        long_request = asyncio.ensure_future(generate_output(backend, "y" * 1200, max_tokens=1))
        await asyncio.gather(long_request, *map(send_requests, range(7)))
    assert request_count < 100


async def test_shared_prefix_is_computed_once():
    model, shared = ScriptedModel(reverse_prompt), "s" * 300
    async with run_backend(model, drafts=False) as backend:
        outcomes = await asyncio.gather(*(generate_output(backend, f"{shared}{n}", max_tokens=3) for n in range(4)))
        outcomes.append(await generate_output(backend, f"{shared}4", max_tokens=3))
    assert [outcome.text for outcome in outcomes] == [f"{n}ss" for n in range(5)]
    assert count_computed_tokens(model) < 400
    assert outcomes[-1].finish_event.usage.cached_tokens == 301


async def test_hybrid_model_reuses_checkpoint_at_common_prefix():
    model, shared = ScriptedModel(reverse_prompt, supports_rollback=False, slot_count=4), "s" * 300
    async with run_backend(model, slots=4) as backend:
        outcomes = [await generate_output(backend, shared + str(n) * 60, max_tokens=3) for n in range(2)]
        outcomes += await asyncio.gather(
            *(generate_output(backend, shared + str(n) * 60, max_tokens=3) for n in range(2, 10))
        )
    assert [outcome.text for outcome in outcomes] == [str(n) * 3 for n in range(10)]
    assert [outcome.finish_event.usage.cached_tokens for outcome in outcomes] == [0, 0] + [301] * 8


def test_hybrid_model_computes_prefix_once_for_concurrent_requests():
    scheduler, add_prompt = create_scheduler(supports_rollback=False)
    first, second = add_prompt(1, 500), add_prompt(1, 300)
    assert (scheduler.running, scheduler.waiting, first.slot.checkpoint_positions) == ([first], [second], [300, 484])


async def test_hybrid_model_forces_tokens_and_rolls_back_to_checkpoint():
    schema = {"type": "object", "properties": {"a_long_name": {"type": "string"}}, "required": ["a_long_name"]}
    model = ScriptedModel(
        script_outputs('{"a_long_name": "a 5" nail"}', '{"a_long_name": "a 5\\" nail"}'), supports_rollback=False
    )
    async with run_backend(model) as backend:
        outcome = await generate_output(backend, "p" * 500 + ' a 5" nail', grammars.compile(schema))
    assert (outcome.text, outcome.interventions[0][0]) == ('{"a_long_name": "a 5\\" nail"}', "quote_escaped")
    assert count_computed_tokens(model) < 600
    assert sum(outputs for batch in model.batches for _, _, outputs in batch) < 16


async def test_hybrid_model_does_not_recompute_output_after_each_edit():
    rows = [f'a {n}" nail, and a few words to make it long' for n in range(20)]
    unescaped = "[" + ", ".join(f'"{row}"' for row in rows) + "]"
    script = script_outputs(unescaped)
    model = ScriptedModel(lambda _, text: script(_, text.replace(b"\\", b"")), supports_rollback=False, context=4096)
    async with run_backend(model, context=4096) as backend:
        contract = grammars.compile({"type": "array", "items": {"type": "string"}})
        outcome = await generate_output(backend, "\n".join(rows), contract, max_tokens=2000)
    assert (json.loads(outcome.text), len(outcome.interventions)) == (rows, 20)
    assert count_computed_tokens(model) < outcome.finish_event.usage.prompt_tokens + 3 * len(unescaped)


async def test_repeated_prefix_does_not_evict_other_prefixes():
    async with run_backend(ScriptedModel(reverse_prompt, slot_count=4), slots=1) as backend:
        await generate_output(backend, "a" * 100, max_tokens=1)
        for n in range(10):
            await generate_output(backend, "b" * 100 + str(n), max_tokens=1)
        assert (await generate_output(backend, "a" * 100 + "!", max_tokens=1)).finish_event.usage.cached_tokens == 101


async def test_prefix_cache_and_draft_statistics_are_per_tenant():
    async with run_backend(ScriptedModel(script_outputs("the secret word is swordfish"))) as backend:
        first, repeated, other = [
            (await generate_output(backend, "p" * 50, tenant=t)).finish_event.usage for t in ("a", "a", "b")
        ]
    assert repeated.cached_tokens > 50
    assert repeated.accepted_tokens > first.accepted_tokens
    assert other == first


@pytest.mark.parametrize("supports_rollback", [True, False])
async def test_preemption_on_full_kv_cache_preserves_outputs(supports_rollback):
    model = ScriptedModel(reverse_prompt, context=400, supports_rollback=supports_rollback)
    texts = ["".join(chr(97 + (n * 7 + i * i) % 26) for i in range(120)) for n in range(6)]
    async with run_backend(model, drafts=False) as backend:
        outcomes = await asyncio.gather(*(generate_output(backend, text) for text in texts))
    assert [outcome.text for outcome in outcomes] == [text[::-1] for text in texts]
    assert count_computed_tokens(model) > 6 * 243  # some tokens were recomputed


def create_scheduler(**settings):
    """Return a scheduler without an engine, and a function that adds a prompt and runs one scheduling step."""
    model = ScriptedModel(reverse_prompt, **settings)
    scheduler = Scheduler(model, None, 8)

    def add_prompt(token, length):
        prompt, answer = Prompt([token] * length), OutputBuffer(model.vocabulary)
        sequence = Sequence(BackendRequest(()), prompt, answer, context=model.context, backend="", emit=print)
        scheduler.add_sequence(sequence)
        scheduler.schedule(speculate=False)
        return sequence

    return scheduler, add_prompt


def test_short_requests_bypass_long_request_only_while_it_is_blocked():
    scheduler, add_prompt = create_scheduler(context=1000)
    first, long_request, short_request = add_prompt(1, 500), add_prompt(2, 900), add_prompt(3, 50)
    assert scheduler.running == [first, short_request]
    scheduler.remove_sequence(first)
    late_request = add_prompt(4, 50)
    assert scheduler.waiting == [long_request, late_request]
    scheduler.remove_sequence(short_request)
    scheduler.schedule(speculate=False)
    assert scheduler.running == [long_request]


async def test_request_waiting_for_kv_cache_is_queued_without_blocking_others():
    async with run_backend(ScriptedModel(generate_unbounded_output, context=20_000), drafts=False) as backend:
        stream = backend.generate(BackendRequest((Message("user", "a" * 500),), stream=True))
        await anext(stream)
        long_request = asyncio.create_task(generate_output(backend, "b" * 19_500, max_tokens=1))
        await wait_for_queue_depth(backend, 1)
        assert (await generate_output(backend, max_tokens=2)).text == "xx"
        assert not long_request.done()
        await stream.aclose()
        assert (await long_request).text == "x"


async def test_output_can_fill_context():
    async with run_backend(ScriptedModel(generate_unbounded_output, context=301)) as backend:
        outcome = await generate_output(backend, "y" * 100)
    assert (outcome.text, outcome.finish_event.finish_reason) == ("x" * 199, "length")


async def test_context_length_error_reports_token_counts():
    async with run_backend(ScriptedModel(reverse_prompt, context=512)) as backend:
        with pytest.raises(ContextLengthExceeded, match=r"2002 tokens.* 512"):
            await generate_output(backend, "y" * 2000)


async def test_full_queue_rejects_immediately():
    model = ScriptedModel(reverse_prompt)
    async with run_backend(model, slots=1, queue=2) as backend:
        model.resume_event.clear()
        tasks = [asyncio.create_task(generate_output(backend, "abc")) for _ in range(3)]
        await wait_for_queue_depth(backend, 2)
        with pytest.raises(Overloaded):
            await generate_output(backend)
        model.resume_event.set()
        assert [outcome.text for outcome in await asyncio.gather(*tasks)] == ["cba"] * 3


async def test_cancellation_releases_slot():
    model = ScriptedModel(generate_unbounded_output, context=100_000)
    async with run_backend(model, slots=1, drafts=False) as backend:
        model.resume_event.clear()
        tasks = [asyncio.create_task(generate_output(backend)) for _ in range(2)]  # one runs and one waits
        await wait_for_queue_depth(backend, 1)
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
        model.resume_event.set()
        assert (await generate_output(backend, max_tokens=2)).text == "xx"
    assert len(model.batches) <= 3


async def test_engine_crash_fails_requests_and_readiness_then_restarts():
    model = ScriptedModel(lambda prompt, output: {b"x": 1 / (prompt != b"crash")})
    async with run_backend(model) as backend:
        with pytest.raises(BackendUnavailable):
            await generate_output(backend, "crash")
        assert not (await backend.get_health()).ready

        async def is_ready():
            return (await backend.get_health()).ready

        await wait_until(is_ready)
        assert (await generate_output(backend, max_tokens=2)).text == "xx"


async def test_oversized_prompt_is_rejected_before_tokenization():
    async with run_backend(ScriptedModel(reverse_prompt, context=512)) as backend:
        with pytest.raises(ContextLengthExceeded, match=r"over \d+ tokens.* 512"):
            await generate_output(backend, "y" * 5_000_000)


@pytest.mark.parametrize(("size", "depth", "padded"), [(1, 0, 1), (3, 0, 4), (9, 0, 16), (50, 1000, 64)])
def test_batch_is_padded_to_cheapest_size(size, depth, padded):
    steps = (25, 39, 55, 53, 67, 82, 97, 90, 104, 118, 133, 120, 134, 148, 162, 97)
    assert BatchCostModel(batches=steps, token=5, row=1, attention=0.005).find_cheapest_size(size, depth)[1] == padded
