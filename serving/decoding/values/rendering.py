"""Rendering of a validated value as YAML or XML. The model generates only JSON, so the result is well-formed."""

import re
from typing import Any
from xml.etree.ElementTree import Element, SubElement, tostring

import yaml

from grammars import lossless_json
from serving.errors import InvalidRequest

_XML_NAME = re.compile(r"(?!xml)[a-z_\u4e00-\u9fa5][a-z0-9_.\-\u4e00-\u9fa5]*", re.IGNORECASE | re.ASCII)
_AMBIGUOUS_SCALAR = re.compile(r"[-+]?[\d.]+([eE][-+]?\d+)?|0o\d+|[yYnN]")
_INVALID_XML_CHARACTER = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\ufffe\uffff]")


class _Dumper(yaml.SafeDumper):
    """Also quotes strings that only other YAML parsers read as numbers or booleans: `1e3`, `089`, `N`."""

    def represent_str(self, data: str) -> yaml.ScalarNode:
        needs_quotes = _AMBIGUOUS_SCALAR.fullmatch(data) or re.search("[\x85\u2028\u2029]", data)
        return self.represent_scalar("tag:yaml.org,2002:str", data, style='"' if needs_quotes else None)

    def represent_long_number(self, data: lossless_json.LongNumber) -> yaml.ScalarNode:
        return self.represent_scalar("tag:yaml.org,2002:float", repr(data))


_Dumper.add_representer(str, _Dumper.represent_str)
_Dumper.add_representer(lossless_json.LongNumber, _Dumper.represent_long_number)


def render_yaml(value: Any) -> str:
    return yaml.dump(value, Dumper=_Dumper, allow_unicode=True, sort_keys=False)


def render_xml(value: Any) -> str:
    text = tostring(_populate_element(Element("data"), value), encoding="unicode")
    if match := _INVALID_XML_CHARACTER.search(text):
        raise InvalidRequest(f"{match[0]!r} is not a valid XML character; set `format` to json or yaml", param="format")
    return text.replace("\r", "&#13;")  # XML parsers normalize a literal CR to LF


def _populate_element(element: Element, value: Any) -> Element:
    if isinstance(value, dict):
        for key, member in value.items():
            child = SubElement(element, key) if _XML_NAME.fullmatch(key) else SubElement(element, "entry", key=key)
            _populate_element(child, member)
    elif isinstance(value, list):
        for item in value:
            _populate_element(SubElement(element, "item"), item)
    elif value is None:
        element.set("null", "true")
    else:
        element.text = value if isinstance(value, str) else lossless_json.dumps(value)
    return element
