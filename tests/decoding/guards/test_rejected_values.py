"""Resolution of values that the schema rejects as generated."""

import json
import math

import pytest

import grammars
from serving.types.generation import Conflict
from tests.decoding.guards.support import (
    STRING,
    build_array_schema,
    compile_object,
    parse_outcome,
    run_guard,
    script_ranked_outputs,
)

pytestmark = pytest.mark.anyio

INTEGER, NUMBER = {"type": "integer"}, {"type": "number"}
CURRENCY = {"enum": ["USD", "EUR", "GBP"]}


def build_format_schema(name):
    return {"type": "string", "format": name}


def build_pattern_schema(pattern):
    return {"type": "string", "pattern": pattern}


async def generate_field(field, text, *literals, mode, is_last=False, **options):
    """Run a model that prefers `literals`, in order, for the field `a`, and then generates `b` unless `is_last`."""
    contract = compile_object(a=field) if is_last else compile_object(a=field, b={"type": "boolean"})
    suffix = "}" if is_last else ', "b": true}'
    values = script_ranked_outputs(*(f'{{"a": {literal}{suffix}' for literal in literals))

    def get_next_token_probabilities(prompt, output):
        rest = output.rpartition(b",")[2]
        is_in_suffix = b"," in output and b' "b": true}'.startswith(rest) and b'"b' in rest
        return script_ranked_outputs(' "b": true}')(prompt, rest) if is_in_suffix else values(prompt, output)

    return await run_guard(get_next_token_probabilities, contract, text, mode=mode, **options), contract


