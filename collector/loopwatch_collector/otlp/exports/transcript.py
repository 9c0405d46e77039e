"""Makes spans of what a command-line agent did about one prompt.

A transcript doesn't say what each request held, so a model call has for its input only what the user just said.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from loopwatch_collector.model.span import STATUS_ERROR, Span
from loopwatch_collector.otlp.exports.reader import KIND, Object, as_text, attributes_of, span_id, trace_id


@dataclass
class Work:
    """One agent's work on one prompt. A sub-agent's is in the trace of the prompt that it serves."""

    prompt_id: str
    session: str
    agent: str
    resource: Object
    start: int
    sub_agent_id: str = ""
    heard: str = ""  # what the user said since the last model call
    _task: str = ""
    _end: int = 0
    _running: dict[str, tuple[str, Any, int]] = field(default_factory=dict)  # by call id: tool, arguments and start

    def model_call(self, key: str, start: int, end: int, provider: str, reply: Object) -> Span:
        prompt = [{"role": "user", "content": self.heard}] if self.heard else None
        self._task, self.heard = self._task or self.heard, ""
        fields = {KIND: "LLM", "llm.provider": provider, "llm.model_name": reply.get("model")}
        name = f"chat {as_text(reply.get('model'))}"
        return self._span(key, name, min(start, end - 1), end, fields | {"input.value": prompt, "output.value": reply})

    def start_tool(self, call_id: str, name: str, arguments: Any, time: int) -> None:
        self._running[call_id] = name, arguments, time

    def end_tool(self, call_id: str, result: Any, time: int, failed: bool = False) -> Iterator[Span]:
        if call_id in self._running:
            name, arguments, start = self._running.pop(call_id)
            fields = {KIND: "TOOL", "tool.name": name, "tool.id": call_id, "input.value": arguments}
            yield self._span(f"tool {call_id}", name, start, time, fields | {"output.value": result}, failed)

    def finish(self) -> Iterator[Span]:
        """A prompt that reached no model, such as a slash command, is no trace."""
        if self._end:
            fields = {KIND: "AGENT", "agent.name": self.agent, "input.value": self._task}
            yield self._span("", self.agent, self.start, self._end, fields)

    def _span(self, key: str, name: str, start: int, end: int, fields: Object, failed: bool = False) -> Span:
        self._end = max(self._end, end)
        root, agent = f"agent {self.prompt_id} ", f"agent {self.prompt_id} {self.sub_agent_id}"
        return Span(
            trace_id(self.prompt_id),
            span_id(key or agent),
            span_id(agent if key else self.sub_agent_id and root),
            as_text(name),
            start,
            end,
            attributes_of(fields | {"session.id": self.session}),
            self.resource,
            "transcript",
            status=STATUS_ERROR if failed else 0,
        )
