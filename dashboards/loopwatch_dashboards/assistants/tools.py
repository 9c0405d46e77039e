"""The MCP tools. An assistant reads their docstrings."""

from dataclasses import replace
from typing import Annotated, Literal

from msgspec.structs import asdict
from pydantic import Field

from loopwatch_alerts.store.alerts import AlertFilter
from loopwatch_collector.model.run import total_cost
from loopwatch_collector.store.figures import Dimension
from loopwatch_dashboards.assistants.answers import answer, page, picked
from loopwatch_dashboards.assistants.explanation import ALERT_FIELDS, explanation_of
from loopwatch_dashboards.assistants.runs import (
    calls_in_order,
    describe_calls,
    describe_change,
    find_call,
    read_call_page,
)
from loopwatch_dashboards.queries.alert_details import alert_details
from loopwatch_dashboards.queries.alerts import newest_alerts
from loopwatch_dashboards.queries.cost import cost_by
from loopwatch_dashboards.queries.errors import Invalid
from loopwatch_dashboards.queries.fix_checks import fix_check
from loopwatch_dashboards.queries.in_common import in_common
from loopwatch_dashboards.queries.limits import page_of_limits
from loopwatch_dashboards.queries.overview import coverage_of
from loopwatch_dashboards.queries.problems import ProblemFilter, find_problem, problem_rows, ranked_problems
from loopwatch_dashboards.queries.run_costs import run_costs
from loopwatch_dashboards.queries.scope import PAGE_SIZE, QueryScope
from loopwatch_dashboards.queries.search import search
from loopwatch_dashboards.queries.series import over_time, totals_of
from loopwatch_dashboards.queries.trace.details import find_span
from loopwatch_dashboards.queries.traces import find_run
from loopwatch_dashboards.site import Site

MAX_SERVICES = 20
PROBLEM_FIELDS = (
    *("id", "title", "summary", "advice", "service", "environment", "rule", "tool", "cause", "severity", "state"),
    *("needs_someone", "alert_count", "runs", "users", "cost_usd", "wasted_usd", "alerts_with_unknown_waste"),
    *("first_seen_at", "first_version", "diagnosis", "last_seen_at", "url"),
)

Name = Annotated[str, Field(max_length=1000)]
Id = Annotated[str, Field(min_length=1, max_length=100)]
Range = Annotated[Name, Field(description="Back from now, by the time received, such as 1h or 7d.")]
From = Annotated[Name, Field(validation_alias="from", description="RFC 3339. It takes the place of range.")]
To = Annotated[Name, Field(validation_alias="to", description="RFC 3339. The range ends just before it.")]
Offset = Annotated[int, Field(ge=0, le=10**9, description="The next_offset of the answer before.")]
Limit = Annotated[int, Field(ge=1, le=PAGE_SIZE)]
HANDLING_FIELDS = "needs_someone", "acknowledged", "acknowledgement", "problem_state"
AlertState = Literal["", "open", "ended", "retracted", "acknowledged", "unacknowledged"]


