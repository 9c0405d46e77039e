"""A run ends on its framework's step, turn or recursion limit."""

from collections.abc import Iterator, Sequence

from loopwatch_alerts.rules.rule import Context, Finding, Rule, ToolCounter
from loopwatch_collector.model.facts import SpanFacts
from loopwatch_collector.model.run import Run, Trace

MIN_STEPS = 3  # an agent that ends on a tool's result after one or two steps was designed that way


def judge(runs: Sequence[Run], context: Context) -> Iterator[Finding]:
    for run in runs:
        for task in run.tasks:
            reported = [span for trace in task.traces for span in trace.spans.values() if span.step_limit]
            stopped = reported or [span for trace in task.traces for span in _stopped_silently(trace)]
            if stopped:
                turns = task.counts.llm_calls
                tools = [execution.tool.name for trace in task.traces for execution in trace.tool_runs]
                after = f" after {turns} model calls" if turns > 1 else ""
                yield Finding(
                    RULE.name,
                    stopped[0].service,
                    f"The run was stopped by its framework's step limit{after}.",
                    stopped,
                    tools[-1] if tools else None,
                    turns or None,
                    tentative=not reported,
                )


def _stopped_silently(trace: Trace) -> Iterator[SpanFacts]:
    if len(trace.turns) < MIN_STEPS or not trace.executions:
        return
    last = trace.turns[-1]
    if last.model.requests == () and not any(
        span.max_steps or (span.stops_silently and span.end < last.span.start) for span in trace.spans.values()
    ):
        return  # it ended on an answer
    if any(span.guard == "stopped" for span in trace.spans.values()):
        return
    agents = [span for span in trace.spans.values() if span.stops_silently or span.max_steps]
    turns = _by_agent_span(trace, agents, [turn.span for turn in trace.turns])
    tools = _by_agent_span(trace, agents, [execution.span for execution in trace.executions if execution.is_traced])
    for agent in agents:
        asked, ran = turns.get(agent.span_id, []), tools.get(agent.span_id, [])
        names = [span.tool.name for span in ran if span.tool]
        if len(asked) < MIN_STEPS or not names:
            continue
        # A tool that is called for the first time at the end is a hand-off or the final answer.
        ends_on_routine_call = names[-1] in names[:-1]
        if agent.max_steps:
            if len(asked) > agent.max_steps and "final_answer" not in names:
                yield agent
        elif ran[-1].start >= asked[-1].start and ends_on_routine_call:
            yield agent


def _by_agent_span(trace: Trace, agents: list[SpanFacts], spans: list[SpanFacts]) -> dict[str, list[SpanFacts]]:
    under: dict[str, list[SpanFacts]] = {agent.span_id: [] for agent in agents}
    for span in spans if agents else ():
        ancestor: SpanFacts | None = span
        for _ in range(8):
            ancestor = trace.spans.get(ancestor.parent_id) if ancestor else None
            if ancestor and ancestor.span_id in under:
                under[ancestor.span_id].append(span)
                break
    return under


RULE = Rule(
    "step_limit",
    "Step limit",
    "A run ends on its framework's step, turn or recursion limit.",
    "warning",
    judge,
    advice="The user got no finished answer. Read the last calls: raise the limit if they make progress, "
    "and otherwise give the agent a way to stop.",
    counter=ToolCounter("step_limits", "Runs that ended on a step limit, by their last tool."),
    count_label="Model calls",
    is_trouble=True,
    ends_run=True,
)
