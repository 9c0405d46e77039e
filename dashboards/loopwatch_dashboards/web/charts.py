"""Geometry for bar charts, in percent. The templates draw it as SVG, so no script or inline style is needed."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from loopwatch_dashboards.queries.scope import Scope
from loopwatch_dashboards.queries.series import Deploy
from loopwatch_dashboards.web.formats import moment


@dataclass(frozen=True)
class Bar:
    x: float
    width: float
    heights: list[float]  # one for each series
    tip: str


@dataclass(frozen=True)
class Chart:
    bars: list[Bar]
    top: str
    ticks: list[str]
    marks: list[tuple[float, str]]


def time_chart(
    scope: Scope,
    points: Sequence[object],
    series: dict[str, str],
    spell: Callable[[float], str],
    deploys: Sequence[Deploy] = (),
    stacked: bool = False,
) -> Chart:
    """`series` maps a field of the points to its name. There is a point for each of the scope's buckets."""
    values = [[getattr(point, field) or 0 for field in series] for point in points]
    top = _round_up(max(map(sum if stacked else max, values), default=0))
    slot, start = 100 / len(points), scope.buckets[0]
    form = "%H:%M" if scope.end - scope.since <= 86_400 else "%b %d"
    bars = [
        Bar(
            round(index * slot + slot * 0.12, 3),
            round(slot * 0.76, 3),
            [round(max(100 * value / top, 1.5), 2) if value else 0 for value in row],
            f"{moment(at):%b %d %H:%M} UTC: "
            + ", ".join(f"{spell(value)} {name}" for name, value in zip(series.values(), row, strict=True)),
        )
        for index, (at, row) in enumerate(zip(scope.buckets, values, strict=True))
    ]
    length = len(points) * scope.step
    ticks = [moment(start + length * part / 3).strftime(form) for part in range(3)]
    marks = [
        (round(100 * (moment(each.at).timestamp() - start) / length, 2), f"{each.service} {each.version}")
        for each in deploys
    ]
    return Chart(bars, spell(top) if any(map(any, values)) else "", [*ticks, "now"], marks)


def _round_up(highest: float) -> float:
    if highest <= 0:
        return 1
    power = 10.0 ** math.floor(math.log10(highest))
    return next(step * power for step in (1, 2, 3, 4, 5, 6, 8, 10) if step * power >= highest)
