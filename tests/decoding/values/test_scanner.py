import json

import pytest

from serving.decoding.values.scanner import Cursor, State, advance_cursor, iter_leaves

VALUE = {"a/b": [1, -2.5e3, {'海"': 'x"y\\'}, [], {}], "~": None, "": [True]}


@pytest.mark.parametrize("indent", [None, 2])
def test_leaves_have_pointers_and_byte_ranges(indent):
    text = json.dumps(VALUE, indent=indent, ensure_ascii=False).encode()
    assert [(leaf.pointer, json.loads(text[leaf.start : leaf.stop])) for leaf in iter_leaves(text)] == [
        ("/a~1b/0", 1),
        ("/a~1b/1", -2500),
        ('/a~1b/2/海"', 'x"y\\'),
        ("/~0", None),
        ("//0", True),
    ]


def test_top_level_number_is_a_leaf():
    assert list(iter_leaves(b"42")) == [("", 0, 2)]


def test_incremental_scan_matches_full_scan():
    text, cursor = json.dumps(VALUE, ensure_ascii=False).encode(), Cursor()
    for stop in range(len(text) + 1):
        cursor = advance_cursor(cursor, text[:stop])
        assert cursor == advance_cursor(Cursor(), text[:stop])
    assert (cursor.state, cursor.container) == (State.AFTER_VALUE, None)


def test_escaped_quote_does_not_end_string():
    cursor = advance_cursor(Cursor(), b'{"a": ["x", "y\\"')
    assert (cursor.state, cursor.path, cursor.start) == (State.IN_STRING, ("a", 1), 12)
