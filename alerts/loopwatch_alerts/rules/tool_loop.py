"""The agent repeats itself and gets nowhere. The patterns that it looks for are in `patterns.repeats`."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import fields
from itertools import groupby, pairwise
from typing import Annotated

from msgspec.structs import replace
from pydantic import Field

from loopwatch_alerts.patterns import repeats
from loopwatch_alerts.patterns.repeats import Group
from loopwatch_alerts.patterns.steps import LoopLimits, ToolStep
from loopwatch_alerts.rules.rule import Cause, Context, Finding, Rule, ToolCounter
from loopwatch_alerts.rules.tuning import RuleSettings, Tuning
from loopwatch_collector.identity.hashing import differ, remarks_in
from loopwatch_collector.model.facts import Outcome
from loopwatch_collector.model.run import Call, Run
from loopwatch_collector.runs.connected import connected

Times = Annotated[int, Field(ge=2)]


class ToolLoopSettings(RuleSettings):
    repeats: Times = LoopLimits.repeats
    rounds: Times = LoopLimits.rounds
    scattered: Times = LoopLimits.scattered
    same_error: Times = LoopLimits.same_error
    failures: Times = LoopLimits.failures
    invalid: Times = LoopLimits.invalid
    attempts: Times = LoopLimits.attempts
    transient: Times = LoopLimits.transient
    patience: Times = LoopLimits.patience


CAUSES = {
    "invalid_call": Cause(
        "The request never ran: its arguments are not JSON, or no such tool exists.",
        "Fix the tool's schema or name, and check that the prompt names only tools that are registered.",
    ),
    "hidden_retry": Cause(
        "The tool ran more often than the model asked for it.",
        "A wrapper retries an error that cannot pass. Retry only timeouts, 429 and 5xx.",
    ),
    "repeated_error": Cause(
        "The calls failed.",
        "Return the real error to the model, marked as not retryable, and say what to do instead.",
    ),
    "result_not_in_prompt": Cause(
        "The next prompt lacks the result.",
        "The model never sees the result. Write it into the agent's state before the next model call.",
    ),
    "repeated_write": Cause(
        "A write succeeded each time.",
        "Confirm success plainly in the result, and give the write an idempotency key. Check what it changed.",
    ),
    "unstable_result": Cause(
        "The results are equal only once timestamps, request ids and item order are taken out.",
        "The model takes each result for news. Sort the items, and strip timestamps and request ids.",
    ),
    "no_progress": Cause(
        "The model saw the result and asked again.",
        "Return a terminal status, such as 'no match, do not retry', and put a stop rule in the prompt.",
    ),
    "unknown": Cause(
        "The results can't be seen.",
        "Turn on content capture in the instrumentor to learn the cause; the service's blind spots name the setting.",
    ),
}
PATTERNS = (
    (repeats.futile_retries, "retries"),
    (repeats.never_runs, "invalid"),
    (repeats.in_a_row_or_cycle, "repeats"),
    (repeats.one_error, "error"),
    (repeats.scattered, "scattered"),
    (repeats.only_failures, "failures"),
    (repeats.out_of_patience, "patience"),
)


def judge(runs: Sequence[Run], context: Context) -> Iterator[Finding]:
    for run in runs:
        if may_hold_a_loop(run, context):
            yield from loops_in(run, context)


def may_hold_a_loop(run: Run, context: Context) -> bool:
    """A fast check: every pattern needs a failure, a retry or a repeated call, and most runs have none.

    A property test ensures that `loops_in` finds nothing in a skipped run.
    """
    seen = set()
    for call in run.calls:
        key, outcome = (call.name, call.args_hash), call.outcome
        if (call.arguments and key in seen) or len(call.executions) > 1 or (outcome and outcome.failed):
            return True
        seen.add(key)
    tools = {(call.service, call.name) for call in run.calls}
    has_remarks = any(call.arguments and remarks_in(call.arguments) for call in run.calls)
    return has_remarks or any(context.policy.tuning(*tool).ignore_arguments for tool in tools)


def loops_in(run: Run, context: Context) -> Iterator[Finding]:
    """Judges each service's calls separately, with that service's settings."""
    by_service: dict[str, list[Call]] = defaultdict(list)
    for call in calls_before_stop(run):
        by_service[call.service].append(call)
    for service, calls in by_service.items():
        yield from _loops_of(service, Run(run.traces, run.turns, calls, run.tasks), context)


def calls_before_stop(run: Run) -> Sequence[Call]:
    """After a stop, a guard around tools alone makes each call fail, and that is no loop of the agent's."""
    spans = (span for trace in run.traces for span in trace.spans.values())
    stopped_at = {span.guarded_run: span.start for span in spans if span.guard == "stopped" and span.guarded_run}
    if not stopped_at:
        return run.calls
    return [call for call in run.calls if call.span.start <= stopped_at.get(call.span.guarded_run, call.span.start)]


