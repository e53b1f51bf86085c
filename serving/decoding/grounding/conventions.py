"""A document's number and date formats, from a locale, a declaration, or its unambiguous literals."""

import re
from collections.abc import Collection
from dataclasses import dataclass, fields
from functools import lru_cache

from serving.decoding.grounding.text import CURRENCY_SYMBOLS, NO_BREAK_SPACE, has_cjk_character


@dataclass(frozen=True, slots=True)
class Conventions:
    """Number and date formats. Definite fields enable corrections; `likely_` ones only select the unmarked reading."""

    decimal_separator: str = ""
    date_order: str = ""  # DMY, MDY or YMD
    negative_brackets: bool = False  # brackets around an amount are declared to mean a negative
    plain_amount_widths: str = ""  # last digit-group widths of the unbracketed amounts at line ends
    has_signed_amounts: bool = False  # a negative amount occurs, so unsigned amounts are positive
    likely_decimal_separator: str = ""
    likely_date_order: str = ""
    scale: int = 0  # the power of ten of a heading such as "in thousands"

    def __or__(self, fallback: "Conventions") -> "Conventions":
        """Take each unset field from `fallback`."""
        return Conventions(*(getattr(self, name) or getattr(fallback, name) for name in _FIELD_NAMES))


_FIELD_NAMES = [field.name for field in fields(Conventions)]
NO_CONVENTIONS = Conventions()

_BRACKETS, _NEGATIVE = "brackets|parenthes[ei]s|parenthèses|paréntesis|klammern|括号", "n[eé]gati[fv]|loss|负"
# Each entry is (field, value, prefilter substring, declaration pattern).
_DECLARATIONS = [
    ("date_order", "DMY", "m", r"\b(?:dd?|tt|jj|gg)[./-]mm?[./-](?:yy|jj|aa)|\bday(?:[ -]first|/month)"),
    ("date_order", "MDY", "m", r"\bmm?[./-]dd?[./-]yy|\bmonth(?:[ -]first|/day)"),
    ("date_order", "YMD", "yy", r"\byy[./-]mm[./-]dd"),
    ("decimal_separator", ",", "comma", r"decimal comma|comma (?:as|is|for) (?:a |the )?decimal"),
    (
        "negative_brackets",
        True,
        "",
        rf"(?:{_BRACKETS})[^.\n]{{0,40}}(?:{_NEGATIVE})|negativ[^.\n]{{0,40}}(?:{_BRACKETS})",
    ),
]
_SCALE_WORDS = {
    3: "thousands|tausend|tsd|milliers|miles de|teur|t€|k|'?000s?|千",
    4: "万",
    6: "millions|millionen|mio|millones|mn?|百万",
    8: "亿",
    9: "billions|milliarden|mrd|bn",
}
_SCALE_WORD = "|".join(f"(?P<e{exponent}>{words})" for exponent, words in _SCALE_WORDS.items())
# As in "(in thousands)", "Amounts in EUR millions", "(£m)" and "单位:万元", but not "used in thousands of homes".
_SCALE_HEADING = re.compile(
    rf"(?:(?:^|[(,] ?|(?:amounts|figures|dollars|beträge|angaben|montants)(?: are)? )[ie]n "
    rf"(?:\S{{1,3}} ?)??(?=[a-z€']{{2}}|000)"
    rf"|\([$€£] ?|(?:单位: ?|単位: ?|\()(?:人民币)?(?=[千万百亿]))"
    rf"(?:{_SCALE_WORD})(?:[元円]|\b)(?! of (?!dollars|euros|u\.?s))",
    re.MULTILINE,
)
_PLAIN_AMOUNT = re.compile(r"\d[.,](\d{2,3})(?: ?(?:[^\w\s)]|[A-Z]{3}))?[ \t|\r]*$", re.MULTILINE)
_SIGNED_AMOUNT = re.compile(r"(?<![\w)])[-−▲△][^\w\s]?\d+[.,]\d\d|\d[.,]\d\d(?:-(?!\w)|\)| ?(?:D[RrB]?|Soll)\b)")
_ENGLISH_WORDS = frozenset(
    "the and of is was are were for with from this that on at by we you your it invoice receipt amount due paid "  # noqa: SIM905
    "payment balance statement order price quantity tax thank please issued sold".split()
)
# Frequent non-English words of the languages that use a decimal comma and DMY order.
_CONTINENTAL_WORDS = frozenset(
    "und der das für von mit vom zum bis bitte rechnung betrag datum summe preis menge gesamt mwst netto brutto le les "  # noqa: SIM905
    "des du au avec pour facture montant prix ttc tva solde el del por para con fecha factura importe precio iva di il "
    "della fattura importo totale em valor fatura vencimento het van voor een factuur bedrag totaal btw och att "
    "faktura summa belopp kwota tarih tutar".split()
)
_CONTINENTAL_ENDINGS = ("datum", "betrag", "bedrag", "preis", "ción", "ção", "zione")
_DAY_FIRST_REGION = re.compile(r"[£€₹]|\b(?:GBP|EUR|INR|CHF|AUD|NZD|SGD|RM|Rs|VAT|GST|GSTIN|ABN|IBAN)(?![a-zA-Z])")
_MONTH_FIRST_REGION = re.compile(r", [A-Z]{2} \d{5}\b|\b[Ss]ales [Tt]ax\b")


