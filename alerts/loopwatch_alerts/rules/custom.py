"""A team's own rules: a threshold on a trace, a threshold on spend in a window, or SQL."""

from collections.abc import Callable, Iterator, Sequence
from typing import Literal, Self

from pydantic import Field, model_validator

from loopwatch_alerts.model.alert import Severity
from loopwatch_alerts.model.amounts import dollars
from loopwatch_alerts.model.durations import Duration, spelled
from loopwatch_alerts.model.matchers import Patterns, matches
from loopwatch_alerts.model.section import Section
from loopwatch_alerts.rules.history import SpendQuery
from loopwatch_alerts.rules.rule import Context, Finding, Moment, Rule, Watch
from loopwatch_collector.extract.dialects.common import label
from loopwatch_collector.model.run import Run, Trace

Measure = Literal["llm_calls", "tool_calls", "prevented_calls", "errors", "tokens", "cost_usd", "duration_seconds"]
MEASURES: dict[Measure, tuple[str, Callable[[Trace], float]]] = {
    "llm_calls": ("model calls", lambda trace: trace.counts.llm_calls),
    "tool_calls": ("tool calls", lambda trace: trace.counts.tool_calls),
    "prevented_calls": ("prevented calls", lambda trace: trace.counts.prevented_calls),
    "errors": ("errors", lambda trace: trace.errors),
    "tokens": ("tokens", lambda trace: trace.counts.input_tokens + trace.counts.output_tokens),
    "cost_usd": ("dollars of cost", lambda trace: trace.counts.cost_usd or 0),
    "duration_seconds": ("seconds of duration", lambda trace: (trace.end - trace.start) / 1e9),
}


class CustomRule(Section):
    name: str = Field(pattern=r"^[a-z][a-z0-9_]{0,63}$")
    trace: Measure | None = None
    spend_by: Literal["service", "model", "user", "conversation"] | None = None
    sql: str | None = None
    above: float | None = Field(None, ge=0)
    window: Duration = 3600
    every: Duration = 60
    service: Patterns = ()
    environment: Patterns = ()
    severity: Severity = "warning"
    advice: str = ""

    @model_validator(mode="after")
    def _is_of_one_kind(self) -> Self:
        if sum(kind is not None for kind in (self.trace, self.spend_by, self.sql)) != 1:
            raise ValueError("give exactly one of trace, spend_by and sql")
        if (self.above is None) != (self.sql is not None):
            raise ValueError("'above' is needed with trace and spend_by, and not allowed with sql")
        if "window" in self.model_fields_set and not self.spend_by:
            raise ValueError("'window' goes only with spend_by")
        return self

    @property
    def fires_when(self) -> str:
        if self.trace:
            return f"A trace has more than {self.above:,g} {MEASURES[self.trace][0]}."
        if self.spend_by:
            return f"One {self.spend_by} spends more than {dollars(self.above or 0)} in {spelled(self.window)}."
        return f"Its query returns rows; it runs every {spelled(self.every)}."

    def as_rule(self) -> Rule:
        about = self.name, self.name, self.fires_when, self.severity
        if self.trace:
            return Rule(*about, judge=self._judge_traces)
        if self.sql is not None:
            return Rule(*about, watch=Watch(self._judge_rows, self.every, live_only=True))
        every = self.every if "every" in self.model_fields_set else Watch.every
        return Rule(*about, watch=Watch(self._judge_spend, every))

    def covers(self, service: str, environment: str) -> bool:
        return matches(self.service, service) and matches(self.environment, environment)

    def _judge_traces(self, runs: Sequence[Run], context: Context) -> Iterator[Finding]:
        assert self.trace and self.above is not None
        unit, measure = MEASURES[self.trace]
        for trace in (trace for run in runs for trace in run.traces):
            if self.covers(trace.service, trace.first_call.environment) and (found := measure(trace)) > self.above:
                yield Finding(
                    self.name,
                    trace.service,
                    f"A trace has {round(found, 4):,.10g} {unit}, above the limit of {self.above:,.10g}.",
                    [trace.first_call, *(span for span in trace.spans.values() if span is not trace.first_call)],
                    count=None if self.trace == "cost_usd" else round(found),
                    severity=self.severity,
                    advice=self.advice,
                )

    def _judge_spend(self, moment: Moment) -> Iterator[Finding]:
        assert self.spend_by and self.above is not None
        query = SpendQuery(self.spend_by, self.window, self.above, self.service, self.environment)
        for spend in moment.history.spend(query):
            yield Finding(
                self.name,
                spend.service,
                f"The {self.spend_by} {spend.subject} spent {dollars(spend.usd)} in {spelled(self.window)}, "
                f"above the limit of {dollars(self.above)}.",
                severity=self.severity,
                subject=spend.subject,
                environment=spend.environment,
                cost_usd=round(spend.usd, 10),
                advice=self.advice,
            )

    def _judge_rows(self, moment: Moment) -> Iterator[Finding]:
        """Each row is an alert. Its text columns say which one, so its numbers can change while it lasts."""
        assert self.sql is not None
        for row in moment.history.select(self.sql):
            service, environment = label(row.get("service")), label(row.get("environment"))
            texts = [value for name, value in row.items() if isinstance(value, str) and name != "summary"]
            listed = ", ".join(f"{name} = {value}" for name, value in row.items() if name != "service")
            if ("service" not in row or matches(self.service, service)) and (
                "environment" not in row or matches(self.environment, environment)
            ):
                yield Finding(
                    self.name,
                    service or "all services",
                    str(row.get("summary") or listed or "The query returned a row.")[:500],
                    tool=label(row.get("tool")) or None,
                    severity=self.severity,
                    subject=label(f"{service} {row['key']}" if "key" in row else " ".join(texts)),
                    environment=environment,
                    advice=self.advice,
                )
