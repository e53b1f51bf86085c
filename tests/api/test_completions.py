"""`/v1/completions`, with each response validated against the SDK's types."""

import openai
import pytest
from openai.types import Completion

from serving.types.generation import Delta, Token
from tests.api.support import ScriptedOutput, assert_error


def create_checked_completion(http, **fields):
    """Create a completion with and without streaming, assert that the two are equal, and return it."""
    body = {"model": "m", "prompt": "Hello"} | fields
    completion = Completion.model_validate_json(http.post("/v1/completions", json=body).text, strict=True)
    with openai.OpenAI(base_url=f"{http.base_url}/v1", api_key="unused") as sdk:
        chunks = sdk.completions.create(model="m", prompt="", stream=True, extra_body=body)
        deltas = [choice for chunk in chunks for choice in chunk.choices]
    for choice in completion.choices:
        choice_deltas = [delta for delta in deltas if delta.index == choice.index]
        assert "".join(delta.text for delta in choice_deltas) == choice.text
        assert choice_deltas[-1].finish_reason == choice.finish_reason
        offsets = [offset for delta in choice_deltas if delta.logprobs for offset in delta.logprobs.text_offset]
        assert offsets == (choice.logprobs.text_offset if choice.logprobs else [])
    return completion


def test_each_prompt_gets_n_choices(http, backend):
    completion = create_checked_completion(http, prompt=["One", "Two"], n=2)
    assert [choice.index for choice in completion.choices] == [0, 1, 2, 3]
    assert [request.messages[-1].content for request in backend.requests[4:]] == ["One", "One", "Two", "Two"]
    assert (completion.usage.prompt_tokens, completion.usage.completion_tokens) == (20, 24)


def test_text_ends_at_stop_string_or_token_limit(http, backend):
    backend.set_outputs(ScriptedOutput("one two three", finish_reason="length"))
    choices = [create_checked_completion(http, stop=stop).choices[0] for stop in ("two", "three!")]
    expected = [("one ", "stop"), ("one two three", "length")]
    assert [(choice.text, choice.finish_reason) for choice in choices] == expected


def test_guided_choice_is_enforced(http, backend):
    backend.set_outputs(ScriptedOutput("perhaps", constrained=False), "yes")
    assert create_checked_completion(http, guided_choice=["yes", "no"]).choices[0].text == "yes"


def test_logprobs_use_columnar_format(http, backend):
    first, second = Token("好".encode(), -0.5, ((b"x", -1.0),)), Token(b"!", None)
    backend.set_outputs([Delta("好", tokens=(first,)), Delta("!.", tokens=(second, Token(b".", -1.0)))])
    logprobs = create_checked_completion(http, logprobs=1, stop=".").choices[0].logprobs
    assert (logprobs.tokens, logprobs.token_logprobs, logprobs.text_offset) == (["好", "!"], [-0.5, 0], [0, 1])
    assert logprobs.top_logprobs[0] == {"x": -1}


@pytest.mark.parametrize(
    "fields", [{"echo": True}, {"suffix": "."}, {"best_of": 2}, {"prompt": [1, 2]}, {"prompt": ["a"] * 3, "n": 16}]
)
def test_unsupported_fields_are_rejected(http, backend, fields):
    assert_error(http.post("/v1/completions", json={"prompt": "Hello"} | fields), 400, "invalid_request")
    assert not backend.requests
