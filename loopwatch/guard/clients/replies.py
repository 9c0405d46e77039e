"""What the guard keeps of a model's reply, which may come whole or as the events of a stream."""

import time
from typing import Any

from loopwatch_collector.extract.calls import MessageCall, is_call_type
from loopwatch_collector.extract.messages import read_messages
from loopwatch_collector.extract.replies import read_usage
from loopwatch_collector.extract.values import dict_of, list_of, text_of
from loopwatch_collector.model.facts import Usage


class ModelReply:
    """The next request repeats a reply's text and calls, so only what it may lack is kept."""

    def __init__(self, model: str) -> None:
        self.model, self.id = model, ""
        self.call_ids: list[str] = []
        self.stored_calls: tuple[MessageCall, ...] = ()  # the Responses API's next request may hold only results
        self.ended = time.monotonic()
        self._usage: dict[str, Any] = {}
        self._tier: object = None

    @property
    def usage(self) -> Usage | None:
        return read_usage(self._usage, self.model, {"service_tier": self._tier})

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
        if output := read_messages(body.get("output"), "assistant"):
            self.stored_calls = tuple(call for message in output for call in message.calls)
        return known != (self.id, len(self.call_ids))