@pytest.mark.parametrize(
    ("field", "text", "literal", "value"),
    [
        (INTEGER, "We sold 12,480 units.", "12,480", 12480),
        (INTEGER, "We sold 12480 units.", "12,480", 12480),
        (INTEGER, "Population 12 480 300", "12 480 300", 12480300),
        (INTEGER, "Rs 12,34,567", "12,34,567", 1234567),
        (INTEGER, "Order 00518", "00518", 518),
        (INTEGER, "7.0 hours", "7.0", 7),
        (INTEGER, "About 3e2", "3e2", 300),
        (INTEGER, "It raised 1.2 million.", "1.2 million", 1200000),
        (INTEGER, "售出3.5万件", "3.5万", 35000),
        (NUMBER, "Total 1.234,56 EUR", "1.234,56", 1234.56),
        (NUMBER, "Total 1,234.56", "1,234.56", 1234.56),
        (NUMBER, "12,5 kg", "12,5", 12.5),
        (NUMBER, "p = .05", ".05", 0.05),
        (NUMBER, "It is −4.5 out.", "−4.5", -4.5),
        (NUMBER, "Add 1 1/2 cups", "1 1/2", 1.5),
        (NUMBER, "Weight 5kg", "5kg", 5),
        ({"enum": ["city centre", "riverside"]}, "In the city center", '"city center"', "city centre"),
        (CURRENCY, "40 eur", '"eur"', "EUR"),
        (build_format_schema("date"), "On 14 January 2026.", '"14 January 2026"', "2026-01-14"),
        (build_format_schema("date"), "On Jan 3rd, 2026.", '"Jan 3rd, 2026"', "2026-01-03"),
        (build_format_schema("date"), "2026年1月4日到期", '"2026年1月4日"', "2026-01-04"),
        (build_format_schema("date"), "On 25/12/2026.", '"25/12/2026"', "2026-12-25"),
        (build_format_schema("date"), "The 2031 fair opens on May 4.", '"May 4"', "2031-05-04"),
        (build_format_schema("time"), "At 3:30 pm.", '"3:30 pm"', "15:30:00"),
        (build_format_schema("time"), "下午3点15分", '"下午3点15分"', "15:15:00"),
        (build_format_schema("date-time"), "At 2031-03-04 09:30.", '"2031-03-04 09:30"', "2031-03-04T09:30:00"),
        (build_format_schema("duration"), "It takes 1 hour 30 minutes.", '"1 hour 30 minutes"', "PT1H30M"),
        (
            build_format_schema("uri"),
            "See https://a.org/café?f[x]=9",
            '"https://a.org/café?f[x]=9"',
            "https://a.org/caf%C3%A9?f%5Bx%5D=9",
        ),
        (build_pattern_schema(r"^\d+-\d+$"), "99-199 yuan", '"99-199 yuan"', "99-199"),
        (build_pattern_schema(r"^\d+\.\d\d$"), "Total $1,234.50", '"$1,234.50"', "1234.50"),
        (build_pattern_schema(r"^\d+\.\d\d$"), "45 dollars", '"45"', "45.00"),
        (build_pattern_schema(r"^\d{4}-\d\d$"), "In March 2026", '"March 2026"', "2026-03"),
        (build_pattern_schema(r"^\d\d\.\d\d\.\d{4}$"), "On 2026-03-05", '"2026-03-05"', "05.03.2026"),
        (build_format_schema("duration"), "It ran 01:45:30", '"01:45:30"', "PT1H45M30S"),
        (build_format_schema("duration"), "两个小时", '"两个小时"', "PT2H"),
        (build_format_schema("time"), "At 9.30 pm", '"9.30 pm"', "21:30:00"),
        (build_format_schema("time"), "中午11点半", '"中午11点半"', "11:30:00"),
        (build_format_schema("date"), "二〇二六年三月十五日", '"二〇二六年三月十五日"', "2026-03-15"),
        (
            build_format_schema("date-time"),
            "2026-03-05 10:00 GMT +8",
            '"2026-03-05 10:00 GMT +8"',
            "2026-03-05T10:00:00+08:00",
        ),
        (build_format_schema("uri"), "See example.com/a", '"example.com/a"', "https://example.com/a"),
        ({"enum": ["北京", "上海"]}, "住在北京市", '"北京市"', "北京"),
        (INTEGER, "重3千克", "3千克", 3),
        ({"type": ["integer", "string"]}, "Takes 10-15 days", "10-15", "10-15"),
        (build_array_schema(INTEGER), "Paid 250,000", "[250,000]", [250000]),
        (STRING, r"In \\nas\team\new\r.txt", r'"\\nas\team\new\r.txt"', r"\\nas\team\new\r.txt"),
        (STRING, r"In C:\tmp\new\bin", r'"C:\tmp\new\bin"', r"C:\tmp\new\bin"),
        (STRING, r"In D:\data\reports\final.csv", r'"D:\data\reports\final.csv"', r"D:\data\reports\final.csv"),
        (STRING, r'In "C:\temp\new.txt"', r'"C:\temp\new.txt"', r"C:\temp\new.txt"),
        (STRING, r"In C:\logs\ now", '"C:\\logs\\"', "C:\\logs\\"),
        (STRING, r"Solve \frac{1}{2}", r'"Half is \frac{1}{2}"', r"Half is \frac{1}{2}"),
        (STRING, "A pattern for digits", r'"\d+"', r"\d+"),
        (STRING, "Go.", r'''"it\'s"''', "it's"),
    ],
)
async def test_alternative_format_is_normalized(field, text, literal, value, mode):
    is_last = mode.resumes != mode.stream
    outcome, contract = await generate_field(field, text, literal, json.dumps(value), mode=mode, is_last=is_last)
    assert parse_outcome(outcome, contract)["a"] == value
    assert outcome.interventions == [("respelt", "/a/0" if isinstance(value, list) else "/a")]


@pytest.mark.parametrize("iso_date", ["2026-03-02", "2026-02-03"])
async def test_model_disambiguates_date(iso_date, mode):
    outcome, contract = await generate_field(
        build_format_schema("date"), "Due 03/02/2026", '"03/02/2026"', '"0302-02-02"', f'"{iso_date}"', mode=mode
    )
    assert (parse_outcome(outcome, contract)["a"], outcome.interventions) == (iso_date, [("respelt", "/a")])


async def test_model_regenerates_value_without_normalization_rule(mode):
    field = build_pattern_schema(r"^\d{3}-\d{4}$")
    outcome, contract = await generate_field(field, "Call 555 0123", '"555 0123"', '"555-0123"', mode=mode)
    assert (parse_outcome(outcome, contract)["a"], outcome.interventions) == ("555-0123", [("respelt", "/a")])


