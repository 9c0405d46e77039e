"""Judges each model request of many runs: lets it go, adds a notice to it, or answers it."""

import os
import threading
import time
import weakref
from typing import Any

from loopwatch.guard.clients.final_answers import answer_body
from loopwatch.guard.clients.finding import Found, RunIndex
from loopwatch.guard.clients.formats import ModelRequest
from loopwatch.guard.clients.replies import ModelReply
from loopwatch.guard.clients.run import Caller, ClientRun
from loopwatch.guard.ending import RunStopped
from loopwatch.guard.guard import Guard
from loopwatch.guard.large.slices import is_large, off_the_loop
from loopwatch.guard.prompts import plain
from loopwatch_collector.identity.recent import RecentDict
from loopwatch_collector.internal_errors import report_internal_error
from loopwatch_collector.model.facts import Usage

MAX_FINAL_ANSWERS = 3  # in a row; a caller that ignores them would otherwise spin, as they take no time
PERSON_PAUSE = 2  # seconds; a program answers a final answer sooner
MAX_HEARD, MAX_REFUSED = 64, 100
LATEST = 8  # messages, whose size decides whether a request is read on a worker thread


class ClientTurn:
    """One request. If it has an `answer`, give the caller that. Otherwise send it, or its `changed_body` if it has
    one, and then call `read` or `fail`. None of its methods raises."""

    def __init__(self, clients: "ClientGuard", run: ClientRun, request: ModelRequest, is_rewritten: bool) -> None:
        self.guard, self.request, self._is_rewritten = run.guard, request, is_rewritten
        self.notice: str | None = None
        self.answer: str | None = None
        self._clients, self._run, self._reply = clients, run, ModelReply(request.model)
        self._has_reply = False

    @property
    def changed_body(self) -> dict[str, Any] | None:
        if self.notice:
            return self.request.with_notice(self.notice)
        return dict(self.request.body) if self._is_rewritten else None

    @property
    def must_raise(self) -> bool:
        """Whether the caller needs an error in place of the answer."""
        return self.answer is not None and (self.request.needs_json or self._run.refusals > MAX_FINAL_ANSWERS)

    @property
    def usage(self) -> Usage | None:
        """As far as the reply has told."""
        return self._reply.usage

    def read(self, data: Any) -> None:
        """Takes the reply's body, or each event of its stream. With anything else, it only notes that a reply came."""
        try:
            data = plain(data) if hasattr(data, "model_dump") else data
            has_new_id = isinstance(data, dict) and self._reply.read(data)
            if not self._has_reply:
                self._run.note_reply(self._reply, is_paid=self.answer is None)
            if (has_new_id or not self._has_reply) and self._run.reply is self._reply:
                self._clients.list_run(self._run, self.request)
            self._has_reply = True
        except Exception:
            report_internal_error("read a model's reply")

    def fail(self) -> None:
        """The same request may come again."""
        if not self._has_reply:
            self._run.is_asking = False


class ClientGuard:
    """Gives each run a guard with the settings of `guard`."""

    def __init__(self, guard: Guard) -> None:
        self._guard = guard
        self._reset()
        _client_guards.add(self)

    def begin(self, request: ModelRequest, caller: Caller) -> ClientTurn | None:
        """None for a request that can't be read, and after an error of the guard's own. It never raises."""
        return self._decide(self._catch_up(request, caller))

    async def begin_async(self, request: ModelRequest, caller: Caller) -> ClientTurn | None:
        if not is_large(request.items[-LATEST:]):
            return self.begin(request, caller)
        return self._decide(await off_the_loop(lambda: self._catch_up(request, caller)))

    def list_run(self, run: ClientRun, request: ModelRequest) -> None:
        with self._lock:
            self._index.put(run, request)

    def _reset(self) -> None:
        self._lock, self._index = threading.Lock(), RunIndex()
        self._refused = RecentDict[str, ModelRequest](MAX_REFUSED)  # by the id of the guard's answer

    def _catch_up(self, request: ModelRequest, caller: Caller) -> ClientTurn | None:
        try:
            if not request.items:
                return None
            with self._lock:
                found = self._index.find(request, caller)
                run, start = self._run_of(found, request, caller)
                run.is_asking, run.caller = True, caller
                if refused := self._refused[request.stored_history.removeprefix("resp_")]:
                    request, start = request.after(refused), start + len(refused.items)
            orders = run.guard.orders
            orders.source, orders.last_labels = caller.orders, {**orders.last_labels, **caller.labels}
            turn = ClientTurn(self, run, request, refused is not None)
            orders.take_over_task(request.prompt(len(request.items)))
            turn.notice = run.catch_up(request, start)
            if not found.has_history:
                run.guard.forget_calls()  # the same question may be asked many times on purpose, as in sampling
            return turn
        except Exception:
            report_internal_error("find a request's run")
            return None

    def _run_of(self, found: Found, request: ModelRequest, caller: Caller) -> tuple[ClientRun, int]:
        """With the first message that is new to it."""
        (run, start, has_history), size = found, len(request.items)
        said, heard = request.user_text(size - 1), run.heard if run else set()
        is_after_answer = not (run and run.reply and run.reply.call_ids) and _follows_an_answer(request)
        if has_history and said and is_after_answer and (not run or _is_new_task(run, hash(said), caller)):
            start, ended, run = size, run, None
        elif has_history and run and run.new_prompts > 1:  # one of a batch has turned out to be an agent
            ended, run = run, None
        else:
            ended = None
        if ended:
            self._index.remove(ended)
        run = run or ClientRun(self._guard.fresh(self._guard.identity.conversation), caller)
        run.new_prompts = 0 if has_history else run.new_prompts + 1
        run.heard = (heard if len(heard) < MAX_HEARD else set()) | {hash(said)}
        return run, start

    def _decide(self, turn: ClientTurn | None) -> ClientTurn | None:
        if turn is None:
            return None
        run, request = turn._run, turn.request
        try:
            circle = turn.guard.begin_turn("", request.prompt(len(request.items)))
            turn.notice, run.refusals = turn.notice or circle, 0
        except RunStopped as reason:
            turn.notice, turn.answer = None, str(reason)
            run.refusals += 1
            turn.read(answer_body(request, turn.answer))
            if request.api == "responses" and not request.body.get("conversation"):
                self._refused.remember(request.answer_id, request)
        except Exception:
            turn.fail()
            report_internal_error("judge a request")
            return None
        return turn


def _follows_an_answer(request: ModelRequest) -> bool:
    """Whether the messages that users wrote last come after a reply with no tool call, or after nothing."""
    before = next((at for at in range(len(request.items) - 1, -1, -1) if not request.user_text(at)), None)
    return before is None or not any(message.results or message.calls for message in request.messages_at(before))


def _is_new_task(run: ClientRun, said: int, caller: Caller) -> bool:
    """Agents that call tools in plain text get their results as user messages, in the same trace or the same words."""
    if run.refusals:
        return said not in run.heard or bool(run.reply and time.monotonic() - run.reply.ended >= PERSON_PAUSE)
    return said not in run.heard and not (caller.trace_id and caller.trace_id == run.caller.trace_id)


def _reset_all() -> None:
    """A forked child may inherit a lock while it is held."""
    for clients in _client_guards:
        clients._reset()


_client_guards: weakref.WeakSet[ClientGuard] = weakref.WeakSet()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reset_all)
