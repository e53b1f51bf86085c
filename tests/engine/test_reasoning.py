"""Reasoning is separated from the answer in every reasoning format."""

import pytest

import grammars
from serving.api.chat.fields import ClientBody
from tests.engine.scripted import END_TOKEN, TEMPLATE, ScriptedModel, generate_output, run_backend, script_outputs

pytestmark = pytest.mark.anyio

ANSWER = '{"note": "ok"}'
NOTE = grammars.compile({"type": "object", "properties": {"note": {"type": "string"}}, "required": ["note"]})
FINAL = "<|channel|>final<|message|>"
# Per family: text in the template, and the opening and closing tags that the model generates.
FAMILIES = {
    "think": ("<think>", "<think>\n", "</think>\n\n"),
    "unmentioned": ("", "<think>\n", "</think>\n\n"),
    "mistral": ("[THINK]", "[THINK]", "[/THINK]"),
    "gemma": ("<|channel> enable_thinking", "<|channel>thought\n", "<channel|>"),
    "harmony": ("<|channel|>", "<|channel|>analysis<|message|>", f"<|end|><|start|>assistant{FINAL}"),
}
TAGS = b"<think> </think> [THINK] [/THINK] <|channel> <channel|> <|channel|> <|message|> <|start|>".split()


async def generate_with_reasoning_format(family, script=None, **options):
    template_text, start_tag, end_tag = FAMILIES[family]
    tags = [tag for tag in TAGS if tag.decode() in start_tag + end_tag]
    texts = f"{start_tag}Hmm.{end_tag}{ANSWER}", f"{start_tag}{end_tag}{ANSWER}", FINAL + ANSWER, ANSWER
    model = ScriptedModel(script or script_outputs(*texts, words=[*tags, END_TOKEN]), tags=tags)
    async with run_backend(model, template=f"{TEMPLATE}{{# {template_text} #}}") as backend:
        return await generate_output(backend, **options)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(
    ("contract", "budget", "reasoning"),
    [(None, None, "Hmm."), (None, 0, ""), (NOTE, None, ""), (NOTE, 50, "Hmm.")],
    ids=["text", "text with thinking off", "a schema", "a schema with a budget"],
)
async def test_answer_excludes_reasoning(family, contract, budget, reasoning):
    outcome = await generate_with_reasoning_format(family, contract=contract, reasoning_tokens=budget, stream=True)
    assert (outcome.reasoning, outcome.text, outcome.interventions) == (reasoning, ANSWER, [])


@pytest.mark.parametrize("contract", [None, NOTE])
async def test_reasoning_is_not_forced_if_model_opens_no_block(contract):
    outcome = await generate_with_reasoning_format(
        "think", script_outputs(ANSWER), contract=contract, reasoning_tokens=50
    )
    assert (outcome.reasoning, outcome.text, outcome.finish_event.usage.reasoning_tokens) == ("", ANSWER, 0)


async def test_reasoning_is_seeded_and_answer_is_greedy():
    def get_near_tie_probabilities(prompt, output):
        return {b"a": 0.55, b"b": 0.45}

    first, second = [
        await generate_with_reasoning_format("gemma", get_near_tie_probabilities, reasoning_tokens=40, max_tokens=60)
        for _ in range(2)
    ]
    assert (set(first.reasoning), set(first.text)) == ({"a", "b"}, {"a"})
    assert second.reasoning == first.reasoning


async def test_reasoning_budget_above_context_reserves_answer_tokens():
    def generate_unbounded_reasoning(prompt, output):
        _, closed, answer = output.partition(b"<channel|>")
        return script_outputs(ANSWER)(prompt, answer) if closed else {b"a": 1.0}

    outcome = await generate_with_reasoning_format(
        "gemma", generate_unbounded_reasoning, contract=NOTE, reasoning_tokens=8192
    )
    assert (outcome.text, outcome.interventions) == (ANSWER, [("reasoning_cut", "")])


@pytest.mark.parametrize(
    ("options", "limit", "budget"),
    [([None], None, None), ([True], None, 2048), ([True, "high"], None, 8192), (["max"], 300, 150)],
)
def test_reasoning_options_map_to_token_budget(options, limit, budget):
    assert ClientBody(max_tokens=limit).get_reasoning_budget(*options) == budget
