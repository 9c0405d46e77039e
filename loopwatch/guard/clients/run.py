"""One run, as its requests show it. Its guard learns of each tool call afterwards, from the next request."""

import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from loopwatch.guard.clients.formats import ModelRequest
from loopwatch.guard.clients.replies import ModelReply
from loopwatch.guard.guard import Guard
from loopwatch.guard.orders import OrderSource
from loopwatch_collector.extract.calls import MessageCall, MessageResult

MAX_UNSEEN = 64  # messages that are read of a history that was made elsewhere


@dataclass(frozen=True)
class Caller:
    """What is known of where a request comes from."""

    trace_id: int = 0
    worker: int = 0  # the thread or task
    scope: object = None  # requests of different scopes never share a run
    labels: Mapping[str, Any] = field(default_factory=dict)  # span attributes that a budget may go by
    orders: OrderSource | None = None  # by default, those of this process's service


class _PastTurn(NamedTuple):
    prompt_size: int
    text: str
    calls: list[MessageCall]
    results: list[MessageResult]


class ClientRun:
    def __init__(self, guard: Guard, caller: Caller) -> None:
        self.guard, self.caller = guard, caller
        self.reply: ModelReply | None = None  # the latest
        self.is_asking = False  # a request is on its way, so no other can be this run's next
        self.new_prompts = 0  # in a row, that held no history; 0 once one has
        self.refusals = 0  # in a row
        self.heard: set[int] = set()  # what users have said, also before this run
        self._prompt = 0, 0  # the size and last message of its latest request
        self._notice: str | None = None
        self._unpaid: ModelReply | None = None

    @property
    def prompt_size(self) -> int:
        return self._prompt[0]

    def is_continued_by(self, request: ModelRequest) -> bool:
        size, last = self._prompt
        return 0 < size < len(request.items) and request.is_reply(size) and request.fingerprint(size - 1) == last

    def note_reply(self, reply: ModelReply, is_paid: bool) -> None:
        self.reply, self._unpaid, self.is_asking = reply, reply if is_paid else None, False

    def catch_up(self, request: ModelRequest, start: int) -> str | None:
        """Shows the guard the turns from message `start` on. Returns a notice if the last is part of a loop."""
        guard, size = self.guard, len(request.items)
        prompt = size, request.fingerprint(size - 1)
        if reply := self._unpaid:  # a stream's tokens come last, so they are counted only now
            guard.spend(reply.model, reply.usage)
        elif prompt == self._prompt:  # it failed or was refused, and is sent again
            return self._notice
        self._prompt, self._notice, self._unpaid = prompt, None, None
        stored = self.reply.stored_calls if self.reply and request.stored_history else ()
        turns = list(_turns(request, max(start, size - MAX_UNSEEN), stored))
        seconds = (time.monotonic() - self.reply.ended) / len(turns) if self.reply and turns else 0
        for at, turn in enumerate(turns):
            if at or not self.reply:
                guard.record_turn(request.prompt(turn.prompt_size))
            guard.record_reply(turn.text)
            for call, result in _paired(turn.calls, turn.results):
                notice = guard.record_call(call, result, seconds, is_judged=turn is turns[-1])
                self._notice = self._notice or notice
        return self._notice


def _turns(request: ModelRequest, start: int, stored: Sequence[MessageCall]) -> Iterator[_PastTurn]:
    """The Responses API lists one reply as several items."""
    turn, is_in_reply = _PastTurn(0, "", list(stored), []) if stored else None, False
    for index in range(start, len(request.items)):
        for message in request.messages_at(index):
            if message.role == "assistant":
                if turn and (not is_in_reply or (turn.text and message.text and not turn.calls)):
                    yield turn
                    turn = None
                turn = turn or _PastTurn(index, "", [], [])
                turn = turn._replace(text=turn.text + message.text, calls=[*turn.calls, *message.calls])
            if turn:
                turn.results.extend(message.results)
            is_in_reply = message.role == "assistant"
    if turn:
        yield turn


def _paired(calls: list[MessageCall], results: list[MessageResult]) -> Iterator[tuple[MessageCall, MessageResult]]:
    """Some providers give all the calls of a reply one id, or none. Their results come in the same order."""
    waiting = list(results)
    for call in calls:
        if result := next((each for each in waiting if each.call_id in (call.call_id, "")), None):
            waiting.remove(result)
            yield call, result
