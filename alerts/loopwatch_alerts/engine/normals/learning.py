"""Learns the limits of one normal from its runs, so that a runaway or a slow climb can't make itself normal."""

from loopwatch_alerts.model.normals import MEASURES, Limit, Measure, Normal
from loopwatch_collector.model.cost_profile import MIN_RUNS, CostProfile, Spread
from loopwatch_collector.store.upkeep import DAY

MIN_FACTOR, MAX_FACTOR = 3, 10  # times the 95th percentile
# Where costs are log-normal, the 95th percentile times (p95 / p75) to this power is passed by one run in 5,000.
TAIL_POWER = 2
MAX_RISE, RISE_DAYS = 2, 28  # a limit at most doubles in any four weeks
SETTLED_RUNS = 200  # an estimate from fewer runs, all of one day, is too rough to hold later ones back
MAX_LAGGARDS = 0.05  # short runs finish first, so with more still going, the finished ones are not typical
MIN_RUNS_BELOW, MIN_RUNS_ABOVE = 3, 10  # to tell that most runs are below a limit, or above it
MIN_CHANGE, REFRESH = 0.05, 3600  # a smaller change is stored only after so many seconds


def learn(before: Normal | None, usual: CostProfile | None, latest: CostProfile, now: float) -> Normal:
    """`usual` leaves out the runs that passed a learned limit. `latest` is the last version or hour, with them."""
    is_typical = usual is not None and usual.laggards <= MAX_LAGGARDS
    is_kept = before is not None and before.is_known and not (usual and is_typical and usual.runs >= MIN_RUNS)
    limits: dict[str, Limit] = {
        measure.key: _limit(
            measure, before.limits[measure.key] if before else None, usual if is_typical else None, latest, now
        )
        for measure in MEASURES
    }
    if before and is_kept:
        return Normal(before.usual, limits, before.learned_at)
    return Normal(usual or latest, limits, now)


def limit_for(measure: Measure, spread: Spread) -> float:
    """A long tail gets more room."""
    factor = min(max((spread.p95 / spread.p75) ** TAIL_POWER, MIN_FACTOR), MAX_FACTOR)
    return min(max(factor * spread.p95, measure.floor), measure.ceiling)


def is_worth_storing(before: Normal | None, normal: Normal) -> bool:
    if before is None or abs(normal.learned_at - before.learned_at) >= REFRESH:
        return True
    return any(abs(new - old) > MIN_CHANGE * old for old, new in zip(_figures(before), _figures(normal), strict=True))


def _figures(normal: Normal) -> list[float]:
    limits = normal.limits.values()
    of_limits = [each for limit in limits for each in (limit.value, limit.told_once_below, limit.is_learned)]
    return [normal.usual.runs, normal.usual.usd.median, *of_limits]


def _limit(measure: Measure, before: Limit | None, usual: CostProfile | None, latest: CostProfile, now: float) -> Limit:
    lately, today = measure.spread(latest), int(now // DAY)
    lows = {day: low for day, low in (before.lows if before else ()) if abs(today - day) <= RISE_DAYS}
    if usual and measure.spread(usual).runs >= MIN_RUNS:
        wanted = limit_for(measure, measure.spread(usual))
        is_settled = bool(lows) or usual.runs >= SETTLED_RUNS or usual.last - usual.first >= DAY
    elif before and before.is_learned:
        # The service was quiet, or nearly all its runs have passed the limit for a week.
        has_outgrown = lately.runs >= MIN_RUNS and lately.median > before.value
        wanted, is_settled = limit_for(measure, lately) if has_outgrown else before.value, bool(lows) or has_outgrown
        lows = lows or ({today: before.value} if has_outgrown else {})
    else:
        seen = measure.spread(usual or latest)
        is_mostly_below = seen.runs >= MIN_RUNS_BELOW and seen.median < measure.default
        return Limit(measure.default, told_once_below=0 if is_mostly_below else measure.always_told)
    value = float(f"{min(wanted, MAX_RISE * min(lows.values(), default=wanted)):.2g}")
    if is_settled:
        lows[today] = min(value, lows.get(today, value))
    keeps_passing = lately.runs >= MIN_RUNS_ABOVE and lately.median > value
    return Limit(
        value,
        is_learned=True,
        told_once_below=limit_for(measure, lately) if keeps_passing else 0,
        is_held_back=wanted > (1 + MIN_CHANGE) * value,
        lows=tuple(sorted(lows.items())),
    )
