"""What a trace adds up to, with every call counted once."""

import operator
from typing import Self

from msgspec import Struct
from msgspec.structs import astuple

UNKNOWN_DURATION = -1.0  # the stored column takes no null


class Counts(Struct, frozen=True, gc=False):
    spans: int = 0
    llm_calls: int = 0
    tool_calls: int = 0
    prevented_calls: int = 0
    failed_calls: int = 0
    priced_calls: int = 0
    unpriced_calls: int = 0
    input_tokens: int = 0
    output_tokens: int = 0
    usd: float = 0.0
    embedding_calls: int = 0  # among `llm_calls`

    @property
    def cost_usd(self) -> float | None:
        """The sum of the priced calls, and None when there is none."""
        return round(self.usd, 10) if self.priced_calls else None

    def __add__(self, other: Self) -> Self:
        return type(self)(*map(operator.add, astuple(self), astuple(other)))

    def __sub__(self, other: Self) -> Self:
        return type(self)(*map(operator.sub, astuple(self), astuple(other)))


class Sighting(Struct, frozen=True, order=True, array_like=True, gc=False):
    """A blind spot, as one trace shows it."""

    service: str
    environment: str
    kind: str
    stack: str
    detail: str  # a model, package, scope or number that its notice names
    source: str  # the model, tool or instrumentor that showed it; only that can show that it is fixed


class CallSubject(Struct, frozen=True, array_like=True, gc=False):
    attribute: str
    key: str
    name: str


class ModelTotals(Struct, frozen=True, array_like=True, gc=False):
    model: str
    received_ms: int
    input_tokens: int
    output_tokens: int
    cost_usd: float
    priced: bool
    unpriced: bool
    subjects: tuple[CallSubject, ...] = ()
    service: str = ""
    environment: str = ""
    user: str | None = None  # None for that of its trace's row
    conversation: str | None = None


class ToolTotals(Struct, frozen=True, array_like=True, gc=False):
    name: str
    span_id: str
    call_id: str
    args_hash: str
    start_ns: int
    duration_ms: float
    failed: bool
    repeated: bool
    prevented: bool
    service: str = ""
    environment: str = ""
    received_ms: int = 0


class TotalsRow(Struct, frozen=True, kw_only=True, gc=False):
    """Page 0 has a trace's sums and its latest calls. The other pages of a long trace have only its earlier calls."""

    trace_id: str
    page: int = 0
    revision: int = 0
    run_id: str
    first_received_ms: int
    received_ms: int
    service: str
    environment: str
    version: str
    name: str
    conversation: str
    user: str
    start_ns: int
    end_ns: int
    spans: int = 0
    errors: int = 0
    llm_calls: int = 0
    tool_calls: int = 0
    prevented_calls: int = 0
    unpriced_calls: int = 0
    input_tokens: int = 0
    output_tokens: int = 0
    cost_usd: float | None = None
    rules: tuple[str, ...] = ()
    sightings: tuple[Sighting, ...] = ()
    scopes: tuple[str, ...] = ()  # each as "service package"
    guards: tuple[tuple[str, bool], ...] = ()  # the services with guarded calls, and whether that guard obeys orders
    guests: tuple[tuple[str, str], ...] = ()  # the other services and environments that make calls in it
    models: tuple[ModelTotals, ...] = ()
    tools: tuple[ToolTotals, ...] = ()
