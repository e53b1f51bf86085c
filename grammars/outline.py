"""Rendering of a schema as prompt text: a JSON-like template with types as values and descriptions as comments."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

from grammars.errors import SchemaError
from grammars.lexemes import formats
from grammars.lossless_json import dumps
from grammars.schema.document import Node, SchemaDocument, get_item_nodes
from grammars.schema.specs import REFERENCES, VERBATIM

_MAX_CHOICES = 200  # longer enums are truncated in the prompt; the grammar still enforces them
_MAX_INLINE_CHARS = 160  # a longer definition with several references is named instead of inlined
_RANGES = {"characters": ("minLength", "maxLength"), "items": ("minItems", "maxItems"), "": ("minimum", "maximum")}
_RANGES["keys"] = "minProperties", "maxProperties"
_PHRASES = {"exclusiveMinimum": "above", "exclusiveMaximum": "below", "pattern": "matching", "format": "format"}
_FLAGS = {"uniqueItems": "no repeats", VERBATIM: "copied from the input"}
_HANDLED = {"type", "enum", "const", "anyOf", "oneOf", "allOf", "properties", "required", "additionalProperties"}
_HANDLED |= {"patternProperties", "items", "prefixItems", "additionalItems", *REFERENCES, *_PHRASES, *_FLAGS}
_HANDLED.add("multipleOf")  # not rendered: a small model would divide the input value by it
_HANDLED |= {keyword for pair in _RANGES.values() for keyword in pair}


class OutlineRenderer:
    def __init__(self, document: SchemaDocument, *, limits: bool = True) -> None:
        """If `limits` is false, omit constraints that could make a model alter a number or a code."""
        self._document = document
        self._limits = limits
        self._reference_counts = Counter(self._resolve_target(node) for node in list(document.nodes.values()))
        self._stack: list[Node] = []
        self._inlined: dict[Node, str] = {}
        self._named: dict[Node, str] = {}

    def render_document(self) -> str:
        root = self._document.root
        lines = [f"// {note}"] if (note := self._get_description(root)) else []
        lines.append(self._render_inline(root))
        rendered_count = 0
        while pending := list(self._named.items())[rendered_count:]:
            rendered_count += len(pending)
            lines += [f"{name} is {self._inlined.get(node) or self._render_inline(node)}" for node, name in pending]
        return "\n".join(lines)

    def _resolve_target(self, node: Node) -> Node | None:
        keyword = next((keyword for keyword in REFERENCES if keyword in node.keywords), None)
        try:
            return self._document.resolve_reference(node, keyword) if keyword else None
        except SchemaError:
            return None  # the reference is unreachable, or compilation would have failed

    def _get_description(self, node: Node) -> str:
        for source in (node, self._resolve_target(node)):
            if source and isinstance(source.raw, dict) and isinstance(text := source.raw.get("description"), str):
                return " ".join(text.split())
        return ""

    def _render_inline(self, node: Node) -> str:
        self._stack.append(node)
        self._inlined[node] = text = self._render_type(node)
        self._stack.pop()
        return text

    def _render_reference(self, target: Node) -> str:
        if target not in self._named and target not in self._stack and len(self._stack) < 8:
            text = self._inlined.get(target) or self._render_inline(target)
            if target not in self._named and (self._reference_counts[target] == 1 or len(text) <= _MAX_INLINE_CHARS):
                return text
        name = target.name or "Reply"
        return self._named.setdefault(target, f"{name}{len(self._named)}" if name in self._named.values() else name)

    def _render_type(self, node: Node) -> str:
        if node.raw is False:
            return "never"
        keywords = node.keywords
        parts = [self._render_reference(target)] if (target := self._resolve_target(node)) else []
        parts += map(self._render_child, keywords.get("allOf", ()))
        unions = [" | ".join(map(self._render_child, keywords[key])) for key in ("anyOf", "oneOf") if key in keywords]
        parts = [part for part in (*parts, self._render_own_keywords(keywords), *unions) if part and part != "any"]
        text = " & ".join(f"({part})" if len(parts) > 1 and part in unions else part for part in parts) or "any"
        notes = ", ".join(_iter_constraint_notes(node)) if self._limits or "format" in keywords else ""
        return f"{text} ({notes})" if notes else text

    def _render_child(self, node: Node) -> str:
        """Render `node` with its description as an inline comment."""
        note = self._get_description(node)
        return f"{self._render_type(node)} /* {note} */" if note else self._render_type(node)

    def _render_own_keywords(self, keywords: dict[str, Any]) -> str:
        if "const" in keywords:
            return dumps(keywords["const"])
        if "enum" in keywords:
            choices = keywords["enum"]
            if not self._limits and any(isinstance(choice, str) and choice.isupper() for choice in choices):
                return "string"
            return " | ".join([*map(dumps, choices[:_MAX_CHOICES]), *["..."] * (len(choices) > _MAX_CHOICES)])
        implied = ["object"] * any(key in keywords for key in ("properties", "required"))
        types = keywords.get("type", implied or ["array"] * ("items" in keywords))
        renderers = {"object": self._render_object, "array": self._render_array}
        names = [types] if isinstance(types, str) else types
        names = names if self._limits else [name.replace("integer", "number") for name in names]
        return " | ".join(renderers[name](keywords) if name in renderers else name for name in names)

    def _render_array(self, keywords: dict[str, Any]) -> str:
        prefix, rest = get_item_nodes(keywords)
        items = [self._render_child(node) for node in prefix]
        items += [self._render_child(rest), "..."] if rest and rest.raw is not False else []
        return f"[{', '.join(items)}]" if items else "array"

    def _render_object(self, keywords: dict[str, Any]) -> str:
        required = keywords.get("required", ())
        properties = keywords.get("properties", {})
        members = [(dumps(key) + ("" if key in required else "?"), node) for key, node in properties.items()]
        members += [(dumps(key), Node(True, "")) for key in required if key not in properties]
        members += [(f"<key matching {key}>", node) for key, node in keywords.get("patternProperties", {}).items()]
        if (additional := keywords.get("additionalProperties")) and additional.raw is not False:
            members.append(("<any key>", additional))
        entries = [(f"{key}: {self._render_type(node)}", self._get_description(node)) for key, node in members]
        if not any(note or "\n" in entry for entry, note in entries):
            return "{" + ", ".join(entry for entry, _ in entries) + "}" if entries or additional else "object"
        commas = [","] * (len(entries) - 1) + [""]
        lines = (entry + comma + (note and f" // {note}") for (entry, note), comma in zip(entries, commas, strict=True))
        return "{\n" + "\n".join(lines) + "\n}"


def _iter_constraint_notes(node: Node) -> Iterator[str]:
    keywords = node.keywords
    for unit, (low, high) in _RANGES.items():
        if low in keywords and high in keywords:
            amount = keywords[low] if keywords[low] == keywords[high] else f"{keywords[low]} to {keywords[high]}"
            yield f"{amount} {unit}".strip()
        elif low in keywords or high in keywords:
            amount = f"at least {keywords[low]}" if low in keywords else f"at most {keywords[high]}"
            yield f"{amount} {unit}".strip()
    for keyword, value in keywords.items():
        if (keyword, value) == ("pattern", formats.LOCAL_DATE_TIME):
            keyword, value = "format", "date-time"
        if keyword == "format" and value in formats.PROMPT_HINTS:
            yield f"{value} as {formats.PROMPT_HINTS[value]}"
        elif (keyword, value) == ("format", "uri"):
            yield value  # the word "format" makes a small model drop the query string
        elif keyword in _PHRASES and not isinstance(value, bool):
            yield f"{_PHRASES[keyword]} {value}"
        elif keyword in _FLAGS and value:
            yield _FLAGS[keyword]
        elif keyword not in _HANDLED or (keyword in _PHRASES and value):
            yield f"{keyword}: {dumps(node.raw[keyword])}"