def _loops_of(service: str, run: Run, context: Context) -> Iterator[Finding]:
    tunings = {name: context.policy.tuning(service, name) for name in {call.name for call in run.calls}}
    watched = {name: _limits(tuning) for name, tuning in tunings.items() if tuning.is_on(RULE.name)}
    by_agent: dict[str, dict[ToolStep, Call]] = defaultdict(dict)
    asked: set[object] = set()
    ignored_hand_offs = _ignored_hand_offs(run)
    for call in run.calls:
        # A request with no execution and no answer has not happened yet.
        happened = (call.executions or call.shown) and not call.prevented
        if happened and call.name in watched:
            step = step_of(call, tunings[call.name], watched[call.name])
            if step.only_acknowledged:
                step.outcome = _with_view(step.outcome, call)
            # `duplicate_call` covers copies within one response, and `agent_loop` covers hand-offs that succeed.
            is_copy = call.requested and step.call and (step.turn, step.call) in asked
            asked.add((step.turn, step.call))
            if not is_copy and (step.failed or not step.hands_off or call in ignored_hand_offs):
                by_agent[call.agent][step] = call
    for call_of in by_agent.values():
        for pattern, steps in _incidents(list(_groups(call_of)), call_of):
            yield _finding(run, pattern, steps, [call_of[step] for step in steps])


def _with_view(outcome: Outcome | None, call: Call) -> Outcome | None:
    """Uses the screen or page as the result, for agents that are shown it in a following user message."""
    prompt = call.read_by.model.prompt if call.read_by else None
    view = prompt.users[-1].stable_hash if prompt and prompt.users else None
    return replace(outcome, stable_hash=view) if outcome and view else outcome


def _ignored_hand_offs(run: Run) -> set[Call]:
    """The calls that the same agent repeats in the very next turn. If they are hand-offs, they had no effect."""
    following = dict(pairwise(run.turns))
    return {
        call
        for one, other in pairwise(run.calls)
        if (one.agent, one.name, one.args_hash) == (other.agent, other.name, other.args_hash)
        and (one.turn is None or following.get(one.turn) is other.turn)
        for call in (one, other)
    }


def _limits(tuning: Tuning) -> LoopLimits:
    settings = tuning.settings(RULE.name, ToolLoopSettings)
    return LoopLimits(*[getattr(settings, limit.name) for limit in fields(LoopLimits)])


def step_of(call: Call, tuning: Tuning, limits: LoopLimits) -> ToolStep:
    step = ToolStep.of(
        call.name,
        call.arguments,
        call.turn_number,
        limits,
        writes=tuning.writes,
        polls=tuning.polls,
        ignored=tuning.ignore_arguments,
    )
    step.outcome, step.never_ran = call.outcome, call.never_ran
    if call.executions and (ran := call.executions[-1].span):
        step.seconds = (ran.end - ran.start) / 1e9
    if call.requested and call.turn:
        step.pause = call.turn.pause
    if len(call.executions) > call.requested:
        attempts = groupby(call.executions, lambda run: bool(run.tool.outcome and run.tool.outcome.permanent))
        step.futile_attempts = max((len(list(streak)) for permanent, streak in attempts if permanent), default=0)
    return step


