"""Where a response that is known to repeat itself does so."""

from typing import NamedTuple

from loopwatch_collector.extract.speech import PROBE

PROBES = 16


class Repetition(NamedTuple):
    before: str
    passage: str


def repetition_in(text: str) -> Repetition:
    """The passage whose copies fill most of the text, from where they begin. With none, the passage is the text."""
    found, most = Repetition("", text), 0
    for at in range(0, len(text) - PROBE, len(text) // PROBES + 1):
        period = text.find(text[at : at + PROBE], at + 1) - at
        if period > 0 and (filled := period * text.count(text[at : at + period] * 2)) > most:
            start = at
            while start and text[start - 1] == text[start - 1 + period]:
                start -= 1
            # What came before may end as the passage does, with a full stop.
            copy = text[start : start + period]
            start += len(copy) - len(copy.lstrip(".!?。 \n")) if copy.strip(".!?。 \n") else 0
            found, most = Repetition(text[:start], text[start : start + period]), filled
    return found
