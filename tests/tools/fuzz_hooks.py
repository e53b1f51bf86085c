"""Schemathesis hooks. Without them, nearly every generated body would fail request validation."""

import schemathesis
from hypothesis import strategies as st

_SYNTAX_TEXT = st.text('ab01()[]{}|*+?^$\\.,-":= \n好', max_size=12)
_WORDS = st.sampled_from(["object", "array", "string", "integer", "number", "null", "date", "#", "#/$defs/a", "a"])
_LEAVES = (
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | _WORDS | _SYNTAX_TEXT
)
_KEYWORDS = st.sampled_from(
    """type properties a required items prefixItems anyOf oneOf allOf not if then $ref $defs $id enum const pattern
    format minimum maximum multipleOf minLength maxLength minItems maxItems uniqueItems additionalProperties
    patternProperties x-verbatim description""".split()  # noqa: SIM905
)
_VALUES = st.recursive(
    _LEAVES, lambda inner: st.lists(inner, max_size=2) | st.dictionaries(_KEYWORDS, inner, max_size=3)
)
_SCHEMAS = st.dictionaries(_KEYWORDS, _VALUES, max_size=2)


def _build_dicts(**strategies):
    return st.fixed_dictionaries({name: _to_strategy(value) for name, value in strategies.items()})


def _to_strategy(value):
    return value if isinstance(value, st.SearchStrategy) else st.just(value)


_TARGETS = _build_dicts(schema=_SCHEMAS, task=None) | _build_dicts(schema=None, task="note")
# Few of these are valid Base64, since each valid one starts a subprocess.
_FILES = st.sampled_from(["PHA+aGk8L3A+", "JVBERi0xLjQ=", "UEsDBA==", "/wD+"]) | _SYNTAX_TEXT
_INPUTS = _build_dicts(input=st.text(), messages=None)
_TOOLS = st.lists(_build_dicts(type="function", function=_build_dicts(name=_WORDS, parameters=_SCHEMAS)), max_size=2)
# The OpenAPI document types a schema only as an object, and a grammar only as a string.
_FORMATS = st.one_of(
    _build_dicts(response_format=_build_dicts(type="json_schema", json_schema=_build_dicts(name="a", schema=_SCHEMAS))),
    _build_dicts(tools=_TOOLS, tool_choice=st.sampled_from(["auto", "required"])),
    _build_dicts(guided_regex=_SYNTAX_TEXT),
    _build_dicts(guided_grammar=_SYNTAX_TEXT.map("root ::= ".__add__)),
    _build_dicts(guided_choice=st.lists(_SYNTAX_TEXT, max_size=3)),
)
_OVERRIDES_BY_PATH = {
    "/v1/generate": (_TARGETS, _INPUTS),
    "/v1/generate/batch": (_TARGETS,),
    "/v1/grammar": (_TARGETS,),
    "/v1/text": (_build_dicts(name=st.sampled_from(["a.pdf", "a.docx", "a.html", "a.txt"]), data=_FILES),),
    "/v1/tasks/note": (_INPUTS,),
    "/v1/chat/completions": (_FORMATS,),
    "/v1/responses": (
        _build_dicts(text=_build_dicts(format=_build_dicts(type="json_schema", name="a", schema=_SCHEMAS))),
    ),
    "/v1/completions": (_build_dicts(prompt=st.text(), guided_json=_SCHEMAS | st.none()),),
    "/v1/messages": (
        _build_dicts(output_config=_build_dicts(format=_build_dicts(type="json_schema", schema=_SCHEMAS)))
        | _build_dicts(tools=st.lists(_build_dicts(name=_WORDS, input_schema=_SCHEMAS), max_size=2)),
    ),
    "/api/chat": (_build_dicts(format=_SCHEMAS) | _build_dicts(tools=_TOOLS),),
    "/api/generate": (_build_dicts(format=_SCHEMAS, prompt=st.text()),),
}


@schemathesis.hook
def flatmap_body(context, body):
    if not isinstance(body, dict):
        return st.just(body)

    def merge_overrides(overrides):
        return body | {name: value for override in overrides for name, value in override.items()} | model_override

    model_override = {"model": "m"} if "model" in body else {}
    overridden = st.tuples(*_OVERRIDES_BY_PATH.get(context.operation.path, ())).map(merge_overrides)
    return overridden | st.just(body | model_override) | st.just(body)
