"""`Contract`: a decoding grammar, and the validation that the decoded output must pass."""

import json
from collections.abc import Callable
from functools import cache, cached_property
from typing import TYPE_CHECKING, Any, TypeVar, cast

from grammars import validation
from grammars.compiler.relaxed import RelaxedGrammarCompiler
from grammars.compiler.values import Grammar, GrammarCompiler
from grammars.errors import Problem, SchemaError, Violation, format_pointer
from grammars.lexemes.spans import SpanIndex
from grammars.outline import OutlineRenderer
from grammars.rules.prefixes import PrefixCompleter, PrefixParser
from grammars.rules.printing import to_gbnf, to_lark
from grammars.schema.normal_form import NormalForm
from grammars.schema.specs import VERBATIM
from grammars.schema.value_constraints import ValueConstraints, VerbatimValue, get_child_shapes, iter_verbatim_values

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

    from grammars.python_types import PythonType

T = TypeVar("T")

MAX_INPUT_CHARS = 1_000_000  # of the input text that verbatim strings are copied from
_BYTES_PER_CHARACTER = 60  # memory of a contract and its matchers, per character of definition and grammar


class Contract:
    """A compiled output constraint. This base class constrains plain text; `compile` returns a `JsonContract`.

    Instances are cached and shared between threads, so treat them and their `schema` as read-only.
    """

    schema: Any = None
    """The JSON Schema, or None for plain text."""

    closed = True
    """Whether the grammar forbids undeclared keys in an object whose schema has `properties`."""

    warnings: tuple[str, ...] = ()
    """Messages about schema keys that resemble constraints but have no effect."""

    def __init__(
        self, grammar: Grammar, identity: str, check: Callable[[str], bool] | None = None, check_bytes: int = 0
    ) -> None:
        self._root = grammar.root
        self._identity = identity
        self._check = check
        self._check_bytes = check_bytes
        self._matchers: dict[tuple[LLTokenizer, int], LLMatcher] = {}
        self._computed: dict[Callable[[Contract], Any], Any] = {}
        self.deferred = grammar.deferred
        """The (pointer, keyword) pairs that the grammar leaves to `validate`."""
        self.verbatim = grammar.verbatim
        """Whether any string has `x-verbatim`."""

    @cached_property
    def gbnf(self) -> str:
        """The grammar for llama.cpp and xgrammar. Its start rule is `root`."""
        return to_gbnf(self._root)

    @cached_property
    def lark(self) -> str:
        """The grammar in Lark syntax, for `llguidance.LLMatcher`."""
        return to_lark(self._root)

    @cached_property
    def outline(self) -> str:
        """A compact rendering of the contract for the prompt."""
        return self._identity

    @cached_property
    def outline_without_constraints(self) -> str:
        """`outline` without the constraints on numbers and codes."""
        return self.outline

    @cached_property
    def memory_bytes(self) -> int:
        """The estimated memory usage after first use."""
        return self._check_bytes + _BYTES_PER_CHARACTER * (len(self._identity) + len(self.lark))

    def get_or_compute(self, compute: Callable[["Contract"], T]) -> T:
        """Return `compute(self)`, memoized for the lifetime of this contract."""
        if compute not in self._computed:
            self._computed[compute] = compute(self)
        return cast(T, self._computed[compute])

    def admits(self, text: str) -> bool:
        """Return whether the grammar accepts all of `text`, ignoring deferred keywords."""
        matcher = self.byte_matcher()
        tokens = list(text.encode(errors="surrogatepass"))
        return matcher.try_consume_tokens(tokens) == len(tokens) and matcher.is_accepting()

    def matcher(self, tokenizer: "LLTokenizer", *, budget: int = 2_000_000) -> "LLMatcher":
        """Create a matcher for `tokenizer`. `budget` limits the work per step and for lexer construction."""
        if (tokenizer, budget) not in self._matchers:
            self._matchers[tokenizer, budget] = _create_matcher(self.lark, tokenizer, budget)
        return self._matchers[tokenizer, budget].deep_copy()  # at least 100 times faster than a new matcher

    def byte_matcher(self) -> "LLMatcher":
        """Create a matcher whose vocabulary is the 256 byte values."""
        return self.matcher(_get_byte_tokenizer(), budget=10**8)  # an entire text counts as one step

    def check(self, text: str) -> Any:
        """Validate `text` without running Pydantic validators, and return the plain JSON value."""
        return self.validate(text)

    def convert_value(self, text: str, value: Any) -> Any:
        """Convert `value`, the result of `check(text)`, to the Python type, running its validators."""
        return value

    def validate(self, text: str) -> Any:
        """Return the parsed value of `text`, or raise `Violation`."""
        if not self.admits(text):
            raise Violation([Problem("", "syntax", "the text does not match the grammar", preventable=True)])
        if self._check and not self._check(text):
            raise Violation([Problem("", "pattern", "the text does not match the pattern", preventable=False)])
        return text

    def remainder(self, prefix: str) -> str:
        """Return the GBNF of the valid suffixes of `prefix`. Raise `Violation` if `prefix` is invalid."""
        return to_gbnf(PrefixParser(self._root).build_suffix(prefix))

    def completion(self, prefix: str) -> str:
        """Return a shortest valid suffix of `prefix`. Raise `Violation` if there is none within the length limit."""
        return self.completer()(prefix)

    def completer(self) -> Callable[[str], str]:
        """Return a `completion` function that reuses the parse of common prefixes. It is not thread-safe."""
        return self._prefix_completer.create_completer()

    def embedded(self, name: str) -> Any:
        """Return the JSON Schema in a form that can be nested in another schema, in which `name` must be unique."""
        return None

    def is_schema_in(self, text: str) -> bool:
        """Return whether `text` contains the serialized JSON Schema, ignoring whitespace."""
        return self.replace_pasted_schema(text, "") is not text

    def replace_pasted_schema(self, text: str, replacement: str) -> str:
        """Replace the serialized JSON Schema in `text` with `replacement`. Return `text` itself if there is none."""
        if not isinstance(self.schema, dict) or not self.schema or "{" not in text:  # any `{}` would match {}
            return text
        compact = _remove_whitespace(text)
        for serialized in self._serialized_schemas:
            if (start := compact.find(serialized)) >= 0:
                # Only whitespace was removed, so the braces are in the same order in both.
                head = "{".join(text.split("{", compact.count("{", 0, start) + 1)[:-1])
                tail = text.split("}", compact.count("}", 0, start + len(serialized)))[-1]
                return head + replacement + tail
        return text

    def grounded(self, source: str) -> "Contract":
        """Return a contract whose verbatim strings are restricted to spans of `source`."""
        return self

    def spans(self, text: str) -> dict[str, tuple[int, int]]:
        """Map the JSON Pointer of each verbatim string in the valid output `text` to its offsets in the input."""
        return {}

    @cached_property
    def relaxed_grammar(self) -> "Contract":
        """A contract with unconstrained strings and numbers, for guarded decoding. For plain text, `self`."""
        return self

    def get_constraints(self, path: tuple[str | int | None, ...]) -> ValueConstraints:
        """Return the constraints at `path`. A None component selects an object's property names."""
        return ValueConstraints([])

    @cached_property
    def _prefix_completer(self) -> PrefixCompleter:
        return PrefixCompleter(self._root)

    @cached_property
    def _serialized_schemas(self) -> set[str]:
        return {_remove_whitespace(json.dumps(self.schema, ensure_ascii=escaped)) for escaped in (False, True)}


