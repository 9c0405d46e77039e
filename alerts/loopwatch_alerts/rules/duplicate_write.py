"""A write succeeds twice with the same arguments under different call ids, with no new user message between."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from loopwatch_alerts.patterns.tool_names import may_repeat, sets_state, undoes
from loopwatch_alerts.rules.rule import COUNT, Cause, Context, Finding, Rule, ToolCounter
from loopwatch_collector.identity.call_ids import is_random
from loopwatch_collector.identity.hashing import without_fields
from loopwatch_collector.model.run import Call, Run
from loopwatch_collector.runs.continuity import UNNAMED

CAUSES = {
    "turn_retried": Cause(
        "The task started over: the later prompt no longer holds the first write.",
        "Retry the failed model call and not the whole task, and give the write an idempotency key.",
    ),
    "model_asked_again": Cause(
        "The model asked again, after the first result or in the same response.",
        "Confirm success plainly in the result, drop repeats within a response, and give the write an idempotency key.",
    ),
    "unknown": Cause(
        "The prompts can't be seen.", "Give the write an idempotency key, and capture prompts to learn the cause."
    ),
}


def judge(runs: Sequence[Run], context: Context) -> Iterator[Finding]:
    for run in runs:
        incidents: dict[tuple[int, str], list[list[Call]]] = defaultdict(list)
        for same in _same_writes(run, context):
            if len(same) > 1:
                incidents[_user_turn(same[0]), _cause(same[0], same[1])].append(same)
        for (_, cause), sets in incidents.items():
            worst = max(sets, key=len)
            others = f", and {len(sets) - 1} more did too" if len(sets) > 1 else ""
            yield Finding(
                RULE.name,
                run.service,
                f"The write {worst[0].name} succeeded {COUNT} times with the same arguments{others}.",
                [call.span for same in (worst, *(each for each in sets if each is not worst)) for call in same],
                worst[0].name,
                len(worst),
                cause,
                wasted=list({c.turn: None for same in sets for c in same if c.turn and c.turn is not same[0].turn}),
                # Until the next prompt shows it, the result may be an error or follow an unseen user message.
                tentative=not all(call.outcome and call.turn for call in worst[:2]),
            )


def _same_writes(run: Run, context: Context) -> list[list[Call]]:
    found: list[list[Call]] = []
    latest: dict[tuple[int, str, str], list[Call]] = {}
    last_write: dict[int, Call] = {}
    undone_at: dict[int, int] = {}
    handled_ids = set()
    for call in run.calls:
        tuning = context.policy.tuning(run.service, call.name)
        if not tuning.writes or not _succeeded(call):
            continue
        repeated_id = is_random(call.call_id, call.name) and (call.call_id, call.args_hash) in handled_ids
        handled_ids.add((call.call_id, call.args_hash))
        is_for_duplicate_id = repeated_id and run.service not in context.reusing_ids
        watched = tuning.is_on(RULE.name) and not may_repeat(call.name, call.arguments)
        if call.arguments and watched and not is_for_duplicate_id:
            key = _user_turn(call), call.name, without_fields(call.arguments, tuning.ignore_arguments)
            same = latest.get(key)
            if same and not undoes(call.name) and same[-1].turn_number < undone_at.get(_user_turn(call), 0):
                same = None
            if same is None or (
                sets_state(call.name) and (call.after_gap or last_write[_user_turn(call)] is not same[-1])
            ):
                found.append(same := [])
                latest[key] = same
            same.append(call)
        last_write[_user_turn(call)] = call
        if undoes(call.name):  # what it took away may rightly be made again
            undone_at[_user_turn(call)] = call.turn_number
    return found


def _user_turn(call: Call) -> int:
    return call.turn.user_turn if call.turn else call.segment


def _succeeded(call: Call) -> bool:
    outcome = call.outcome
    return bool(call.runs) and not (outcome and outcome.failed)


def _cause(first: Call, second: Call) -> str:
    before, after = (call.turn.model.prompt if call.turn else None for call in (first, second))
    if first.turn and first.turn is second.turn:
        return "model_asked_again"
    if not before or not after:
        return "unknown"
    if first.agent != second.agent and not first.agent.startswith(UNNAMED):
        return "model_asked_again"
    return "turn_retried" if after.size <= before.size and after.answers == before.answers else "model_asked_again"


RULE = Rule(
    "duplicate_write",
    "Duplicate write",
    "A write succeeds twice with the same arguments, with no new user message between.",
    "warning",
    judge,
    causes=CAUSES,
    per_tool=True,
    counter=ToolCounter("duplicate_writes", "Writes found to have succeeded twice."),
    count_label="Writes",
    mark="duplicate",
    chart="duplicates",
    is_trouble=True,
)
