"""Regex patterns for the standard JSON Schema formats."""

import re
from collections.abc import Callable
from functools import cache

_HEX = "[0-9a-fA-F]"
_LEAP_YEAR = r"(\d\d(0[48]|[2468][048]|[13579][26])|([02468][048]|[13579][26])00)"
_DAY = r"((0[13578]|1[02])-(0[1-9]|[12]\d|3[01])|(0[469]|11)-(0[1-9]|[12]\d|30)|02-(0[1-9]|1\d|2[0-8]))"
_DATE = rf"(\d{{4}}-{_DAY}|{_LEAP_YEAR}-02-29)"
_CLOCK = r"([01]\d|2[0-3]):[0-5]\d"
_LOCAL_TIME = rf"{_CLOCK}:[0-5]\d(\.\d+)?"
_OFFSET = f"([Zz]|[+-]{_CLOCK})"
_TIME = f"({_LOCAL_TIME}{_OFFSET}|23:59:60[Zz])"
_ANY_TIME = f"({_LOCAL_TIME}{_OFFSET}?|23:59:60[Zz])"
_N = r"\d+"
_HOURS = f"T({_N}H({_N}M({_N}S)?)?|{_N}M({_N}S)?|{_N}S)"
_DURATION = f"P(({_N}Y({_N}M({_N}D)?)?|{_N}M({_N}D)?|{_N}D)({_HOURS})?|{_HOURS}|{_N}W)"

_OCTET = r"(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
_IPV4 = rf"{_OCTET}(\.{_OCTET}){{3}}"
_GROUP = f"{_HEX}{{1,4}}"
_LOW_BITS = f"({_GROUP}:{_GROUP}|{_IPV4})"
_IPV6_ENDS = [f"({_GROUP}:){{{count}}}{_LOW_BITS}" for count in range(4, -1, -1)] + [_GROUP, ""]
_IPV6 = f"(({_GROUP}:){{6}}{_LOW_BITS}|::({_GROUP}:){{5}}{_LOW_BITS}|" + (
    "|".join(f"({_GROUP}(:{_GROUP}){{0,{count}}})?::{end}" for count, end in enumerate(_IPV6_ENDS)) + ")"
)

_NON_ASCII = r"\u00a0-\ud7ff\uf900-\ufdcf\ufdf0-\uffef\u{10000}-\u{1fffd}\u{20000}-\u{2fffd}\u{30000}-\u{3fffd}"
_POINTER = "(/[^/~]*(~[01][^/~]*)*)*"
_VARIABLE = rf"(\w|%{_HEX}{{2}})(\.?(\w|%{_HEX}{{2}}))*(:[1-9]\d{{0,3}}|\*)?"
_TEMPLATE_TEXT = rf"[!#$&(-;=?-\[\]_a-z~{_NON_ASCII}]*"
_TEMPLATE = rf"{_TEMPLATE_TEXT}((%{_HEX}{{2}}|\{{[+#./;?&]?{_VARIABLE}(,{_VARIABLE})*\}}){_TEMPLATE_TEXT})*"


def _build_duration_pattern() -> str:
    """Return the regex for ISO 8601 durations as `timedelta` serializes them: optional sign, units and fraction."""

    def join_optional(units: str) -> str:
        return "".join(f"({_N}{unit})?" for unit in units)

    def join_nonempty(units: str) -> str:
        return "|".join(rf"{join_optional(units[:index])}{_N}(\.{_N})?{unit}" for index, unit in enumerate(units))

    return f"[+-]?P({join_nonempty('YMWD')}|{join_optional('YMWD')}T({join_nonempty('HMS')}))"


def _build_host_pattern(non_ascii: str = "") -> str:
    label = f"[a-zA-Z0-9{non_ascii}]+(-+[a-zA-Z0-9{non_ascii}]+)*"
    return rf"{label}(\.{label})*"


def _build_email_pattern(non_ascii: str = "") -> str:
    word = f"[a-zA-Z0-9!#$%&'*+/=?^_`{{|}}~{non_ascii}-]+"
    return rf'({word}(\.{word})*|"[ !#-\[\]-~]+")@({_build_host_pattern(non_ascii)}|\[({_IPV4}|IPv6:[0-9a-fA-F:.]+)\])'


