"""A span or log record as it was sent, in plain Python values. This is content: it may hold any text."""

from typing import Any

from msgspec import Struct

STATUS_ERROR = 2
KIND_SERVER = 2
MAX_SPANS_IN_TRACE = 100_000
NOTICE_SPAN_ID = "f" * 16  # of the spans that a server writes itself, each in a trace of its own
MAX_TIME = 2**63 - 1
# On every OTLP answer, so that an agent can tell which of its exporters reach Loopwatch.
GRPC_PORT_HEADER = "Loopwatch-Grpc-Port"


class Event(Struct, frozen=True, gc=False):
    """An event on a span."""

    name: str
    time: int
    attributes: dict[str, Any]


class Link(Struct, frozen=True, gc=False):
    """A link from one span to another."""

    trace_id: str
    span_id: str
    attributes: dict[str, Any]


class Span(Struct, frozen=True, omit_defaults=True, gc=False):
    """Ids are lower-case hex and times are Unix nanoseconds. The field names are part of the stored format.

    A log record has its event name for `name`, the span that it belongs to for `parent_id`,
    and a digest of itself for `span_id`, so that one sent twice is stored once.
    """

    trace_id: str
    span_id: str
    parent_id: str = ""
    name: str = ""
    start: int = 0
    end: int = 0
    attributes: dict[str, Any] = {}
    resource: dict[str, Any] = {}
    scope: str = ""
    scope_version: str = ""
    kind: int = 0
    status: int = 0
    status_message: str = ""
    events: tuple[Event, ...] = ()
    links: tuple[Link, ...] = ()
    dropped_attributes: int = 0
    is_log: bool = False
    body: Any = None
