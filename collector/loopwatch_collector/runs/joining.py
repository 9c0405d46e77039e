"""Finds the traces that belong to one run. They are joined by ids, never by similar text.

Some instrumentors lose the ids in a streamed reply. Later prompts still hold them, which joins all turns but the first.
That one has no id at all, so it is paired with one later trace whose prompt carries on exactly the same request.
"""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence

from loopwatch_collector.identity.call_ids import is_random
from loopwatch_collector.model.facts import ModelCall, UserText
from loopwatch_collector.model.run import Trace
from loopwatch_collector.runs.connected import connected

RUN_IDLE_TIMEOUT = 30 * 60 * 10**9  # after this long a silence, the same conversation is a new run
CONVERSATION, CALL, RESPONSE, GUARDED, OPENING = "c", "i", "r", "g", "o"
# What code sends when nobody has set an id. Everyone shares it, so it joins only the traces of one named user.
PLACEHOLDERS = re.compile(
    r"(?:default|unknown|anonymous|global)(?:[ _-]?(?:session|thread|conversation|chat|user))?(?:[ _-]?id)?"
    r"|none|null|nil|undefined|n/a|0{8}[0-]*",
    re.IGNORECASE,
)


def join_keys(trace: Trace) -> tuple[set[str], set[str]]:
    """Each begins with its kind. With those that other runs may hold too: openings, and ids of results from before
    the user's message."""
    keys = set()
    for name in {span.conversation for span in trace.spans.values()} - {""}:
        if not PLACEHOLDERS.fullmatch(name):
            keys.add(f"{CONVERSATION}{trace.service} {name}")
        elif trace.user:
            keys.add(f"{CONVERSATION}{trace.service} {name} {trace.user}")
    ids = set()
    quoted: set[str] = set()
    for span in trace.spans.values():
        if span.tool and span.tool.call_id not in ids and is_random(span.tool.call_id, span.tool.name):
            ids.add(span.tool.call_id)
        if span.caller and span.guarded_run:  # a gateway has followed the run, whatever its ids are like
            keys.add(f"{GUARDED}{trace.service} {span.guarded_run}")
        if model := span.model:
            if model.earlier_call:
                ids.add(model.earlier_call)
            if model.response_id and is_random(model.response_id):
                keys.add(f"{RESPONSE}{trace.service} {model.response_id}")
            for request in model.requests or ():
                if is_random(request.call_id, request.name):
                    ids.add(request.call_id)
            if (prompt := model.prompt) and prompt.answers:
                into = quoted if prompt.users and prompt.users[-1].unanswered else ids
                for answer in prompt.answers:
                    if answer.call_id not in ids and is_random(answer.call_id, answer.tool):
                        into.add(answer.call_id)
    quoted_keys = {f"{CALL}{trace.service} {call_id}" for call_id in quoted - ids}
    quoted_keys.update(filter(None, (_opening_asked(trace), _opening_continued(trace))))
    return keys | quoted_keys | {f"{CALL}{trace.service} {call_id}" for call_id in ids}, quoted_keys


def ids_among(keys: set[str]) -> set[str]:
    """The keys that were drawn for one run."""
    return {key for key in keys if key[0] not in (CONVERSATION, OPENING)}


def _lone_model_call(trace: Trace) -> list[ModelCall]:
    """What each span says of the trace's one model call. Empty if it has more, or anything better to be joined by."""
    calls = []
    for span in trace.spans.values():
        if span.tool or span.agent or span.conversation or span.caller:
            return []
        if span.model and span.model.prompt:
            calls.append(span.model)
    return calls if len({call.prompt.calls for call in calls if call.prompt}) == 1 else []


def _opening_asked(trace: Trace) -> str:
    """For a trace whose model answered the user's message with calls whose ids are lost."""
    calls = _lone_model_call(trace)
    if any(request.call_id for call in calls for request in call.requests or ()):
        return ""
    for call in calls:
        if call.asks_for_tools and call.prompt and call.prompt.users and call.prompt.users[-1].unanswered:
            return _opening(trace, calls, call.prompt.users[-1], call.prompt.calls)
    return ""


def _opening_continued(trace: Trace) -> str:
    """For a trace whose prompt holds the results of the first calls since the user's message."""
    calls = _lone_model_call(trace)
    for call in calls:
        prompt = call.prompt
        is_second_turn = prompt and prompt.users and not (prompt.users[-1].unanswered or call.earlier_call)
        if prompt and is_second_turn and any(is_random(each.call_id, each.name) for each in prompt.requests):
            return _opening(trace, calls, prompt.users[-1], prompt.calls - len(prompt.requests))
    return ""


def _opening(trace: Trace, calls: list[ModelCall], said: UserText, calls_before: int) -> str:
    agent = min((call.prefix.hash for call in calls if call.prefix), default="")  # two spans of a call may differ
    return f"{OPENING}{trace.service} {trace.user} {agent} {said.hash} {said.nth} {calls_before}"


def join(traces: Sequence[Trace]) -> list[list[Trace]]:
    in_order = sorted(traces, key=lambda trace: (trace.start, trace.trace_id))
    return connected(in_order, [*_links(in_order), *_opening_links(in_order)])


def _links(in_order: list[Trace]) -> Iterator[tuple[int, int]]:
    latest: dict[tuple[str, str, str], int] = {}  # for each key, user and caller, the trace that ended last
    shared, of_several_callers = _shared_conversations(in_order), _keys_of_several_callers(in_order)
    # An id that no trace made is that of an example, which the prompts of all users may share.
    examples = {key for trace in in_order for key in trace.quoted_keys}
    for trace in in_order if examples else ():
        examples -= trace.own_keys
    for index, trace in enumerate(in_order):
        for key in trace.keys - examples:
            own = key, trace.user if key in shared else "", trace.caller if key in of_several_callers else ""
            earlier = latest.setdefault(own, index)
            if earlier != index:
                if trace.start - in_order[earlier].end <= RUN_IDLE_TIMEOUT:
                    yield index, earlier
                if trace.end > in_order[earlier].end:
                    latest[own] = index


def _opening_links(in_order: list[Trace]) -> Iterator[tuple[int, int]]:
    """Each first turn gets one second turn, so runs on the same request stay apart. The latest is the likeliest."""
    waiting: dict[str, list[int]] = defaultdict(list)
    for index, trace in enumerate(in_order):
        if not any(key[0] == OPENING for key in trace.quoted_keys):
            continue
        if asked := _opening_asked(trace):
            waiting[asked].append(index)
            continue
        firsts = waiting[_opening_continued(trace)]
        for first in reversed(firsts):
            answered = in_order[first].first_call.end
            if 0 <= trace.first_call.end - answered <= RUN_IDLE_TIMEOUT:
                firsts.remove(first)
                yield index, first
                break


def _keys_of_several_callers(traces: list[Trace]) -> set[str]:
    """A gateway's cache gives several callers the same ids, and they may choose the same conversation id."""
    callers: dict[str, set[str]] = defaultdict(set)
    for trace in traces:
        if caller := trace.caller:
            for key in trace.keys:
                callers[key].add(caller)
    return {key for key, named in callers.items() if len(named) > 1}


def _shared_conversations(traces: list[Trace]) -> set[str]:
    """The keys that several users have, as in a group chat or under a constant id. Each user's runs are their own."""
    users: dict[str, set[str]] = defaultdict(set)
    for trace in traces:
        if trace.conversation and (user := trace.user):
            for key in trace.keys:
                if key[0] == CONVERSATION:
                    users[key].add(user)
    return {key for key, named in users.items() if len(named) > 1}
