"""A run as rules and pages see it. Only `assembly` builds these; everything else reads them."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from msgspec.structs import replace

from loopwatch_collector.model.facts import Arguments, ModelCall, Outcome, SpanFacts, ToolCall
from loopwatch_collector.model.price import Price
from loopwatch_collector.model.totals import Counts

NOTHING = Counts()
IDLE = 300  # seconds without a span, after which a run counts as over


@dataclass(slots=True, eq=False)
class Turn:
    """One real model call, however many spans traced it."""

    span: SpanFacts
    model: ModelCall
    duplicate_spans: tuple[SpanFacts, ...] = ()
    cost: float | None = None
    price: Price | None = None
    agent: str = ""
    segment: int = 0  # shared by one agent's turns between two user messages
    user_turn: int = 0  # shared by the segments of all agents that work on one user message
    opens_task: bool = False  # it is the first to read a new user message
    after_gap: bool = False  # its prompt shows tool calls whose spans are missing
    pause: float = 0.0  # seconds from the end of the previous turn's last tool, where every one of them has a span
    previous: "Turn | None" = field(default=None, repr=False)

    @property
    def unpriced(self) -> bool:
        """A call that failed before it used a token has nothing to price."""
        return self.cost is None and not (self.span.failed and self.model.usage is None)


@dataclass(slots=True, eq=False)
class Execution:
    """One real run of a tool, however many spans traced it. With none, `span` is a stand-in that was never sent."""

    span: SpanFacts
    tool: ToolCall
    duplicate_spans: tuple[SpanFacts, ...] = ()
    args_hash: str | None = None
    is_traced: bool = True
    was_paused: bool = False  # it stopped for input or approval, and the execution that takes it up counts for both

    @property
    def duration_ms(self) -> float | None:
        return (self.span.end - self.span.start) / 1e6 if self.is_traced else None

    @property
    def failed(self) -> bool:
        return self.tool.outcome is not None and self.tool.outcome.failed

    @property
    def prevented(self) -> str:
        return self.tool.outcome.prevented if self.tool.outcome else ""


@dataclass(slots=True, eq=False)
class Call:
    """One request of the model with all its executions, or an execution that no known request explains."""

    name: str
    call_id: str
    arguments: Arguments | None
    turn: Turn | None = None  # the model call that asked for it, or that came just before it
    requested: int = 0  # how often the response holds it
    executions: list[Execution] = field(default_factory=list)  # those with a span
    untraced: Execution | None = None  # it has none of those, but its result shows that it ran
    blocked: list[Execution] = field(default_factory=list)  # what the guard stopped
    shown: bool | None = None  # whether the next prompt holds its result; None until one is seen
    answer: Outcome | None = None
    read_by: Turn | None = field(default=None, repr=False)  # whose prompt holds the answer
    by_provider: bool = False  # it ran inside the model call
    never_ran: bool = False  # it was answered without running, as a call of an unknown tool is
    needs_arguments: bool | None = None
    was_blank: bool = False  # it was wrongly recorded as having no arguments
    agent: str = ""
    segment: int = 0
    turn_number: int = 0
    after_gap: bool = False

    @property
    def args_hash(self) -> str | None:
        return self.arguments.hash if self.arguments else None

    @property
    def service(self) -> str:
        """That of the agent who asked, also where the tool ran in another."""
        return (self.turn.span if self.turn and self.requested else self.span).service

    @property
    def runs(self) -> list[Execution]:
        """Each time that the tool ran, traced or not."""
        return [self.untraced] if self.untraced else self.executions

    @property
    def outcome(self) -> Outcome | None:
        own = self.executions[-1].tool.outcome if self.executions else None
        if own and (own.hash or not self.answer):
            return own
        if own and self.answer and not self.answer.failed:
            return replace(self.answer, failed=True, permanent=own.permanent, waiting=False, is_bare=False)
        return self.answer

    @property
    def prevented(self) -> bool:
        return not self.executions and bool(self.blocked or (self.answer and self.answer.prevented))

    @property
    def span(self) -> SpanFacts:
        """The span that best shows this call, of those that were sent."""
        for execution in (*self.executions, *self.blocked):
            return execution.span
        assert self.turn is not None
        return self.turn.span


@dataclass(slots=True, eq=False)
class Trace:
    trace_id: str
    spans: dict[str, SpanFacts]  # without log records
    service: str = ""
    start: int = 0
    end: int = 0
    first_received: float = 0.0
    last_received: float = 0.0
    conversation: str = ""
    records: list[SpanFacts] = field(default_factory=list)  # as they arrived, with log records
    counts: Counts = NOTHING
    keys: set[str] = field(default_factory=set)  # the ids that can join it to another trace
    quoted_keys: set[str] = field(default_factory=set)  # those of them that only the history in its prompts holds
    turns: list[Turn] = field(default_factory=list)
    executions: list[Execution] = field(default_factory=list)  # with untraced ones, and what the guard stopped

    @property
    def own_keys(self) -> set[str]:
        """A quoted id may be an example's, which other runs hold too."""
        return self.keys - self.quoted_keys

    @property
    def cost(self) -> float | None:
        return self.counts.cost_usd

    @property
    def is_imported(self) -> bool:
        return all(span.imported for span in self.spans.values())

    @property
    def root(self) -> SpanFacts | None:
        return next((span for span in self.spans.values() if not (span.parent_id or span.open_call)), None)

    @property
    def first_call(self) -> SpanFacts:
        """The span that says whose trace this is: a gateway's span can come before the agent's."""
        spans = self.spans.values()
        return next((span for span in spans if span.model or span.tool), None) or next(iter(spans))

    @property
    def name(self) -> str:
        spans = self.spans.values()
        return next((span.agent for span in spans if span.agent), "") or next(iter(spans)).name

    @property
    def errors(self) -> int:
        """Failed calls. An error that passes up through several spans is one."""
        return self.counts.failed_calls or int(any(span.failed and not span.tool for span in self.spans.values()))

    @property
    def user(self) -> str:
        return next((span.user for span in self.spans.values() if span.user), "")

    @property
    def caller(self) -> str:
        return next((span.caller for span in self.spans.values() if span.caller), "")

    @property
    def counted_executions(self) -> list[Execution]:
        return [execution for execution in self.executions if not execution.was_paused]

    @property
    def tool_runs(self) -> list[Execution]:
        return [execution for execution in self.counted_executions if not execution.prevented]

    def looks_finished(self, at_step_limit: bool = False) -> bool:
        """A root span around one turn that ends on a tool call may be one step of a split run."""
        root = self.root
        if root is None or root.tool:
            return False
        if root.failed or at_step_limit or len(self.turns) > 1:
            return True
        if self.turns and self.turns[-1].model.requests:
            return False
        return not self.executions or (bool(self.turns) and self.turns[-1].span.start > self.executions[-1].span.start)


@dataclass(slots=True, eq=False)
class Task:
    """The traces of a run from one user message to the next."""

    traces: list[Trace]
    counts: Counts

    @property
    def turns(self) -> list[Turn]:
        return [turn for trace in self.traces for turn in trace.turns]


@dataclass(slots=True, eq=False)
class Run:
    """One trace, or the traces that a framework split it into. Everything is in time order."""

    traces: list[Trace]
    turns: list[Turn]
    calls: list[Call]
    tasks: list[Task]

    @property
    def service(self) -> str:
        return self.traces[0].service

    @property
    def conversation(self) -> str:
        return next(filter(None, (trace.conversation for trace in self.traces)), "")

    @property
    def user(self) -> str:
        """Empty where it has several."""
        users = {trace.user for trace in self.traces} - {""}
        return users.pop() if len(users) == 1 else ""


def tasks_by_trace(runs: Iterable[Run]) -> dict[str, Task]:
    return {trace.trace_id: task for run in runs for task in run.tasks for trace in task.traces}


def total_cost(parts: Iterable[Turn]) -> float | None:
    """The sum of the priced calls, and None when there is none."""
    costs = [part.cost for part in parts if part.cost is not None]
    return round(sum(costs), 10) if costs else None
