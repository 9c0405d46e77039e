"""The same write goes through twice, or may have, and nobody asked for it again."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from loopwatch_alerts.patterns.jobs import Job
from loopwatch_alerts.patterns.redeliveries import WriteRecord, redelivered, write_record_of
from loopwatch_alerts.patterns.writes import SameWrites, Write, same_writes, started_over
from loopwatch_alerts.rules import duplicate_call
from loopwatch_alerts.rules.rule import Cause, Context, Finding, Rule, ToolCounter
from loopwatch_alerts.rules.tuning import RuleSettings, Tuning, Tunings
from loopwatch_collector.identity.call_ids import is_random
from loopwatch_collector.model.run import Run
from loopwatch_collector.runs.continuity import UNNAMED


class DuplicateWriteSettings(RuleSettings):
    across_runs: bool = True


REDELIVERED = "redelivered"
CAUSES = {
    REDELIVERED: Cause(
        "The same input came again within ten minutes, and led to the same write.",
        "A queue, a webhook or a client delivered one job again. Record the ids of handled jobs, and give the write "
        "an idempotency key that is made from the job's id.",
    ),
    "unclear_error": Cause(
        "The first attempt timed out, or its reply could not be read, so it may have gone through.",
        "Check whether it happened twice. After such an error, look before writing again, or give the write an "
        "idempotency key.",
    ),
    "delegated_again": Cause(
        "An agent that was handed a task made a write that the run had already made.",
        "Have a sub-agent report what it changed, so that the work is not handed out again, and give the write an "
        "idempotency key.",
    ),
    "turn_retried": Cause(
        "The task started over: the later prompt no longer holds the first write.",
        "Retry the failed model call and not the whole task, and give the write an idempotency key.",
    ),
    "model_asked_again": Cause(
        "The model, or a teammate, asked again.",
        "Confirm success plainly in the result, and give the write an idempotency key.",
    ),
    "unknown": Cause(
        "The prompts can't be seen.", "Give the write an idempotency key, and capture prompts to learn the cause."
    ),
}


def judge(runs: Sequence[Run], context: Context) -> Iterator[Finding]:
    sets = [same for run in runs for same in _watched(run, context.policy)]
    across = redelivered([same for same in sets if _crosses_runs(same, context.policy)], context.is_compared)
    taken = {same for repeats in across for same in repeats}
    incidents: dict[tuple[Job, str], list[list[Write]]] = defaultdict(list)
    later_jobs: dict[Job, dict[Job, None]] = defaultdict(dict)
    for repeats in [*across, *([same] for same in sets if same not in taken and len(same.writes) > 1)]:
        first = repeats[0]
        if len(writes := _unexplained(repeats, context)) > 1:
            incidents[first.job, REDELIVERED if len(repeats) > 1 else _cause(*writes[:2])].append(writes)
            later_jobs[first.job] |= dict.fromkeys(same.job for same in repeats[1:])
    for (job, cause), found in incidents.items():
        yield _finding(job, cause, found, list(later_jobs[job]) if cause == REDELIVERED else [])


def write_records_in(run: Run, policy: Tunings) -> list[WriteRecord]:
    """The writes that `judge` would compare with those of other runs."""
    sets = [same for same in _watched(run, policy) if _crosses_runs(same, policy)]
    records = (write_record_of(same, in_any_words=in_any_words) for same in sets for in_any_words in (False, True))
    return list(filter(None, records))


def _watched(run: Run, policy: Tunings) -> list[SameWrites]:
    services = {call.name: call.service for call in run.calls}

    def tuning_of(tool: str) -> Tuning:
        return policy.tuning(services.get(tool, run.service), tool)

    return [same for same in same_writes(run, tuning_of) if tuning_of(same.call.name).is_on(RULE.name)]


def _crosses_runs(same: SameWrites, policy: Tunings) -> bool:
    return policy.tuning(same.call.service, same.call.name).settings(RULE.name, DuplicateWriteSettings).across_runs


def _unexplained(repeats: Sequence[SameWrites], context: Context) -> list[Write]:
    """Without an id that ran again, which is `duplicate_id`'s, and the copies that are `duplicate_call`'s."""
    service, name = repeats[0].call.service, repeats[0].call.name
    copies_are_watched = context.policy.tuning(service, name).is_on(duplicate_call.RULE.name)
    kept, done_ids = [], set()
    for same in repeats:
        first_in = {write.response: write.call for write in reversed(same.writes)}
        for write in same.writes:
            call, response = write.call, write.response
            is_copy = copies_are_watched and response is not None and first_in[response] is not call
            if not is_copy and call.call_id not in done_ids:
                kept.append(write)
            if not write.unclear and is_random(call.call_id, name) and service not in context.reusing_ids:
                done_ids.add(call.call_id)
    return kept


def _cause(first: Write, second: Write) -> str:
    one, other = first.call.turn, second.call.turn
    if first.unclear:
        return "unclear_error"
    if one and one is other:
        return "model_asked_again"
    if not (one and other and one.model.prompt and other.model.prompt):
        return "unknown"
    if one.user_turn != other.user_turn:
        return "delegated_again"
    if first.call.agent != second.call.agent and not first.call.agent.startswith(UNNAMED):
        return "model_asked_again"
    return "turn_retried" if started_over(first.call, second.call) else "model_asked_again"


def _finding(job: Job, cause: str, sets: list[list[Write]], later_jobs: list[Job]) -> Finding:
    worst = max(sets, key=len)
    name = worst[0].call.name
    did = "may have gone through" if any(write.unclear for write in worst) else "succeeded"
    where = ", in runs that got the same input" if later_jobs else ""
    is_reworded = cause == REDELIVERED and len({write.call.args_hash for write in worst}) > 1
    arguments = "the same arguments" + (" apart from their wording" if is_reworded else "")
    others = f", and {len(sets) - 1} more did too" if len(sets) > 1 else ""
    asked_again = (w.call.turn for each in sets for w in each if w.call.turn and w.call.turn is not each[0].call.turn)
    return Finding(
        RULE.name,
        worst[0].call.service,
        f"The write {name} {did} {len(worst)} times with {arguments}{where}{others}.",
        [write.span for writes in (worst, *(each for each in sets if each is not worst)) for write in writes],
        name,
        len(worst),
        cause,
        wasted=[turn for later in later_jobs for turn in later.turns] or list(dict.fromkeys(asked_again)),
        # Until the next prompt shows it, the result may be an error or follow an unseen user message.
        # Until a job's outermost span has come, it may be another user's, or a part of another job.
        tentative=not all(write.call.outcome and write.call.turn for write in worst[:2])
        or any(not each.trace.root for later in later_jobs for each in (job, later)),
    )


RULE = Rule(
    "duplicate_write",
    "Duplicate write",
    "A write goes through twice with the same arguments, or may have, and nobody asked for it again.",
    "warning",
    judge,
    causes=CAUSES,
    settings=DuplicateWriteSettings,
    per_tool=True,
    counter=ToolCounter("duplicate_writes", "Writes found to have gone through twice."),
    count_label="Writes",
    mark="duplicate",
    chart="duplicates",
    is_trouble=True,
)
