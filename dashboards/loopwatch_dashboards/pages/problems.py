"""The list of problems, and one problem with what was done about it."""

from dataclasses import replace
from typing import Annotated

from fastapi import APIRouter, Depends, Form, Query, Request, Response
from fastapi.responses import RedirectResponse
from pydantic import BaseModel, ConfigDict, Field

from loopwatch_alerts.store.alerts import AlertFilter
from loopwatch_dashboards.actions.problems import Verb, act_on_problem, undo_on_problem
from loopwatch_dashboards.actions.silences import silence_problem
from loopwatch_dashboards.queries.alerts import alerted_versions
from loopwatch_dashboards.queries.deploys import Deploy
from loopwatch_dashboards.queries.problem_details import lifetime_of, problem_details
from loopwatch_dashboards.queries.problems import (
    ProblemFilter,
    find_problem,
    page_of_problems,
    problem_rows,
    ranked_problems,
)
from loopwatch_dashboards.queries.scope import choices
from loopwatch_dashboards.queries.silences import silences_of_problem
from loopwatch_dashboards.web import formats, shapes
from loopwatch_dashboards.web.acted import JustActed
from loopwatch_dashboards.web.charts import time_chart
from loopwatch_dashboards.web.login import local_path
from loopwatch_dashboards.web.notes import FormNote, Note
from loopwatch_dashboards.web.parameters import CurrentScope, CurrentSite, Page, Who
from loopwatch_dashboards.web.rendering import as_json, render, with_outcome
from loopwatch_dashboards.web.roles import open_to
from loopwatch_dashboards.web.shapes import Json

router = APIRouter(tags=["Problems"])


async def _filter(scope: CurrentScope, rule: str = "", tool: str = "", version: str = "") -> AlertFilter:
    return replace(scope.alerts, rule=rule, tool=tool, version=version)


CurrentFilter = Annotated[AlertFilter, Depends(_filter)]
ReturnPath = Annotated[str, Form()]
Count = Annotated[int | None, Form(ge=0)]


class ProblemAction(Note):
    seen: int | None = Field(
        None, ge=0, description="The `history_length` that you read. With it, 409 protects later work."
    )


class ProblemSilence(BaseModel):
    model_config = ConfigDict(extra="forbid", str_strip_whitespace=True, str_max_length=1000)

    duration: str = Field(examples=["2h"])
    reason: str


@router.get("/api/problems", responses={200: {"model": shapes.Problems}})
def problems(
    site: CurrentSite,
    scope: CurrentScope,
    wanted: CurrentFilter,
    state: ProblemFilter = "",
    limit: Annotated[int, Query(ge=0, le=10_000)] = 100,
    offset: Annotated[int, Query(ge=0)] = 0,
) -> Json:
    """Problems that need attention come first, costliest first. Sums are those of the range, or of all time."""
    wanted = replace(wanted, since=0) if scope.is_default else wanted
    found = ranked_problems(site, wanted, state)
    return as_json({"problems": problem_rows(site, found[offset : offset + limit], wanted), "total": len(found)})


@router.get("/api/problems/{problem_id}", responses={200: {"model": shapes.Problem}})
def problem(site: CurrentSite, problem_id: str) -> Json:
    """One problem, with its trend, its worst runs and its history."""
    found = find_problem(site, problem_id)
    return as_json(problem_details(site, found, lifetime_of(site, found)))


@router.post("/api/problems/{problem_id}/silence", status_code=201)
@open_to("responder")
def silence(site: CurrentSite, who: Who, problem_id: str, wanted: ProblemSilence) -> Json:
    """Holds back the alerts of this problem, and of no other."""
    return as_json(silence_problem(site, problem_id, wanted.duration, wanted.reason, who))


@router.post("/api/problems/{problem_id}/{verb}", responses={200: {"model": shapes.Problem}})
@open_to("responder")
def act(site: CurrentSite, who: Who, problem_id: str, verb: Verb, body: ProblemAction | None = None) -> Json:
    """Acknowledges, resolves or reopens it, or only adds a note."""
    note, seen = (body.note, body.seen) if body else ("", None)
    return as_json(act_on_problem(site, problem_id, verb, who, note, seen))


@router.get("/problems", include_in_schema=False)
def list_page(
    request: Request,
    site: CurrentSite,
    wanted: CurrentFilter,
    acted: JustActed,
    state: ProblemFilter = "",
    page: Page = 1,
) -> Response:
    found = page_of_problems(site, wanted, state, page)
    return render(request, "problems.html", found, choices(site), versions=alerted_versions(site, wanted), acted=acted)


@router.get("/problems/{problem_id}", include_in_schema=False)
def problem_page(request: Request, site: CurrentSite, problem_id: str) -> Response:
    found = find_problem(site, problem_id)
    lifetime = lifetime_of(site, found)
    details = problem_details(site, found, lifetime)
    marks = [
        Deploy(details.service, version.version, version.first_seen_at, details.environment)
        for version in details.versions
    ]
    trend = time_chart(lifetime, details.trend, {"alerts": "alerts"}, formats.number, marks)
    return render(
        request,
        "problem.html",
        problem=details,
        trend=trend,
        silences=silences_of_problem(site, found),
        kept=f"{site.facts_days:g}d",
    )


@router.post("/problems/{problem_id}/silence", include_in_schema=False)
@open_to("responder")
def silence_form(
    site: CurrentSite,
    who: Who,
    problem_id: str,
    reason: FormNote,
    duration: Annotated[str, Form()] = "",
    back: ReturnPath = "/problems",
) -> Response:
    silence_problem(site, problem_id, duration, reason.strip(), who)
    return RedirectResponse(local_path(back), 303)


@router.post("/problems/{problem_id}/undo", include_in_schema=False)
@open_to("responder")
def undo_form(
    site: CurrentSite, who: Who, problem_id: str, seen: Annotated[int, Form(ge=1)], back: ReturnPath = "/problems"
) -> Response:
    undo_on_problem(site, problem_id, who, seen)
    return RedirectResponse(local_path(back), 303)


@router.post("/problems/{problem_id}/{verb}", include_in_schema=False)
@open_to("responder")
def act_form(
    site: CurrentSite,
    who: Who,
    problem_id: str,
    verb: Verb,
    note: FormNote,
    back: ReturnPath = "/problems",
    seen: Count = None,
    row: Count = None,
) -> Response:
    """`row` is the problem's place, if the form is in a list."""
    problem, path = act_on_problem(site, problem_id, verb, who, note, seen), local_path(back)
    if row is not None and verb != "reopen":
        path = with_outcome(path, acted=problem_id, row=row, seen=problem.history_length)
    return RedirectResponse(path, 303)
