"""Cuts a span's JSON into pieces, so that text which spans repeat is stored once.

Each prompt repeats the one before it. The cuts are chosen by the bytes around them (FastCDC), so a repeated stretch
gives the same pieces wherever it lies, in any dialect.
"""

import re
import secrets
from collections.abc import Iterator
from hashlib import sha256
from itertools import pairwise
from typing import NamedTuple

from pyfastcdc import FastCDC

from loopwatch_collector.identity.recent import RecentDict
from loopwatch_collector.model.span import Span

# Sizes in bytes. What changes from turn to turn costs about a piece on each side, and each piece costs a row.
MIN_PIECE, AVERAGE_PIECE, MAX_PIECE = 256, 1024, 4096
MIN_SPAN_TO_CUT = 8192  # compression does as well on shorter spans, for less CPU
MIN_LOG_TO_CUT = 384  # a log record is one message, and is repeated whole
MAX_HEAD = 512
MAX_RECENT_PIECES = 200_000  # a dictionary remembers up to twice as many, in about 60 MB

_CHUNKER = FastCDC(AVERAGE_PIECE, min_size=MIN_PIECE, max_size=MAX_PIECE)
_END_OF_HEAD = re.compile(rb',"(?:attributes|resource|is_log)":')
_EVENT_TIME = re.compile(rb'"time":\d+')


class CutJson(NamedTuple):
    """A span's JSON and its cuts. The head, before the first cut, has the ids and times that no other span repeats."""

    text: bytes
    cuts: list[int]  # the last is the end of the text
    digests: list[bytes]  # of what lies between each two cuts

    @property
    def head(self) -> bytes:
        return self.text[: self.cuts[0]]


def cut_if_long(span: Span, text: bytes) -> CutJson | bytes:
    if len(text) < (MIN_LOG_TO_CUT if span.is_log else MIN_SPAN_TO_CUT):
        return text
    head = found.start() if (found := _END_OF_HEAD.search(text, 0, MAX_HEAD)) else MAX_HEAD
    cuts, digests, view = [head], [], memoryview(text)
    for start, end in pairwise([head, *(_around_event_times(text, head) if span.events else ()), len(text)]):
        chunks = list(_CHUNKER.cut_buf(view[start:end]))
        cuts += [start + chunk.offset + chunk.length for chunk in chunks]
        digests += [sha256(chunk.data).digest() for chunk in chunks]
    return CutJson(text, cuts, digests)


def _around_event_times(text: bytes, head: int) -> Iterator[int]:
    """Some frameworks repeat each message as an event with a new time, which would make the piece around it new."""
    times = [found.span() for found in _EVENT_TIME.finditer(text, head)]
    edges = [head, *(edge for time in times for edge in time), len(text)]
    for start, end in zip(edges[::2], edges[1::2], strict=True):
        if end - start >= MIN_PIECE:
            yield from (start, end)


class PieceDictionary:
    """The numbers of the pieces that one writer has stored. It holds digests, and no text.

    Numbers count up, so a span's list of them compresses to almost nothing. A dictionary serves one day, so that a
    day can be dropped without a look at the others. Forgetting a piece only has it stored again.
    """

    def __init__(self) -> None:
        self.clear()

    def clear(self, valid_for: tuple[int, int] | None = None) -> None:
        self.valid_for = valid_for  # a day, and the number of deletions that it has had
        self.id = 1 + secrets.randbelow(2**63)
        self.last_number = 0
        self._numbers: RecentDict[bytes, int] = RecentDict(MAX_RECENT_PIECES)

    def next_number(self) -> int:
        self.last_number += 1
        return self.last_number

    def look_up(self, json: CutJson) -> tuple[list[int], list[tuple[int, bytes]]]:
        """The number of each piece, and the number and text of those that have yet to be stored."""
        numbers, new = [self._numbers[digest] or 0 for digest in json.digests], []
        for index in [index for index, number in enumerate(numbers) if not number]:
            digest = json.digests[index]
            if not (number := self._numbers[digest]):  # the span itself may have it twice
                number = self._numbers.remember(digest, self.next_number())
                new.append((number, json.text[json.cuts[index] : json.cuts[index + 1]]))
            numbers[index] = number
        return numbers, new