def _groups(call_of: dict[ToolStep, Call]) -> Iterator[tuple[str, Group]]:
    stretches: dict[int, list[Group]] = defaultdict(list)
    sizes: dict[int, int] = {}
    for step, call in call_of.items():
        size = (call.turn.model.prompt.whole_size if call.turn and call.turn.model.prompt else None) or 0
        # After a compaction the model has lost the result, so a repeat is left to `agent_loop`.
        was_compacted, sizes[call.segment] = 0 < 2 * size <= sizes.get(call.segment, 0), size
        # Missing spans could hold anything, so calls on either side of a gap are not "in a row".
        if call.after_gap or was_compacted or not stretches[call.segment]:
            stretches[call.segment].append([])
        stretches[call.segment][-1].append(step)
    in_order = [stretch for segment in stretches.values() for stretch in segment]
    groups = [(name, group) for find, name in PATTERNS for stretch in in_order for group in find(stretch)]
    steps = list(call_of)
    groups += [("error", group) for group in repeats.one_error(steps, same_arguments=True)]
    following = _next_of_each_tool(steps) if groups else {}
    for name, group in groups:
        last = next((step for step in reversed(group) if not step.sleeps), group[-1])
        if next_try := following.get(last):
            limit = last.limits.same_error if next_try.failed else last.limits.transient
        else:  # a request that has not run yet is a try too
            limit = last.limits.same_error - _is_asked_for_again(call_of[last])
        if not repeats.is_worth_retrying(group, steps, limit):
            yield name, group


def _is_asked_for_again(call: Call) -> bool:
    requests = call.read_by.model.requests if call.read_by else None
    return any(request.name == call.name for request in requests or ())


def _next_of_each_tool(steps: Sequence[ToolStep]) -> dict[ToolStep, ToolStep]:
    in_order = sorted(steps, key=lambda step: step.tool)
    return {step: later for step, later in pairwise(in_order) if step.tool == later.tool}


def _incidents(groups: list[tuple[str, Group]], call_of: dict[ToolStep, Call]) -> Iterator[tuple[str, Group]]:
    """Merges groups that share a step or repeat the same call. The largest group names the incident's pattern."""
    owner: dict[object, int] = {}
    links = (
        (owner.setdefault((call_of[step].segment, step.call) if step.call else step, index), index)
        for index, (_, group) in enumerate(groups)
        for step in group
    )
    position = {step: index for index, step in enumerate(call_of)} if groups else {}
    for parts in connected(groups, links):
        pattern, largest = max(parts, key=lambda part: len(part[1]))
        steps = sorted({step for _, group in parts for step in group}, key=position.__getitem__)
        yield (pattern if len(largest) == len(steps) or pattern in ("failures", "patience") else "mixed"), steps


def _finding(run: Run, pattern: str, steps: Group, calls: list[Call]) -> Finding:
    tools = Counter(step.tool for step in steps if not step.sleeps) or Counter(step.tool for step in steps)
    troubled = {step.tool for step in steps if step.failed or step.writes}
    tool = max(tools, key=lambda name: (tools[name], name in troubled))
    cause = _cause(steps, calls)
    count = sum(len(call.executions) for call in calls) if pattern == "retries" else len(calls)
    first_round = 1 if pattern in ("error", "failures") else len({step.call for step in steps})
    useful = {call.turn for call in calls[:first_round]}
    # The processor saw a model span that has not arrived, and its prompt may show the results changing.
    models_are_late = any(not call.requested and (run.turns or _only_stamped(call)) for call in calls)
    next_prompt_seen = calls[-1].shown is not None and all(call.turn for call in calls)
    # The next try may work, unless the model has gone on to something else.
    has_ended = any(trace.root for trace in run.traces if trace.trace_id == calls[-1].span.trace_id)
    has_given_up = has_ended or (calls[-1].read_by is not None and not _is_asked_for_again(calls[-1]))
    may_pass = not has_given_up and repeats.is_worth_retrying(steps, steps, steps[0].limits.transient)
    return Finding(
        RULE.name,
        calls[0].service,
        _summary(pattern, tool, steps, count),
        [span for call in calls for span in [execution.span for execution in call.executions] or [call.span]],
        tool,
        count,
        cause,
        wasted=list(dict.fromkeys(call.turn for call in calls if call.turn and call.turn not in useful)),
        tentative=may_pass
        or (
            pattern in ("repeats", "mixed")
            and models_are_late
            and not next_prompt_seen
            and not _lack_model_output(calls)
        ),
        calls=calls,
    )


