"""Regex normalization to a syntax that the grammar compiler and the validator interpret identically.

The input may use all syntax that `new RegExp` accepts (ECMA-262 Annex B). Lenient mode adds Pydantic's semantics.
"""

import re

UNICODE_WORD = r"\p{Alphabetic}\p{M}\p{Nd}\p{Pc}\u200c\u200d"

_POSIX = {
    "alnum": "0-9A-Za-z",
    "alpha": "A-Za-z",
    "ascii": r"\x00-\x7f",
    "blank": r"\t\x20",
    "cntrl": r"\x00-\x1f\x7f",
    "digit": "0-9",
    "graph": r"\x21-\x7e",
    "lower": "a-z",
    "print": r"\x20-\x7e",
    "punct": r"\x21-\x2f\x3a-\x40\x5b-\x60\x7b-\x7e",
    "space": r"\t-\r\x20",
    "upper": "A-Z",
    "word": "0-9A-Za-z_",
    "xdigit": "0-9A-Fa-f",
}
_POSIX_CLASS = rf"\[:(?:{'|'.join(_POSIX)}):\]"
_KNOWN_ESCAPE = (
    r"\\(?:x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|[ux]\{[0-9a-fA-F]+\}|c[a-zA-Z]|[pP](?:\{[^{}]+\}|[CLMNPSZ])|[dDwWsSnrtfvb])"
)
_OCTAL = r"\\(?:[0-3][0-7]{0,2}|[4-7][0-7]?)"
_ASSERTIONS = (r"\A", r"\z", r"\B")
_SYNTAX = "^$\\.*+?()[]{}|/"
_IS_KNOWN, _IS_OCTAL = re.compile(_KNOWN_ESCAPE).fullmatch, re.compile(_OCTAL).match
_IS_SET = re.compile(r"\\[dDwWsS]|\\[pP].+|\[:.+").fullmatch


def _compile_tokenizers(named: str) -> tuple[re.Pattern[str], re.Pattern[str]]:
    """Compile the regexes that split a pattern into tokens and a character class into members."""
    token = rf"\[(?:{named}[^\]\\]|\\.)*+\]|{_KNOWN_ESCAPE}|\\\d+|\\.|\{{\d+,?\d*\}}|\(\?(?:[=!]|P?<(?![=!]))?|."
    member = rf"{named}{_KNOWN_ESCAPE}|{_OCTAL}|\\c[0-9_]|\\.|."
    return re.compile(token, re.DOTALL | re.ASCII), re.compile(member, re.DOTALL)


_TOKENIZERS = {False: _compile_tokenizers(""), True: _compile_tokenizers(f"{_POSIX_CLASS}|")}


def normalize_pattern(pattern: str, *, lenient: bool = False) -> str:
    """Rewrite the Annex B syntax in `pattern` as standard syntax. A malformed pattern stays malformed."""
    tokens = _TOKENIZERS[lenient][0].findall(pattern)
    named_count = sum(token in ("(?<", "(?P<") for token in tokens)
    group_count = tokens.count("(") + named_count
    output: list[str] = []
    open_groups: list[int] = []
    for token, following in zip(tokens, [*tokens[1:], ""], strict=False):
        if token[0] == "(":
            open_groups.append(len(output))
        elif token == ")" and open_groups:
            start = open_groups.pop()
            if output[start] in ("(?=", "(?!") and re.match(r"[*+?]|\{\d", following):
                output[start], token = f"(?:{output[start]}", "))"
        elif token in ("{", "}", "]"):
            token = f"\\{token}"
        elif token[0] == "[" and len(token) > 1:
            token = _normalize_class(token, lenient)
        elif token == r"\Z" and lenient:
            token = "$"
        elif token[0] == "\\" and token not in _ASSERTIONS and not _is_backreference(token, group_count, named_count):
            token = _normalize_escape(token)
        output.append(token)
    return "".join(output)


def translate_for_validator(pattern: str, *, lenient: bool = False) -> str:
    """Expand the word classes in `pattern`, because the validator's `\\b` is Unicode-aware and its `\\w` is not."""
    tokens, members = _TOKENIZERS[False]
    word = f"[{UNICODE_WORD if lenient else _POSIX['word']}]"
    replacements = {r"\b": "(?:(?<=W)(?!W)|(?<!W)(?=W))", r"\B": "(?:(?<=W)(?=W)|(?<!W)(?!W))"}
    class_replacements = {r"\w": UNICODE_WORD, r"\d": r"\p{Nd}", r"\D": r"\P{Nd}"} if lenient else {}
    if lenient:
        replacements |= class_replacements | {r"\w": "W", r"\W": f"[^{UNICODE_WORD}]"}

    def translate_token(token: str) -> str:
        if token[0] != "[" or len(token) == 1 or not lenient:
            return replacements[token].replace("W", word) if token in replacements else token
        negated = token[1] == "^"
        parts = [class_replacements.get(member, member) for member in members.findall(token[1 + negated : -1])]
        rest = "".join(part for part in parts if part != r"\W")
        if r"\W" not in parts:
            return f"[{'^' * negated}{rest}]"
        return f"(?:(?![{rest}]){word})" if negated else f"(?:(?!(?![{rest}]){word})[^])"

    return "".join(map(translate_token, tokens.findall(normalize_pattern(pattern, lenient=lenient))))


def _is_backreference(escape: str, group_count: int, named_count: int) -> bool:
    if escape == r"\k":
        return named_count > 0
    return re.fullmatch(r"\\[1-9][0-9]{0,5}", escape) is not None and int(escape[1:]) <= group_count


def _normalize_escape(escape: str) -> str:
    """Normalize `escape`. An unrecognized escape denotes its literal character."""
    if len(escape) == 1 or _IS_KNOWN(escape):
        return escape
    if octal := _IS_OCTAL(escape):
        return _escape_as_hex(chr(int(octal[0][1:], 8))) + escape[octal.end() :]
    if escape[1] == "c":
        return _escape_as_hex(chr(ord(escape[2]) % 32)) if escape[2:] else r"\\c"
    return escape if escape[1] in _SYNTAX else _escape_as_hex(escape[1]) + escape[2:]


def _escape_as_hex(character: str) -> str:
    return f"\\x{ord(character):02x}" if character < "\u0100" else character


def _normalize_class(token: str, lenient: bool) -> str:
    negated = token[1] == "^"
    members = _TOKENIZERS[lenient][1].findall(token[1 + negated : -1])[::-1]
    output = []
    while members:
        output.append(_normalize_class_member(first := members.pop()))
        if len(members) > 1 and members[-1] == "-":
            members.pop()
            last = members.pop()
            output += [_escape_as_hex("-") if _IS_SET(first) or _IS_SET(last) else "-", _normalize_class_member(last)]
    return f"[{'^' * negated}{''.join(output)}]"


def _normalize_class_member(member: str) -> str:
    if member.startswith("[:"):
        return _POSIX[member[2:-2]]
    return _escape_as_hex(member) if member in "[^-&~" else _normalize_escape(member)