async def test_normalized_value_keeps_original_logprob(mode):
    script = script_ranked_outputs('{"a": 007}', '{"a": 7}')
    outcome = await run_guard(
        lambda prompt, output: {b"7": 0.5, b"8": 0.4, b"9": 0.1} if output.endswith(b"00") else script(prompt, output),
        compile_object(a=INTEGER),
        mode=mode,
    )
    assert math.exp(sum(token.logprob or 0 for token in outcome.tokens)) == pytest.approx(0.5, abs=0.01)


CONFLICTS = [
    ({**INTEGER, "maximum": 100}, "Send 250 boxes.", "250", "25", "maximum"),
    ({**INTEGER, "maximum": 100}, "Send two hundred and fifty boxes.", "250", "25", "maximum"),
    ({**INTEGER, "maximum": 100}, "请发两百五十箱", "250", "25", "maximum"),
    ({**INTEGER, "maximum": 5000}, "Claim 12,500 USD", "12,500", "12", "maximum"),
    ({**NUMBER, "minimum": 0}, "Balance -520.00", "-520.0", "520.0", "minimum"),
    ({**NUMBER, "exclusiveMaximum": 1}, "Growth of 150%", "1.5", "0.5", "exclusiveMaximum"),
    ({**INTEGER, "multipleOf": 997}, "Lot 1000", "1000", "1000", "multipleOf"),
    (INTEGER, "Hours worked: 7.5", "7.5", "7", "type"),
    (INTEGER, "Takes 10-15 days", "10-15", "10", "type"),
    ({"enum": [5, 10]}, "A 7 euro note", "7", "5", "enum"),
    (CURRENCY, "Total: CHF 1200", '"CHF"', '"USD"', "enum"),
    ({"enum": ["A", "B"]}, "Grade A+", '"A+"', '"A"', "enum"),
    (build_pattern_schema(r"^ORD-\d{6}$"), "Order ORD-4821", '"ORD-4821"', '"ORD-482100"', "pattern"),
    (build_pattern_schema(r"^\d+$"), "Paid 5.20", '"5.20"', '"520"', "pattern"),
    (build_pattern_schema(r"^\d+$"), "Worth -2 million", '"-2 million"', '"2"', "pattern"),
    (build_pattern_schema(r"^[A-Za-z]+$"), "I am Mary Ann.", '"Mary Ann"', '"Mary"', "pattern"),
    (build_format_schema("date"), "Due 30 February 2026", '"2026-02-30"', '"2026-02-03"', "format"),
    (build_format_schema("date"), "Due in March", '"March"', '"2020-03-01"', "format"),
    ({**STRING, "maxLength": 7}, "Take 2.5 mg", '"Take 2.5 mg"', '"Take 2."', "maxLength"),
    (
        {**STRING, "maxLength": 8},
        "地址是北京市海淀区中关村大街。",
        '"北京市海淀区中关村大街"',
        '"北京市海淀区中关"',
        "maxLength",
    ),
    ({"enum": ["Other", "Type III"]}, "Type II diabetes", '"Type II"', '"Type III"', "enum"),
    ({"enum": ["symptomatic", "well"]}, "She is asymptomatic", '"asymptomatic"', '"symptomatic"', "enum"),
    ({"enum": ["$10", "$20"]}, "A €10 card", '"€10"', '"$10"', "enum"),
    ({"enum": ["mW", "kW"]}, "40 MW", '"MW"', '"mW"', "enum"),
    (build_pattern_schema("^[A-Za-z]+$"), "Knows C++", '"C++"', '"C"', "pattern"),
    (build_pattern_schema(r"^\d+$"), "Takes 10-15 days", '"10-15"', '"1015"', "pattern"),
    (build_pattern_schema(r"^\d+$"), "Count <5", '"<5"', '"5"', "pattern"),
    (INTEGER, "售出20多万件", "20多万", "20", "type"),
    ({**STRING, "minLength": 3}, "Ask Al.", '"Al"', '"Alf"', "minLength"),
]


