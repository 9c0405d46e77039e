"""Says whose spend each model call is: that of the nearest span with the attribute, or else of the resource."""

from collections.abc import Callable, Sequence
from operator import attrgetter

from loopwatch_collector.model.facts import RESOURCE, SpanFacts, Subject
from loopwatch_collector.model.run import Trace, Turn

MAX_DEPTH = 256  # spans; it also ends a cycle of parents
SubjectsOf = Callable[[SpanFacts], Sequence[Subject]]


def attribute_turns(trace: Trace, subjects_of: SubjectsOf = attrgetter("subjects")) -> list[tuple[Subject, ...]]:
    """For each turn, its subject under each attribute that has one.

    With each call, an agent sends the values that the call's open ancestors had at that time. Those win over the
    values that the ancestors end with. They also apply to earlier calls under the same open span.
    """
    if not any(map(subjects_of, trace.spans.values())):
        return [()] * len(trace.turns)
    chains = [_with_ancestors(trace, turn) for turn in trace.turns]
    above: dict[str, dict[str, Subject]] = {}  # by the id of a span that has not arrived
    for chain in chains:
        for each in (each for span in chain for each in subjects_of(span)):
            if each.holder not in ("", RESOURCE) and each.holder not in trace.spans:
                above.setdefault(chain[-1].parent_id, {}).setdefault(each.attribute, each)
    return [_nearest(chain, above.get(chain[-1].parent_id, {}), subjects_of) for chain in chains]


def nearest_names(trace: Trace, name_of: Callable[[SpanFacts], str]) -> list[str | None]:
    """For each turn, its user or its conversation. None where no span of the trace names one."""
    names = set(map(name_of, trace.spans.values())) - {""}
    if len(names) < 2:
        return [next(iter(names), None)] * len(trace.turns)
    return [next(filter(None, map(name_of, _with_ancestors(trace, turn))), "") for turn in trace.turns]


def _with_ancestors(trace: Trace, turn: Turn) -> list[SpanFacts]:
    """The spans of the call, innermost first, and then its ancestors as far as they have arrived."""
    chain = [*sorted(turn.duplicate_spans, key=lambda span: span.end - span.start), turn.span]
    while len(chain) < MAX_DEPTH and (parent := trace.spans.get(chain[-1].parent_id)):
        chain.append(parent)
    return chain


def _nearest(chain: list[SpanFacts], above: dict[str, Subject], subjects_of: SubjectsOf) -> tuple[Subject, ...]:
    found: dict[str, Subject] = {}
    told: dict[str, Subject] = {}
    of_resource: dict[str, Subject] = {}
    for span in chain:
        found = {name: each for name, each in told.items() if each.holder == span.span_id} | found
        for each in subjects_of(span):
            (of_resource if each.holder == RESOURCE else told if each.holder else found).setdefault(
                each.attribute, each
            )
    return tuple((of_resource | above | told | found).values())