def _only_stamped(call: Call) -> bool:
    return bool(call.executions) and call.executions[0].tool.arguments is None


def _lack_model_output(calls: list[Call]) -> bool:
    """The model spans have arrived but their output was not captured, so waiting won't reveal more."""
    turns = [call.turn for call in calls]
    return all(turn and turn.model.requests is None for turn in turns) and len(set(turns)) > 1


def _cause(steps: Group, calls: list[Call]) -> str:
    def is_majority(count: int) -> bool:
        return 2 * count > len(steps)

    shown = [call.shown for call in calls if call.shown is not None]
    last: dict[object, ToolStep] = {}
    unstable = False
    for step in steps:
        if step.outcome and (earlier := last.setdefault(step.call, step).outcome):
            unstable |= earlier.stable_hash == step.outcome.stable_hash and differ(earlier.hash, step.outcome.hash)
    writes = Counter(step.call for step in steps if step.changed_something)
    evidence = {
        "invalid_call": is_majority(sum(step.never_ran for step in steps)),
        "hidden_retry": any(len(c.executions) > max(c.requested, 1) and c.executions[0].failed for c in calls),
        "repeated_error": is_majority(sum(step.failed for step in steps)),
        "result_not_in_prompt": bool(shown) and 2 * sum(shown) < len(shown),
        "repeated_write": max(writes.values(), default=0) > 1,
        "unstable_result": unstable and not any(step.outcome and step.outcome.waiting for step in steps),
        "no_progress": any(step.result for step in steps),
    }
    return next((cause for cause, holds in evidence.items() if holds), "unknown")


def _summary(pattern: str, tool: str, steps: Group, count: int) -> str:
    distinct = len({step.call for step in steps})
    names = list(dict.fromkeys(step.tool for step in steps))
    listed = " → ".join(names[:5]) + (" …" if len(names) > 5 else "")
    if pattern == "repeats" and distinct > 1:
        return f"The agent made {count} calls going round a cycle of {listed}."
    return {
        "repeats": f"{tool} was called {count} times in a row with the same arguments.",
        "scattered": f"{tool} was called {count} times with the same arguments and the same result.",
        "error": f"{tool} failed {count} times with the same error.",
        "failures": f"{count} tool calls in a row failed, most of them to {tool}.",
        "invalid": f"The model asked for {tool} {count} times in a way that cannot run.",
        "retries": f"One request for {tool} was tried {count} times on an error that cannot pass.",
        "patience": f"{tool} was polled or paged {count} times with no news.",
        "mixed": f"The agent kept coming back to the same calls, {count} in all, most of them to {tool}.",
    }[pattern]


RULE = Rule(
    "tool_loop",
    "Tool loop",
    "An agent repeats itself and gets nowhere.",
    "critical",
    judge,
    causes=CAUSES,
    mark="loop",
    chart="loops",
    settings=ToolLoopSettings,
    per_tool=True,
    counter=ToolCounter("tool_loops", "Tool loops found."),
    count_label="Calls",
    is_trouble=True,
)