@pytest.mark.parametrize(("field", "text", "original", "forced", "keyword"), CONFLICTS)
async def test_rejected_input_value_is_a_conflict(field, text, original, forced, keyword, mode):
    outcome, _ = await generate_field(field, text, original, forced, mode=mode)
    assert outcome.finish_event.conflict == Conflict("/a", keyword, original.strip('"'))
    assert not mode.stream or '{"a": '.startswith("".join(delta.text for delta in outcome.deltas[:-1]))


@pytest.mark.parametrize(("field", "text", "original", "forced", "keyword"), CONFLICTS)
async def test_conflict_in_nullable_field_becomes_null(field, text, original, forced, keyword, mode):
    outcome, contract = await generate_field(
        {"anyOf": [field, {"type": "null"}]}, text, original, forced, "null", mode=mode
    )
    assert parse_outcome(outcome, contract) == {"a": None, "b": True}
    (intervention,) = (entry for delta in outcome.deltas for entry in delta.interventions)
    assert (intervention.kind, intervention.pointer, intervention.wanted) == ("nulled", "/a", original.strip('"'))


@pytest.mark.parametrize(
    ("field", "text", "original", "forced", "keyword"), [c for c in CONFLICTS if c[4] != "multipleOf"]
)
async def test_on_conflict_force_overrides_value(field, text, original, forced, keyword, mode):
    outcome, contract = await generate_field(field, text, original, forced, mode=mode, on_conflict="force")
    assert parse_outcome(outcome, contract) == {"a": json.loads(forced), "b": True}
    assert outcome.interventions == [("overridden", "/a")]


@pytest.mark.parametrize(
    ("field", "original", "forced", "interventions"),
    [
        ({**INTEGER, "minimum": 1, "maximum": 5}, "10", "5", [("overridden", "/a")]),
        ({**NUMBER, "maximum": 1}, "9.5", "1", [("overridden", "/a")]),
        ({**NUMBER, "exclusiveMinimum": 0}, "0." + "0" * 200, "1", [("overridden", "/a")]),
        ({"enum": ["good", "bad"]}, '"splendid"', '"good"', []),
        (build_pattern_schema("^(高|低)$"), '"high"', '"高"', []),
        (build_format_schema("date"), '"N/A"', '"2020-01-01"', [("overridden", "/a")]),
        (build_array_schema(STRING, minItems=1), "[]", '["Bob"]', [("overridden", "/a")]),
        ({**STRING, "minLength": 2}, '""', '"ok"', []),
    ],
)
async def test_value_absent_from_input_is_forced(field, original, forced, interventions, mode):
    outcome, contract = await generate_field(field, "I loved it.", original, forced, mode=mode)
    assert (parse_outcome(outcome, contract), outcome.interventions) == (
        {"a": json.loads(forced), "b": True},
        interventions,
    )


@pytest.mark.parametrize(("probability", "interventions"), [(0.3, []), (0.05, [("overridden", "/a")])])
async def test_probable_enum_member_prevents_conflict(probability, interventions, mode):
    script = script_ranked_outputs('{"a": "loved"}', '{"a": "good"}')
    outcome = await run_guard(
        lambda prompt, output: (
            {b"l": 1 - probability, b"g": probability} if output == b'{"a": "' else script(prompt, output)
        ),
        contract := compile_object(a={"enum": ["good", "bad"]}),
        "I loved it.",
        mode=mode,
    )
    assert (parse_outcome(outcome, contract), outcome.interventions) == ({"a": "good"}, interventions)


async def test_value_after_forced_value_is_checked(mode):
    contract = compile_object(a={"enum": ["good", "bad"]}, n={**INTEGER, "maximum": 100})
    script = script_ranked_outputs('{"a": "fine", "n": 250}', '{"a": "good", "n": 250}', '{"a": "good", "n": 25}')
    outcome = await run_guard(script, contract, "250 boxes", mode=mode)
    assert outcome.finish_event.conflict == Conflict("/n", "maximum", "250")


