"""A team's own rules: a threshold on a trace, a budget, or SQL."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from loopwatch_alerts.model.alert import Severity
from loopwatch_alerts.model.amounts import dollars
from loopwatch_alerts.model.durations import Duration, format_duration
from loopwatch_alerts.model.matchers import Patterns, matches
from loopwatch_alerts.model.periods import UTC, Period, Timezone, WindowLength
from loopwatch_alerts.model.section import Section
from loopwatch_alerts.rules.budget import Budget, BudgetJudge
from loopwatch_alerts.rules.rule import Context, Finding, PeriodicContext, PeriodicRule, Rule
from loopwatch_collector.extract.dialects.common import MAX_LABEL_LENGTH, label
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
Limit = Annotated[float, Field(ge=0, allow_inf_nan=False)]  # dollars
DEFAULT_WARN_AT = 0.8
STOPPING_BUDGET_INTERVAL = 1  # seconds between checks of a budget with `stop`; it can be overshot for that long


class CustomRule(Section):
    """One entry of `custom_rules`. It has exactly one of `trace`, `spend_by` and `sql`."""

    name: str = Field(pattern=r"^[a-z][a-z0-9_]{0,63}$")
    trace: Measure | None = None
    spend_by: str | None = Field(None, pattern=r"^\S(?:.{0,198}\S)?$")
    sql: str | None = None
    above: float | None = Field(None, ge=0)
    limits: dict[Annotated[str, Field(min_length=1, max_length=MAX_LABEL_LENGTH)], Limit] = {}
    window: WindowLength = 3600
    timezone: Timezone = UTC
    warn_at: float | None = Field(None, gt=0, le=1)
    stop: bool = False
    every: Duration = 60
    service: Patterns = ()
    environment: Patterns = ()
    severity: Severity = "warning"
    advice: str = ""

    @model_validator(mode="after")
    def _is_of_one_kind(self) -> Self:
        if sum(kind is not None for kind in (self.trace, self.spend_by, self.sql)) != 1:
            raise ValueError("give exactly one of trace, spend_by and sql")
        if (self.above is None and not self.limits) != (self.sql is not None):
            raise ValueError("'above' is needed with trace and spend_by, and not allowed with sql")
        for key in ("window", "limits", "timezone", "warn_at"):
            if key in self.model_fields_set and not self.spend_by:
                raise ValueError(f"'{key}' goes only with spend_by")
        if self.timezone != UTC and not isinstance(self.window, str):
            raise ValueError("'timezone' goes only with a window of day or month")
        if self.stop and self.spend_by == "model":
            raise ValueError("'stop' doesn't go with spend_by: model, since a run belongs to no model")
        if self.stop and self.sql is not None:
            raise ValueError("'stop' doesn't go with sql, whose alerts have no run to stop")
        return self

    @property
    def budget(self) -> Budget | None:
        if not self.spend_by:
            return None
        period = Period(self.window, self.timezone)
        # A plain threshold on a window stops nothing and is never used up, so there is nothing to warn of.
        is_plain = self.spend_by in ("service", "model", "user", "conversation") and period.slides
        warn_at = self.warn_at or (1 if is_plain and not (self.limits or self.stop) else DEFAULT_WARN_AT)
        return Budget(
            name=self.name,
            by=self.spend_by,
            period=period,
            default=self.above,
            limits=self.limits,
            warn_at=warn_at,
            stops=self.stop,
            services=self.service,
            environments=self.environment,
            severity=self.severity,
            advice=self.advice,
        )

    @property
    def fires_when(self) -> str:
        if self.trace:
            return f"A trace has more than {self.above:,g} {MEASURES[self.trace][0]}."
        if budget := self.budget:
            limit = "its limit" if self.limits else dollars(self.above or 0)
            return f"One {self.spend_by} spends more than {limit} in {budget.period.words}."
        return f"Its query returns rows; it runs every {format_duration(self.every)}."

    def as_rule(self) -> Rule:
        about = self.name, self.name, self.fires_when, self.severity
        if self.trace:
            return Rule(*about, judge=self._judge_traces)
        if budget := self.budget:
            every = (
                self.every
                if "every" in self.model_fields_set
                else STOPPING_BUDGET_INTERVAL
                if self.stop
                else PeriodicRule.every
            )
            return Rule(*about, periodic=PeriodicRule(BudgetJudge(budget), every))
        return Rule(*about, periodic=PeriodicRule(self._judge_rows, self.every, live_only=True))

    def covers(self, service: str, environment: str) -> bool:
        return matches(self.service, service) and matches(self.environment, environment)

    @staticmethod
    def naming_columns(row: Mapping[str, Any]) -> dict[str, Any]:
        """The columns that identify which alert a row of the query belongs to."""
        if "key" in row:
            return {name: row[name] for name in ("service", "key") if name in row}
        return {name: value for name, value in row.items() if isinstance(value, str) and name != "summary"}

    def subject_of(self, row: Mapping[str, Any]) -> str:
        if "key" in row:
            return label(f"{label(row.get('service'))} {row['key']}")
        return label(" ".join(self.naming_columns(row).values()))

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

    def _judge_rows(self, moment: PeriodicContext) -> Iterator[Finding]:
        """Each row is an alert. Its text columns identify it, so its numbers can change while it stays open."""
        assert self.sql is not None
        for row in moment.history.select(self.sql):
            service, environment = label(row.get("service")), label(row.get("environment"))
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
                    subject=self.subject_of(row),
                    environment=environment,
                    advice=self.advice,
                )
