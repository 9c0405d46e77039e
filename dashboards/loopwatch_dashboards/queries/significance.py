"""How many runs without a problem it takes to show that it is gone."""

from bisect import bisect_left
from math import lgamma, log

MAX_CHANCE = 0.05
MIN_RUNS = 20  # loops come in bursts, so a few quiet runs say little even after a problem that every run had


def clean_runs_needed(affected: int, runs: int) -> int:
    """By Fisher's exact test: with no fix, all the affected runs would hardly fall among the earlier ones.

    It allows for a rate that rests on few runs. `affected` is at least 1.
    """

    def is_enough(clean: int) -> bool:
        return _log_ways(runs, affected) - _log_ways(runs + clean, affected) <= log(MAX_CHANCE)

    return max(MIN_RUNS, bisect_left(range(int(runs / MAX_CHANCE)), True, key=is_enough))


def _log_ways(among: int, chosen: int) -> float:
    return lgamma(among + 1) - lgamma(chosen + 1) - lgamma(among - chosen + 1)
