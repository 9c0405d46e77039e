"""An alert: a finding with an id, a price and advice. Its JSON is stored, served and sent to webhooks."""

from hashlib import blake2b, sha256
from typing import Any, Literal

import msgspec
from msgspec import Struct
from msgspec.structs import force_setattr

from loopwatch_collector.runs.summary import timestamp

Severity = Literal["info", "warning", "critical"]
State = Literal["open", "ended", "retracted"]
ClueKind = Literal[
    "result",
    "outage",  # a result that is an error which may pass
    "model_error",
    "timing",
    # The rest say what a prompt had.
    "first_shown",
    "not_shown",
    "setback",  # a tool's first error or empty result
    "system_prompt",
    "tools",
    "user_message",
    "cut_history",
]
EVIDENCE_AT_EACH_END = 50  # an alert keeps its first and its last spans
_INTERNAL = "rule_title", "began", "policy", "reports", "reported_cost", "is_stoppable", "spares_run", "imported"
# Alerts of these rules were once stored without `rule_title`. A new rule needs no line here.
_TITLES_NOT_STORED = {
    "tool_loop": "Tool loop",
    "duplicate_id": "Duplicate execution",
    "duplicate_write": "Duplicate write",
    "duplicate_response": "Duplicate response",
    "step_limit": "Step limit",
    "cost_per_trace": "Costly run",
    "llm_calls_per_trace": "Many model calls",
    "rate_spike": "Rate spike",
    "service_quiet": "Quiet service",
}


class SpanRef(Struct, frozen=True):
    """Identifies one span."""

    trace_id: str
    span_id: str


class Evidence(Struct, frozen=True):
    """The spans that an alert is about."""

    spans: tuple[SpanRef, ...] = ()
    call_id: str | None = None
    conversation: str | None = None
    processes: tuple[str, ...] = ()
    user: str | None = None  # whom it hit; None where it was nobody known, or several

    @property
    def may_be_cut(self) -> bool:
        return len(self.spans) == 2 * EVIDENCE_AT_EACH_END


class Clue(Struct, frozen=True, omit_defaults=True):
    """A sentence on what happened in an alert's run, with no content, and the span that holds the content."""

    kind: ClueKind
    text: str
    span: SpanRef
    place: int | None = None  # where it is about a tool call: which of those that the span stands for


class Part(Struct, frozen=True):
    """Another finding on the same incident."""

    rule: str
    cause: str | None
    tool: str | None
    severity: Severity


class Alert(Struct, frozen=True, kw_only=True):
    """What is stored of a rule's finding."""

    id: str
    rule: str
    rule_title: str = ""  # only a built-in rule has one, and a page on how to fix it
    severity: Severity
    state: State = "open"
    service: str
    environment: str = ""
    version: str = ""
    trace_id: str | None = None
    tool: str | None = None
    count: int | None = None
    cause: str | None = None
    summary: str
    advice: str
    clues: tuple[Clue, ...] = ()
    cost_usd: float | None = None
    wasted_usd: float | None = None
    since_turn: int | None = None  # the run's model call at which the waste began, counted from 1
    limit: float | None = None  # the dollars or model calls that its run has passed
    joined: tuple[Part, ...] = ()
    evidence: Evidence = Evidence()
    subject: str = ""
    merged: bool = False  # retracted because it turned out to be part of another alert
    created: float = 0.0  # Unix seconds
    updated: float = 0.0
    began: float = 0.0  # when its task began, by the agent's clock or ours, whichever is earlier; 0 with no spans
    policy: str = ""  # a digest of the settings that it was judged by
    reports: int = 0  # how many notifications were queued about it
    reported_cost: float | None = None
    is_stoppable: bool = False  # when it last changed, a guard would have obeyed a stop
    spares_run: bool = False  # its limit was learned, and `stop: true` is for a higher one
    imported: bool = False  # all its spans were, so it is dated by them, tells no channel and stops nothing

    def __post_init__(self) -> None:
        if not self.rule_title:
            force_setattr(self, "rule_title", _TITLES_NOT_STORED.get(self.rule, ""))

    @property
    def title(self) -> str:
        return self.rule_title or self.rule.replace("_", " ").capitalize()

    @property
    def diagnosis(self) -> str:
        return " ".join(clue.text for clue in self.clues)

    @property
    def problem_id(self) -> str:
        """Changes if the cause changes as the run grows. The schema computes the same id for older rows."""
        labels = self.service, self.environment, self.rule, self.tool or "", self.cause or ""
        return sha256(" ".join(label.encode().hex() for label in labels).encode()).hexdigest()[:20]

    @property
    def trace_ids(self) -> list[str]:
        return list(dict.fromkeys(span.trace_id for span in self.evidence.spans))

    @property
    def fix_path(self) -> str | None:
        return f"/rules/{self.rule}{f'#{self.cause}' if self.cause else ''}" if self.rule_title else None

    def public(self, base_url: str | None) -> dict[str, Any]:
        """The alert as the API, webhooks and `check` show it. Links are built from the current `base_url`."""
        fields: dict[str, Any] = msgspec.to_builtins(self)
        created, updated = fields.pop("created"), fields.pop("updated")
        for internal in _INTERNAL:
            del fields[internal]
        del fields["clues"]
        return fields | {
            "diagnosis": self.diagnosis,
            "problem_id": self.problem_id,
            "url": f"{base_url}/alerts/{self.id}" if base_url else None,
            "fix_url": f"{base_url}{self.fix_path}" if base_url and self.fix_path else None,
            "created_at": timestamp(created),
            "updated_at": timestamp(updated),
        }


def stable_id(*parts: object) -> str:
    return blake2b(repr(parts).encode(), digest_size=10).hexdigest()
