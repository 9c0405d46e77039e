"""Joins what the rules find in a window to what they had found before it."""

from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass, replace

from loopwatch_alerts.engine.lifecycle.alerts import cost_of, ends_of, kind_of, waste_of
from loopwatch_alerts.rules.rule import COUNT, Finding
from loopwatch_collector.model.facts import SpanFacts
from loopwatch_collector.model.run import Task, total_cost

Clue = tuple[str, str, str]  # the kind of finding, and a span of its evidence


def _clues(finding: Finding) -> list[Clue]:
    kind = kind_of(finding.rule, finding.cause)
    return [(kind, span.trace_id, span.span_id) for span in finding.evidence]


@dataclass(eq=False)
class _Earlier:
    """One finding as it was at the cut. It holds no turn, since a turn holds on to all those before it."""

    whole: Finding | None  # None for one that only the window's missing start had caused
    is_live: bool = False  # its task goes on, so its cost can grow
    head: Sequence[SpanFacts] = ()  # the evidence that the window did not find
    shown: frozenset[Clue] = frozenset()  # what the window did find
    shown_count: int = 0
    shown_waste: float = 0.0

    def grown_to(self, found: Finding) -> Finding:
        whole = self.whole
        if whole is None:
            return found
        if self.head and COUNT in whole.summary:  # more of it was seen before, so that reading stands
            found = replace(found, summary=whole.summary, cause=whole.cause, tool=whole.tool)
        return replace(
            found,
            evidence=[*self.head, *found.evidence],
            count=found.count and found.count + (whole.count or 0) - self.shown_count,
            earlier_cost=whole.earlier_cost,
            earlier_waste=whole.earlier_waste - self.shown_waste,
        )


class EarlierFindings:
    def __init__(self) -> None:
        self._all: list[_Earlier] = []
        self._by_clue: dict[Clue, _Earlier] = {}

    def cut(
        self,
        whole: Sequence[Finding],
        whole_tasks: Mapping[str, Task],
        live_tasks: Container[Task | None],
        shown: Sequence[Finding],
        shown_tasks: Mapping[str, Task],
        is_recent: Callable[[str, str], bool],
    ) -> None:
        """A finding that lies wholly in the recent part is left to the window, which may yet disprove it."""

        def lies_in_recent_part(finding: Finding) -> bool:
            return all(is_recent(span.trace_id, span.span_id) for span in finding.evidence)

        unmatched = {index: finding for index, finding in enumerate(shown) if not lies_in_recent_part(finding)}
        position = {clue: index for index, finding in enumerate(shown) for clue in _clues(finding)}
        self._all, self._by_clue = [], {}
        for finding in whole:
            index = next((position[clue] for clue in _clues(finding) if clue in position), -1)
            unmatched.pop(index, None)
            if lies_in_recent_part(finding):
                continue
            cost = cost_of(finding, whole_tasks)
            bare = replace(finding, earlier_cost=0.0)
            kept = replace(
                finding,
                evidence=ends_of(finding.evidence),
                wasted=None if waste_of(finding, cost) is None else (),
                earlier_cost=(cost or 0) - (cost_of(bare, shown_tasks) or 0),
                earlier_waste=waste_of(finding, cost) or 0.0,
            )
            is_live = any(whole_tasks.get(span.trace_id) in live_tasks for span in finding.evidence)
            self._keep(_Earlier(kept, is_live), finding, shown[index] if index >= 0 else None)
        for finding in unmatched.values():
            self._keep(_Earlier(None), finding, finding)

    def _keep(self, earlier: _Earlier, whole: Finding, shown: Finding | None) -> None:
        if shown:
            earlier.shown, earlier.shown_count = frozenset(_clues(shown)), shown.count or 0
            earlier.shown_waste = total_cost(shown.wasted or ()) or 0.0
            unseen = [
                span for span, clue in zip(whole.evidence, _clues(whole), strict=True) if clue not in earlier.shown
            ]
            earlier.head = ends_of(unseen)
        if shown or earlier.is_live:
            self._all.append(earlier)
        self._by_clue |= dict.fromkeys(earlier.shown or _clues(earlier.whole or whole), earlier)

    def joined_with(self, found: Sequence[Finding]) -> tuple[list[Finding], bool]:
        """The findings of the whole run that can have changed, and whether they are sure."""
        joined, is_sure = [], True
        matched: set[_Earlier] = set()
        for finding in found:
            clues = _clues(finding)
            related = list(dict.fromkeys(self._by_clue[clue] for clue in clues if clue in self._by_clue))
            if not related:
                joined.append(finding)
            elif len(related) > 1 or (earlier := related[0]) in matched or not earlier.shown:
                is_sure = False  # incidents have merged, split or come back
            else:
                matched.add(earlier)
                if earlier.is_live or earlier.shown != set(clues) or earlier.shown_count != (finding.count or 0):
                    joined.append(earlier.grown_to(finding))
        for earlier in self._all:
            if earlier not in matched and earlier.whole:
                is_sure &= not earlier.shown
                joined += [earlier.whole] if earlier.is_live else []
        return joined, is_sure
