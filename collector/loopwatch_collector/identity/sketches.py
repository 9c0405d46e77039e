"""Small samples of a text, to compare texts without keeping them.

A sketch is a MinHash: 16-bit hashes of the few words or phrases whose checksums are lowest. Two texts that share most
of their words share most of these minhashes. All the words of a short text are in its sketch.
"""

import re
import struct
from array import array
from collections.abc import Iterable, Sequence
from functools import cached_property, lru_cache
from hashlib import shake_256
from itertools import compress
from string import punctuation
from zlib import crc32

MAX_MINHASHES = 32  # of words
MAX_PHRASES = 64
MINHASH_VALUES = 2**16
MAX_TEXT_LENGTH = 2**18  # bytes; a longer text has no sketch, and is only equal or not

LINE_END = b"\x01"  # stands between two lines, as if it were a word
_BREAKS = f"{punctuation}\0".encode()
_TO_SPACES = bytes.maketrans(_BREAKS, b" " * len(_BREAKS))
_OTHER_BREAKS = re.compile(
    "[\u00a0-\u00bf\u060c\u061b\u061f\u0964\u0965\u2000-\u206f\u3000-\u3004\u3008-\u3020\uff01-\uff0f\uff1a-\uff20]"
)
# Scripts with no spaces between words, each with the number of characters that stand in for a word.
_UNSPACED = (
    (re.compile("[\u3040-\u30ff\u3400-\u9fff\uf900-\ufaff]+"), 2),  # Chinese and Japanese
    (re.compile("[\u0e00-\u0fff\u1000-\u109f\u1780-\u17ff]+"), 4),  # Thai, Lao, Tibetan, Burmese and Khmer
)


def words_of(text: bytes) -> list[bytes]:
    """In lower case and without punctuation, in any script."""
    text = text.replace(b"\\n", b" ")
    if not text.isascii():
        spaced = _OTHER_BREAKS.sub(" ", text.decode(errors="ignore").casefold())
        for script, size in _UNSPACED:
            spaced = script.sub(lambda run, size=size: _overlapping(run[0], size), spaced)  # type: ignore[misc]
        text = spaced.encode()
    return text.lower().translate(_TO_SPACES).split()


def _overlapping(run: str, size: int) -> str:
    return f" {' '.join([run[at : at + size] for at in range(max(len(run) - size, 0) + 1)])} "


def words_by_line(text: bytes) -> list[bytes]:
    """As `words_of`, with a LINE_END for each line break."""
    return words_of(text.replace(b"\\n", b"\n").replace(b"\n", b" %b " % LINE_END))


def phrases_of(words: Sequence[bytes]) -> Iterable[bytes]:
    """Long texts on one matter share their words, but hardly any three in a row.

    No phrase crosses a line, so that some lines of a file have only phrases that the whole file has.
    """
    triples = zip(words, words[1:], words[2:], strict=False)
    return map(b" ".join, compress(triples, map(LINE_END.__ne__, words[1:])))


def sketch(parts: Iterable[bytes]) -> bytes:
    return _packed(sorted(_lowest(parts, MAX_MINHASHES)))


def ranked_sketch(phrases: Iterable[bytes]) -> bytes:
    """In the order of the checksums, which shows where a text is a part of a longer one."""
    return _packed(_lowest(phrases, MAX_PHRASES))


def _lowest(parts: Iterable[bytes], count: int) -> list[int]:
    return [checksum % MINHASH_VALUES for checksum in sorted(set(map(crc32, parts)))[:count]]


def in_order(sketched: bytes) -> tuple[int, ...]:
    return struct.unpack_from(f"<{len(sketched) // 2}H", sketched)


@lru_cache(maxsize=4096)
def minhashes(sketched: bytes) -> frozenset[int]:
    return frozenset(in_order(sketched))


def _packed(found: list[int]) -> bytes:
    return struct.pack(f"<{len(found)}H", *found)


class MinhashPermutation:
    """A keyed permutation of the minhashes. It hides the words, and leaves all similarities as they were."""

    def __init__(self, key: bytes) -> None:
        self._key = key

    def __call__(self, sketched: bytes) -> bytes:
        return sketched and _packed(sorted([self._order[minhash] for minhash in minhashes(sketched)]))

    def ranked(self, sketched: bytes) -> bytes:
        return sketched and _packed([self._order[minhash] for minhash in in_order(sketched)])

    def keeping_zero(self, checksums: bytes) -> bytes:
        """In order, where zero stands for no checksum."""
        order = self._order
        return _packed([each and (order[each] or order[0]) for each in in_order(checksums)])

    @cached_property
    def _order(self) -> "array[int]":
        ranks = struct.unpack(
            f"<{MINHASH_VALUES}Q", shake_256(b"loopwatch marks" + self._key).digest(8 * MINHASH_VALUES)
        )
        return array("H", sorted(range(MINHASH_VALUES), key=ranks.__getitem__))
