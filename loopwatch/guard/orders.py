"""Which of the server's orders, if any, applies to a run."""

import time
from collections import deque
from collections.abc import Iterator
from typing import Any, Protocol

from opentelemetry import context, trace

from loopwatch.guard.history import MAX_HISTORY_STEPS
from loopwatch.guard.prompts import PromptView
from loopwatch.sdk.ancestors import value_of
from loopwatch.sdk.guarded_runs import GuardedRun
from loopwatch.sdk.identifying import identified
from loopwatch.sdk.integrations.outlets import current_outlet
from loopwatch.sdk.listener import EVERY_RUN, Listener
from loopwatch_collector.extract.dialects import common
from loopwatch_collector.extract.subjects import subject_in
from loopwatch_collector.identity.call_ids import is_random
from loopwatch_collector.internal_errors import report_internal_error
from loopwatch_collector.model.orders import CALL, GUARDED_RUN, Order, key_of


class OrderSource(Protocol):
    """A service's link to the server. In an agent's own process, that is its `Outlet`."""

    def listen(self) -> Listener | None: ...

    def resource_attributes(self) -> dict[str, Any]: ...

    def applications_tracer(self, name: str) -> trace.Tracer: ...


class OrderedRun(GuardedRun):
    """A guarded run that orders can name, by its own id or by a call that it took over from another worker.

    Orders never name a trace, since other runs may share it.
    """

    def __init__(self) -> None:
        super().__init__()
        self.source: OrderSource | None = None  # for a run of another service than this process's
        self._has_had_prompt = False
        self._own_key = key_of(GUARDED_RUN, self.id)
        self._taken_over: deque[str] = deque(maxlen=MAX_HISTORY_STEPS)

    def take_over(self, call_id: str, tool: str = "") -> None:
        """Only for a call that this run's model did not ask for: a model cache gives two users the same id."""
        if is_random(call_id, tool):
            self._taken_over.append(key_of(CALL, common.label(call_id)))

    def take_over_task(self, prompt: PromptView | None) -> None:
        """The calls that a first prompt holds after the user's last message were made by another worker."""
        if prompt is None or self._has_had_prompt:
            return
        self._has_had_prompt = True
        try:
            for message in reversed(prompt.messages[-MAX_HISTORY_STEPS:]):
                read = prompt.read(message)
                if any(part.role == "user" and not part.results for part in read):
                    return
                for result in (result for part in read for result in part.results):
                    if len(self._taken_over) < MAX_HISTORY_STEPS:
                        self.take_over(result.call_id)
        except Exception:
            report_internal_error("read the calls in a prompt")

    def order(self, conversation: str | None, *, observes: bool) -> Order | None:
        try:
            outlet = self.source or current_outlet()
            listener = outlet.listen() if outlet else None
            is_listening = listener and listener.orders.version
            self.ignores_orders = "observes" if observes else "" if is_listening else "not_listening"
            if not (outlet and listener):
                return None
            if not (known := listener.orders).by_key:
                return None
            subjects = list(self._subjects(known.attributes, outlet, conversation))
            subjects += [listener.seal.subject_key(key) for key in subjects]
            keys = EVERY_RUN, self._own_key, *self._taken_over, *subjects
            matching = [active for key in keys for active in known.by_key.get(key, ())]
            return next((active.order for active in reversed(matching) if active.until > time.monotonic()), None)
        except Exception:
            report_internal_error("look for an order")
            return None

    def _subjects(self, attributes: frozenset[str], outlet: OrderSource, conversation: str | None) -> Iterator[str]:
        for attribute in attributes:
            if attribute == "service":
                names = [common.origin(outlet.resource_attributes())[0]]
            else:
                # OpenInference keeps the user and the session in the context, until a span starts.
                in_context = {key: context.get_value(key) for key in (attribute, "user.id", "session.id")}
                places = identified(), self.last_labels, in_context
                name = next(filter(None, (subject_in(place, attribute) for place in places)), "")
                names = [name or value_of(attribute) or subject_in(outlet.resource_attributes(), attribute)]
                names += [conversation] if conversation and attribute == "conversation" else []
            yield from (key_of(attribute, common.label(name)) for name in names if name)
