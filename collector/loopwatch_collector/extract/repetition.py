"""Where a response repeats itself at length. Code and lists repeat much too, but never without a change between."""

import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from loopwatch_collector.extract.messages import Message
from loopwatch_collector.identity.hashing import encoded
from loopwatch_collector.identity.jsontext import parse
from loopwatch_collector.identity.sketches import words_of

MIN_REPEATS = 8
MIN_LENGTH = 1500  # characters
MIN_LENGTH_WITHOUT_WORDS = 6000  # a rule, a table's padding or a grid of zeros can be long and meant
MIN_LENGTH_IN_ARGUMENTS, MIN_WORDS_IN_ARGUMENTS = 4000, 3  # a file may be meant to hold a few equal blocks, or a grid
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
    return max(_repetitions(output), key=lambda repeat: len(repeat.passage) * repeat.times, default=None)


def _repetitions(output: Sequence[Message]) -> Iterator[Repetition]:
    for message in output:
        for text in (message.text, message.reasoning):
            yield from _found(text, MIN_LENGTH)
        for given in (call.arguments for call in message.calls):
            if isinstance(given, str) and given.startswith("{") and not given.rstrip().endswith("}"):
                yield from _found(given, MIN_LENGTH)  # the output limit cut it off
            elif not isinstance(given, str) or len(given) >= MIN_LENGTH_IN_ARGUMENTS:
                for text in _strings(parse(given) if isinstance(given, str) else given):
                    yield from (repeat for repeat in _found(text, MIN_LENGTH_IN_ARGUMENTS) if _is_prose(repeat.passage))


def _strings(arguments: Any) -> Iterator[str]:
    waiting = [arguments]
    while waiting:
        value = waiting.pop()
        if isinstance(value, str):
            yield value
        elif isinstance(value, dict | list):
            waiting += value.values() if isinstance(value, dict) else value


def _is_prose(passage: str) -> bool:
    """Equal rows of test data, markup or tiles are mostly digits and punctuation, or one word."""
    words = [word for word in words_of(encoded(passage)) if not word.isdigit()]
    return len(set(words)) >= MIN_WORDS_IN_ARGUMENTS and sum(map(str.isalpha, passage)) > len(passage) / 2


def _found(text: str, min_length: int) -> Iterator[Repetition]:
    if len(text) < min_length:
        return
    text = _LIST_NUMBER.sub("", text)
    for probe in range(PROBES):
        at = (len(text) - 2 * PROBE) * probe // PROBES + 17 * probe  # or all could fall on one place in the passage
        period = text.find(text[at : at + PROBE], at + 1) - at
        if period <= 0:
            continue
        passage = text[at : at + period]
        shortest = min_length if any(map(str.isalpha, passage)) else MIN_LENGTH_WITHOUT_WORDS
        if (start := text.find(passage * max(MIN_REPEATS, shortest // period))) < 0:
            continue
        while start and text[start - 1] == text[start - 1 + period]:
            start -= 1
        # What came before may end as the passage does, with a full stop.
        copy = text[start : start + period]
        start += len(copy) - len(copy.lstrip(_BETWEEN_SENTENCES)) if copy.strip(_BETWEEN_SENTENCES) else 0
        passage = text[start : start + period]
        yield Repetition(text[:start], passage, text.count(passage.strip() or passage))