def _build_uri_pattern(non_ascii: str = "", *, relative: bool = False) -> str:
    """Build the RFC 3986 URI pattern, with each character run as one repetition of a character class."""

    def build_run(extra: str, *, nonempty: bool = False) -> str:
        plain, escape = f"[a-zA-Z0-9._~!$&'()*+,;={extra}{non_ascii}-]", f"%{_HEX}{{2}}"
        return (f"({plain}+|{escape}{plain}*)" if nonempty else f"{plain}*") + f"({escape}{plain}*)*"

    path = f"(/{build_run(':@/')})?"
    segment = build_run(":@", nonempty=True)
    rooted = rf"//({build_run(':')}@)?(\[{_IPV6}\]|{build_run('')})(:\d*)?{path}|/({segment}{path})?"
    absolute = f"[a-zA-Z][a-zA-Z0-9+.-]*:({rooted}|{segment}{path})?"
    start = f"({absolute}|{rooted}|{build_run('@', nonempty=True)}{path})?" if relative else absolute
    return rf"{start}(\?{build_run(':@/?')})?(#{build_run(':@/?')})?"


PATTERNS = {
    name: f"^{pattern}$"
    for name, pattern in {
        "date": _DATE,
        "time": _TIME,
        "date-time": f"{_DATE}[Tt]{_TIME}",
        "duration": _DURATION,
        "uuid": f"{_HEX}{{8}}(-{_HEX}{{4}}){{3}}-{_HEX}{{12}}",
        "ipv4": _IPV4,
        "ipv6": _IPV6,
        "hostname": _build_host_pattern(),
        "idn-hostname": _build_host_pattern(r"\u0080-\u{10ffff}"),
        "email": _build_email_pattern(),
        "idn-email": _build_email_pattern(r"\u0080-\u{10ffff}"),
        "uri": _build_uri_pattern(),
        "uri-reference": _build_uri_pattern(relative=True),
        "iri": _build_uri_pattern(_NON_ASCII),
        "iri-reference": _build_uri_pattern(_NON_ASCII, relative=True),
        "uri-template": _TEMPLATE,
        "json-pointer": _POINTER,
        "relative-json-pointer": rf"(0|[1-9]\d{{0,8}})(#|{_POINTER})",
        "regex": "[^]*",
    }.items()
}

# Formats for which the corresponding Python types accept more than the standard does.
_ANY_DURATION = _build_duration_pattern()
_LENIENT = {"time": f"^{_ANY_TIME}$", "date-time": f"^{_DATE}[Tt]{_ANY_TIME}$", "duration": f"^{_ANY_DURATION}$"}
_ALIASES = {"email": "idn-email"}
LENIENT_FORMATS = frozenset({*_LENIENT, *_ALIASES})

LOCAL_DATE_TIME = f"^{_DATE}T{_LOCAL_TIME}$".replace(r"\d", "[0-9]")
WITH_OFFSET = "(Z|[+-][0-9]{2}:[0-9]{2})$"

PROMPT_HINTS = {"date": "YYYY-MM-DD", "time": "hh:mm:ss", "date-time": "YYYY-MM-DDThh:mm:ss", "duration": "PnDTnHnMnS"}

# These patterns over-approximate. Length limits, Punycode and balanced brackets are deferred to validation.
APPROXIMATE_FORMATS = frozenset({"hostname", "idn-hostname", "email", "idn-email", "regex"})


def get_pattern(name: str, *, lenient: bool) -> str:
    return (_LENIENT.get(name) or PATTERNS[_ALIASES.get(name, name)]) if lenient else PATTERNS[name]


@cache
def get_checker(name: str, *, lenient: bool = False) -> Callable[[str], bool]:
    """Return the validator's predicate for the format `name`."""
    from jsonschema_rs import Draft202012Validator

    if lenient and name in LENIENT_FORMATS:
        standard = get_checker(name)
        extended = re.compile(_LENIENT[name], re.ASCII).fullmatch if name in _LENIENT else get_checker(_ALIASES[name])
        return lambda text: standard(text) or bool(extended(text))
    return Draft202012Validator({"format": name}, validate_formats=True).is_valid
