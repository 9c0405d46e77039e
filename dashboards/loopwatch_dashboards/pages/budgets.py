"""The use of budgets, and all the subjects of one."""

from typing import Annotated

from fastapi import APIRouter, Query, Request, Response

from loopwatch_dashboards.queries.budgets import budget_usage, budgets, find_budget
from loopwatch_dashboards.web.parameters import CurrentScope, CurrentSite
from loopwatch_dashboards.web.rendering import as_json, render
from loopwatch_dashboards.web.shapes import Json

router = APIRouter(tags=["Cost"])
SUBJECTS_A_PAGE = 500


@router.get("/api/budgets")
def budget_use(
    site: CurrentSite,
    scope: CurrentScope,
    limit: Annotated[int, Query(ge=1, le=10_000)] = 100,
    offset: Annotated[int, Query(ge=0)] = 0,
) -> Json:
    """Each budget's period up to `to` or now, with up to `limit` subjects, those nearest their limit first."""
    return as_json(budgets(site, scope, limit, offset))


@router.get("/cost/budgets", include_in_schema=False)
def subjects_page(
    request: Request, site: CurrentSite, scope: CurrentScope, name: str = "", page: Annotated[int, Query(ge=1)] = 1
) -> Response:
    """Of the budget with that name, or else of each."""
    rows = SUBJECTS_A_PAGE, (page - 1) * SUBJECTS_A_PAGE
    shown = [budget_usage(site, scope, find_budget(site, name), *rows)] if name else budgets(site, scope, *rows).budgets
    more = any(budget.subject_count > page * SUBJECTS_A_PAGE for budget in shown)
    return render(request, "budget_subjects.html", budgets=shown, page=page, more=more)
