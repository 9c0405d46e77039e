"""The rows that are stored of a judged trace: one for each call, and one with the sums."""

import operator
from typing import Self

from msgspec import Struct, field
from msgspec.structs import astuple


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


class BlindSpotRecord(Struct, frozen=True, order=True, array_like=True, gc=False):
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


class CallRow(Struct, frozen=True, omit_defaults=True, gc=False):
    """One model call or one execution of a tool, however many spans traced it."""

    received_ms: int
    trace_id: str
    span_id: str
    # These three repeat its trace's row, so that no query needs a join.
    first_received_ms: int
    run_id: str
    version: str = ""
    service: str = ""
    environment: str = ""
    user: str = ""
    conversation: str = ""
    name: str = ""  # of the model or the tool
    start_ns: int = 0
    failed: bool = False
    is_tool: bool = False

    input_tokens: int = 0
    output_tokens: int = 0
    cached_tokens: int | None = None  # among the input; None where the span doesn't say
    cost_usd: float | None = None
    unpriced: bool = False
    embeds: bool = False
    subjects: tuple[CallSubject, ...] = ()

    call_id: str = ""
    args_hash: str = ""
    duration_ms: float | None = None
    repeated: bool = False
    prevented: bool = False

    revision: int = 0
    is_deleted: bool = False
    imported: bool = False

    @property
    def counts(self) -> Counts:
        """What it adds to its trace."""
        if self.is_tool:
            return Counts(0, 0, int(not self.prevented), int(self.prevented), int(self.failed))
        priced, tokens = int(self.cost_usd is not None), (self.input_tokens, self.output_tokens)
        return Counts(
            0, 1, 0, 0, int(self.failed), priced, int(self.unpriced), *tokens, self.cost_usd or 0, self.embeds
        )


class LargeResults(Struct, frozen=True, array_like=True, gc=False):
    """One tool's large results in a task's prompts."""

    tool: str
    largest_tokens: int = 0
    sent_tokens: int = 0  # added up over every prompt that held them
    usd: float = 0.0
    resent_usd: float = 0.0  # without the first prompt that held each, and without calls that a loop wasted


class TaskCost(Struct, frozen=True, array_like=True, gc=False):
    """Where a task's money went. Tokens and dollars are sums over its model calls, without embeddings.

    It is stored by position, so a new field goes last, here and in the schema.
    """

    began_ms: int = 0  # when its first span was received
    calls: int = 0
    usd: float = 0.0  # with embeddings
    is_priced: bool = False  # every call is
    agent: str = ""  # at its root
    models: tuple[tuple[str, int], ...] = ()  # each with its calls, the most called first

    input_tokens: int = 0
    reported_tokens: int = 0  # the input of the calls that have a cache figure
    cached_tokens: int = 0
    system_tokens: int = 0  # these two are estimates
    definition_tokens: int = 0
    output_tokens: int = 0
    reasoning_tokens: int = 0

    uncached_usd: float = 0.0  # what the input would cost with no cache
    discount_usd: float = 0.0  # what a cache would take off that, if it served all
    output_usd: float = 0.0

    busiest_tool: str = ""
    busiest_calls: int = 0
    large_results: tuple[LargeResults, ...] = ()  # the costliest first
    missed_tokens: int = 0  # repeated from the prompt before, and not served by the cache
    missed_usd: float = 0.0  # what the cache would have saved on those
    first_miss_usd: float = 0.0  # the same for the opening of a first prompt, had another run just filled the cache
    changes_at: str = ""  # where those prompts most often differ from the one before; see `first_change`
    opening: str = ""  # of its first prompt; see `Prefix.opening`

    # The engine sets these.
    is_finished: bool = False
    has_loop: bool = False
    is_outlier: bool = False  # it passed a learned limit, so no limit is learned from it


# A model or tool that a trace calls: its service, whether it is a tool, and its name. For a model, also whether the
# call had a price, input tokens and output tokens.
Callee = tuple[str, bool, str, bool, bool, bool]


class TotalsRow(Struct, frozen=True, kw_only=True, omit_defaults=True, gc=False):
    """One trace, with the sums of its calls."""

    trace_id: str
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
    blind_spots: tuple[BlindSpotRecord, ...] = field(default=(), name="sightings")
    scopes: tuple[str, ...] = ()  # each as "service package"
    guards: tuple[tuple[str, bool], ...] = ()  # the services with guarded calls, and whether that guard obeys orders
    other_services: tuple[tuple[str, str], ...] = field(default=(), name="guests")  # each with its environment
    guest_versions: tuple[tuple[str, str, str, int], ...] = ()  # service, environment, version, first received
    callees: tuple[Callee, ...] = ()
    other_users: tuple[str, ...] = ()  # of its model calls
    other_conversations: tuple[str, ...] = ()
    task: TaskCost | None = None  # on a task's last trace, as of the run's last review
    imported: bool = False  # all its spans were
