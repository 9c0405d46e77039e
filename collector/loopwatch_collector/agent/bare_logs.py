"""With content off, a log exporter that points at Loopwatch sends facts too. Some frameworks put prompts in logs."""

import copy
import sys
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from loopwatch_collector.agent import sdk
from loopwatch_collector.hashing import Hasher
from loopwatch_collector.internal_errors import report_internal_error
from loopwatch_collector.no_content import meaning_attribute
from loopwatch_collector.reading import read_meaning
from loopwatch_collector.span import Span


def keep_content_out_of_logs(server: str) -> None:
    # The API is `_logs` in 1.45 and `logs` from 1.46. An application that imported neither sends no logs.
    api = sys.modules.get("opentelemetry.logs") or sys.modules.get("opentelemetry._logs")
    processors = sdk.log_processors_of(api.get_logger_provider()) if api else []
    for holder, attribute in sdk.exporters_sending_to(processors, server):
        if not isinstance(getattr(holder, attribute), BareLogs):
            setattr(holder, attribute, BareLogs(getattr(holder, attribute)))


class BareLogs:
    def __init__(self, exporter: Any) -> None:
        self._exporter, self._hasher = exporter, Hasher.from_environment()

    def export(self, records: Sequence[Any]) -> Any:
        bare = []
        for readable in records:
            try:
                record = copy.copy(readable.log_record)
                attributes = dict(record.attributes or {})
                name = record.event_name or str(attributes.get("event.name", ""))
                log = Span("", "", name=name, attributes=attributes, is_log=True, body=record.body)
                if facts := meaning_attribute(read_meaning(self._hasher, log)):
                    record.body, record.attributes, record.event_name = None, facts, name
                    bare.append(replace(readable, log_record=record))
            except Exception:
                report_internal_error("prepare a log record for export")
        return self._exporter.export(bare)

    def force_flush(self, timeout_millis: int = 30_000) -> bool:
        return True

    def shutdown(self) -> None:
        self._exporter.shutdown()
