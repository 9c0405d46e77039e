"""Takes the numbering out of a text: line numbers, and the indexes or refs of a page's elements.

Such numbers shift from one look to the next, and would make an old text seem new. They are told from figures by their
order, in any format: there are many, each comes once, and they lie close together. The parameters of
addresses go too, since a page often quotes the one that was asked for.
"""

import re
from collections.abc import Callable
from itertools import compress
from operator import sub

from loopwatch_collector.identity.sketches import MAX_TEXT_LENGTH

MIN_NUMBERS = 8
MAX_STEP = 16  # from one number to the next; a page has elements that are not shown
MAX_DIGITS = 7
MIN_SHARE_IN_STEP = 0.6  # of all the numbers that stand alone
# A row of numbers is kept whole, since it is a decimal, a date or a table's line.
_NUMBERS = re.compile(rb"([0-9][0-9]*+(?:[.,:/ \t-]{1,2}[0-9]++)*)")
_PARAMETERS = re.compile(rb"(://[^\s'\"<>)?#]++)(?:\?[^\s'\"<>)\\]*+)?")


def without_numbering(text: bytes, rest: Callable[[], None] = lambda: None) -> bytes:
    """The same object if it has none. Otherwise its lines are sorted anew, since the numbers decided their order.

    `rest` is called between its steps, so that a guard can let the event loop run.
    """
    if len(text) > MAX_TEXT_LENGTH:
        return text
    if b"://" in text and b"?" in text and len(shorter := b"".join(_PARAMETERS.split(text))) < len(text):
        text = shorter
    parts = _NUMBERS.split(text)
    if len(parts) < 2 * MIN_NUMBERS:
        return text
    rest()
    lone = list(filter(bytes.isdigit, parts[1::2]))
    by_value = {int(number): number for number in set(lone) if len(number) <= MAX_DIGITS}
    values = sorted(by_value)
    is_in_step = list(map(MAX_STEP.__ge__, map(sub, values[1:], values)))
    if sum(is_in_step) < max(MIN_SHARE_IN_STEP * len(lone), MIN_NUMBERS - 1):
        return text
    rest()
    numbering = (*compress(values, is_in_step), *compress(values[1:], is_in_step))
    removed = dict.fromkeys(map(by_value.get, numbering), b"")
    parts[1::2] = map(removed.get, parts[1::2], parts[1::2])
    rest()
    return b"\n".join(sorted(b"".join(parts).replace(b"\\n", b"\n").split(b"\n")))
