"""What a rule is, and what it finds."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from loopwatch_alerts.config.policy import Policy, Severity
from loopwatch_collector.model.facts import SpanFacts
from loopwatch_collector.model.run import Run, Turn

COUNT = "{count}"  # for a count of evidence, which the engine adds to in a long run


@dataclass(frozen=True)
class Finding:
    rule: str
    service: str
    summary: str  # one sentence, with no text of the conversation; COUNT stands for `count`
    evidence: Sequence[SpanFacts] = ()
    tool: str | None = None
    count: int | None = None
    cause: str | None = None
    wasted: Sequence[Turn] | None = None  # the model calls spent on repeats
    severity: Severity | None = None
    tentative: bool = False  # it rests on a span being absent, and that span may only be late
    call_id: str | None = None
    subject: str = ""  # what it is about, where there are no spans to say so
    version: str = ""
    environment: str = ""
    cost_usd: float | None = None
    advice: str = ""
    # The engine adds these, where a finding began before the part of its run that the rule was shown.
    earlier_cost: float = 0.0
    earlier_waste: float = 0.0


@dataclass(frozen=True)
class Cause:
    evidence: str
    advice: str


@dataclass(frozen=True)
class Context:
    """What a rule knows besides the runs."""

    policy: Policy
    reusing_ids: Collection[str] = ()  # services seen to give different calls one id


@dataclass(frozen=True)
class Rule:
    name: str
    title: str
    fires_when: str
    severity: Severity
    judge: Callable[[Sequence[Run], Context], Iterable[Finding]] | None  # None for one that reads totals, not runs
    advice: str = ""
    causes: Mapping[str, Cause] = field(default_factory=dict)
    mark: str = ""  # what pages put on its evidence, "loop" or "duplicate"; a rule with a mark is about tool calls
    chart: str = ""  # the overview's series that counts it, "loops" or "duplicates"
    ends_run: bool = False  # what it finds is the end of the run
