"""What the rules find in some runs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from loopwatch_alerts.config.policy import Policy
from loopwatch_alerts.engine.evaluation.isolation import find_reusing_ids, judge_apart
from loopwatch_alerts.model.alert import Alert
from loopwatch_alerts.model.normals import Normals
from loopwatch_alerts.rules.rule import Context, Finding, IsCompared, Rule
from loopwatch_alerts.store.notes import Notes
from loopwatch_collector.model.run import Run, Task, tasks_by_trace
from loopwatch_collector.runs.prices import PriceList
from loopwatch_collector.store.upkeep import DAY


@dataclass(frozen=True)
class Verdict:
    """The findings of all rules on some whole runs."""

    runs: Sequence[Run]
    tasks: dict[str, Task]  # by trace id
    findings: list[Finding]
    failed: set[tuple[str, str]]  # each rule and trace on which the rule had a bug
    is_of_import: bool = False  # it leaves out the findings on live spans

    def speaks_of(self, alert: Alert) -> bool:
        return alert.imported or not self.is_of_import

    def has_run_rule_of(self, alert: Alert) -> bool:
        return self.failed.isdisjoint((alert.rule, trace_id) for trace_id in alert.trace_ids)


class Judge:
    """Applies the rules and prices of the current settings."""

    def __init__(
        self,
        policy: Policy,
        custom: Sequence[Rule],
        prices: PriceList,
        reusing: Notes[float],
        normals: Callable[[], Normals | None],
        now: Callable[[], float],
    ) -> None:
        self._normals = normals
        self.policy, self.prices, self._custom, self._notes, self._now = policy, prices, custom, reusing, now
        self._reusing_ids = reusing.all(now() - DAY)

    def verdict(self, runs: Sequence[Run], is_compared: IsCompared) -> Verdict:
        context = Context(self.policy, self._services_reusing_ids(runs), is_compared, self._normals())
        return Verdict(runs, tasks_by_trace(runs), *judge_apart(runs, context, self._custom))

    def findings_in_excerpts(self, runs: Sequence[Run]) -> list[Finding]:
        """They are not joined. An excerpt doesn't show the input of its jobs, so a redelivery is left to reviews."""
        found = self.verdict(runs, lambda write: False).findings if runs else []
        return [part for finding in found for part in finding.parts]

    def is_write(self, service: str, tool: str) -> bool:
        return self.policy.tuning(service, tool).writes

    def _services_reusing_ids(self, runs: Sequence[Run]) -> set[str]:
        now = self._now()
        for service in find_reusing_ids(runs):
            if abs(now - self._reusing_ids.get(service, 0)) > 3600:
                self._notes.put(service, now, now)
                self._reusing_ids = self._reusing_ids | {service: now}  # a new dict, as another thread reads it
        return {service for service, seen in self._reusing_ids.items() if abs(now - seen) < DAY}
