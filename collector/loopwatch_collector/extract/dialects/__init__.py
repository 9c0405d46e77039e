"""The only code that knows attribute names. To add a dialect, write a module like `vercel` and list it here."""

from loopwatch_collector.extract.dialects import genai, openinference, vercel
from loopwatch_collector.extract.dialects.dialect import Attributes, Dialect, Kind

DIALECTS = (openinference.DIALECT, vercel.DIALECT, genai.DIALECT)  # the first to recognise a span reads it
LOG_READERS = {prefix: read for dialect in DIALECTS for prefix, read in dialect.log_readers.items()}


def recognise(attributes: Attributes) -> tuple[Dialect, Kind] | None:
    for dialect in DIALECTS:
        if kind := dialect.kind(attributes):
            return dialect, kind
    return None
