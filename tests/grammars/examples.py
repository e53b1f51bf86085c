"""Schemas with valid and invalid values for each keyword. The grammar must classify them with nothing deferred."""

from typing import Any, NamedTuple

DRAFT4 = "http://json-schema.org/draft-04/schema#"
DRAFT7 = "http://json-schema.org/draft-07/schema#"
INTEGER, STRING = {"type": "integer"}, {"type": "string"}


class Example(NamedTuple):
    schema: Any
    valid: list
    invalid: list


def make_object(**properties):
    return {"type": "object", "properties": properties, "required": [*properties], "additionalProperties": False}


def make_string(**keywords):
    return {"type": "string", **keywords}


def make_array(item, **keywords):
    return {"type": "array", "items": item, **keywords}


def make_ref(name):
    return {"$ref": f"#/$defs/{name}"}


UNUSUAL_KEYS = [
    "名称",
    "数量",
    "a_b",
    "a-b",
    "A b",
    "root",
    "start",
    "true",
    "ws",
    "",
    '2"',
    "x\\y",
    "a/b~",
    "\x01f",
    "7",
]

EXAMPLES = {
    # References
    "references in any order": Example(
        {"$defs": {"A": make_object(b=make_ref("B")), "C": {"enum": [1, 2]}, "B": make_ref("C")}, **make_ref("A")},
        [{"b": 2}],
        [{"b": 3}, {"b": {}}, {}],
    ),
    "recursion through a pointer into a list": Example(
        {"anyOf": [{"type": "null"}, make_object(next={"$ref": "#"}, end={"$ref": "#/anyOf/0"})]},
        [None, {"next": {"next": None, "end": None}, "end": None}],
        [{"next": 1, "end": None}, {"next": None, "end": {"next": None, "end": None}}],
    ),
    "identifiers and anchors": Example(
        {
            "$id": "https://example.org/a/root",
            "$defs": {"n": {"$id": "n", "$defs": {"x": {"$anchor": "small", "maximum": 3}}, "minimum": 1}},
            **make_object(a={"$ref": "n#small"}, b={"$ref": "https://example.org/a/n"}, c={"$ref": "n#/$defs/x"}),
        },
        [{"a": 0, "b": 9, "c": 3}],
        [{"a": 4, "b": 9, "c": 3}, {"a": 0, "b": 0, "c": 3}, {"a": 0, "b": 9, "c": 4}],
    ),
    "escaped pointers": Example(
        {"$defs": {"a/b c": INTEGER}, "components": {"x": STRING}}
        | make_object(a={"$ref": "#/$defs/a~1b%20c"}, b={"$ref": "#/components/x"}),
        [{"a": 1, "b": "s"}],
        [{"a": "s", "b": "s"}, {"a": 1, "b": 1}],
    ),
    "keywords beside a reference": Example({"$defs": {"n": INTEGER}, **make_ref("n"), "maximum": 5}, [5], [6, "a"]),
    "draft 7 ignores $ref siblings": Example(
        {"$schema": DRAFT7, "$defs": {"n": INTEGER}, **make_ref("n"), "maximum": 5}, [5, 6], ["a"]
    ),
    "infinitely recursive branch": Example(
        {"$defs": {"loop": make_object(again=make_ref("loop"))}, "anyOf": [make_ref("loop"), INTEGER]},
        [1],
        [{"again": 1}],
    ),
    # Objects
    "keys that are invalid rule names": Example(
        make_object(**{key: {"const": index} for index, key in enumerate(UNUSUAL_KEYS)}),
        [{key: index for index, key in enumerate(UNUSUAL_KEYS)}],
        [dict.fromkeys(UNUSUAL_KEYS, 0), {key: index for index, key in enumerate(UNUSUAL_KEYS[:-1])}],
    ),
    "hundreds of optional properties": Example(
        {"properties": {f"p{n}": INTEGER for n in range(300)}, "additionalProperties": False, "type": "object"},
        [{}, {"p299": 1}, {"p0": 1, "p150": 2, "p151": 3}, {f"p{n}": n for n in range(0, 300, 7)}],
        [{"p300": 1}, {"p7": "x"}],
    ),
    "optional properties around a required one": Example(
        {**make_object(a=INTEGER, b=INTEGER, c=INTEGER), "required": ["b"]},
        [{"b": 1}, {"a": 1, "b": 1}, {"b": 1, "c": 1}],
        [{}, {"a": 1, "c": 1}],
    ),
    "optional properties out of order": Example(
        {**make_object(a=INTEGER, b=INTEGER, c=INTEGER, d=INTEGER), "required": ["c"]},
        [{"c": 1, "b": 1, "a": 1}, {"c": 1, "d": 1, "a": 1}, {"b": 1, "a": 1, "c": 1}],
        [{"b": 1, "a": 1}, {"c": 1, "a": "x"}],
    ),
    "many optional properties among required ones": Example(
        {**make_object(**{f"p{n}": INTEGER for n in range(14)}), "required": ["p1", "p11"]},
        [{"p1": 1, "p11": 1}, {"p1": 1, "p9": 1, "p0": 1, "p11": 1, "p13": 1, "p2": 1}],
        [{"p1": 1, "p0": 1}, {"p11": 1, "p12": 1}],
    ),
    "additional properties": Example(
        {"type": "object", "properties": {"id": INTEGER, 'q"': INTEGER}, "additionalProperties": STRING},
        [{"id": 1, "i": "", "ids": "", "": "", "q": "", "红": ""}],
        [{"id": "1"}, {'q"': ""}, {"i": 1}],
    ),
    "overlapping pattern properties": Example(
        {
            "type": "object",
            "properties": {"xa": {"maximum": 5}},
            "patternProperties": {"^x": INTEGER, "z$": {"minimum": 3}},
            "additionalProperties": False,
        },
        [{"xa": 5, "xb": 9, "xz": 3, "az": "s"}],
        [{"xa": "s"}, {"xa": 6}, {"xz": 2}, {"xz": "s"}, {"b": 1}],
    ),
    "property names": Example(
        {"type": "object", "propertyNames": {"pattern": "^[a-z]+$", "maxLength": 3}},
        [{}, {"abc": 1, "d": []}],
        [{"abcd": 1}, {"A": 1}],
    ),
    "enumerated property names": Example(
        {"type": "object", "propertyNames": {"enum": ["x", "y"]}, "additionalProperties": INTEGER},
        [{"x": 1, "y": 2}, {"y": 2}],
        [{"z": 1}, {"x": ""}],
    ),
    "property counts": Example(
        {**make_object(a={}, b={}, c={}, d={}), "required": [], "minProperties": 2, "maxProperties": 3},
        [{"a": 1, "d": 1}, {"b": 1, "c": 1, "d": 1}],
        [{}, {"c": 1}, {"a": 1, "b": 1, "c": 1, "d": 1}],
    ),
    "dependencies": Example(
        {
            **make_object(card=INTEGER, code=INTEGER, zip=INTEGER),
            "required": [],
            "dependentRequired": {"card": ["code"]},
            "dependentSchemas": {"zip": {"properties": {"code": {"const": 7}}}},
        },
        [{}, {"card": 1, "code": 2}, {"code": 7, "zip": 1}],
        [{"card": 1}, {"code": 2, "zip": 1}],
    ),
    "unevaluated properties": Example(
        {"type": "object", "allOf": [{"properties": {"a": INTEGER}}], "unevaluatedProperties": STRING},
        [{"a": 1, "b": ""}],
        [{"b": 1}],
    ),
    "object union with a recursive branch": Example(
        {"anyOf": [make_object(a=INTEGER, b=INTEGER), make_object(a=INTEGER, c={"$ref": "#"}), {"const": {"a": 1}}]},
        [{"a": 1}, {"a": 1, "b": 2}, {"a": 12, "c": {"a": 1, "c": {"a": 1}}}],
        [{"a": 12}, {"a": 1, "c": 2}],
    ),
    # Arrays
    "tuples": Example(
        {"type": "array", "prefixItems": [INTEGER, STRING, INTEGER], "items": False, "minItems": 2},
        [[1, "a"], [1, "a", 2]],
        [[], [1], ["a", 1], [1, "a", 2, 3]],
    ),
    "tuples in draft 7 syntax": Example(
        {"type": "array", "items": [STRING], "additionalItems": INTEGER}, [[], ["a", 1, 2]], [[1], ["a", "b"]]
    ),
    "long arrays": Example(
        make_array({"const": 0}, minItems=101, maxItems=2001), [[0] * 101, [0] * 2001], [[0] * 100, [0] * 2002]
    ),
    "contains": Example(
        make_array(INTEGER, contains={"minimum": 5}, minContains=1, maxContains=2, maxItems=4),
        [[5], [1, 7, 2, 9]],
        [[], [1, 2], [5, 6, 7], [1, 1, 1, 1, 5]],
    ),
    "unique items": Example(
        make_array({"enum": ["a", "b", 1, None]}, uniqueItems=True, minItems=1),
        [["b", "a"], [None, 1, "a", "b"]],
        [[], ["a", "a"], [1, "b", 1]],
    ),
    # Enumerations and types
    "thousands of choices": Example({"enum": [f"n{n}" for n in range(2500)]}, ["n0", "n2499"], ["n2500", "n", "n01"]),
    "choices of every type": Example(
        {"enum": ['1/2"', "a\\b", "x\ny", "\x7f", "🙂", "", 1, -2.5, False, None, [1, ["x"]], {"k": {}}]},
        ['1/2"', "a\\b", "x\ny", "\x7f", "🙂", "", 1, -2.5, False, None, [1, ["x"]], {"k": {}}],
        ["1/2", "x\\ny", "1", 0, True, [1], [1, ["x"], 2], {"k": {"j": 1}}, {}],
    ),
    "choices filtered by other keywords": Example(
        {"enum": ["a", "bb", 1, 1.5, 7], "minLength": 2, "maximum": 5, "type": ["string", "integer"]},
        ["bb", 1],
        ["a", 1.5, 7],
    ),
    "lists of types": Example(
        {"type": ["integer", "string", "null"], "minimum": 1, "maxLength": 1}, [1, "a", None], [0, "ab", 1.5, []]
    ),
    "empty schema": Example({}, [{}, [], {"a": [1, {"b": None}]}, "x", -1.5e-07, True], []),
    # Numbers
    "exclusive bounds": Example(
        {"type": "number", "exclusiveMinimum": 0, "exclusiveMaximum": 1}, [0.001, 0.5, 0.9999], [0, 0.0, 1, 1.0, -0.5]
    ),
    "draft 4 bounds": Example(
        {"$schema": DRAFT4, "type": "number", "minimum": -1.25, "exclusiveMinimum": True, "maximum": 8},
        [-1.24, 8, 8.0],
        [-1.25, 8.01],
    ),
    "64-bit bounds": Example(
        {"type": "integer", "minimum": -(2**63), "maximum": 2**63 - 1}, [-(2**63), 2**63 - 1], [2**63, -(2**63) - 1]
    ),
    "cents": Example({"type": "number", "multipleOf": 0.01, "minimum": 0}, [19.99, 0.07, 40], [19.995, -0.01]),
    "multiples": Example(
        {"type": "integer", "multipleOf": 12, "minimum": -(10**19), "maximum": 10**19},
        [0, -36, 12 * 10**17],
        [6, 14, 12 * 10**17 + 1],
    ),
    "long multiples": Example({"type": "integer", "multipleOf": 25}, [10**40 + 75, -25], [10**40 + 70, 5]),
    "long integers": Example({"type": "integer", "minimum": 1}, [2**256 - 1, 1], [0, -(2**256)]),
    "exponents under bounds": Example(
        {"type": "number", "exclusiveMinimum": 0, "maximum": 2.5e20},
        [3e-05, 1.6726e-24, 5e-324, 2.5e20],
        [-3e-05, 2.6e20, 1e21, 0.0],
    ),
    "exponent multiples": Example({"type": "number", "multipleOf": 1e-08}, [3e-05, 1.25e-06], [1.255e-06, 1e-09]),
    # Strings
    "unanchored patterns": Example(
        make_object(a=make_string(pattern=r"\d"), b=make_string(pattern="^x"), c=make_string(pattern=r"\.y$|^z")),
        [{"a": 'q"1\n', "b": "x\\", "c": "a.y"}, {"a": "1", "b": "x", "c": "zz"}],
        [{"a": "q", "b": "x", "c": "z"}, {"a": "1", "b": "ax", "c": "z"}, {"a": "1", "b": "x", "c": "az.yy"}],
    ),
    "shorthand classes": Example(
        make_string(pattern=r"^\d\s[\w-]\S$"), ["1\t-é", "1\u3000_“"], ["d s w", "½ a!", "1 €!"]
    ),
    "classes that need escapes": Example(
        make_string(pattern=r"^[\x01a\-0^\]\[\\/]+.$"), ["\x01a-0^][\\/—"], ["b!", ".!", "a\n", "a\u2028"]
    ),
    "quotes in a pattern": Example(make_string(pattern=r'^"[^/]+\\.$'), ['"a"\t\\"'], ["a\\b", '"/\\b']),
    "Chinese patterns": Example(
        make_string(pattern="^(高|低)[一-龥]{1,2}$"), ["高一", "低龥中"], ["高", "中一", "高a"]
    ),
    "Unicode properties": Example(make_string(pattern=r"^\p{Lu}\p{Script=Han}$"), ["É中", "A𠮷"], ["é中", "AA"]),
    "a pattern with lengths": Example(
        make_string(pattern=r"^[a-z]+(\.[a-z]+)*$", minLength=3, maxLength=6),
        ["a.b", "abcdef"],
        ["ab", "abc.def", "ab."],
    ),
    "lookahead": Example(
        make_string(pattern=r"^(?=.*\d)(?!.*\.\.)[a-z\d.]{2,}$"), ["a1", ".1."], ["ab", "1", "1..a", "1A"]
    ),
    "word boundaries": Example(make_string(pattern=r"\bcat\b"), ["cat", "a cat."], ["cats", "a_cat"]),
    "nullable repetition": Example(make_string(pattern="^(a*b?)*c$"), ["c", "aabbac"], ["", "cc"]),
    "lengths count characters": Example(
        make_string(minLength=2, maxLength=4),
        ['"\\', "🙂🙂🙂🙂", "a\nb\t", "\x01\x02"],
        ["\n", "🙂", 'abcd"', "\n" * 5],
    ),
    "long strings": Example(
        make_string(minLength=150, maxLength=2100),
        ["a" * 150, "a" * 2100, "a" * 2099 + "\n"],
        ["a" * 149, "\n" + "a" * 2100],
    ),
    "calendar dates": Example(
        make_string(format="date"),
        ["2024-02-29", "2000-02-29", "2023-12-31"],
        ["2023-02-29", "1900-02-29", "2024-02-30", "2024-06-31", "2024-00-10", "2024-1-1"],
    ),
    "times": Example(
        make_string(format="date-time"),
        ["2024-03-01T00:00:00Z", "2024-03-01T23:59:59.5-08:00"],
        ["2024-03-01T24:00:00Z", "2024-03-01T10:00:00+1", "2024-04-31T10:00:00Z"],
    ),
    "addresses": Example(
        {"anyOf": [make_string(format=name) for name in ("uri", "ipv4", "uuid")]},
        ["https://u@[::1]:8/a%20b?c#d", "urn:a:b", "10.0.0.255", "6f1c1c0e-3b7a-4c55-9a40-0d2f6e8b1a77"],
        ["/a", "http://a b", "http://a/%2", "10.0.0.256", "6f1c1c0e3b7a4c559a400d2f6e8b1a77"],
    ),
    "a format newer than the draft": Example(
        {"$schema": DRAFT4, **make_string(format="duration")}, ["P1DT2H"], ["PT1D"]
    ),
    # Combinators
    "allOf": Example(
        {
            "type": "object",
            "allOf": [
                {"properties": {"n": {"type": "integer", "minimum": 2, "multipleOf": 2}}, "required": ["n"]},
                {"properties": {"n": {"maximum": 12, "multipleOf": 3}, "s": STRING}, "required": ["s"]},
            ],
        },
        [{"n": 6, "s": ""}, {"n": 12, "s": ""}],
        [{"n": 0, "s": ""}, {"n": 4, "s": ""}, {"n": 18, "s": ""}, {"n": 6}],
    ),
    "two patterns": Example(make_string(allOf=[{"pattern": "a"}, {"pattern": "b$"}]), ["ab", "bab"], ["a", "b", "aba"]),
    "oneOf over ranges": Example(
        {"type": "integer", "oneOf": [{"minimum": 0, "maximum": 9}, {"minimum": 5, "maximum": 15}]},
        [0, 4, 10, 15],
        [5, 9, 16],
    ),
    "oneOf over keys": Example(
        {**make_object(a=INTEGER, b=INTEGER), "required": [], "oneOf": [{"required": ["a"]}, {"required": ["b"]}]},
        [{"a": 1}, {"b": 1}],
        [{}, {"a": 1, "b": 1}],
    ),
    "oneOf over sealed objects": Example(
        {"oneOf": [make_object(a={}, b={}) | {"required": []}, make_object(b={}, c={}) | {"required": []}]},
        [{"a": 1, "b": 1}, {"c": 1}],
        [{}, {"b": 1}, {"a": 1, "c": 1}],
    ),
    "not": Example(
        {"type": ["integer", "string"], "not": {"enum": [13, "root", "rooted"]}},
        [12, 130, -13, "", "roo", "roots", 'root"'],
        [13, "root", "rooted"],
    ),
    "not a pattern": Example(make_string(**{"not": {"pattern": "^a|b$"}}), ["", "ba"], ["ac", "cb"]),
    "if, then, else": Example(
        {
            **make_object(paid={"type": "boolean"}, sum=INTEGER),
            "if": {"properties": {"paid": {"const": True}}},
            "then": {"properties": {"sum": {"minimum": 1}}},
            "else": {"properties": {"sum": {"const": 0}}},
        },
        [{"paid": True, "sum": 3}, {"paid": False, "sum": 0}],
        [{"paid": True, "sum": 0}, {"paid": False, "sum": 3}],
    ),
}

CALLS_GBNF = r"""
root   ::= value   # recursion, and tokens with a common prefix
value  ::= word | word "(" args ")" | "[" [^\]]* "]" | number | number ".." number
args   ::= value ("," " "? value)*
word   ::= [a-z]+ | "if" | "\u00e9" .
number ::= [0-9]+ ("." [0-9]+)?
"""