async def test_bound_applies_only_to_its_union_branch(mode):
    small_branch, large_branch = (
        compile_object(kind={"const": kind}, n={**INTEGER, "maximum": max_length}).schema
        for kind, max_length in [("s", 9), ("l", 999)]
    )
    contract = grammars.compile({"anyOf": [small_branch, large_branch]})
    allowed = await run_guard(script_ranked_outputs('{"kind": "l", "n": 250}'), contract, "250", mode=mode)
    rejected = await run_guard(script_ranked_outputs('{"kind": "s", "n": 250}'), contract, "250", mode=mode)
    assert (parse_outcome(allowed, contract)["n"], rejected.finish_event.conflict) == (
        250,
        Conflict("/n", "maximum", "250"),
    )


@pytest.mark.parametrize(
    ("max_length", "original", "kept"),
    [
        (30, "Boats lean on the quay. Gulls quarrel over a herring.", "Boats lean on the quay."),
        (14, "Grey boats lean on the quay", "Grey boats"),
        (15, "Grey boats lean on the quay", "Grey boats lean"),
        (9, "灰色的船靠在码头，海鸥在争吵", "灰色的船靠在码头"),
    ],
)
async def test_max_length_truncates_at_sentence_or_word_boundary(max_length, original, kept, mode):
    outcome, contract = await generate_field(
        {**STRING, "maxLength": max_length}, "Go.", f'"{original}"', f'"{kept}"', mode=mode
    )
    assert (parse_outcome(outcome, contract), outcome.interventions) == ({"a": kept, "b": True}, [("shortened", "/a")])


@pytest.mark.parametrize("items", ['"red", "green", "blue"', "1, 2, 3", '{"n": 1}, {"n": 2}, {"n": 3}'])
async def test_max_items_truncation_is_reported(items, mode):
    kept = json.loads(f"[{items}]")[:2]
    outcome, contract = await generate_field(
        {"type": "array", "maxItems": 2}, items, f"[{items}]", json.dumps(kept), mode=mode
    )
    assert (parse_outcome(outcome, contract), outcome.interventions) == ({"a": kept, "b": True}, [("shortened", "/a")])


async def test_duplicate_enum_item_is_regenerated_below_min_items(mode):
    field = build_array_schema({"enum": ["x", "y"]}, uniqueItems=True, minItems=2)
    outcome, contract = await generate_field(field, "x and x", '["x", "x"]', '["x", "y"]', mode=mode)
    assert (parse_outcome(outcome, contract)["a"], outcome.interventions) == (["x", "y"], [])


@pytest.mark.parametrize(
    ("text", "written", "value"),
    [
        ("Sales of 12,480 and 13,500", "[12,480, 13,500]", [12480, 13500]),
        ("Readings 100,200,300", "[100,200,300]", [100, 200, 300]),
        ("rgb(12,200,255)", "[12,200,255]", [12, 200, 255]),
        ("Copy [1,234]", "[1,234]", [1, 234]),
        ("Readings 1,22,333", "[1,22,333]", [1, 22, 333]),
    ],
)
async def test_array_comma_is_separator_unless_input_groups_digits(text, written, value, mode):
    outcome, contract = await generate_field(
        build_array_schema(INTEGER), text, written, "[12480, 13,500]", json.dumps(value), mode=mode
    )
    assert parse_outcome(outcome, contract)["a"] == value


@pytest.mark.parametrize("written", ["3", '"ok"'])
async def test_value_before_undeclared_key_is_preserved(written, mode):
    contract = compile_object(a={"type": ["integer", "string"]})
    outcome = await run_guard(script_ranked_outputs(f'{{"a": {written}, "extra": 1}}'), contract, mode=mode)
    assert (parse_outcome(outcome, contract), outcome.interventions) == ({"a": json.loads(written)}, [])


@pytest.mark.parametrize(("schema", "written", "value"), [(INTEGER, "12,480", 12480), (CURRENCY, '"usd"', "USD")])
async def test_top_level_scalar_is_normalized(schema, written, value, mode):
    contract = grammars.compile(schema)
    assert (
        parse_outcome(await run_guard(script_ranked_outputs(written), contract, written, mode=mode), contract) == value
    )


