"""What a group of runs cost, such as those of one version. A run here is one task."""

from msgspec import Struct

from loopwatch_collector.model.totals import TaskCost

MIN_RUNS = 20  # with fewer, nothing is usual


class Spread(Struct, frozen=True, array_like=True, gc=False):
    """How an amount varies from run to run."""

    runs: int = 0
    median: float = 0.0
    p75: float = 0.0
    p95: float = 0.0


class CostProfile(Struct, frozen=True, kw_only=True, gc=False):
    service: str
    environment: str
    agent: str = ""  # empty for all of the service's agents together
    version: str = ""
    is_recent: bool = False  # the last hour of its version, or its last 20 runs
    first: float = 0.0  # when its first and its last run began, in Unix seconds
    last: float = 0.0

    usd: Spread = Spread()  # of the runs that have a price
    calls: Spread = Spread()
    total: TaskCost = TaskCost()  # the sums, with the most common names, and the agent if there is only one
    conversations: int = 0  # about how many; the runs of one cost alike, so they are not independent
    log_mean: float = 0.0  # of the logarithms of the costs
    log_variance: float = 0.0
    unpriced_runs: int = 0  # with at least one unpriced call
    # For each finished run of the service, those that began before their average and are still going.
    laggards: float = 0.0
    same_hour_usd: float = 0.0  # the median at this time of day, on earlier days
    openings: tuple[str, ...] = ()  # two of them, where most runs have an opening of their own

    @property
    def runs(self) -> int:
        return self.calls.runs
