"""Common client libraries, unmodified and with default options, against a real model."""

from typing import Literal

import anthropic
import instructor
import ollama
import openai
import pytest
from langchain_ollama import ChatOllama
from langchain_openai import ChatOpenAI
from pydantic import BaseModel, Field
from pydantic_ai import Agent
from pydantic_ai.models.openai import OpenAIChatModel

pytestmark = pytest.mark.slow

TEXT = "Extract the person: Ada is 36 years old and lives in London."
MESSAGES = [{"role": "user", "content": TEXT}]


class Home(BaseModel):
    city: Literal["Paris", "London"]


class Person(BaseModel):
    name: str = Field(max_length=20)
    age: int = Field(ge=0, le=120)
    home: Home


@pytest.fixture(autouse=True)
def environment(model_http, monkeypatch):
    monkeypatch.setenv("OPENAI_BASE_URL", f"{model_http.base_url}/v1")
    monkeypatch.setenv("OPENAI_API_KEY", "unused")
    monkeypatch.setenv("ANTHROPIC_BASE_URL", str(model_http.base_url))
    monkeypatch.setenv("ANTHROPIC_API_KEY", "unused")
    monkeypatch.setenv("OLLAMA_HOST", str(model_http.base_url))


def assert_person(person):
    assert isinstance(person, Person)
    assert person.age == 36


def test_openai_chat_parse():
    reply = openai.OpenAI().chat.completions.parse(model="small", messages=MESSAGES, response_format=Person)
    assert_person(reply.choices[0].message.parsed)


def test_openai_chat_stream():
    with openai.OpenAI().chat.completions.stream(model="small", messages=MESSAGES, response_format=Person) as stream:
        partials = [event.parsed for event in stream if event.type == "content.delta"]
        assert_person(person := stream.get_final_completion().choices[0].message.parsed)
    assert partials[-1] == person.model_dump()


def test_openai_responses_parse():
    assert_person(openai.OpenAI().responses.parse(model="small", input=TEXT, text_format=Person).output_parsed)


def test_openai_responses_stream():
    with openai.OpenAI().responses.stream(model="small", input=TEXT, text_format=Person) as stream:
        assert_person(stream.get_final_response().output_parsed)


def test_instructor_returns_full_and_partial_models():
    client = instructor.from_openai(openai.OpenAI())
    assert_person(client.create(model="small", messages=MESSAGES, response_model=Person))
    *_, last_chunk = client.create_partial(model="small", messages=MESSAGES, response_model=Person)
    assert last_chunk.age == 36


@pytest.mark.parametrize("options", [{}, {"method": "function_calling"}], ids=["default", "function_calling"])
def test_langchain_openai_structured_output(options):
    assert_person(ChatOpenAI(model="small").with_structured_output(Person, **options).invoke(TEXT))


@pytest.mark.anyio
@pytest.mark.parametrize("model", [lambda: "openai:small", lambda: OpenAIChatModel("small")], ids=["default", "chat"])
async def test_pydantic_ai_agent_returns_typed_output(model):
    agent = Agent(model(), output_type=Person)
    assert_person((await agent.run(TEXT)).output)
    async with agent.run_stream(TEXT) as stream:
        assert_person(await stream.get_output())


def test_anthropic_sdk_parses_streams_and_calls_tools():
    messages, arguments = anthropic.Anthropic().messages, {"model": "small", "max_tokens": 200, "messages": MESSAGES}
    assert_person(messages.parse(**arguments, output_format=Person).parsed_output)
    with messages.stream(**arguments, output_format=Person) as stream:
        assert_person(stream.get_final_message().parsed_output)
    tools = [{"name": "person", "input_schema": Person.model_json_schema()}]
    assert_person(Person(**messages.create(**arguments, tools=tools, tool_choice={"type": "any"}).content[0].input))


def test_ollama_client_enforces_format():
    client, schema = ollama.Client(), Person.model_json_schema()
    assert_person(Person.model_validate_json(client.chat("small", MESSAGES, format=schema).message.content))
    chunks = client.generate("small", TEXT, format=schema, stream=True)
    assert_person(Person.model_validate_json("".join(chunk.response for chunk in chunks)))


def test_langchain_ollama_structured_output():
    assert_person(ChatOllama(model="small", validate_model_on_init=True).with_structured_output(Person).invoke(TEXT))


def test_llama_index_guided_json_and_streaming(model_http):
    from llama_index.llms.openai_like import OpenAILike  # slow to import

    model = OpenAILike(model="small", api_base=f"{model_http.base_url}/v1", max_tokens=100)
    guided_params = {"guided_json": Person.model_json_schema()}
    assert_person(Person.model_validate_json(model.complete(TEXT, extra_body=guided_params).text))
    *_, last_chunk = model.stream_complete("What is the capital of France?", temperature=0, max_tokens=16)
    assert "Paris" in last_chunk.text


def test_smolagents_calls_final_answer_tool():
    from smolagents import OpenAIServerModel, ToolCallingAgent

    agent = ToolCallingAgent([], OpenAIServerModel("small", max_tokens=100), max_steps=1, verbosity_level=-1)
    agent.run("What is the capital of France?")
    [step] = agent.memory.steps[1:]
    assert (step.error, step.tool_calls[0].name, step.is_final_answer) == (None, "final_answer", True)
