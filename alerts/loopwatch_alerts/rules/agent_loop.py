"""The run goes round in circles, with no exact repeat. What counts as progress is in `patterns.progress`."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import fields
from typing import Annotated

from pydantic import Field

from loopwatch_alerts.model.amounts import plural
from loopwatch_alerts.patterns import model_faults, recursion
from loopwatch_alerts.patterns.circles import Circle, CircleLimits, circles_in
from loopwatch_alerts.patterns.learning import lessons_in, stalls_in
from loopwatch_alerts.patterns.progress import progress_of
from loopwatch_alerts.patterns.steps import LoopLimits, ModelStep, ToolStep
from loopwatch_alerts.rules import tool_loop
from loopwatch_alerts.rules.rule import Cause, Context, Finding, Rule, ToolCounter
from loopwatch_alerts.rules.tuning import RuleSettings, Tunings
from loopwatch_collector.model.run import Call, Run, Turn
from loopwatch_collector.runs.continuity import speaker_of

Times = Annotated[int, Field(ge=2)]
LOOP_LIMITS = LoopLimits()  # Step requires them, but no circle uses them


class AgentLoopSettings(RuleSettings):
    reworded: Times = CircleLimits.reworded
    handoffs: Times = CircleLimits.handoffs
    depth: Times = 4
    chat: Times = CircleLimits.chat
    compactions: Times = CircleLimits.compactions
    fruitless: Times = CircleLimits.fruitless
    repeated_text: Annotated[int, Field(ge=8)] = 8
    empty: Times = 4
    refused: Times = 4
    model_errors: Times = 10  # clients rightly wait out a rate limit with several tries


# Where several fit one incident, the first names it.
CAUSES = {
    "context_lost": Cause(
        "After each compaction, the agent read the same things again and did nothing else.",
        "What it reads doesn't fit beside the work. Keep findings in the summary, return smaller results, or compact "
        "later.",
    ),
    "recursion": Cause(
        "Each agent handed nearly its own task to a new one.",
        "Take the delegating tool away from sub-agents, or limit how deep they may go.",
    ),
    "handoff_cycle": Cause(
        "Agents handed the work round, and none of them did anything new between.",
        "Each agent takes the task for another's. Give it one owner in their instructions, let that one end the run, "
        "and cap the hand-offs.",
    ),
    "reworded_call": Cause(
        "Calls that differ only in their wording kept bringing results that the agent already had.",
        "Have the tool say plainly that there is nothing more, and tell the model in its prompt when to give up and "
        "what to answer then.",
    ),
    "chat_circle": Cause(
        "Turns with no tool kept saying what had already been said.",
        "Nothing ends the talk. Add a termination condition that the agents' last words really meet, and a turn limit.",
    ),
    "repeated_text": Cause(
        "One response repeats a passage at length.",
        "Lower the limit on output tokens, stop a stream that repeats itself, and keep that response out of the "
        "history. A temperature above 0 or a frequency penalty makes it rarer.",
    ),
    "empty_response": Cause(
        "The model kept answering one request with no text and no tool call.",
        "Read the finish reason: a content filter, an output limit spent on reasoning, or a tool call that the "
        "provider dropped. Retry once, then change the request or fail.",
    ),
    "model_error": Cause(
        "One request to the model kept failing, and kept being sent.",
        "Never resend after a 4xx other than 408 and 429: shorten or mend the request. For the rest, back off, cap "
        "the tries in one layer only, and fall back to another model.",
    ),
    "no_new_information": Cause(
        "Turn after turn, the results held next to nothing that the agent had not already seen.",
        "Find what it was trying to get at the first of these turns, and have the tool say when that can't be had. "
        "Tell the model to change course, or to stop and report, after a few tries that change nothing.",
    ),
}


def judge(runs: Sequence[Run], context: Context) -> Iterator[Finding]:
    for run in runs:
        tuning = context.policy.tuning(run.service)
        if not tuning.is_on(RULE.name):
            continue
        settings = tuning.settings(RULE.name, AgentLoopSettings)
        yield from _model_findings(run, settings)
        if may_hold_a_circle(run, settings):
            yield from circle_findings(run, settings, context)


def _model_findings(run: Run, settings: AgentLoopSettings) -> Iterator[Finding]:
    def finding(cause: str, summary: str, turns: Sequence[Turn], count: int) -> Finding:
        return Finding(
            RULE.name, turns[0].span.service, summary, [turn.span for turn in turns], None, count, cause, turns
        )

    repetitive = {turn: said.repeats for turn in run.turns if (said := turn.model.speech) and said.repeats}
    if repetitive := {turn: times for turn, times in repetitive.items() if times >= settings.repeated_text}:
        summary = f"A response repeats one passage {max(repetitive.values())} times."
        yield finding("repeated_text", summary, list(repetitive), len(repetitive))
    for tries in model_faults.streaks(run.turns, model_faults.is_empty):
        if len(tries) >= settings.empty:
            yield finding(
                "empty_response", f"The model answered one request with nothing {len(tries)} times.", tries, len(tries)
            )
    for tries in model_faults.streaks(run.turns, model_faults.has_failed):
        is_refused = sum(turn.model.refused and turn.model.prompt is not None for turn in tries) >= settings.refused
        if is_refused or len(tries) >= settings.model_errors:
            error = " on an error that cannot pass" if is_refused else ""
            yield finding(
                "model_error", f"One request to the model failed {len(tries)} times{error}.", tries, len(tries)
            )


def may_hold_a_circle(run: Run, settings: AgentLoopSettings) -> bool:
    """A fast check that skips the many runs too short to hold a circle.

    A property test ensures that `circle_findings` finds nothing in a skipped run.
    """
    repeats = len(run.calls) - len({(call.name, call.args_hash) for call in run.calls})
    prompts = [turn.model.prompt for turn in run.turns]
    tasks = sum([1 for prompt in prompts if prompt and not prompt.answers])
    return (
        repeats >= settings.compactions
        or tasks >= settings.depth - 1
        or len(run.turns) > min(settings.reworded, settings.chat, settings.fruitless - 1)
        or len(run.calls) > settings.handoffs
    )


def circle_findings(run: Run, settings: AgentLoopSettings, context: Context) -> Iterator[Finding]:
    limits = CircleLimits(*[getattr(settings, limit.name) for limit in fields(CircleLimits)])
    calls_of = _watched_calls(run, context.policy)
    for chain in recursion.chains_in(run.turns, calls_of, settings.depth):
        summary = f"Agents handed nearly their own task to a new one through {chain[0].name}, {len(chain)} deep."
        wasted = [call.turn for call in chain[1:] if call.turn]
        # The tool spans end only when the whole chain does, so the model spans are the evidence.
        evidence = [call.turn.span for call in chain if call.turn]
        yield Finding(RULE.name, chain[0].service, summary, evidence, chain[0].name, len(chain), "recursion", wasted)
    turn_of, call_of = _moves(run, calls_of, context.policy)
    judged = progress_of(list(turn_of))
    circles = list(circles_in(judged, limits))
    for moves in stalls_in(judged, limits.fruitless):
        circles.append(Circle("no_new_information", moves, [step for move in moves for step in move.steps]))
    for circle in circles:
        yield _finding(circle, [turn_of[move] for move in circle.moves], [call_of[step] for step in circle.steps])


def shares_new(run: Run, policy: Tunings) -> dict[Turn, float]:
    """For each turn whose results can be judged, the share of them that was new."""
    turn_of, _ = _moves(run, _watched_calls(run, policy), policy)
    lessons = lessons_in(progress_of(list(turn_of)), CircleLimits.fruitless)
    return {turn_of[move]: news.share for move, news, _ in lessons if news}


def _watched_calls(run: Run, policy: Tunings) -> dict[Turn, list[Call]]:
    calls_of: dict[Turn, list[Call]] = defaultdict(list)
    for call in tool_loop.calls_before_stop(run):
        if call.turn and not call.prevented and policy.tuning(call.service, call.name).is_on(RULE.name):
            calls_of[call.turn].append(call)
    return calls_of


def _moves(
    run: Run, calls_of: dict[Turn, list[Call]], policy: Tunings
) -> tuple[dict[ModelStep, Turn], dict[ToolStep, Call]]:
    turn_of: dict[ModelStep, Turn] = {}
    call_of: dict[ToolStep, Call] = {}
    threads: dict[Turn | None, int] = {}
    for turn in run.turns:
        steps = {_step(call, policy): call for call in calls_of.get(turn, ())}
        call_of |= steps
        threads[turn] = threads.get(turn.previous, len(threads))
        turn_of[_move(turn, list(steps), threads[turn])] = turn
    return turn_of, call_of


def _step(call: Call, policy: Tunings) -> ToolStep:
    step = tool_loop.step_of(call, policy.tuning(call.service, call.name), LOOP_LIMITS)
    # A router's structured output looks like a call that nothing runs or answers.
    step.hands_off |= not (call.executions or call.shown or step.writes) and call.shown is not None
    return step


def _move(turn: Turn, steps: list[ToolStep], thread: int) -> ModelStep:
    prompt = turn.model.prompt
    heard = prompt.users[-1] if prompt and prompt.users and prompt.users[-1].unanswered else None
    size = prompt.whole_size if prompt else None
    return ModelStep(turn.agent, steps, heard, turn.model.speech, turn.opens_task, size, thread)


def _finding(circle: Circle, turns: list[Turn], calls: list[Call]) -> Finding:
    most_called = Counter(call.name for call in calls).most_common(3)
    tool = most_called[0][0] if calls else None
    askers = [call.turn for call in calls if call.turn] or turns
    agents = [name for name in dict.fromkeys(map(speaker_of, askers)) if name]
    named, tools = _listed(agents[:4]), _listed([f"{name} ({plural(n, 'time')})" for name, n in most_called])
    evidence = [call.span for call in calls] or [turn.span for turn in turns]
    count = len(evidence)
    by_whom = f" by {named}" if len(agents) > 1 else ""
    summary = {
        "reworded_call": f"{tool} was called {count} times in other words{by_whom}, and brought nothing new.",
        "context_lost": f"After each compaction the agent read the same things again, {count} calls in all.",
        "handoff_cycle": f"{named or 'Agents'} handed the work on {count} times with nothing new done between.",
        "chat_circle": f"{named or 'The agent'} took {count} turns that only said again what had been said.",
        "no_new_information": f"For {len(turns)} turns the agent learned almost nothing. It kept calling {tools}.",
    }[circle.cause]
    service = calls[0].service if calls else turns[0].span.service
    return Finding(RULE.name, service, summary, evidence, tool, count, circle.cause, turns, calls=calls)


def _listed(names: Sequence[str]) -> str:
    return " and ".join(filter(None, (", ".join(names[:-1]), *names[-1:])))


RULE = Rule(
    "agent_loop",
    "Agent loop",
    "A run stops learning or goes round in circles, with no exact repeat.",
    "warning",
    judge,
    causes=CAUSES,
    mark="loop",
    chart="loops",
    settings=AgentLoopSettings,
    per_tool=True,
    counter=ToolCounter("agent_loops", "Runs found going in circles, by the tool that went round, if any."),
    count_label="Times",
    is_trouble=True,
)
