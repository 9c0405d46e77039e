"""The only code that knows attribute names. To add a dialect, write a module like `genai` and list it here."""

from loopwatch_collector.extract.dialects import genai, openinference, vercel
from loopwatch_collector.extract.dialects.dialect import Attributes, Dialect, Kind

DIALECTS: tuple[Dialect, ...] = (openinference, vercel, genai)


def recognise(attributes: Attributes) -> tuple[Dialect, Kind] | None:
    for dialect in DIALECTS:
        if kind := dialect.kind(attributes):
            return dialect, kind
    return None
