"""Writes the spans of an invented run, in the GenAI conventions."""

import json
import random

from loopwatch.check.report import check
from loopwatch.config.settings import Settings
from loopwatch_collector.model.span import Span
from loopwatch_collector.otlp.to_json import write_document

NOON = 1_796_126_400  # 2026-12-01, Unix seconds
SECOND = 10**9
_chance = random.Random(1)


def new_id(digits=24):
    return _chance.randbytes(digits // 2).hex()


class Story:
    """Each method adds spans and returns the story. A model call costs $0.00018 unless told otherwise."""

    def __init__(self, service="shop", at=NOON, conversation=None, model="gpt-4o-mini", tokens=1000, **options):
        self.spans, self.prompt = [], []
        self.now, self.model, self.tokens = int(at * SECOND), model, tokens
        self.agent, self.history = options.pop("agent", "helper"), options.pop("history", None)
        self.tool_spans, self.parent = options.pop("tool_spans", True), options.pop("parent", True)
        self.about = {"gen_ai.conversation.id": conversation, "user.id": options.pop("user", None)}
        self.resource = {"service.name": service} | {key.replace("_", "."): value for key, value in options.items()}
        self.new_trace().user("Where is my order?")

    def new_trace(self, after=0):
        self.now += int(after * SECOND)
        self.trace_id, self.root, self.began = new_id(32), new_id(16), self.now
        return self

    def user(self, text, name=None):
        self.prompt.append({"role": "user", "name": name, "parts": [{"type": "text", "content": text}]})
        return self

    def think(self, *parts, error=None):
        output = [{"role": "assistant", "parts": list(parts)}]
        attributes = {
            "gen_ai.operation.name": "chat",
            "gen_ai.request.model": self.model,
            "gen_ai.input.messages": json.dumps(self.prompt[-(self.history or 0) :]),
        }
        if not error:
            usage = {"gen_ai.usage.input_tokens": self.tokens, "gen_ai.usage.output_tokens": 50} if self.tokens else {}
            attributes |= usage | {"gen_ai.output.messages": json.dumps(output)}
            self.prompt += output
        return self.span("chat", attributes, error)

    def ask(self, tool, arguments, call_id=None):
        self.call_id = f"call_{new_id()}" if call_id is None else call_id
        self.tool = tool
        return self.think({"type": "tool_call", "id": self.call_id, "name": tool, "arguments": arguments})

    def execute(self, error=None, **more):
        if not self.tool_spans:
            return self
        attributes = {"gen_ai.operation.name": "execute_tool", "gen_ai.tool.name": self.tool}
        return self.span(f"execute_tool {self.tool}", attributes | {"gen_ai.tool.call.id": self.call_id} | more, error)

    def tell(self, result):
        self.prompt.append(
            {"role": "tool", "parts": [{"type": "tool_call_response", "id": self.call_id, "response": result}]}
        )
        return self

    def call(self, tool="search", arguments=None, result="Nothing found.", error=None, call_id=None, times=1):
        for _ in range(times):
            self.ask(tool, {"q": "order"} if arguments is None else arguments, call_id).execute(error).tell(
                error or result
            )
        return self

    def answer(self, text="Done."):
        return self.think({"type": "text", "content": text})

    def end(self, error=None):
        attributes = {"gen_ai.operation.name": "invoke_agent", "gen_ai.agent.name": self.agent}
        return self._add(self.root, "", "invoke_agent", self.began, attributes, error) if self.parent else self

    def finish(self):
        return self.answer().end()

    def span(self, name, attributes, error=None):
        began, self.now = self.now + SECOND // 100, self.now + SECOND // 2
        if not self.parent:
            self.trace_id, self.root = new_id(32), ""
        return self._add(new_id(16), self.root, name, began, attributes, error)

    def _add(self, span_id, parent, name, began, attributes, error):
        attributes = attributes | {key: value for key, value in self.about.items() if value}
        status = {"status": 2, "status_message": error} if error else {}
        self.spans.append(
            Span(self.trace_id, span_id, parent, name, began, self.now, attributes, dict(self.resource), **status)
        )
        return self

    def otlp(self):
        return write_document(self.spans)


def loop(times=3, **options):
    """A finished run that makes the same tool call several times."""
    return Story(**options).call(times=times).finish()


def spans_of(*stories):
    return [span for story in stories for span in (story.spans if isinstance(story, Story) else story)]


def report(*stories, **settings):
    """What `loopwatch check` finds in these stories."""
    return check(spans_of(*stories), Settings.model_validate(settings))


def fired(*stories, **settings):
    """(rule, cause, count) of each alert."""
    return [(alert.rule, alert.cause, alert.count) for alert in report(*stories, **settings).alerts]
