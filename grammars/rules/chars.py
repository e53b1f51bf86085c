"""Sets of characters."""

from bisect import bisect_right
from collections.abc import Iterable
from dataclasses import dataclass

MAX_CODE_POINT = 0x10FFFF


@dataclass(frozen=True, slots=True)
class Chars:
    """Matches one character of a set. Surrogates are excluded, because UTF-8 cannot encode them."""

    ranges: tuple[tuple[int, int], ...]  # inclusive, sorted and non-adjacent

    @staticmethod
    def from_ranges(ranges: Iterable[tuple[int, int]]) -> "Chars":
        merged: list[tuple[int, int]] = []
        for low, high in sorted(ranges):
            if merged and low <= merged[-1][1] + 1:
                merged[-1] = merged[-1][0], max(high, merged[-1][1])
            else:
                merged.append((low, high))
        below = [(low, min(high, 0xD7FF)) for low, high in merged if low < 0xD800]
        above = [(max(low, 0xE000), high) for low, high in merged if high > 0xDFFF]
        return Chars((*below, *above))

    @staticmethod
    def from_chars(characters: Iterable[str]) -> "Chars":
        return Chars.from_ranges((ord(character), ord(character)) for character in characters)

    @staticmethod
    def from_range(first: str, last: str) -> "Chars":
        return Chars.from_ranges([(ord(first), ord(last))])

    @property
    def first(self) -> str:
        return chr(self.ranges[0][0])

    def __len__(self) -> int:
        return sum(high - low + 1 for low, high in self.ranges)

    def __bool__(self) -> bool:
        return bool(self.ranges)

    def __contains__(self, character: str) -> bool:
        index = bisect_right(self.ranges, (ord(character), MAX_CODE_POINT))
        return index > 0 and ord(character) <= self.ranges[index - 1][1]

    def __invert__(self) -> "Chars":
        starts = [0, *(high + 1 for _, high in self.ranges)]
        ends = [*(low - 1 for low, _ in self.ranges), MAX_CODE_POINT]
        return Chars.from_ranges((low, high) for low, high in zip(starts, ends, strict=True) if low <= high)

    def __or__(self, other: "Chars") -> "Chars":
        return Chars.from_ranges(self.ranges + other.ranges)

    def __sub__(self, other: "Chars") -> "Chars":
        return ~(~self | other)

    def __and__(self, other: "Chars") -> "Chars":
        return ~(~self | ~other)


ANY = Chars.from_ranges([(0, MAX_CODE_POINT)])
DIGIT = Chars.from_range("0", "9")
