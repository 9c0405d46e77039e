"""Judges each model request of many runs: lets it go, adds a notice to it, or answers it."""

import os
import threading
import weakref
from functools import partial
from typing import Any

from loopwatch.guard.clients.final_answers import answer_body
from loopwatch.guard.clients.finding import Found, RunIndex
from loopwatch.guard.clients.formats import ModelRequest
from loopwatch.guard.clients.replies import ModelReply
from loopwatch.guard.clients.run import Caller, ClientRun
from loopwatch.guard.clients.tasks import begins_a_task
from loopwatch.guard.ending import RunStopped
from loopwatch.guard.guard import Guard
from loopwatch.guard.large.slices import is_large, off_the_loop
from loopwatch.guard.prompts import plain
from loopwatch_collector.internal_errors import report_internal_error
from loopwatch_collector.model.facts import Usage

MAX_FINAL_ANSWERS = 3  # in a row; a caller that ignores them would otherwise spin, as they take no time
MAX_REFUSED = 200


class ClientTurn:
    """One request. If it has an `answer`, give the caller that. Otherwise send it, or its `changed_body` if it has
    one, and then call `read` or `fail`. None of its methods raises."""

    def __init__(
        self, clients: "ClientGuard", run: ClientRun, request: ModelRequest, start: int, is_rewritten: bool
    ) -> None:
        self.start = start  # of the messages that are new to its run
        self.repeats_note = False  # it ends on the same words of a framework as the request before
        self.guard, self.request, self._is_rewritten = run.guard, request, is_rewritten
        self.notice: str | None = None
        self.answer: str | None = None
        self._clients, self.run, self._reply = clients, run, ModelReply(request.model, request.may_be_stored)
        self._has_reply = False

    @property
    def changed_body(self) -> dict[str, Any] | None:
        if self.notice:
            return self.request.with_notice(self.notice)
        return dict(self.request.body) if self._is_rewritten else None

    @property
    def must_raise(self) -> bool:
        """Whether the caller needs an error in place of the answer."""
        return self.answer is not None and (not self.request.accepts_text or self.run.refusals > MAX_FINAL_ANSWERS)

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
                self.run.note_reply(self._reply, is_paid=self.answer is None)
            if (has_new_id or not self._has_reply) and self.run.reply is self._reply:
                self._clients.note_reply(self.run, self)
                self.guard.awaits_tools = bool(self._reply.call_ids)
            self._has_reply = True
        except Exception:
            report_internal_error("read a model's reply")

    def fail(self) -> None:
        """The same request may come again."""
        if not self._has_reply:
            self.run.is_asking = False


class ClientGuard:
    """Gives each run a guard with the settings of `guard`."""

    def __init__(self, guard: Guard) -> None:
        self._guard, guard.guards_clients = guard, True
        self._reset()
        _client_guards.add(self)

    def begin(self, request: ModelRequest, caller: Caller) -> ClientTurn | None:
        """None for a request that can't be read, and after an error of the guard's own. It never raises."""
        turn = self._find(request, caller)
        return turn if turn and self._catch_up(turn) and self._decide(turn) else None

    async def begin_async(self, request: ModelRequest, caller: Caller) -> ClientTurn | None:
        if not (turn := self._find(request, caller)):
            return None
        catch_up = partial(self._catch_up, turn)
        has_read = await off_the_loop(catch_up) if is_large(turn.request.items[turn.start :]) else catch_up()
        return turn if has_read and self._decide(turn) else None

    def note_reply(self, run: ClientRun, turn: ClientTurn) -> None:
        request = turn.request
        with self._lock:
            self._index.put(run, request)
            if not request.may_be_stored:
                return
            self._refused.pop((run.caller.scope, request.stored_history), None)
            if turn.answer and run.reply:
                history = request.stored_history if request.body.get("conversation") else run.reply.id
                self._refused[run.caller.scope, history] = request
                if len(self._refused) > MAX_REFUSED:
                    del self._refused[next(iter(self._refused))]

    def _reset(self) -> None:
        self._lock, self._index = threading.Lock(), RunIndex()
        # Refused requests, by the scope and the stored history that lacks them.
        self._refused: dict[tuple[object, str], ModelRequest] = {}

    def _find(self, request: ModelRequest, caller: Caller) -> ClientTurn | None:
        try:
            if not request.items:
                return None
            with self._lock:
                found = self._index.find(request, caller)
                run, start = self._run_of(found, request, caller)
                run.is_asking, run.caller = True, caller
                refused = self._refused.get((caller.scope, request.stored_history))
            # A call with no history may be for another user than the one before.
            orders, earlier = run.guard.orders, run.guard.orders.last_labels if found.has_history else {}
            orders.source, orders.last_labels = caller.orders, {**earlier, **caller.labels}
            # The same may be asked many times on purpose, as in sampling, or as a chat's "next".
            if not found.has_history or (request.said and not (request.answers_calls or request.is_from_teammate)):
                run.guard.forget_calls()
            sent = request.after(refused) if refused else request
            turn = ClientTurn(self, run, sent, start + len(sent.items) - len(request.items), refused is not None)
            turn.repeats_note = bool(request.said) and request.answers_calls and request.said == run.said
            run.said = request.said
            return turn
        except Exception:
            report_internal_error("find a request's run")
            return None

    def _run_of(self, found: Found, request: ModelRequest, caller: Caller) -> tuple[ClientRun, int]:
        """With the first message that is new to it."""
        run, start, has_history = found
        is_new_task = has_history and begins_a_task(request, run, caller)
        # One call of a batch may turn out to be an agent's first.
        if run and (is_new_task or (has_history and run.new_prompts > 1)):
            self._index.remove(run)
            run = None
        run = run or ClientRun(self._guard.fresh(self._guard.identity.conversation), caller)
        run.new_prompts = 0 if has_history else run.new_prompts + 1
        return run, len(request.items) if is_new_task else start

    def _catch_up(self, turn: ClientTurn) -> bool:
        try:
            request = turn.request
            turn.guard.orders.take_over_task(request.prompt(len(request.items)))
            turn.notice = turn.run.catch_up(request, turn.start)
        except Exception:
            turn.fail()
            report_internal_error("read a request")
            return False
        return True

    def _decide(self, turn: ClientTurn) -> bool:
        run, request = turn.run, turn.request
        try:
            circle = turn.guard.begin_turn("", request.prompt(len(request.items), hides_note=turn.repeats_note))
            turn.notice, run.refusals = turn.notice or circle, 0
        except RunStopped as reason:
            turn.notice, turn.answer = None, str(reason)
            run.refusals += 1
            turn.read(answer_body(request, turn.answer))
        except Exception:
            turn.fail()
            report_internal_error("judge a request")
            return False
        return True


def _reset_all() -> None:
    """A forked child may inherit a lock while it is held."""
    for clients in _client_guards:
        clients._reset()


_client_guards: weakref.WeakSet[ClientGuard] = weakref.WeakSet()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reset_all)
