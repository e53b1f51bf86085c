"""Detects whether a request asks for a synthetic or computed value instead of an extracted one."""

import re
from functools import cached_property

from serving.decoding.grounding.index import InputIndex
from serving.decoding.grounding.text import CURRENCY_SYMBOLS, split_words

_MAX_INSTRUCTION_LENGTH = 400  # characters of a sentence, or of an input that is only an instruction
_SENTENCE_END = re.compile(r"(?<=[.!?;]) +|\n+|(?<=[。！？；])")
_OPENING = r"(?:(?:please|now|then|also|and|can you|could you),? )*"
_INVENTION = re.compile(
    rf"{_OPENING}(?:make up|invent|imagine|dream up|think up)\b"
    rf"|{_OPENING}(?:create|generate|write|give|produce)(?: me)? "
    r"(?:\S+ ){0,2}(?:fictional|fictitious|imaginary|random|fake|made-up|sample|example|synthetic|dummy|plausible) "
    r"|[^不勿禁别]*(?:编造|虚构|随机生成|编一个)"
)
_COMPUTATION = re.compile(
    rf"(?:{_OPENING}|.*(?:,|\band) )"
    r"(?:rate|score|grade|count|estimate|guess|predict|calculate|compute|add up|work out) "
    r"(?:the|this|that|these|an?|it|its|them|how|all|each|every)\b|.*\bhow many\b|.*(?:请计算|请估|打分|评分|数一数)"
)
_INSTRUCTION = re.compile(
    rf"{_OPENING}(?:create|generate|write|compose|design|give|list|plan|suggest|recommend|describe|name|pick|choose|tell"
    r"|solve|convert|calculate|compute|count|estimate|make|what|how|when|which|who) \w"
    r"|.*[?？]$|请?(?:写|列出|生成|计算|推荐)"
)
_MONEY = re.compile(rf"[{CURRENCY_SYMBOLS}]|\d ?(?:[元块円]|[A-Z]{{3}}\b|dollars|euros)|\d[.,]\d\d\b")
_EXTRACTION = re.compile(r"\bextract|\b(?:from|in) (?:the|this) (?:following|text|document)|提取|抽取")


class RequestIntent:
    """Classifies the instructions in `index.context` and in the first and last sentences of the input."""

    def __init__(self, index: InputIndex) -> None:
        self._index = index

    @cached_property
    def is_invention(self) -> bool:
        """Whether the request asks for entirely synthetic data."""
        return any(map(_INVENTION.match, self._sentences)) and not any(map(_EXTRACTION.search, self._sentences))

    def asks_to_compute(self, label_words: frozenset[str], *, is_only_number: bool) -> bool:
        """Return whether an instruction to rate, count or calculate refers to the field with `label_words`."""
        stems = {word.removesuffix("s") for word in label_words}
        return any(
            is_only_number or not stems.isdisjoint(word.removesuffix("s") for word in split_words(sentence))
            for sentence in filter(_COMPUTATION.match, self._sentences)
        )

    def has_no_document(self, list_length: int) -> bool:
        """Return whether the input is only a question or an instruction, perhaps with under `list_length` examples."""
        text = self._index.input_text.strip()
        if len(text) > _MAX_INSTRUCTION_LENGTH or re.search(r'[\n"“：]|:(?!\d)', text):
            return False
        sentences = _split_sentences(text)
        if any(map(_EXTRACTION.search, self._sentences)) or not any(map(_INSTRUCTION.match, sentences[-1:])):
            return False
        is_alone = len(sentences) == 1 and not _MONEY.search(self._index.text[: len(self._index.input_text)])
        return is_alone or list_length > len(self._index.numbers) + len(self._index.dates)

    @cached_property
    def _sentences(self) -> list[str]:
        text, context = self._index.input_text.strip(), self._index.context
        first, last = (
            _split_sentences(text[:_MAX_INSTRUCTION_LENGTH]),
            _split_sentences(text[-_MAX_INSTRUCTION_LENGTH:]),
        )
        return [*_split_sentences(context), *first[:1], *last[-1:]]


def _split_sentences(text: str) -> list[str]:
    return [
        sentence.strip()[:_MAX_INSTRUCTION_LENGTH] for sentence in _SENTENCE_END.split(text.lower()) if sentence.strip()
    ]