def _compile_separator_evidence(decimal: str, group: str) -> tuple[re.Pattern[str], re.Pattern[str]]:
    """Return patterns for literals that imply the separator `decimal`, and for those that may be lists or dates."""
    decimal, group = re.escape(decimal), re.escape(group)
    start, end, currency = r"(?<![\d.,])", r"(?![.,]?\d)", rf"(?:[{CURRENCY_SYMBOLS}]|\b(?:EUR|USD|GBP|CHF)\b)"
    grouped = rf"\d{{1,3}}(?:[{group}'{NO_BREAK_SPACE}]\d{{2,3}})+(?<=\d{{3}})(?:{decimal}\d+|{group}000)"
    short = rf"\d+{decimal}\d\d?{end}"
    proof = rf"{start}(?:{grouped}{end}|{short}-? ?{currency})|{currency} ?-?{short}"
    hint = (
        rf"{start}(?:0{decimal}\d+{end}|\d+{decimal}(?:0\d{end}|\d\d?(?= ?%| (?i:m[ilr]|bil|tsd))"
        rf"|\d\d(?=-?(?:[ \t]+\d|[ \t\r]*$))|-))"
    )
    return re.compile(proof), re.compile(hint, re.MULTILINE)


_SEPARATOR_EVIDENCE = {".": _compile_separator_evidence(".", ","), ",": _compile_separator_evidence(",", ".")}


@lru_cache(maxsize=256)
def get_locale_conventions(identifier: str | None) -> Conventions:
    """Return the conventions of a locale such as `de-CH`. Raise `ValueError` for an unknown `identifier`."""
    if identifier is None:
        return NO_CONVENTIONS
    from babel import Locale, UnknownLocaleError

    try:
        locale = Locale.parse(identifier.replace("-", "_"))
    except (UnknownLocaleError, ValueError):
        raise ValueError(f"unknown locale {identifier!r}: use a tag such as en-US, de-DE or zh-CN") from None
    order = "".join(dict.fromkeys(re.findall("[dMy]", locale.date_formats["short"].pattern))).upper()
    has_brackets = "(" in locale.currency_formats["accounting"].pattern
    return Conventions(locale.number_symbols["latn"]["decimal"], order, plain_amount_widths="23" * has_brackets)


def parse_declarations(text: str) -> Conventions:
    """Return the conventions declared in `text`, such as DD/MM/YYYY. Contradictory declarations are ignored."""
    text, declared = text.lower(), dict[str, set[object]]()
    for name, value, trigger, pattern in _DECLARATIONS:
        if trigger in text and re.search(pattern, text):
            declared.setdefault(name, set()).add(value)
    return Conventions(**{name: values.pop() for name, values in declared.items() if len(values) == 1})  # type: ignore[arg-type]


def infer_conventions(text: str, date_orders: Collection[str]) -> Conventions:
    """Infer the conventions of the folded `text`. `date_orders` are the orders of its unambiguous dates."""
    lowered = text.lower()
    language = _detect_language_group(lowered)
    likely_separator = {"": "", "continental": ","}.get(language, ".")
    proofs = {separator for separator, (proof, _) in _SEPARATOR_EVIDENCE.items() if proof.search(text)}
    hints = proofs or {separator for separator, (_, hint) in _SEPARATOR_EVIDENCE.items() if hint.search(text)}
    evidence = proofs or (hints & {likely_separator} if likely_separator else hints)
    separator = next(iter(evidence)) if len(evidence) == 1 else "." if language == "cjk" and not hints else ""

    order = next(iter(date_orders)) if len(date_orders) == 1 else ""
    if not date_orders and separator == "," and not re.search(r"(?<!R)\$|USD", text):
        order = "DMY"
    likely_order = ""
    if language == "cjk":
        likely_order = "YMD"
    elif language == "continental" and not re.search(r"(?<!R)\$|USD", text):
        likely_order = "DMY"
    elif len(date_orders) < 2 and not order:
        regions = [
            name for name, pattern in (("DMY", _DAY_FIRST_REGION), ("MDY", _MONTH_FIRST_REGION)) if pattern.search(text)
        ]
        likely_order = regions[0] if len(regions) == 1 else ""

    heading = _SCALE_HEADING.search(lowered)
    return parse_declarations(lowered) | Conventions(
        decimal_separator=separator,
        date_order=order,
        plain_amount_widths="".join(
            {str(len(digits)) for digits in _PLAIN_AMOUNT.findall(text)} if "(" in text else ()
        ),
        has_signed_amounts=_SIGNED_AMOUNT.search(text) is not None,
        likely_decimal_separator="," if "," in hints and not separator else likely_separator,
        likely_date_order=likely_order,
        scale=int(str(heading.lastgroup)[1:]) if heading else 0,
    )


def _detect_language_group(text: str) -> str:
    """Return the language group of `text`: `cjk`, `english`, `continental`, or an empty string if undetermined."""
    words = set(re.findall(r"[^\W\d_]{2,}", text))
    english_count = len(words & _ENGLISH_WORDS)
    if has_cjk_character(text) and sum(map(has_cjk_character, words)) > english_count / 2:
        return "cjk"
    # A short or accented word may be part of a name, so it has a lower weight.
    hints = {word for word in words if word in _CONTINENTAL_WORDS or word.endswith(_CONTINENTAL_ENDINGS)}
    accented_count = 0 if text.isascii() else sum("\x7f" < max(word) < "\u0500" for word in words)  # Latin to Cyrillic
    balance = sum(3 if len(word) > 3 else 1 for word in hints) + accented_count - 2 * english_count
    return "continental" if balance >= 3 else "english" if english_count and balance < 0 else ""
