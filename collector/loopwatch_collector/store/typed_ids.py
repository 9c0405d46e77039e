"""An id or a name as a person pastes it, and the SQL that compares it with what is stored."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from enum import IntEnum
from typing import Self

from loopwatch_collector.store.database import Row

MIN_PREFIX_LENGTH = 6  # characters; fewer are taken for the start of an id only before an ellipsis
_ELLIPSIS = re.compile(r"…|\.{3,}")
_OPENING, _CLOSING = "([<“‘`'\" ", ")]>”’`'\" ,;:!?"  # noqa: RUF001
_INVISIBLE = re.compile("[\u00ad\u200b-\u200f\u2060\ufeff]")


class Fit(IntEnum):
    """How well an id matches, best first. Only the best found counts, so `user-1` never also finds `user-10`."""

    EXACT = 0
    WHOLE = 1  # but for case and spaces
    PART = 2


@dataclass(frozen=True)
class TypedId:
    """What a person typed into the search box."""

    raw: str
    text: str  # without what copying adds around it

    @classmethod
    def of(cls, raw: str) -> Self:
        text = _INVISIBLE.sub("", raw).strip().strip("`'\"").strip()
        return cls(raw, _in_sentence(text) or text)

    @property
    def spellings(self) -> list[str]:
        """With and without spaces: a user's name may have them, and an id may gain them from line wrapping."""
        return list(dict.fromkeys([self.text, "".join(self.text.split())]))

    @property
    def parameters(self) -> dict[str, object]:
        head, *rest = _ELLIPSIS.split(self.spellings[-1].lower())
        return {
            "raw": self.raw,
            "spellings": [spelling.lower() for spelling in self.spellings],
            "head": head,
            "spaced_head": _ELLIPSIS.split(self.text.lower())[0].strip(),
            "tail": rest[-1] if rest else "",
        }

    def fit(self, column: str) -> str:
        whole = f"{self._lowered(column)} IN {{spellings:Array(String)}}"
        return f"multiIf({column} = {{raw:String}}, {Fit.EXACT:d}, {whole}, {Fit.WHOLE:d}, {Fit.PART:d})"

    def matches_id(self, column: str) -> str:
        """Whole, by its start, or by what stands on each side of an ellipsis."""
        lowered, is_cut = self._lowered(column), _ELLIPSIS.search(self.text)
        if not self._has_letters or not (is_cut or len(self.text) >= MIN_PREFIX_LENGTH):
            return f"({column} != '' AND {self.fit(column)} < {Fit.PART:d})"
        starts = f"startsWith({lowered}, {{head:String}})"
        if len(self.spellings) > 1:
            starts = f"({starts} OR startsWith({lowered}, {{spaced_head:String}}))"
        return f"({column} = {{raw:String}} OR ({starts} AND endsWith({lowered}, {{tail:String}})))"

    def matches_name(self, column: str) -> str:
        """By any part of it."""
        lowered = self._lowered(column)
        if not self._has_letters:
            return self.matches_id(column)
        holds = f"position({lowered}, {{head:String}}) > 0 OR position({lowered}, {{spaced_head:String}}) > 0"
        return f"({column} = {{raw:String}} OR (({holds}) AND endsWith({lowered}, {{tail:String}})))"

    @property
    def _has_letters(self) -> bool:
        return bool(self.parameters["head"] or self.parameters["tail"])

    def _lowered(self, column: str) -> str:
        return f"lower({column})" if _ELLIPSIS.sub("", self.text).isascii() else f"lowerUTF8({column})"


def _in_sentence(text: str) -> str:
    """Without the brackets and stops of the sentence that it was copied from. An ellipsis stays."""
    if text == text.rstrip(_CLOSING + "."):
        return text  # a bracket that is not closed is part of it
    inner = text.lstrip(_OPENING).rstrip(_CLOSING + ".")
    is_cut = text.lstrip(_OPENING)[len(inner) :].startswith("...")
    return f"{inner}..." if is_cut else inner


def best_fitting(rows: Iterable[Row]) -> list[Row]:
    listed = list(rows)
    best = min((row["fit"] for row in listed), default=None)
    return [row for row in listed if row["fit"] == best]
