"""Lookup of the subschemas that describe a path in a JSON value.

The result is a superset, since it has every branch of a union: use it for annotations, and never for validation.
Indexes are cached by the identity of the root schema, so do not change its structure after the first lookup.
"""

from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from typing import Any
from weakref import WeakValueDictionary

from grammars.errors import JsonPath, SchemaError
from grammars.lexemes.patterns import get_checker
from grammars.schema.document import Node, SchemaDocument, get_item_nodes
from grammars.schema.specs import REFERENCES, Spec, get_declared_spec

Schemas = list[dict[str, Any]]  # the subschemas that may apply at one path, with references and unions expanded

_documents = WeakValueDictionary[int, SchemaDocument]()  # by the `id` of the root schema, which they keep alive
_uncompiled_documents = deque[SchemaDocument](maxlen=16)  # strong references to those that no contract owns


def register_document(document: SchemaDocument) -> None:
    """Reuse `document` for lookups in its root schema, until it is garbage collected."""
    _documents[id(document.root.raw)] = document


def get_subschemas(root: Any, path: JsonPath) -> Schemas:
    """Return the subschemas of `root` that may apply to the value at `path`."""
    document = _get_document(root)
    nodes = _expand_nodes(document, [document.root])
    for segment in path:
        nodes = _expand_nodes(document, [child for node in nodes for child in _get_children(node, segment)])
    return [node.raw for node in nodes]


def iter_property_subschemas(root: Any) -> Iterator[Schemas]:
    """Yield the subschemas of each property that `root` declares, at any depth."""
    document, visited = _get_document(root), set[Node]()
    pending: list[Any] = [document.root]
    for parent in pending:
        for node in set(_expand_nodes(document, [parent])) - visited:
            visited.add(node)
            fields = node.keywords.get("properties", {}).values()
            yield from ([subschema.raw for subschema in _expand_nodes(document, [field])] for field in fields)
            pending += [*fields, *node.keywords.get("patternProperties", {}).values()]
            pending += map(node.keywords.get, ("items", "additionalProperties"))


def resolve_reference(root: Any, reference: str) -> Any:
    """Return the target of the `$ref` value `reference`, or None if it is not in the same resource as `root`."""
    document = _get_document(root)
    with suppress(SchemaError):
        target = document.resolve_reference(Node({}, "", document.root.base, {"$ref": reference}))
        if target and target.base == document.root.base:
            return target.raw
    return None


def _get_document(root: Any) -> SchemaDocument:
    if (document := _documents.get(id(root))) is None:
        try:
            document = SchemaDocument(root, get_declared_spec(root) or Spec.V2020, lenient=True)
        except SchemaError:  # compilation reports it
            return SchemaDocument(True, Spec.V2020)
        register_document(document)
        _uncompiled_documents.append(document)
    return document


def _get_children(node: Node, segment: str | int) -> list[Any]:
    keywords = node.keywords
    if isinstance(segment, int):
        prefix, rest = get_item_nodes(keywords)
        return [prefix[segment] if segment < len(prefix) else rest]
    children = [keywords["properties"][segment]] if segment in keywords.get("properties", ()) else []
    for pattern, child in keywords.get("patternProperties", {}).items():
        with suppress(ValueError):  # an uncompiled schema may have an invalid pattern
            if get_checker(pattern, lenient=node.lenient)(segment):
                children.append(child)
    return children or [keywords.get("additionalProperties")]


def _expand_nodes(document: SchemaDocument, pending: list[Any]) -> list[Node]:
    """Return the object schemas in `pending`, followed by their reference targets and union branches."""
    expanded: dict[Node, None] = {}
    for node in pending:
        if isinstance(node, Node) and isinstance(node.raw, dict) and node not in expanded:
            expanded[node] = None
            for keyword in REFERENCES:
                if keyword in node.keywords:
                    with suppress(SchemaError):
                        pending.append(document.resolve_reference(node, keyword))
            for keyword in ("allOf", "anyOf", "oneOf"):
                pending += node.keywords.get(keyword, ())
    return list(expanded)