class Tools:
    """Each public method is an MCP tool, and its docstring is the tool's description."""

    def __init__(self, site: Site) -> None:
        self._site = site

    def list_problems(
        self,
        service: Name = "",
        environment: Name = "",
        state: ProblemFilter = "",
        range: Range = "",
        start: From = "",
        end: To = "",
        offset: Offset = 0,
        limit: Limit = 10,
    ) -> str:
        """What is wrong with the agents? Start here. A problem is all alerts of one service, rule, tool and cause.
        Those that need attention come first, costliest first, of any age unless you give a time, which then also
        bounds their counts and sums. Pass a latest_alert_id to explain_alert. No problems means health only for the
        seen_services, which are those of the last day or the given time. blind_spots says what Loopwatch can't see,
        and how to fix that."""
        scope = QueryScope.ending(self._site.now, range, service, environment, start, end)
        found = ranked_problems(self._site, _alerts_in(scope), state)
        shown = found[offset : offset + limit]
        latest = {problem.summary.id: problem.summary.latest_alert_id for problem in shown}
        rows = [
            picked(row, *PROBLEM_FIELDS) | {"latest_alert_id": latest[row.id], "regressed": bool(row.regression)}
            for row in problem_rows(self._site, shown, _alerts_in(scope))
        ]
        coverage = coverage_of(self._site, scope)
        return page(
            "problems",
            rows,
            offset,
            len(found),
            seen_services=coverage.seen[:MAX_SERVICES],
            seen_service_count=len(coverage.seen),
            blind_spots=coverage.blind_spots[:MAX_SERVICES],
            blind_spot_count=len(coverage.blind_spots),
        )

    def check_fix(self, problem_id: Id) -> str:
        """Did the fix work? For a problem that is resolved or has come back: how many runs had it before and since,
        of those that could have. Only the verdict "fixed" shows a fix, and the caveats say what else to weigh."""
        if not (check := fix_check(self._site, find_problem(self._site, problem_id))):
            raise Invalid("This problem is not resolved, so there is no fix to check.")
        return answer(asdict(check))

    def list_alerts(
        self,
        problem_id: Name = "",
        service: Name = "",
        environment: Name = "",
        rule: Name = "",
        tool: Name = "",
        version: Name = "",
        state: AlertState = "",
        range: Range = "",
        start: From = "",
        end: To = "",
        offset: Offset = 0,
        limit: Limit = 10,
    ) -> str:
        """Alerts, newest first, of any age unless you give a time. Pass an id to explain_alert."""
        in_scope = _alerts_in(QueryScope.ending(self._site.now, range, service, environment, start, end))
        wanted = replace(in_scope, problem_id=problem_id, rule=rule, tool=tool, version=version, state=state)
        rows = [
            picked(row, *ALERT_FIELDS, *HANDLING_FIELDS) for row in newest_alerts(self._site, wanted, limit, offset)
        ]
        return page("alerts", rows, offset, self._site.stores.alerts.count(wanted))

    def explain_alert(self, alert_id: Id) -> str:
        """An alert's cause, what happened in its run, what to change, and its evidence: the calls with their
        arguments and results. Pass a call's trace_id and next_model_span_id to prompt_diff to see what the model was
        then told."""
        return answer(asdict(explanation_of(alert_details(self._site, alert_id))))

    def compare_runs(self, problem_id: Id) -> str:
        """What a problem's runs have in common and healthy runs of the same service and time don't: a version, model,
        system prompt, tool error or customer, with both shares. It names only what chance can't explain, which is a
        lead and no proof of the cause. Pass a trace_id or healthy_trace_id to read_run."""
        found = in_common(self._site, find_problem(self._site, problem_id))
        return answer(asdict(found) if found else {"traits": [], "note": "This problem is not about single runs."})

    def read_run(self, trace_id: Id, offset: Offset = 0, limit: Limit = 20) -> str:
        """The model and tool calls of a trace's whole run, in order, with the start of each text.
        read_call has the rest of a text."""
        run = find_run(self._site, trace_id)
        steps = calls_in_order(run)
        calls = describe_calls(self._site, run, steps[offset : offset + limit])
        about = {"service": run.service, "conversation": run.conversation, "user": run.user}
        cost = {"cost_usd": total_cost(run.turns), "unpriced_calls": sum(turn.unpriced for turn in run.turns)}
        return page("calls", calls, offset, len(steps), **about, **cost)

    def read_call(self, trace_id: Id, span_id: Id, offset: Offset = 0) -> str:
        """One tool call's arguments and result, or one model call's response, in full.
        Here offset and total count characters."""
        run = find_run(self._site, trace_id)
        return answer(read_call_page(self._site, run, find_call(run, span_id), offset))

    def prompt_diff(self, trace_id: Id, span_id: Id, offset: Offset = 0, limit: Limit = 20) -> str:
        """What changed in a model call's prompt since that agent's previous model call, and which tool results
        it lacks. For a first call, it gives the prompt's messages. `prompt` estimates the tokens of its parts."""
        span = find_span(self._site, trace_id, span_id.lower())
        if not (model := span.model):
            raise Invalid("That span is no model call. Give a tool call's next_model_span_id, or see read_run.")
        about = picked(model, "model", "input_tokens", "added_tokens", "input_size", "previous", "missing_results")
        about |= picked(model, "tokens", "prompt", "cache_miss")
        if model.changes is not None:
            changes = [describe_change(change) for change in model.changes[offset : offset + limit]]
            return page("changes", changes, offset, len(model.changes), **about)
        if model.input is None:
            return answer(about | {"absent": span.absent})
        note = "There is no earlier prompt to compare with, so these are the prompt's latest messages."
        return page("messages", model.input[offset : offset + limit], offset, len(model.input), note=note, **about)

    def search(self, text: Annotated[Name, Field(min_length=1)], offset: Offset = 0, limit: Limit = 20) -> str:
        """Finds a trace, call, conversation, user, alert or problem by its id, whole or shortened, or a tool by part
        of its name, in all that is kept. It does not look in prompts or results."""
        found = search(self._site, text)
        hits = [
            picked(hit, "kind", "id", "about", "service", "last_seen_at", "trace_id", "span_id")
            for hit in found.hits[offset : offset + limit]
        ]
        note = "More match than these. Give more of the id or name." if found.more else ""
        return page("hits", hits, offset, len(found.hits), note=note)

    def break_down_cost(
        self,
        by: Dimension = "service",
        service: Name = "",
        environment: Name = "",
        range: Range = "",
        start: From = "",
        end: To = "",
        offset: Offset = 0,
        limit: Limit = 20,
    ) -> str:
        """Spend and waste in US dollars at list prices, over the last day unless you give a time, with the hundred
        that cost most. A cost of null is unknown, and not zero."""
        cost = cost_by(self._site, QueryScope.ending(self._site.now, range, service, environment, start, end), by)
        about = {name: value for name, value in asdict(cost).items() if name not in ("rows", "series")}
        return page("rows", cost.rows[offset : offset + limit], offset, len(cost.rows), **about)

    def find_savings(
        self,
        service: Name = "",
        environment: Name = "",
        range: Range = "",
        start: From = "",
        end: To = "",
        offset: Offset = 0,
        limit: Limit = 20,
    ) -> str:
        """What could be saved, and how: missed caches, large results that were sent again, and loops. No dollar counts
        twice. Also each version's typical (median) and costly (p95) run and its cache hit rate. It covers the last
        day unless you give a time. Pass an example's trace_id to read_run."""
        scope = QueryScope.ending(self._site.now, range, service, environment, start, end)
        totals = totals_of(over_time(self._site, scope))
        found = run_costs(self._site, scope, totals)
        about = picked(found, "savings_usd", "savings", "version_count") | {"spend_usd": totals.spend_usd}
        return page("versions", found.versions[offset : offset + limit], offset, len(found.versions), **about)

    def list_limits(self, service: Name = "", environment: Name = "", offset: Offset = 0, limit: Limit = 10) -> str:
        """Each service's limits on one run's dollars and model calls, and the runs that they were learned from."""
        found = page_of_limits(self._site, service, environment, offset, limit)
        return page("services", found.limits, offset, found.limit_count)


def _alerts_in(scope: QueryScope) -> AlertFilter:
    return replace(scope.alerts, since=0) if scope.is_default else scope.alerts