@pytest.mark.parametrize("written", ["3", '"ok"'])
async def test_value_before_premature_closing_brace_is_preserved(written, mode):
    contract = compile_object(a={"type": ["integer", "string"]}, b={"type": "boolean"})
    padded = written[:-1] + 'ay"' if written.startswith('"') else written + "0"
    script = script_ranked_outputs(
        *(f'{{"a": {suffix}' for suffix in (f"{written}}}", f'{padded}, "b": true}}', f'{written}, "b": true}}'))
    )
    outcome = await run_guard(script, contract, mode=mode)
    assert (parse_outcome(outcome, contract), outcome.interventions) == ({"a": json.loads(written), "b": True}, [])


async def test_min_items_padding_of_strings_is_reported(mode):
    field = build_array_schema(STRING, minItems=2)
    outcome, contract = await generate_field(field, "Only red.", '["red"]', '["red", "pink"]', mode=mode)
    assert (parse_outcome(outcome, contract)["a"], outcome.interventions) == (["red", "pink"], [("overridden", "/a")])


async def test_min_items_padding_of_objects_is_reported(mode):
    field, original = build_array_schema(compile_object(n=NUMBER).schema, minItems=2), '[{"n": 1200.5}]'
    outcome, _ = await generate_field(field, "Paid 1,200.50", original, '[{"n": 1200.5}, {"n": 0}]', mode=mode)
    assert outcome.interventions == [("overridden", "/a")]


@pytest.mark.parametrize(
    ("field", "original", "kept"),
    [
        ({"type": "array", "prefixItems": [INTEGER, INTEGER], "items": False}, [4, 7, 9], [4, 7]),
        ({"type": "object", "maxProperties": 1}, {"x": [1], "y": [2]}, {"x": [1]}),
    ],
)
async def test_tuple_or_map_truncation_is_reported(field, original, kept, mode):
    outcome, contract = await generate_field(field, "Go.", json.dumps(original), json.dumps(kept), mode=mode)
    assert (parse_outcome(outcome, contract)["a"], outcome.interventions) == (kept, [("shortened", "/a")])


async def test_key_is_normalized(mode):
    field = {"type": "object", "propertyNames": build_format_schema("date")}
    outcome, contract = await generate_field(
        field, "14 May 2026: 1", '{"14 May 2026": 1}', '{"2026-05-14": 1}', mode=mode
    )
    assert (parse_outcome(outcome, contract)["a"], outcome.interventions) == ({"2026-05-14": 1}, [("respelt", "/a")])


@pytest.mark.parametrize(
    ("names", "original", "forced"), [(CURRENCY, "CHF", "USD"), ({"maxLength": 4}, "Alexa", "Alex")]
)
async def test_rejected_key_is_a_conflict_unless_forced(names, original, forced, mode):
    field, outputs = {"type": "object", "propertyNames": names}, [json.dumps({key: 1}) for key in (original, forced)]
    outcome, _ = await generate_field(field, f"{original} 1", *outputs, mode=mode)
    assert outcome.finish_event.conflict == Conflict("/a", "propertyNames", original)
    outcome, contract = await generate_field(field, f"{original} 1", *outputs, mode=mode, on_conflict="force")
    assert (parse_outcome(outcome, contract)["a"], outcome.interventions) == ({forced: 1}, [("overridden", "/a")])


async def test_nullable_single_member_enum_becomes_null(mode):
    outcome, contract = await generate_field({"enum": ["USD", None]}, "CHF 1200", '"CHF"', '"USD"', "null", mode=mode)
    assert (parse_outcome(outcome, contract)["a"], outcome.interventions) == (None, [("nulled", "/a")])


async def test_forced_utc_offset_is_reported(mode):
    field, timestamp = build_format_schema("date-time") | {"pattern": "Z$"}, "2026-03-05T15:30:00"
    outcome, _ = await generate_field(field, "5 March 2026, 15:30", f'"{timestamp}"', f'"{timestamp}Z"', mode=mode)
    assert outcome.interventions == [("overridden", "/a")]


async def test_copied_sentence_is_truncated_without_conflict(mode):
    text = "The lid broke on day one and nobody answered my letters."
    outcome, contract = await generate_field(
        {**STRING, "maxLength": 24}, text, f'"{text}"', f'"{text[:24]}"', mode=mode
    )
    assert (parse_outcome(outcome, contract)["a"], outcome.interventions) == (text[:24], [("shortened", "/a")])
