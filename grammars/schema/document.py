"""An index of a schema document: its subschemas, their identifiers and references, and constraints on them."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias
from urllib.parse import unquote, urljoin, urlsplit

from grammars.errors import KeywordLocation, SchemaError, format_pointer
from grammars.lexemes import formats
from grammars.schema import specs
from grammars.schema.specs import Spec

MAX_NESTING = 64  # of subschemas within subschemas
_DEFAULT_BASE_URI = "https://schema.invalid/"  # the base of a document without an $id; nothing is ever fetched


@dataclass(slots=True, eq=False)
class Node:
    raw: Any
    pointer: str
    base: str = _DEFAULT_BASE_URI
    # The constraint keywords that apply under `spec`, with each subschema replaced by its Node.
    keywords: dict[str, Any] = field(default_factory=dict)
    spec: Spec = Spec.V2020  # inherited unless the subschema declares `$schema`
    lenient: bool = False  # patterns and formats use Pydantic's semantics

    @property
    def name(self) -> str:
        return self.pointer.rpartition("/")[2]


def get_item_nodes(keywords: dict[str, Any]) -> tuple[list[Node], Node | None]:
    """Return the subschemas of the prefix items and of the remaining items, for any draft."""
    if isinstance(items := keywords.get("items"), list):
        return items, keywords.get("additionalItems")
    return keywords.get("prefixItems", []), items


class SchemaConstraint(NamedTuple):
    """The requirement that a value satisfies `node` or, if `negated`, violates it."""

    node: Node
    negated: bool = False
    origin: KeywordLocation | None = None  # the `not`, `oneOf` or `if` to report for keywords deferred inside it

    def apply_to(self, node: Node, *, negated: bool = False) -> "Constraints":
        """Return constraints on `node` with the same `origin`. The result is empty if every value satisfies them."""
        if not node.keywords:
            return () if (node.raw is False) == negated else UNSATISFIABLE
        return (SchemaConstraint(node, negated, self.origin),)

    def get_keyword_location(self, keyword: str) -> KeywordLocation:
        return self.origin or KeywordLocation(self.node.pointer, keyword)


Constraints: TypeAlias = tuple[SchemaConstraint, ...]  # a conjunction
UNSATISFIABLE: Constraints = (SchemaConstraint(Node(False, "")),)


def conjoin_constraints(first: Constraints, second: Constraints) -> Constraints:
    if not first or not second:
        return first or second
    return UNSATISFIABLE if UNSATISFIABLE in (first, second) else tuple(dict.fromkeys(first + second))


class SchemaDocument:
    def __init__(self, schema: Any, spec: Spec, *, lenient: bool = False) -> None:
        self.spec = spec
        self.misspelled_keywords: list[SchemaError] = []
        self.ignored: list[str] = []  # warnings for constraints that have no effect in their context
        self.nodes: dict[str, Node] = {}
        self._nodes_by_uri: dict[str, Node] = {}  # resources by URI, and anchors by URI#name
        self._dynamic_anchors: dict[str, list[Node]] = {}
        self.root = self._index_schema(schema, "", Node(True, "", spec=spec, lenient=lenient), 0)
        self._nodes_by_uri.setdefault(self.root.base, self.root)

    def resolve_reference(self, node: Node, keyword: str = "$ref") -> Node | None:
        """Return the target of the reference `keyword` in `node`, or None if only the validator can resolve it."""
        reference = node.keywords[keyword]
        if not isinstance(reference, str):
            raise SchemaError(f"expected a string, not {type(reference).__name__}", keyword, node.pointer)
        address, _, fragment = reference.partition("#")
        uri, fragment = _join_uri(node.base, address), unquote(fragment)
        if uri not in self._nodes_by_uri:
            if urlsplit(uri).hostname == "json-schema.org":
                return None  # the validator has the meta-schemas built in
            raise SchemaError(f"{reference!r} is an external reference; nothing is fetched", keyword, node.pointer)
        if fragment[:1] in ("", "/"):
            target = self._resolve_pointer(self._nodes_by_uri[uri], fragment)
        else:
            target = self._nodes_by_uri.get(f"{uri}#{fragment}")
        if target is None:
            raise SchemaError(f"{reference!r} does not resolve to a subschema", keyword, node.pointer)
        anchors = self._dynamic_anchors.get(fragment, []) if keyword != "$ref" else []
        if target in anchors and len(anchors) > 1:
            # The outermost resource in the dynamic scope takes precedence, and only the root is always in scope.
            return next((anchor for anchor in anchors if anchor.base == self.root.base), None)
        return target

    def iter_references(self) -> Iterator[tuple[Node, str]]:
        """Yield `(node, keyword)` for each reference, including those in subschemas indexed during iteration."""
        visited_count = 0
        while nodes := list(self.nodes.values())[visited_count:]:
            visited_count += len(nodes)
            for node in nodes:
                yield from ((node, key) for key in specs.REFERENCES if key in node.keywords)

    def get_resource(self, node: Node) -> Node:
        """Return the schema resource that JSON Pointers in `node` are relative to."""
        return self._nodes_by_uri[node.base]

    def to_embeddable(self, name: str) -> Any:
        """Return the schema with its own `$id` (from `name`) and `$schema`, so that nesting preserves its meaning."""
        if not isinstance(raw := self.root.raw, dict):
            return raw
        if self.spec <= Spec.V7 and "$ref" in raw:  # these drafts ignore the siblings of `$ref`, including `$id`
            raw = {key: raw[key] for key in raw if key not in specs.ANY_CONSTRAINT or key == specs.VERBATIM}
            raw["allOf"] = [{"$ref": self.root.raw["$ref"]}]
        identity = {self.spec.identifier: f"{_DEFAULT_BASE_URI}{name}/"}
        # Schema generators reuse one placeholder `$id`, so keep the original only if a reference may depend on it.
        all_local = all(str(node.keywords[keyword]).startswith("#") for node, keyword in self.iter_references())
        return (raw | identity if all_local else identity | raw) | {"$schema": self.spec.uri}

    def _resolve_pointer(self, resource: Node, fragment: str) -> Node | None:
        pointer = resource.pointer + fragment
        if pointer in self.nodes:
            return self.nodes[pointer]
        raw = resource.raw
        for step in fragment.split("/")[1:]:
            try:
                raw = raw[int(step) if isinstance(raw, list) else step.replace("~1", "/").replace("~0", "~")]
            except (LookupError, TypeError, ValueError):
                return None
        return self._index_schema(raw, pointer, resource, 0) if isinstance(raw, dict | bool) else None

    def _index_schema(self, raw: Any, pointer: str, parent: Node, depth: int) -> Node:
        spec = specs.get_declared_spec(raw) or parent.spec
        node = self.nodes[pointer] = Node(raw, pointer, parent.base, spec=spec, lenient=parent.lenient)
        if not isinstance(raw, dict):
            return node
        if depth > MAX_NESTING:
            raise SchemaError(f"subschemas exceed the maximum depth of {MAX_NESTING}", "schema", pointer)
        ref_only, constraints = spec <= Spec.V7 and "$ref" in raw, specs.CONSTRAINTS[spec]
        if not ref_only:
            self._register_identifiers(node)
        for key, value in raw.items():
            if key in specs.ANNOTATIONS and key not in constraints:
                continue
            value = self._index_children(key, value, node, depth + 1)
            if key in constraints and (not ref_only or key in ("$ref", specs.VERBATIM)):
                node.keywords[key] = value
                if key == "format" and not (isinstance(value, str) and value in formats.PATTERNS):
                    del node.keywords[key]
                    self._add_warning(node, key, f"{value!r} is not a standard format")
            elif key in specs.ANY_CONSTRAINT:
                self._add_warning(node, key, f"{'beside $ref it' if ref_only else 'it'} has no effect in draft {spec}")
            elif (keyword := specs.suggest_keyword(key, value)) and keyword not in raw:
                self.misspelled_keywords.append(SchemaError(f"unknown keyword; did you mean {keyword}?", key, pointer))
        return node

    def _add_warning(self, node: Node, keyword: str, reason: str) -> None:
        self.ignored.append(str(SchemaError(reason, keyword, node.pointer)))

    def _index_children(self, key: str, value: Any, parent: Node, depth: int) -> Any:
        def index_child(raw: Any, *path: str | int) -> Node:
            return self._index_schema(raw, f"{parent.pointer}/{key}{format_pointer(path)}", parent, depth)

        if key in specs.SCHEMA_MAPS and isinstance(value, dict):
            return {name: item if isinstance(item, list) else index_child(item, name) for name, item in value.items()}
        if key in specs.SCHEMA_LISTS and isinstance(value, list):
            return [index_child(item, index) for index, item in enumerate(value)]
        return index_child(value) if key in specs.ONE_SCHEMA else value

    def _register_identifiers(self, node: Node) -> None:
        raw = node.raw
        if isinstance(identifier := raw.get(node.spec.identifier), str):
            address, _, fragment = identifier.partition("#")
            node.base = _join_uri(node.base, address)
            if address or not node.pointer:
                self._nodes_by_uri.setdefault(node.base, node)
            if fragment:
                self._nodes_by_uri.setdefault(f"{node.base}#{fragment}", node)
        for keyword in ("$anchor", "$dynamicAnchor"):
            if isinstance(name := raw.get(keyword), str):
                self._nodes_by_uri[f"{node.base}#{name}"] = node
                if keyword == "$dynamicAnchor":
                    self._dynamic_anchors.setdefault(name, []).append(node)
        if raw.get("$recursiveAnchor") is True:
            self._dynamic_anchors.setdefault("", []).append(node)


def _join_uri(base: str, address: str) -> str:
    try:
        return urljoin(base, address) if address else base
    except ValueError:
        return address
