"""Where a response repeats itself at length. Code and lists repeat much too, but never without a change between."""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from loopwatch_collector.extract.messages import Message

MIN_REPEATS = 8
MIN_LENGTH = 1500  # characters
MIN_LENGTH_WITHOUT_WORDS = 6000  # a rule, a table's padding or a grid of zeros can be long and meant
PROBE, PROBES = 48, 8
_LIST_NUMBER = re.compile(r"(?m)^ {0,8}\d{1,6}[.)] ")
_BETWEEN_SENTENCES = ".!?。 \n"


class Repetition(NamedTuple):
    """A passage that follows itself many times, and the text before it."""

    before: str
    passage: str
    times: int


def repetition_in(output: Sequence[Message]) -> Repetition | None:
    """The repeated passage that takes up the most text."""
    found = (
        repeat for text in _texts(output) if len(text) >= MIN_LENGTH for repeat in _found(_LIST_NUMBER.sub("", text))
    )
    return max(found, key=lambda repeat: len(repeat.passage) * repeat.times, default=None)


def _texts(output: Sequence[Message]) -> Iterator[str]:
    """With arguments that the output limit cut off. Whole ones may be a file that is meant to repeat."""
    for message in output:
        yield from (message.text, message.reasoning)
        for call in message.calls:
            if isinstance(given := call.arguments, str) and given.startswith("{") and not given.rstrip().endswith("}"):
                yield given


def _found(text: str) -> Iterator[Repetition]:
    for probe in range(PROBES):
        at = (len(text) - 2 * PROBE) * probe // PROBES + 17 * probe  # or all could fall on one place in the passage
        period = text.find(text[at : at + PROBE], at + 1) - at
        if period <= 0:
            continue
        passage = text[at : at + period]
        shortest = MIN_LENGTH if any(map(str.isalpha, passage)) else MIN_LENGTH_WITHOUT_WORDS
        if (start := text.find(passage * max(MIN_REPEATS, shortest // period))) < 0:
            continue
        while start and text[start - 1] == text[start - 1 + period]:
            start -= 1
        # What came before may end as the passage does, with a full stop.
        copy = text[start : start + period]
        start += len(copy) - len(copy.lstrip(_BETWEEN_SENTENCES)) if copy.strip(_BETWEEN_SENTENCES) else 0
        passage = text[start : start + period]
        yield Repetition(text[:start], passage, text.count(passage.strip() or passage))
