"""What a tool kept answering, in words that need no content."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

from loopwatch_alerts.diagnosis.run_index import Try

ANY_RESULT = "result"
MIN_SHARE = 1 / 3  # of a tool's calls; a rarer result is not what it kept getting


class KeptGetting(NamedTuple):
    text: str
    example: Try


def kind_of(tried: Try) -> str:
    """A noun for its outcome that can follow "the same"."""
    if not (outcome := tried.outcome):
        return ANY_RESULT
    if not outcome.failed:
        kinds = {
            "“not ready yet” answer": outcome.waiting,
            "refusal": outcome.declines,
            "empty result": outcome.is_empty,
        }
        return next((kind for kind, fits in kinds.items() if fits), ANY_RESULT)
    kinds = {
        "“no such tool” error": outcome.rejected,
        "“invalid call” error": tried.call.never_ran,
        "failing exit status": outcome.exited,
        "timeout or lost connection": outcome.unclear and outcome.transient,
        "lost or unreadable reply": outcome.unclear,
        "temporary error": outcome.transient,
        "“not found” error": outcome.missing,
        "permanent error": outcome.permanent,
    }
    return next((kind for kind, fits in kinds.items() if fits), "error")


def one(tried: Try) -> str:
    kind = kind_of(tried)
    return f"{'an' if kind[0] in 'aeiou' else 'a'} {kind}"


def kept_getting(tries: Sequence[Try], tool: str | None) -> KeptGetting | None:
    """The most common result, or else the most common kind of result, if that covers more than twice as many."""
    same = _largest_group(tries, tool, lambda each: each.outcome and each.outcome.stable_hash)
    alike = _largest_group(tries, tool, lambda each: (kind := kind_of(each)) != ANY_RESULT and kind)
    group = alike if len(alike) > 2 * len(same) else same
    of_tool = [each for each in tries if group and each.call.name == group[0].call.name]
    if len(group) < max(2, len(of_tool) * MIN_SHARE):
        return None
    first = group[0]
    total = len(of_tool) - (of_tool[-1].outcome is None)  # only the next prompt may show the last one
    what = f"the same {kind_of(first)}" if group is same else one(first)
    often = "each time" if len(group) == total else f"on {len(group):,} of {len(of_tool):,} calls"
    return KeptGetting(f"{first.call.name} gave {what} {often}.", first)


def varied_results(tries: Sequence[Try], tool: str | None) -> KeptGetting | None:
    """For a loop in which no result stands out. The last one stands for them."""
    seen = {each: each.outcome.stable_hash for each in tries if each.call.name == tool and each.outcome}
    if len(results := set(seen.values())) < 2 or None in results:
        return None
    return KeptGetting(f"{tool} gave {len(results):,} different results in {len(seen):,} calls.", list(seen)[-1])


def got_by_duplicates(tries: Sequence[Try], tool: str | None) -> KeptGetting | None:
    """Two results that differ, such as two receipts, are the sign that the work was done twice."""
    first, second = (each.outcome for each in tries[:2]) if len(tries) > 1 else (None, None)
    if first and first.failed and not (second and second.failed):
        return KeptGetting(f"The first try of {tries[0].call.name} ended in {one(tries[0])}.", tries[0])
    if first and second and first.stable_hash and second.stable_hash not in (None, first.stable_hash):
        what = one(tries[1]) if second.failed else "a different result"
        return KeptGetting(f"{tries[1].call.name} gave {what} the second time.", tries[1])
    return kept_getting([each for each in tries if each.call.args_hash == tries[0].call.args_hash], tool)


def _largest_group(tries: Sequence[Try], tool: str | None, key_of: Callable[[Try], Hashable]) -> list[Try]:
    """The alert's own tool comes first, if it repeats at all."""
    groups: dict[Hashable, list[Try]] = defaultdict(list)
    for each in tries:
        if key := key_of(each):
            groups[each.call.name, key].append(each)
    return max(
        groups.values(), key=lambda group: (len(group) > 1 and group[0].call.name == tool, len(group)), default=[]
    )
