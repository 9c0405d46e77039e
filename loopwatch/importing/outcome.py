"""What an import stored and found, added up from the server's answers and put in words."""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any

from loopwatch_alerts.model.amounts import dollars, plural


@dataclass
class Problem:
    id: str
    title: str = ""
    service: str = ""
    tool: str | None = None
    alerts: int = 0
    wasted_usd: float | None = None


@dataclass
class Outcome:
    base_url: str
    content_days: float
    facts_days: float
    max_gb: float | None
    spans: Counter[str] = field(default_factory=Counter)  # by what became of them
    runs: int = 0
    model_calls: int = 0
    unpriced: int = 0
    usd: float = 0.0
    first: float = math.inf
    last: float = -math.inf
    _problems: dict[str, Problem] = field(default_factory=dict)

    def add(self, found: dict[str, Any]) -> None:
        for name in ("runs", "model_calls", "unpriced", "usd"):
            setattr(self, name, getattr(self, name) + found[name])
        if found["first"] is not None:
            self.first, self.last = min(self.first, found["first"]), max(self.last, found["last"])
        for alert in found["alerts"]:
            problem = self._problem(alert["problem_id"])
            problem.title, problem.service, problem.tool = alert["title"], alert["service"], alert["tool"]
            problem.alerts += 1
        for call in found["wasted"]:
            if call["usd"] is not None:
                problem = self._problem(call["problem_id"])
                problem.wasted_usd = (problem.wasted_usd or 0) + call["usd"]

    @property
    def problems(self) -> list[Problem]:
        """The most wasteful first."""
        found = (problem for problem in self._problems.values() if problem.alerts)
        return sorted(found, key=lambda problem: (-(problem.wasted_usd or 0), -problem.alerts, problem.id))

    @property
    def is_empty(self) -> bool:
        return self.first > self.last

    @property
    def link(self) -> str:
        """To the overview of the time that the import covers."""
        return f"{self.base_url}/?from={_time(self.first):%FT%TZ}&to={_time(self.last + 1):%FT%TZ}"

    def storage_lines(self) -> Iterator[str]:
        spans, facts, content = self.spans, _days(self.facts_days), _days(min(self.content_days, self.facts_days))
        known = f" The server already had {spans['known']:,}." if spans["known"] else ""
        yield f"Added {plural(spans['added'], 'span')}.{known}"
        if spans["erased"]:
            yield f"Left out {plural(spans['erased'], 'span')} of what was erased."
        yield f"Retention drops a run {facts} after it happened, and its prompts and results after {content}."
        if spans["too_old"]:
            yield f"  Left out as too old: {plural(spans['too_old'], 'span')}. {_to_keep('facts_days')}"
        if spans["without_content"]:
            yield f"  Stored without content: {plural(spans['without_content'], 'span')}. {_to_keep('content_days')}"
        if self.max_gb:
            yield f"  Once the store passes {self.max_gb:g} GB, the oldest go sooner."

    def summary(self) -> str:
        period = f"from {_time(self.first):%F} to {_time(self.last):%F}"
        runs, problems = f"{plural(self.runs, 'run')} {period}", plural(len(self.problems), "problem")
        if self.unpriced == self.model_calls:
            return f"{runs}: {problems}. No model call has a price, so waste is unknown."
        wasted = sum(problem.wasted_usd or 0 for problem in self._problems.values())
        unpriced = f", without {plural(self.unpriced, 'call')} of no known price" if self.unpriced else ""
        return f"{runs}: {problems}, and {dollars(wasted)} wasted of {dollars(self.usd)}{unpriced}."

    def _problem(self, problem_id: str) -> Problem:
        return self._problems.setdefault(problem_id, Problem(problem_id))


def _to_keep(setting: str) -> str:
    return f"Raise retention.{setting} on the server, and import again."


def _days(days: float) -> str:
    return f"{days:g} {'day' if days == 1 else 'days'}"


def _time(seconds: float) -> datetime:
    return datetime.fromtimestamp(seconds, UTC)
