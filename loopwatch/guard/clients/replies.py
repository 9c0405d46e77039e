"""What the guard keeps of a model's reply, which may come whole or as the events of a stream."""

import time
from typing import Any

from msgspec.structs import replace

from loopwatch_collector.extract.calls import MessageCall, is_call_type
from loopwatch_collector.extract.messages import read_messages
from loopwatch_collector.extract.replies import read_usage
from loopwatch_collector.extract.values import dict_of, list_of, text_of
from loopwatch_collector.model.facts import Usage


class ModelReply:
    """The next request repeats a reply's text and calls, so only what it may lack is kept."""

    def __init__(self, model: str, may_be_stored: bool) -> None:
        self.model, self.id = model, ""
        self.call_ids: list[str] = []
        self._may_be_stored = may_be_stored
        self._calls: dict[str, MessageCall] = {}
        self._streamed_arguments: dict[str, list[str]] = {}
        self._open_call = ""
        self.ended = time.monotonic()
        self._usage: dict[str, Any] = {}
        self._tier: object = None

    @property
    def usage(self) -> Usage | None:
        return read_usage(self._usage, self.model, {"service_tier": self._tier})

    @property
    def stored_calls(self) -> list[MessageCall]:
        """Its calls, for a next request that holds only their results."""
        return [
            replace(call, arguments="".join(self._streamed_arguments.get(call_id, ())) or call.arguments)
            for call_id, call in self._calls.items()
        ]

    def read(self, data: dict[str, Any]) -> bool:
        """Returns whether it has told of an id that was not known."""
        self.ended, known = time.monotonic(), (self.id, len(self.call_ids))
        body = dict_of(data.get("response") or data.get("message")) or data
        self.id, self.model = self.id or text_of(body.get("id")), text_of(body.get("model")) or self.model
        self._tier = body.get("service_tier") or self._tier
        self._usage |= {key: count for key, count in dict_of(body.get("usage")).items() if count}
        choice = dict_of(next(iter(list_of(body.get("choices"))), None))
        calls = list(list_of(dict_of(choice.get("delta") or choice.get("message")).get("tool_calls")))
        parts = *list_of(body.get("content")), *list_of(body.get("output")), data.get("content_block"), data.get("item")
        calls += (part for part in parts if is_call_type(text_of(dict_of(part).get("type"))))
        for call in map(dict_of, calls):
            if (call_id := text_of(call.get("call_id") or call.get("id"))) and call_id not in self.call_ids:
                self.call_ids.append(call_id)
        if self._may_be_stored:
            self._keep_calls(body, data)
        return known != (self.id, len(self.call_ids))

    def _keep_calls(self, body: dict[str, Any], event: dict[str, Any]) -> None:
        """The Responses API ends a stream with the whole reply. Anthropic sends each call's arguments in pieces."""
        if piece := text_of(dict_of(event.get("delta")).get("partial_json")):
            self._streamed_arguments.setdefault(self._open_call, []).append(piece)
            return
        block = dict_of(event.get("content_block"))
        if block:
            self._open_call = text_of(block.get("id"))
        blocks = [block] if block else list_of(body.get("content"))
        output = [{"content": blocks}] if blocks else body.get("output")
        for message in read_messages(output, "assistant") or ():
            self._calls |= {call.call_id: call for call in message.calls}
