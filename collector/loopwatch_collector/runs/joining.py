"""Finds the traces that belong to one run. They are joined by ids alone, never by similar text."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence

from loopwatch_collector.identity.call_ids import is_random
from loopwatch_collector.model.run import Trace
from loopwatch_collector.runs.connected import connected

RUN_IDLE_TIMEOUT = 30 * 60 * 10**9  # after this long a silence, the same conversation is a new run
CONVERSATION, CALL, RESPONSE = "c", "i", "r"
# What code sends when nobody has set an id. Everyone shares it, so it joins only the traces of one named user.
PLACEHOLDERS = re.compile(
    r"(?:default|unknown|anonymous|global)(?:[ _-]?(?:session|thread|conversation|chat|user))?(?:[ _-]?id)?"
    r"|none|null|nil|undefined|n/a|0{8}[0-]*",
    re.IGNORECASE,
)


def join_keys(trace: Trace) -> tuple[set[str], set[str]]:
    """Each begins with its kind. With those that are only quoted: ids of results from before the user's message."""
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
        if model := span.model:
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
    return keys | quoted_keys | {f"{CALL}{trace.service} {call_id}" for call_id in ids}, quoted_keys


def join(traces: Sequence[Trace]) -> list[list[Trace]]:
    in_order = sorted(traces, key=lambda trace: (trace.start, trace.trace_id))
    return connected(in_order, _links(in_order))


def _links(in_order: list[Trace]) -> Iterator[tuple[int, int]]:
    latest: dict[tuple[str, str], int] = {}  # for each key and user, the trace that ended last
    shared = _shared_conversations(in_order)
    # An id that no trace made is that of an example, which the prompts of all users may share.
    examples = {key for trace in in_order for key in trace.quoted_keys}
    for trace in in_order if examples else ():
        examples -= trace.own_keys
    for index, trace in enumerate(in_order):
        for key in trace.keys - examples:
            own = key, trace.user if key in shared else ""
            earlier = latest.setdefault(own, index)
            if earlier != index:
                if trace.start - in_order[earlier].end <= RUN_IDLE_TIMEOUT:
                    yield index, earlier
                if trace.end > in_order[earlier].end:
                    latest[own] = index


def _shared_conversations(traces: list[Trace]) -> set[str]:
    """The keys that several users have, as in a group chat or under a constant id. Each user's runs are their own."""
    users: dict[str, set[str]] = defaultdict(set)
    for trace in traces:
        if trace.conversation and (user := trace.user):
            for key in trace.keys:
                if key[0] == CONVERSATION:
                    users[key].add(user)
    return {key for key, named in users.items() if len(named) > 1}
