import pytest

from tests.decoding.guards.support import (
    NOTE,
    STRING,
    build_repetition,
    compile_object,
    parse_outcome,
    run_guard,
    script_ranked_outputs,
)
from tests.engine.scripted import END_TOKEN, script_outputs

pytestmark = pytest.mark.anyio

CONTRACT = compile_object(note=STRING, more={"type": "boolean"})


def script_unescaped_quotes(note, suffix=', "more": true'):
    """Script a model that never escapes a quote, and ignores the escapes that the guard inserts."""
    script = script_ranked_outputs(f'{{"note": "{note}"{suffix}}}')
    return lambda prompt, output: script(prompt, output.replace(b'\\"', b'"'))


@pytest.mark.parametrize(("contract", "suffix"), [(NOTE, ""), (CONTRACT, ', "more": true')], ids=["last", "first"])
@pytest.mark.parametrize(
    "sentence",
    [
        '这颗宝石被称为"海上明珠"，产自南海。',
        'Cut the 12" board in half.',
        'The sign read "No entry" in red.',
        'He said "hi", then left.',
        'She wrote "done".',
        'She wrote "done"',
        '"Stop," he said.',
        '12" boards',
        'The 12", wide board',
        'Both "a" and "b", and a 5" nail',
        'row["id"] + 1',
    ],
)
async def test_inner_quote_is_escaped_when_string_continues(sentence, contract, suffix, mode):
    outcome = await run_guard(script_unescaped_quotes(sentence, suffix), contract, f"Copy: {sentence}", mode=mode)
    assert parse_outcome(outcome, contract)["note"] == sentence
    assert outcome.interventions == [("quote_escaped", "/note")]


async def test_inner_quote_is_escaped_in_text_absent_from_input(mode):
    outcome = await run_guard(script_unescaped_quotes('Say "hi", then go'), CONTRACT, mode=mode)
    assert parse_outcome(outcome, CONTRACT)["note"] == 'Say "hi", then go'


@pytest.mark.parametrize(
    ("text", "note"),
    [
        ('Play "Yellow" now', "Yellow"),
        ('Play "Yellow" now', "Play "),
        ('Play "Yellow" now', ""),
        ('A Dell 27" monitor', "Dell 27"),
        ('Das Buch „Fahrenheit 451“ ist "gut".', "Fahrenheit 451"),
        ('播放周杰伦"晴天"', "周杰伦"),
    ],
)
async def test_closing_quote_is_not_escaped(text, note, mode):
    outcome = await run_guard(script_unescaped_quotes(note), CONTRACT, text, mode=mode)
    assert (parse_outcome(outcome, CONTRACT)["note"], outcome.interventions) == (note, [])


@pytest.mark.parametrize("token", [b",", b"}", b"\n", b"]", b":", b"`", END_TOKEN])
async def test_invalid_punctuation_after_quote_ends_string(token, mode):
    def get_next_token_probabilities(prompt, output):
        if b'ok"' not in output:
            return script_outputs('{"note": "ok"', words=[])(prompt, output)
        return {token: 0.99, b"x": 0.01} if output.endswith(b'ok"') else {b"}": 1.0}

    outcome = await run_guard(get_next_token_probabilities, NOTE, mode=mode)
    assert (parse_outcome(outcome, NOTE), outcome.interventions) == ({"note": "ok"}, [])


async def test_inch_mark_does_not_open_quotation(mode):
    script = script_ranked_outputs('{"note": "a 12\\" board", "extra": 1}', '{"note": "a 12\\" board", or so"}')
    assert parse_outcome(await run_guard(script, NOTE, mode=mode), NOTE) == {"note": 'a 12" board'}


async def test_quote_is_not_escaped_if_schema_forbids_it(mode):
    contract = compile_object(note={"enum": ["Dell 27", "none"]}, more={"type": "boolean"})
    outcome = await run_guard(script_unescaped_quotes('Dell 27" monitor'), contract, 'A Dell 27" monitor.', mode=mode)
    assert (parse_outcome(outcome, contract)["note"], outcome.interventions) == ("Dell 27", [])


async def test_rejected_string_with_unbounded_escapes_is_resolved(mode):
    contract = compile_object(note={"type": "string", "pattern": "^[a-z]{2}$"})
    script = script_ranked_outputs(build_repetition('{"note": "X', '\\"Y'), '{"note": "ok"}')
    assert parse_outcome(await run_guard(script, contract, mode=mode, max_tokens=200), contract) == {"note": "ok"}
