"""GenAI content sent as events: log records that point at a span, or events on the span itself (Strands)."""

from collections.abc import Iterable
from typing import Any

from loopwatch_collector.extract.dialects import genai
from loopwatch_collector.extract.dialects.dialect import Attributes, ModelContent
from loopwatch_collector.extract.messages import dict_of, list_of, read_message, read_messages, unwrap_text_blocks
from loopwatch_collector.identity.jsontext import NOT_JSON, parsed

DETAILS = "gen_ai.client.inference.operation.details"
CHOICE = "gen_ai.choice"
MESSAGES = {f"gen_ai.{role}.message": role for role in ("system", "user", "assistant", "tool")}
INPUT, OUTPUT = "gen_ai.input.messages", "gen_ai.output.messages"


def read_log(name: str, attributes: Attributes, body: Any) -> ModelContent | None:
    """The part of a model call that one log record tells of."""
    if name == DETAILS:
        return genai.model(attributes, dropped=False)
    fields = dict_of(parsed(body))
    if name in MESSAGES:
        return ModelContent(input=[read_message({**fields, "role": MESSAGES[name]})])
    if name == CHOICE and not fields.get("index"):
        message = dict_of(fields.get("message") or fields.get("content"))
        if message or fields.get("finish_reason") == "stop":
            return ModelContent(output=[read_message({**message, "role": "assistant"})])
    return None


def with_events(attributes: Attributes, events: Iterable[tuple[str, Attributes]]) -> Attributes:
    """A span's attributes as they would be had its events been attributes."""
    told: Attributes = {}
    for name, fields in events:
        if name == DETAILS:
            told |= fields
        elif name in MESSAGES:
            told.setdefault("events", []).append({"role": MESSAGES[name], "content": _blocks(fields.get("content"))})
        elif name == CHOICE and (blocks := parsed(fields.get("message"))) is not NOT_JSON:
            told[OUTPUT] = [{"role": "assistant", "content": blocks}]
    if not told:
        return attributes
    if "events" in told:
        told[INPUT] = told.pop("events")
    if genai.kind(attributes) == "tool":
        for message in list_of(parsed(told.get(OUTPUT)))[:1]:
            results = [result.value for read in read_messages([message]) or () for result in read.results]
            told["gen_ai.tool.call.result"] = next(iter(results), unwrap_text_blocks(dict_of(message).get("content")))
    return told | attributes


def _blocks(content: Any) -> Any:
    blocks = parsed(content)
    return blocks if isinstance(blocks, list) else content
