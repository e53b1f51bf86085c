import json

import pytest

from serving.decoding.values.repair import repair_json


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ('```json\n{"a": 1}\n```', {"a": 1}),
        ('```\n"word"\n```', "word"),
        ('Here it is: {"a": "```x```"} Anything else?', {"a": "```x```"}),
        ('See [1]:\n```json\n{"a": [1, 2,],}\n```\nDone.', {"a": [1, 2]}),
        ("{'a': 'it\\'s', 'b': True, 'c': None}", {"a": "it's", "b": True, "c": None}),
        ("{a: 1}", {"a": 1}),
        ('{"a"："x，y：z"，"b"：[1，2]}', {"a": "x，y：z", "b": [1, 2]}),
        ("｛“名字”：“小明”｝", {"名字": "小明"}),
        ('{"a": "这颗宝石被称为"海上明珠"，产自南海。"}', {"a": '这颗宝石被称为"海上明珠"，产自南海。'}),
        ('{"a": "Cut the 12" board in half.", "b": 2}', {"a": 'Cut the 12" board in half.', "b": 2}),
        ('{"a": "The sign read "No entry" in red."}', {"a": 'The sign read "No entry" in red.'}),
        ('{"a": "two\nlines \\u00e9",}', {"a": "two\nlines é"}),
    ],
)
def test_syntax_is_repaired(text, value):
    assert json.loads(repair_json(text)) == value


def test_repair_preserves_number_digits():
    assert repair_json("[1.50, 0.1234567890123456789012,]") == "[1.50, 0.1234567890123456789012]"


@pytest.mark.parametrize(
    "text",
    [
        "No JSON here.",
        '{"a": "cut of',
        '{"a": [1, 2',
        '{"a": {"b": 1}',
        '{"a": {"b": 1}, "c": "cut',
        '{"a": 1}, "b": 2',
        '"a": {"b": 1}',
        '{"a": 1} or {"a": 2}',
        '```json\n{"a": 1}\n```\nor\n```json\n{"a": 2}\n```',
        '```json\n{"a": 1}\n```\nSorry, I meant {"a": 2}',
        '{"a": }',
        '{"a": 1, "a": 2,}',
        '{"a": 1,000}',
        '{"a": 007,}',
        '{"a": yes}',
        '{"a": NaN,}',
        "[1, 2, ...]",
        "[1,, 2]",
        '{"a": "x" "b": "y"}',
        '["x" "y"]',
        '{"a": 1 /* or 2 */}',
    ],
)
def test_repair_never_completes_changes_or_drops_a_value(text):
    assert repair_json(text) is None
