"""Takes the numbering out of a text: line numbers, and the indexes or refs of a page's elements.

Such numbers shift from one look to the next, and would make an old text seem new. They are told from figures by their
order, in any format: there are many, each comes once, and they lie close together. The parameters of
addresses go too, since a page often quotes the one that was asked for.
"""

import re
from itertools import pairwise

from loopwatch_collector.identity.sketches import MAX_TEXT_LENGTH

MIN_NUMBERS = 8
MAX_STEP = 16  # from one number to the next; a page has elements that are not shown
MIN_SHARE_IN_STEP = 0.6  # of all the numbers that stand alone
# A row of numbers is kept whole, since it is a decimal, a date or a table's line.
_NUMBERS = re.compile(rb"(\d++(?:[.,:/ \t-]{1,2}\d++)++|\d{8,}+)|(\d++)")
_PARAMETERS = re.compile(rb"(://[^\s'\"<>)?#]++)\?[^\s'\"<>)\\]*+")
_LINE_BREAK = re.compile(rb"\n|\\n")


def without_numbering(text: bytes) -> bytes:
    """The same object if it has none. Otherwise its lines are sorted anew, since the numbers decided their order."""
    if len(text) > MAX_TEXT_LENGTH:
        return text
    if b"://" in text and b"?" in text:
        text = b"".join(_PARAMETERS.split(text))
    parts = _NUMBERS.split(text)
    numbers = list(filter(None, parts[2::3]))
    if len(numbers) < MIN_NUMBERS:
        return text
    steps = [pair for pair in pairwise(sorted(set(numbers), key=int)) if int(pair[1]) - int(pair[0]) <= MAX_STEP]
    if len(steps) < max(MIN_SHARE_IN_STEP * len(numbers), MIN_NUMBERS - 1):
        return text
    numbering = {number for pair in steps for number in pair}
    parts[2::3] = [None if number in numbering else number for number in parts[2::3]]
    return b"\n".join(sorted(_LINE_BREAK.split(b"".join(filter(None, parts)))))
