"""The text behind a run's facts. It is fetched only for the spans that are shown, and may have expired."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from loopwatch_collector.extract.dialects import common
from loopwatch_collector.extract.dialects.dialect import ModelContent, ToolContent
from loopwatch_collector.extract.messages import Message
from loopwatch_collector.extract.span_facts import content_of
from loopwatch_collector.identity.jsontext import canonical_json, printable
from loopwatch_collector.model.facts import Request, SpanFacts
from loopwatch_collector.model.run import Call, Execution, Run, Turn
from loopwatch_collector.model.span import Span
from loopwatch_collector.runs.hand_offs import is_hand_off_span

Fetch = Callable[[Iterable[str], Sequence[str]], list[Span]]
_FINISH_KEY = re.compile(r"(finish|stop)_?reasons?$", re.IGNORECASE)
_FINISH_FIELD = re.compile(r'"(?:finish|stop)_?reason": ?"([^"]+)"', re.IGNORECASE)


def as_text(value: Any) -> str | None:
    if value is None:
        return None
    return printable(value) if isinstance(value, str) else canonical_json(value).decode()


class RunContent:
    def __init__(self, run: Run, fetch: Fetch) -> None:
        self._fetch = fetch
        self._spans: dict[str, Span | None] = {}
        self._logs: dict[str, list[Span]] = defaultdict(list)
        self._parsed: dict[str, object] = {}  # by the id of a span or log record; a prompt can be megabytes
        self._next: dict[Turn | None, Turn] = {turn.previous: turn for turn in reversed(run.turns) if turn.previous}

    def fetch(self, spans: Iterable[SpanFacts]) -> None:
        missing = {span.span_id: span.trace_id for span in spans if span.span_id not in self._spans}
        self._spans.update(dict.fromkeys(missing))
        for span in self._fetch(set(missing.values()), list(missing)) if missing else ():
            if span.is_log:
                self._logs[span.parent_id].append(span)
            else:
                self._spans[span.span_id] = span

    def fetch_calls(self, calls: Iterable[Call]) -> None:
        self.fetch(
            span
            for call in calls
            for traced in (*call.executions, *call.blocked, call.turn, self._next.get(call.turn))
            for span in _spans_of(traced)
        )

    def fetch_turns(self, turns: Iterable[Turn | None]) -> None:
        self.fetch(span for turn in turns for span in _spans_of(turn))

    def span(self, facts: SpanFacts) -> Span | None:
        self.fetch([facts])
        return self._spans[facts.span_id]

    def next_turn(self, turn: Turn | None) -> Turn | None:
        return self._next.get(turn)

    def input(self, turn: Turn) -> list[Message] | None:
        return max((content.input for content in self._model(turn) if content.input), key=len, default=None)

    def output(self, turn: Turn) -> list[Message] | None:
        return next((content.output for content in self._model(turn) if content.output), None)

    def definitions(self, turn: Turn) -> list[str]:
        """Of the tools that the model was offered, as JSON text."""
        return [definition for content in self._model(turn) for definition in content.definitions]

    def said(self, turn: Turn) -> str | None:
        output = self.output(turn)
        return as_text("\n".join(each.text for each in output if each.role == "assistant").strip()) if output else None

    def error(self, turn: Turn) -> str | None:
        spans = (self.span(facts) for facts in _spans_of(turn) if facts.failed)
        errors = (": ".join(filter(None, common.error_of(span))) for span in spans if span)
        return as_text(max(errors, key=len, default="") or None)

    def finish_reason(self, turn: Turn) -> str | None:
        """Conventions give it an attribute of its own, or a field in the output."""
        for span in filter(None, map(self.span, _spans_of(turn))):
            for key, value in span.attributes.items():
                if value and _FINISH_KEY.search(key):
                    return as_text(value[0] if isinstance(value, list | tuple) else value)
                if "output" in key and isinstance(value, str) and (field := _FINISH_FIELD.search(value)):
                    return as_text(field[1])
        return None

    def arguments(self, call: Call) -> str | None:
        for execution in (*call.executions, *call.blocked):
            for tool in self._tool(execution):
                if tool.arguments is not None and not is_hand_off_span(tool.name, tool.call_id):
                    return as_text(tool.arguments)
        if call.turn and call.requested and call.turn.model.requests and not call.was_blank:
            return _arguments_among(call, call.turn.model.requests, self.output(call.turn) or ())
        if call.read_by and (prompt := call.read_by.model.prompt):
            last = [each for each in self.input(call.read_by) or () if each.role == "assistant" and each.calls][-1:]
            return _arguments_among(call, prompt.requests, last)
        return None

    def result(self, call: Call, execution: Execution | None = None) -> str | None:
        """As the tool gave it, or else as the model was told it."""
        for ran in [execution] if execution and execution.is_traced else call.executions[-1:]:
            own = next((tool.result for tool in self._tool(ran) if tool.result is not None), None)
            span = self.span(ran.span)
            error = common.error_of(span)[1] if span and common.has_failed(span) else None
            if error or own is not None:
                return as_text(error or own)
        return self.told(call)

    def told(self, call: Call) -> str | None:
        """The result as it stands in the next prompt, or in the response if the provider ran the call."""
        if call.by_provider and call.turn:
            given = (result for message in self.output(call.turn) or () for result in message.results)
            return next((as_text(result.value) for result in given if result.call_id == call.call_id), None)
        following = self._next.get(call.turn)
        prompt = following.model.prompt if following and call.shown else None
        if not following or not prompt or not prompt.answers:
            return None
        results = [result for message in self.input(following) or () for result in message.results]
        for answer, result in zip(reversed(prompt.answers), reversed(results), strict=False):
            if answer.outcome == call.answer and (answer.call_id == call.call_id or not answer.call_id):
                return as_text(result.value)
        return None

    def _parse(self, span: Span) -> object:
        if span.span_id not in self._parsed:
            self._parsed[span.span_id] = content_of(span)
        return self._parsed[span.span_id]

    def _contents(self, traced: Turn | Execution) -> list[object]:
        self.fetch(_spans_of(traced))
        return [self._parse(span) for facts in _spans_of(traced) if (span := self._spans[facts.span_id])]

    def _tool(self, execution: Execution) -> list[ToolContent]:
        return [content for content in self._contents(execution) if isinstance(content, ToolContent)]

    def _model(self, turn: Turn) -> list[ModelContent]:
        contents = [content for content in self._contents(turn) if isinstance(content, ModelContent)]
        for facts in _spans_of(turn):
            logs = sorted(self._logs.get(facts.span_id, ()), key=lambda log: log.start)
            told = [content for log in logs if isinstance(content := self._parse(log), ModelContent)]
            prompt = [message for content in told for message in content.input or ()]
            contents += [ModelContent(input=prompt), *(ModelContent(output=content.output) for content in told)]
        return contents


def _spans_of(traced: Turn | Execution | None) -> tuple[SpanFacts, ...]:
    is_untraced = isinstance(traced, Execution) and not traced.is_traced
    return (traced.span, *traced.duplicate_spans) if traced and not is_untraced else ()


def _arguments_among(call: Call, requests: Sequence[Request], messages: Sequence[Message]) -> str | None:
    asked = [each for message in messages for each in message.calls if each.name]
    for request, each in zip(requests, asked, strict=False):
        if (request.name, request.arguments) == (call.name, call.arguments) and request.call_id in (call.call_id, ""):
            return as_text(each.arguments)
    return None
