"""Highlights the words of a text that an earlier text lacks."""

import re
from collections import Counter
from itertools import groupby

from msgspec import Struct

from loopwatch_collector.identity.jsontext import printable

# Chinese, Japanese and Thai put no spaces between words, so each of their characters counts as one.
_UNSPACED = "\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff"
_TOKEN = re.compile(rf"\\[nrt]|[^\W{_UNSPACED}]+|.", re.DOTALL)
CONTEXT_LENGTH = 120  # characters kept at each end of a long fragment, so that later changes still fit
MAX_LENGTH = 1500


class Words(Struct, frozen=True):
    """A fragment of text that is either all new or all unchanged."""

    text: str
    changed: bool


def changed_words(text: str, before: str) -> list[Words]:
    unused = Counter(_TOKEN.findall(before))
    tokens = []
    for token in _TOKEN.findall(text):
        unused[token] -= 1
        tokens.append((token, unused[token] < 0 and token.isalnum()))
    shown: list[Words] = []
    length = 0
    for changed, same in groupby(tokens, key=lambda pair: pair[1]):
        if length > MAX_LENGTH:
            return [*shown, Words("…", False)]
        fragment = "".join(token for token, _ in same)
        if len(fragment) > 3 * CONTEXT_LENGTH:
            fragment = f"{fragment[:CONTEXT_LENGTH]} … {fragment[-CONTEXT_LENGTH:]}"
        shown.append(Words(printable(fragment), changed))
        length += len(fragment)
    return shown
