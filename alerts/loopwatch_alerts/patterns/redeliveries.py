"""Finds the jobs that were given the same input and made the same write, minutes apart.

A model words a mail's body or a refund's reason anew each time, so a write has a second key that leaves its prose out.
Writes with one key form a series for as long as each follows the last within ten minutes. Only a series' first twenty
are compared. What goes on for longer is a schedule, a load test or an incident that has its alert, and each further
run of it then costs the same. The series depends on keys and times alone, so a store can tell it without the runs.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

from loopwatch_alerts.patterns.effects import has_idempotency_key
from loopwatch_alerts.patterns.tool_names import is_write, sets_state
from loopwatch_alerts.patterns.writes import SameWrites
from loopwatch_collector.identity.sketches import minhashes

MAX_GAP = 600  # seconds
MAX_COMPARED_WRITES = 20
SCHEDULE_JITTER = 3  # seconds
MIN_SHARED_PROSE = 0.4  # of the words; unrelated texts share only the commonest


class WriteRecord(NamedTuple):
    """One job's write, as a store can hold it."""

    key: str  # the service, the input, the tool and the arguments
    second: int
    trace_id: str


def write_record_of(same: SameWrites, *, in_any_words: bool) -> WriteRecord | None:
    """None for a write that may come again in another job: who knows what changed a state in between?"""
    call, trace, arguments = same.call, same.job.trace, same.target if in_any_words else same.arguments
    if not (arguments and same.job.input and call.turn and call.arguments) or call.arguments.is_empty:
        return None
    if same.is_undone or sets_state(call.name) or has_idempotency_key(call.arguments):
        return None
    key = repr((trace.service, trace.first_call.environment, same.job.input, call.name, arguments))
    return WriteRecord(key, call.turn.span.end // 10**9, call.turn.span.trace_id)


def series_of(records: Iterable[WriteRecord]) -> list[list[WriteRecord]]:
    found: list[list[WriteRecord]] = []
    for each in sorted(records):
        if not found or found[-1][-1].key != each.key or each.second - found[-1][-1].second > MAX_GAP:
            found.append([])
        found[-1].append(each)
    return found


def redelivered(sets: Sequence[SameWrites], is_compared: Callable[[WriteRecord], bool]) -> list[list[SameWrites]]:
    """Each write with its repeats in other jobs: the exact ones, or else those in other words."""
    exact = list(_repeats(sets, is_compared, in_any_words=False))
    taken = {same for repeats in exact for same in repeats}
    reworded = list(_repeats(sets, is_compared, in_any_words=True))
    grown = [repeats for repeats in reworded if not taken.issuperset(repeats)]
    taken = {same for repeats in grown for same in repeats}
    return [*(repeats for repeats in exact if taken.isdisjoint(repeats)), *grown]


def _repeats(
    sets: Iterable[SameWrites], is_compared: Callable[[WriteRecord], bool], *, in_any_words: bool
) -> Iterator[list[SameWrites]]:
    recorded: dict[WriteRecord, list[SameWrites]] = defaultdict(list)
    for same in sets:
        if (record := write_record_of(same, in_any_words=in_any_words)) and is_compared(record):
            recorded[record].append(same)
    for series in series_of(recorded):
        by_sender: list[list[tuple[int, SameWrites]]] = []
        for second, same in ((each.second, same) for each in series[:MAX_COMPARED_WRITES] for same in recorded[each]):
            recent = (each for each in reversed(by_sender) if second - each[-1][0] <= MAX_GAP)
            if earlier := next((each for each in recent if _may_repeat(same, [other for _, other in each])), None):
                earlier.append((second, same))
            else:
                by_sender.append([(second, same)])
        for each in by_sender:
            yield from (part for part in _between_ticks([same for _, same in each]) if len(part) > 1)


def _may_repeat(later: SameWrites, earlier: Sequence[SameWrites]) -> bool:
    """It is another job, and not another user's, and it says the same."""
    job, last = later.job, earlier[-1].job
    if job is last or not any(_says_the_same(later, each) for each in earlier):
        return False
    if job.user and (user := next((each.job.user for each in earlier if each.job.user), None)):
        return job.user == user
    return job.is_anonymous or last.is_anonymous


def _says_the_same(later: SameWrites, earlier: SameWrites) -> bool:
    """Two writes have one target. A job that has read something else may report that, in text that is not alike."""
    one, other = later.call.arguments, earlier.call.arguments
    if (
        later.arguments == earlier.arguments
        or not (one and other)
        or _results_before(later) == _results_before(earlier)
    ):
        return True
    words, other_words, names, other_names = map(minhashes, (one.words, other.words, one.names, other.names))
    is_alike = len(words & other_words) >= MIN_SHARED_PROSE * min(len(words), len(other_words))
    return is_alike and (names <= other_names or other_names <= names)


def _results_before(same: SameWrites) -> set[str | None]:
    """What its job had looked up."""
    earlier = (call for call in same.calls if call.turn_number < same.call.turn_number and not is_write(call.name))
    return {call.outcome.stable_hash for call in earlier if call.outcome}


def _between_ticks(repeats: list[SameWrites]) -> Iterator[list[SameWrites]]:
    """Cuts at each tick of a schedule: jobs that end well, and start the same whole number of minutes apart."""
    minutes = []
    for earlier, later in pairwise(same.job for same in repeats):
        gap = (later.turns[0].span.start - earlier.turns[0].span.start) / 1e9
        is_tick = abs(gap - 60 * round(gap / 60)) <= SCHEDULE_JITTER and not earlier.turns[-1].span.failed
        ended_well = not earlier.turns[-1].model.requests and not ((root := earlier.trace.root) and root.failed)
        minutes.append(round(gap / 60) if is_tick and ended_well else 0)
    is_schedule = max(Counter(filter(None, minutes)).values(), default=0) > 1
    cuts = [at for at, gap in enumerate(minutes, 1) if gap and is_schedule]
    return (repeats[start:end] for start, end in pairwise([0, *cuts, len(repeats)]))
