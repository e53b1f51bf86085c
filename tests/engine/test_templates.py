"""Chat template and special token handling across model families."""

import llama_cpp
import pytest

from serving.engine.llama import is_control_token
from serving.engine.template import ChatTemplate
from serving.types.generation import Message
from tests.engine.scripted import ScriptedModel, script_outputs

TURN = "[{{ m.role }}:{{ m.content }}]"
PLAIN = "{% for m in messages %}" + TURN + "{% endfor %}"
REJECTS_SYSTEM = "{% if messages[0].role == 'system' %}{{ raise_exception('No system role') }}{% endif %}" + PLAIN
DROPS_SYSTEM = "{% for m in messages if m.role != 'system' %}" + TURN + "{% endfor %}"


def render_prompt(source, *turns, think=False):
    vocabulary = ScriptedModel(script_outputs("")).vocabulary
    prompt = ChatTemplate(source, vocabulary).render([Message(*turn) for turn in turns], think=think)
    return vocabulary.decode(prompt.tokens).decode()


@pytest.mark.parametrize("source", [REJECTS_SYSTEM, DROPS_SYSTEM], ids=["rejects", "drops"])
def test_system_message_becomes_user_message_without_system_role(source):
    turns = [("system", "Schema."), ("user", "Text."), ("assistant", "No."), ("user", "Again.")]
    assert render_prompt(source, *turns) == "[user:Schema.\n\nText.][assistant:No.][user:Again.]"
    assert render_prompt(source, ("system", "Alone.")) == "[user:Alone.]"


def test_system_role_is_used_when_supported():
    assert render_prompt(PLAIN, ("system", "Schema."), ("user", "Text.")) == "[system:Schema.][user:Text.]"


def test_template_receives_tools_none():
    assert render_prompt("{% if tools is not none %}Tools:{% endif %}" + PLAIN, ("user", "Hi.")) == "[user:Hi.]"


def test_thinking_is_disabled_for_unknown_reasoning_format():
    source = "{% if enable_thinking %}<|think|>{% endif %}" + PLAIN
    assert render_prompt(source, ("user", "Hi."), think=True) == "[user:Hi.]"


def test_user_defined_turn_tags_are_special_and_html_tags_are_not():
    pieces = [b"<b>", b"</table>", b"<h1>", b"\n\n", b"<think>", b"<|user|>", b"<start_of_turn>"]
    special = [
        piece for piece in pieces if is_control_token(piece, llama_cpp.LLAMA_TOKEN_ATTR_USER_DEFINED, b"<think>\n\n")
    ]
    assert special == pieces[4:]


def test_single_system_message_template_keeps_all_messages():
    source = "[{{ (messages | selectattr('role', '==', 'system') | list | last).content }}]" + DROPS_SYSTEM
    turns = [("system", "A."), ("system", "B."), ("user", "C."), ("assistant", "D."), ("system", "E."), ("user", "F.")]
    assert render_prompt(source, *turns) == "[A.\n\nB.][user:C.][assistant:D.][user:E.\n\nF.]"