def _remove_whitespace(text: str) -> str:
    return "".join(text.split())


def _create_matcher(lark: str, tokenizer: "LLTokenizer", budget: int) -> "LLMatcher":
    from llguidance import LLMatcher, LLParserLimits

    limits = LLParserLimits(
        max_items_in_row=budget,
        initial_lexer_fuel=10 * budget,
        step_lexer_fuel=budget,
        step_max_items=budget,
        max_lexer_states=budget,
    )
    return LLMatcher(tokenizer, lark, log_level=0, limits=limits)


@cache
def _get_byte_tokenizer() -> "LLTokenizer":
    from llguidance import LLTokenizer

    return LLTokenizer("byte")


class JsonContract(Contract):
    """A compiled JSON Schema, with the Python type that generated it, if any."""

    def __init__(
        self,
        normal: NormalForm,
        validator: validation.Validator,
        python_type: "PythonType | None",
        *,
        closed: bool,
        source: SpanIndex | None = None,
    ) -> None:
        self._normal = normal
        self._validator = validator
        self._type = python_type
        self.closed = closed
        self._source = source
        self.schema = normal.document.root.raw
        self._span = source.rule if source else None
        grammar = GrammarCompiler(normal, closed, self._span).build_grammar()
        identity = json.dumps([self.schema, closed, source and source.text])
        super().__init__(grammar, identity, check_bytes=validator.memory_bytes)
        self.warnings = (*map(str, normal.document.misspelled_keywords), *normal.document.ignored)

    @cached_property
    def outline(self) -> str:
        return OutlineRenderer(self._normal.document).render_document()

    @cached_property
    def outline_without_constraints(self) -> str:
        return OutlineRenderer(self._normal.document, limits=False).render_document()

    def validate(self, text: str) -> Any:
        return self.convert_value(text, self.check(text))

    def convert_value(self, text: str, value: Any) -> Any:
        return self._type.validate(text, value) if self._type else value

    def check(self, text: str) -> Any:
        value = validation.parse_json(text)
        self._validator.check_value(value, self.deferred)
        preventable = all(keyword != VERBATIM for _, keyword in self.deferred)
        if ungrounded := [item for item, span in self._locate_verbatim_values(value) if item.required and span is None]:
            message = "this must be copied from the input, word for word"
            raise Violation(Problem(format_pointer(item.path), VERBATIM, message, preventable) for item in ungrounded)
        return value

    def embedded(self, name: str) -> Any:
        with self._normal.acquire():
            return self._normal.document.to_embeddable(name)

    def grounded(self, source: str) -> Contract:
        if not self.verbatim:
            return self
        if len(source) > MAX_INPUT_CHARS:
            raise SchemaError(f"the input has {len(source):,} characters; the limit is {MAX_INPUT_CHARS:,}", VERBATIM)
        spans = SpanIndex(source)  # built outside the lock, which all requests with this schema share
        with self._normal.acquire():
            return JsonContract(self._normal, self._validator, self._type, closed=self.closed, source=spans)

    def spans(self, text: str) -> dict[str, tuple[int, int]]:
        located = self._locate_verbatim_values(validation.parse_json(text))
        return {format_pointer(item.path): span for item, span in located if span}

    @cached_property
    def memory_bytes(self) -> int:
        return super().memory_bytes + self.relaxed_grammar.memory_bytes

    @cached_property
    def relaxed_grammar(self) -> Contract:
        with self._normal.acquire():
            return Contract(RelaxedGrammarCompiler(self._normal, self.closed, self._span).build_grammar(), "")

    def get_constraints(self, path: tuple[str | int | None, ...]) -> ValueConstraints:
        with self._normal.acquire():
            shapes = self._normal.get_shapes(self._normal.root)
            for step in path:
                shapes = get_child_shapes(self._normal, shapes, step)
        return ValueConstraints(shapes)

    def _locate_verbatim_values(self, value: Any) -> list[tuple[VerbatimValue, tuple[int, int] | None]]:
        if self._source is None:
            return []
        with self._normal.acquire():
            items = list(iter_verbatim_values(self._normal, value))
        return [(item, self._source.find_span(item.value)) for item in items]
