"""The notice that takes a problem's place in a list after an action, so that no other row slides under the finger."""

from typing import Annotated

from fastapi import Depends
from msgspec import Struct

from loopwatch_dashboards.queries.errors import NotFound
from loopwatch_dashboards.queries.problems import ProblemRow, find_problem, problem_rows
from loopwatch_dashboards.web.parameters import CurrentSite, Who


class Acted(Struct, frozen=True):
    problem: ProblemRow
    row: int
    can_undo: bool  # not if a colleague had already done the same


def _acted(site: CurrentSite, who: Who, acted: str = "", row: int = 0, seen: int = 0) -> Acted | None:
    """None once anything else has happened to the problem."""
    try:
        found = find_problem(site, acted)
    except NotFound:
        return None
    history = found.status.history
    if len(history) != seen or found.needs_someone:
        return None
    can_undo = history[-1].by == who and history[-1].action != "noted"
    return next((Acted(problem, row, can_undo) for problem in problem_rows(site, [found])), None)


JustActed = Annotated[Acted | None, Depends(_acted)]
