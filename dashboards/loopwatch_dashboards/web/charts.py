"""Geometry for bar charts, in percent. The templates draw it as SVG, so no script or inline style is needed."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from loopwatch_dashboards.queries.deploys import Deploy
from loopwatch_dashboards.queries.scope import QueryScope
from loopwatch_dashboards.web.formats import in_url, moment


@dataclass(frozen=True)
class Bar:
    """One time bucket of a chart."""

    x: float
    width: float
    heights: list[float]  # one for each series
    tip: str
    times: dict[str, str]  # from and to, for its link


@dataclass(frozen=True)
class DeployMarker:
    """A vertical line at the time of a deploy."""

    x: float
    deploy: Deploy
    times: dict[str, str]  # for its link: until that service's next deploy, or the end of the chart


@dataclass(frozen=True)
class Chart:
    """A bar chart over time, ready for chart.html to draw."""

    bars: list[Bar]
    top: str
    ticks: list[float]
    tick_form: str
    is_fixed: bool
    marks: list[DeployMarker]


def time_chart(
    scope: QueryScope,
    points: Sequence[object],
    series: dict[str, str],
    format_value: Callable[[float], str],
    deploys: Sequence[Deploy] = (),
    stacked: bool = False,
) -> Chart:
    """`series` maps a field of the points to its name. There is a point for each of the scope's buckets."""
    values = [[getattr(point, field) for field in series] for point in points]
    known = [[value or 0 for value in row] for row in values]
    top = _round_up(max(map(sum if stacked else max, known), default=0))
    slot, start = 100 / len(points), scope.buckets[0]
    bars = [
        Bar(
            round(index * slot + slot * 0.12, 3),
            round(slot * 0.76, 3),
            [round(max(100 * value / top, 1.5), 2) if value else 0 for value in row],
            ", ".join(
                f"{name} unknown" if value is None else f"{format_value(value)} {name}"
                for name, value in zip(series.values(), row, strict=True)
            ),
            {"from": in_url(max(at, scope.since)), "to": in_url(min(at + scope.step, scope.until + 0.001))},
        )
        for index, (at, row) in enumerate(zip(scope.buckets, values, strict=True))
    ]
    length = len(points) * scope.step
    marks = []
    for deploy in sorted(deploys, key=lambda deploy: deploy.at):
        x = round(100 * (moment(deploy.at).timestamp() - start) / length, 2)
        marks.append(DeployMarker(x, deploy, _time_in_service(deploy, deploys, scope)))
    ticks = [start + length * part / 3 for part in range(4)]
    form = "second" if length <= 600 else "minute" if scope.end - scope.since <= 2 * 86_400 else "day"
    return Chart(bars, format_value(top) if any(map(any, known)) else "", ticks, form, scope.is_fixed, marks)


def _time_in_service(deploy: Deploy, deploys: Sequence[Deploy], scope: QueryScope) -> dict[str, str]:
    target = deploy.service, deploy.environment
    later = [other.at for other in deploys if (other.service, other.environment) == target and other.at > deploy.at]
    end = in_url(min(later)) if later else in_url(scope.end) if scope.is_fixed else ""
    return {"from": in_url(deploy.at), "to": end}


def _round_up(highest: float) -> float:
    if highest <= 0:
        return 1
    power = 10.0 ** math.floor(math.log10(highest))
    return next(step * power for step in (1, 2, 3, 4, 5, 6, 8, 10) if step * power >= highest)
