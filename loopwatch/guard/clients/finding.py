"""Finds the run that a request continues.

In this order: by the stored response that it names, by a call id in its history that only one run was given, by the
messages that it begins with, and by its trace. In doubt it finds none, since a wrong run could stop a neighbour.
"""

from collections import OrderedDict
from collections.abc import Hashable, Iterable, Iterator
from typing import NamedTuple

from loopwatch.guard.circles import MAX_MOVES
from loopwatch.guard.clients.formats import MAX_UNSEEN, ModelRequest
from loopwatch.guard.clients.run import Caller, ClientRun
from loopwatch_collector.identity.call_ids import is_random

MAX_TURNS = 20_000  # of all runs, at about 5 KB each; a run that is forgotten is read again from its next request
MAX_ALIKE = 64  # runs under one key


class Found(NamedTuple):
    run: ClientRun | None
    start: int  # of the messages that the run has not seen; with no run, of those since the user's last
    has_history: bool = True


class RunIndex:
    """It is not thread-safe."""

    def __init__(self) -> None:
        self._runs: dict[Hashable, list[ClientRun]] = {}
        self._keys: OrderedDict[ClientRun, list[Hashable]] = OrderedDict()
        self._weights: dict[ClientRun, int] = {}
        self._total_weight = 0

    def find(self, request: ModelRequest, caller: Caller) -> Found:
        def best(runs: Iterable[ClientRun]) -> ClientRun | None:
            """Two users may send the same messages, and a cache may give them the same ids."""
            idle = [run for run in runs if not run.is_asking]
            return max(reversed(idle), key=lambda run: _likeness(run, request, caller), default=None)

        if stored := request.stored_history:
            return Found(best(self._under(caller, "stored", stored)), 0)
        replies = []
        for start in _reply_starts(request):
            replies.append(start)
            for call_id in _random_ids(request, start):
                if run := best(self._under(caller, "call", call_id)):
                    return Found(run, start)
        alike = self._under(caller, "opening", request.opening)
        if run := best(run for run in alike if run.is_continued_by(request)):
            return Found(run, run.prompt_size)
        if not replies:
            after = self._under(caller, "trace", caller.trace_id, request.agent)
            run = best(run for run in after if _may_ask_anew(run, caller))
            return Found(run, len(request.items), has_history=False)
        # Its history is trimmed, or ends on a note that the next request drops.
        if not any(_random_ids(request, replies[0])):
            waiting = (run for run in alike if run.reply and run.reply.call_ids and request.said in ("", run.said))
            near = (run for run in waiting if _is_near(run.caller, caller) and run.agent == request.agent)
            if run := best(near):
                return Found(run, replies[0])
        return Found(None, replies[-1])

    def put(self, run: ClientRun, request: ModelRequest) -> None:
        """Lists the run under what its next request may hold, and under nothing else."""
        reply, caller, run.agent = run.reply, run.caller, request.agent
        ids = filter(is_random, reply.call_ids if reply else ())
        keys: list[tuple[object, ...]] = [("call", each) for each in ids] or [("opening", request.opening)]
        if request.may_be_stored and reply:
            keys.append(("stored", reply.id))
            if request.body.get("conversation"):
                keys.append(("stored", request.stored_history))
        if run.new_prompts and caller.trace_id:
            keys.append(("trace", caller.trace_id, request.agent))
        self.add(run, keys, replaces=not run.refusals)

    def add(self, run: ClientRun, keys: Iterable[tuple[object, ...]], replaces: bool) -> None:
        """A refused run keeps its earlier keys too, since it may send the same request again."""
        earlier = self.remove(run)
        self._keys[run] = list(dict.fromkeys([*((run.caller.scope, *key) for key in keys), *earlier * (not replaces)]))
        del self._keys[run][MAX_ALIKE:]
        for key in self._keys[run]:
            self._runs.setdefault(key, []).append(run)
            if len(self._runs[key]) > MAX_ALIKE:
                self._keys[self._runs[key].pop(0)].remove(key)
        self._weights[run] = 2 + min(run.turns, MAX_MOVES)
        self._total_weight += self._weights[run]
        while self._total_weight > MAX_TURNS:
            self.remove(next(iter(self._keys)))

    def remove(self, run: ClientRun) -> list[Hashable]:
        keys = self._keys.pop(run, [])
        self._total_weight -= self._weights.pop(run, 0)
        for key in keys:
            self._runs[key].remove(run)
            if not self._runs[key]:
                del self._runs[key]
        return keys

    def _under(self, caller: Caller, *key: object) -> list[ClientRun]:
        return self._runs.get((caller.scope, *key), [])


def _likeness(run: ClientRun, request: ModelRequest, caller: Caller) -> tuple[int, ...]:
    is_near = run.caller.trace_id == caller.trace_id, run.caller.worker == caller.worker
    return run.is_continued_by(request), *is_near, not run.refusals, run.prompt_size


def _reply_starts(request: ModelRequest) -> Iterator[int]:
    """Where the model's replies begin, the latest first, back to the user's message that it was working on."""
    size, has_reply = len(request.items), False
    for index in range(size - 1, max(size - MAX_UNSEEN, 0) - 1, -1):
        if request.is_reply(index):
            has_reply = True
            if request.api != "responses" or not (index and request.is_reply(index - 1)):
                yield index
        elif has_reply and request.user_text(index):
            return


def _random_ids(request: ModelRequest, start: int) -> Iterator[str]:
    for index in range(start, len(request.items)):
        if not request.is_reply(index):
            return
        calls = (call for message in request.messages_at(index) for call in message.calls)
        yield from (call.call_id for call in calls if is_random(call.call_id))


def _is_near(one: Caller, other: Caller) -> bool:
    return bool(one.worker) and one.worker == other.worker


def _may_ask_anew(run: ClientRun, caller: Caller) -> bool:
    """A run that waits for its tools is another agent, unless it is this worker's own."""
    return not (run.reply and run.reply.call_ids) or _is_near(run.caller, caller)
