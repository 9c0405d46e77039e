"""What is stored of each task's cost. Normals, regressions and savings are all worked out from that."""

from collections.abc import Sequence

from msgspec.structs import replace

from loopwatch_alerts.rules import RULES
from loopwatch_alerts.rules.rule import Finding
from loopwatch_collector.model.run import Run, Trace
from loopwatch_collector.model.totals import TaskCost
from loopwatch_collector.runs.task_costs import TaskCosts

_LOOPS = {name for name, rule in RULES.items() if rule.chart == "loops"}


def task_costs(run: Run, findings: Sequence[Finding]) -> dict[Trace, TaskCost]:
    """By each task's last trace. `findings` are those on the run."""
    if not run.turns:
        return {}
    looping = {span.trace_id for f in findings for part in f.parts if part.rule in _LOOPS for span in part.evidence}
    outlying = {
        span.trace_id for found in findings if found.limit and found.limit.is_learned for span in found.evidence
    }
    costs = TaskCosts(run, {turn for found in findings for turn in found.wasted or ()})
    by_trace = {}
    for task in run.tasks:
        trace_ids, last = [trace.trace_id for trace in task.traces], task.traces[-1]
        by_trace[last] = replace(
            costs.of(task),
            is_finished=task is not run.tasks[-1] or last.looks_finished(),
            has_loop=not looping.isdisjoint(trace_ids),
            is_outlier=not outlying.isdisjoint(trace_ids),
        )
    return by_trace
