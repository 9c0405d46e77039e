"""A request to OpenAI's Chat Completions or Responses API, or to Anthropic's Messages API."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal

from loopwatch.guard.prompts import PromptView, plain, prompt_of
from loopwatch_collector.extract.messages import Message, read_messages
from loopwatch_collector.extract.replies import read_instructions
from loopwatch_collector.extract.values import dict_of, list_of, text_of

Api = Literal["chat", "responses", "messages"]
_PATHS: dict[str, Api] = {"/chat/completions": "chat", "/responses": "responses", "/v1/messages": "messages"}
MAX_OPENING = 8  # messages


def api_of(path: str) -> Api | None:
    path = path.partition("?")[0]
    return next((api for ending, api in _PATHS.items() if path.endswith(ending)), None)


@dataclass(eq=False)
class ModelRequest:
    """The body is never changed. Its messages are read one at a time, since a turn needs only the latest few."""

    api: Api
    body: Mapping[str, Any]
    answer_id: str = field(default_factory=lambda: f"loopwatch{os.urandom(12).hex()}")  # if the guard answers it
    _read: dict[int, Sequence[Message]] = field(default_factory=dict)

    @cached_property
    def items(self) -> Sequence[Any]:
        """Empty for an iterator, which only the client may read."""
        given = self.body.get(self._items_key)
        if isinstance(given, str):
            return [{"role": "user", "content": given}]
        return given if isinstance(given, list | tuple) else ()

    @property
    def model(self) -> str:
        return text_of(self.body.get("model"))

    @property
    def stored_history(self) -> str:
        """The id under which the provider keeps the messages before these, if it does."""
        conversation = self.body.get("conversation")
        return text_of(self.body.get("previous_response_id") or dict_of(conversation).get("id") or conversation or "")

    @property
    def needs_json(self) -> bool:
        """Whether the caller will parse the answer, so that a sentence would only crash it."""
        body = self.body
        inner = (dict_of(body.get(key)).get("format") for key in ("text", "output_config"))
        wanted = filter(None, (body.get("response_format"), body.get("output_format"), *inner))
        return any(dict_of(each).get("type") != "text" for each in wanted)

    def messages_at(self, index: int) -> Sequence[Message]:
        if index not in self._read:
            self._read[index] = read_messages([plain(self.items[index])]) or ()
        return self._read[index]

    def is_reply(self, index: int) -> bool:
        return any(message.role == "assistant" for message in self.messages_at(index))

    def user_text(self, index: int) -> str:
        """Empty unless a user wrote that message. Anthropic's API also gives tool results that role."""
        return "".join(each.text for each in self.messages_at(index) if each.role == "user" and not each.results)

    def fingerprint(self, index: int) -> int:
        """The same in later requests, even where a cache marker has moved."""
        ids = (call.call_id for each in self.messages_at(index) for call in (*each.calls, *each.results))
        return hash((*(message.text for message in self.messages_at(index)), *ids))

    @cached_property
    def agent(self) -> int:
        """Tells agents apart, by their instructions."""
        leading = (each.text for each in (self.messages_at(0) if self.items else ()) if each.role == "system")
        apart = (read_instructions(plain(self.body.get(key) or "")) for key in ("system", "instructions"))
        return hash((*leading, *apart, len(list_of(self.body.get("tools")))))

    @cached_property
    def opening(self) -> int:
        """Tells tasks apart, by the first thing that a user said."""
        return hash(next(filter(None, map(self.user_text, range(min(len(self.items), MAX_OPENING)))), ""))

    def prompt(self, size: int) -> PromptView:
        """Its first `size` messages."""
        return prompt_of(self.items[:size])

    def after(self, refused: "ModelRequest") -> "ModelRequest":
        """For a request that names the guard's answer to `refused` as its history. The provider has neither."""
        body = {key: value for key, value in self.body.items() if key != "previous_response_id"}
        earlier = {"previous_response_id": refused.stored_history} if refused.stored_history else {}
        return ModelRequest(self.api, body | earlier | {"input": [*refused.items, *self.items]})

    def with_notice(self, notice: str) -> dict[str, Any]:
        """A copy of the body. The caller's own history stays as it is."""
        return {**self.body, self._items_key: [*self.items, {"role": "user", "content": notice}]}

    @property
    def _items_key(self) -> str:
        return "input" if self.api == "responses" else "messages"
