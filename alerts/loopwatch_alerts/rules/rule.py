"""What a rule is, and what it finds."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from loopwatch_alerts.model.alert import Severity
from loopwatch_alerts.model.normals import Normals
from loopwatch_alerts.patterns.redeliveries import WriteRecord
from loopwatch_alerts.rules.history import History
from loopwatch_alerts.rules.tuning import RuleSettings, Tunings
from loopwatch_collector.model.facts import SpanFacts
from loopwatch_collector.model.run import Call, Run, Turn

IsCompared = Callable[[WriteRecord], bool]


@dataclass(frozen=True)
class BudgetRefusal:
    """Guards are to end the runs of a budget's subject."""

    attribute: str
    key: str  # sealed
    plain_key: str  # for a guard with another secret; empty unless spans have told the subject's name
    services: tuple[str, ...]  # patterns
    environments: tuple[str, ...]  # an empty one stands for all
    until: float  # at the latest, in case the server is down by then


@dataclass(frozen=True)
class PassedLimit:
    """The limit on cost or calls that a run has passed."""

    value: float
    is_learned: bool
    is_routine: bool  # its service keeps passing the limit by as much, so only one such run a week is told of
    is_told_few_times: bool  # after a few like it in a week, it tells no channel
    may_stop: bool  # by `stop: true`


@dataclass(frozen=True)
class Finding:
    rule: str
    service: str
    summary: str  # a sentence or two, with no text of the conversation
    evidence: Sequence[SpanFacts] = ()
    tool: str | None = None
    count: int | None = None
    cause: str | None = None
    wasted: Sequence[Turn] | None = None  # the model calls spent on repeats
    severity: Severity | None = None
    tentative: bool = False  # it rests on a span being absent, and that span may only be late
    is_over: bool | None = None  # None where it lasts as long as its run does
    call_id: str | None = None
    subject: str = ""  # what it is about, where there are no spans to say so
    version: str = ""
    environment: str = ""
    cost_usd: float | None = None
    advice: str = ""
    replaces_open: bool = False  # over time: its subject's open alert ends, and this is a new one
    refusal: BudgetRefusal | None = None
    limit: PassedLimit | None = None
    calls: Sequence[Call] = ()  # those of a loop
    since_turn: int | None = None  # the number of its first wasted model call in its run, from 1
    joined: Sequence["Finding"] = ()  # all that it was made of, the most telling first; see `overlaps`

    @property
    def is_imported(self) -> bool:
        return bool(self.evidence) and all(span.imported for span in self.evidence)

    @property
    def spares_run(self) -> bool:
        return self.limit is not None and not self.limit.may_stop

    @property
    def parts(self) -> Sequence["Finding"]:
        return self.joined or (self,)


@dataclass(frozen=True)
class Cause:
    evidence: str
    advice: str


@dataclass(frozen=True)
class Context:
    """What a rule over runs knows besides the runs."""

    policy: Tunings
    reusing_ids: Collection[str] = ()  # services seen to give different calls one id
    # False for a write that is late in its series, where the runs in hand don't reach back far enough to show that.
    is_compared: IsCompared = lambda record: True
    normals: Normals | None = None  # None in a check, which learns nothing


@dataclass(frozen=True)
class PeriodicContext:
    """What a rule over time knows when it is asked."""

    now: float  # Unix seconds
    history: History
    policy: Tunings
    open_since: Mapping[str, float] = field(default_factory=dict)  # the rule's open alerts, by subject
    after_trouble: bool = True  # False when no run has been troubled since the rule was last asked
    listening_since: float = 0.0  # before this the server was down, or its clock skipped
    open_causes: Mapping[str, str | None] = field(default_factory=dict)  # of those in `open_since`


@dataclass(frozen=True)
class PeriodicRule:
    """How a rule judges over time. An alert is open for as long as findings with its `subject` keep coming."""

    judge: Callable[[PeriodicContext], Iterable[Finding]]
    every: float = 5  # seconds
    live_only: bool = False  # a backtest and `check` leave it out


@dataclass(frozen=True)
class ToolCounter:
    """A Prometheus counter of a rule's alerts by service and tool, served as `loopwatch_<name>_total`."""

    name: str
    help: str


@dataclass(frozen=True)
class Rule:
    """It has a `judge` if it is over runs, and a `periodic` if it is over time."""

    name: str
    title: str
    fires_when: str
    severity: Severity
    judge: Callable[[Sequence[Run], Context], Iterable[Finding]] | None = None
    periodic: PeriodicRule | None = None
    advice: str = ""
    causes: Mapping[str, Cause] = field(default_factory=dict)
    causes_are_unrelated: bool = False  # otherwise an alert stays the same one when its cause changes

    settings: type[RuleSettings] = RuleSettings
    per_tool: bool = False  # a tool's settings may override it

    counter: ToolCounter | None = None
    count_label: str = "Count"  # what a page calls its alerts' `count`
    mark: str = ""  # what pages put on its evidence, "loop" or "duplicate"; a rule with a mark is about tool calls
    chart: str = ""  # the overview's series that counts it, "loops" or "duplicates"

    is_trouble: bool = False  # its runs count as troubled in a tally
    ends_run: bool = False  # what it finds is the end of the run, so an alert's tool is only the last one called
    find_reusing_ids: Callable[[Sequence[Run]], set[str]] | None = None  # adds to `Context.reusing_ids`
