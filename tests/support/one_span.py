"""One span from its attributes, for tests of what is read from it."""

import json

from loopwatch_collector.extract.span_facts import content_facts_of
from loopwatch_collector.identity.hashing import Hasher
from loopwatch_collector.model.span import Span
from tests.support.story import NOON


def span_of(attributes, number=1, **fields):
    """Spans follow each other by their number. Dicts and lists become JSON text."""
    texts = {key: json.dumps(value) if isinstance(value, dict | list) else value for key, value in attributes.items()}
    start = (NOON + number) * 10**9
    return Span("1" * 32, f"{number:016x}", **{"start": start, "end": start + 10**8, **fields}, attributes=texts)


def facts_of(attributes, **fields):
    return content_facts_of(Hasher(), span_of(attributes, **fields))


def arguments_of(value):
    return Hasher().arguments(value, whole=True)
