"""A day of invented runs, so that the demo's charts and lists have something to show."""

import json
import random
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from loopwatch_alerts.config.judging_settings import JudgingSettings
from loopwatch_alerts.engine.runtime.alerting import Alerting
from loopwatch_alerts.engine.runtime.setup import ActiveSettings
from loopwatch_alerts.model.clock import Clock
from loopwatch_alerts.store.stores import Stores
from loopwatch_collector.extract.span_facts import read_facts
from loopwatch_collector.identity.hashing import Hasher
from loopwatch_collector.model.span import STATUS_ERROR, Span
from loopwatch_collector.store.rows import encode

SLOTS, SLOT_SECONDS = 47, 1800  # the day is divided into half hours
BAD_DEPLOY_SLOT = 34  # from here on, a buggy version of the billing agent runs
AGENTS = {
    "billing-agent": ("claude-sonnet-4-5", ["get_invoice", "get_customer", "list_payments"]),
    "research-agent": ("gpt-4.1", ["web_search", "fetch_page", "summarize_page"]),
    "triage-agent": ("in-house-7b", ["get_ticket", "search_tickets"]),
}


@dataclass
class InventedRun:
    """Builds the spans of one made-up run."""

    rng: random.Random
    service: str
    version: str
    model: str
    now: int  # nanoseconds
    spans: list[Span] = field(default_factory=list)
    prompt: list[Any] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.trace_id, self.root, self.began = self._hex(32), self._hex(16), self.now
        self.tokens = self.rng.randrange(2000, 6000)
        self._append("user", {"type": "text", "content": f"Look into case {self.rng.randrange(1000, 9999)}."})

    def call(self, tool: str, arguments: Any, result: str, errors: tuple[str, ...] = (), shown: bool = True) -> None:
        """A model call that asks for a tool, and one execution for each error and for the result, if any."""
        request = {"type": "tool_call", "id": f"call_{self._hex(24)}", "name": tool, "arguments": arguments}
        self._model_call(request)
        traced = {
            "gen_ai.operation.name": "execute_tool",
            "gen_ai.tool.name": tool,
            "gen_ai.tool.call.id": request["id"],
        }
        for error in (*errors, "") if result else errors:
            self._span(f"execute_tool {tool}", traced, self.rng.lognormvariate(5, 0.7), error)
        if shown:
            self._append("assistant", request)
            self._append("tool", {"type": "tool_call_response", "id": request["id"], "response": result or errors[-1]})
            self.tokens += self.rng.randrange(300, 1500)

    def end(self, error: str = "") -> list[Span]:
        if not error:
            self._model_call({"type": "text", "content": "Here is what I found."})
        attributes = {
            "gen_ai.operation.name": "invoke_agent",
            "gen_ai.agent.name": self.service.removesuffix("-agent"),
            "gen_ai.conversation.id": f"chat-{self._hex(6)}",
            "user.id": f"user-{self.rng.randrange(10, 24)}",
        }
        self._add(self.root, "", "invoke_agent", self.began, attributes, error)
        return self.spans

    def _hex(self, digits: int) -> str:
        return self.rng.randbytes(digits // 2).hex()

    def _append(self, role: str, part: Any) -> None:
        self.prompt.append({"role": role, "parts": [part]})

    def _usage(self) -> dict[str, Any]:
        return {"gen_ai.usage.input_tokens": self.tokens, "gen_ai.usage.output_tokens": self.rng.randrange(40, 260)}

    def _model_call(self, output: Any) -> None:
        attributes = self._usage() | {
            "gen_ai.operation.name": "chat",
            "gen_ai.request.model": self.model,
            "gen_ai.input.messages": json.dumps(self.prompt),
            "gen_ai.output.messages": json.dumps([{"role": "assistant", "parts": [output]}]),
        }
        self._span("chat", attributes, self.rng.uniform(600, 1900))

    def _span(self, name: str, attributes: dict[str, Any], milliseconds: float, error: str = "") -> None:
        began, self.now = self.now, self.now + int(milliseconds * 1e6)
        self._add(self._hex(16), self.root, name, began, attributes, error)

    def _add(self, span_id: str, parent: str, name: str, began: int, attributes: dict[str, Any], error: str) -> None:
        resource = {"service.name": self.service, "service.version": self.version, "deployment.environment": "demo"}
        status = STATUS_ERROR if error else 0
        timing = began, self.now
        self.spans.append(
            Span(
                self.trace_id, span_id, parent, name, *timing, attributes, resource, status=status, status_message=error
            )
        )


class Past:
    """The real engine, with its clock set back and no channels."""

    def __init__(self, stores: Stores, at: float) -> None:
        self._at, self._hasher = at, Hasher()
        clock = Clock(lambda: self._at, lambda: self._at)
        self.alerting = Alerting(stores, ActiveSettings(JudgingSettings(), {}, [], None), "", clock)

    def receive(self, spans: list[Span], at: float) -> None:
        self._at = at
        self.alerting.stores.spans.insert([encode(spans, read_facts(self._hasher, spans))], at)


def _runs(rng: random.Random, slot: int, at: float) -> Iterator[list[Span]]:
    def start(service: str) -> InventedRun:
        version = "2.4.0" if service == "billing-agent" and slot >= BAD_DEPLOY_SLOT else "2.3.1"
        return InventedRun(rng, service, version, AGENTS[service][0], int((at - rng.uniform(40, 200)) * 1e9))

    for _ in range(3 + min(slot, SLOTS - slot + 8) // 4 + rng.randrange(3)):
        run = start(rng.choices(list(AGENTS), [5, 4, 1])[0])
        for number in range(rng.randrange(1, 5)):
            errors = ("503 Service Unavailable",) * 2 if rng.random() < 0.04 else ()
            run.call(rng.choice(AGENTS[run.service][1]), {"id": slot * 10 + number}, f"Record {number}.", errors)
        yield run.end()
    for _ in range({BAD_DEPLOY_SLOT: 6, BAD_DEPLOY_SLOT + 1: 3, BAD_DEPLOY_SLOT + 3: 1}.get(slot, 0)):
        run = start("billing-agent")
        for _ in range(rng.randrange(4, 9)):
            run.call("get_invoice", {"invoice": "INV-2291"}, "", ("Error: column 'due_date' does not exist",))
        yield run.end()
    if slot in (9, 41):
        run = start("research-agent")
        for _ in range(12):
            run.call("web_search", {"query": "quarterly report"}, "10 results.", shown=False)
        yield run.end("GraphRecursionError: Recursion limit of 25 reached")
    if slot == 22:
        run = start("billing-agent")
        for number in (1, 2):
            run.call(
                "send_reminder", {"to": "accounts@example.com", "invoice": "INV-2204"}, f"Sent as message {number}."
            )
        yield run.end()


def invent_history(stores: Stores, now: float) -> None:
    """Stores and judges a day of runs."""
    rng, past = random.Random(7), Past(stores, now - SLOTS * SLOT_SECONDS)
    for slot in range(SLOTS):
        at = now - (SLOTS - slot) * SLOT_SECONDS
        past.receive([span for run in _runs(rng, slot, at) for span in run], at)
        if slot in (9, 22, BAD_DEPLOY_SLOT, BAD_DEPLOY_SLOT + 1, BAD_DEPLOY_SLOT + 3, 41, SLOTS - 1):
            past.alerting.runs.tick()
            past.alerting.periodic_rules.tick()
