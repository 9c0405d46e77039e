"""A request to OpenAI's Chat Completions or Responses API, or to Anthropic's Messages API."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal

from loopwatch.guard.clients.text_calls import with_text_calls, without_counters
from loopwatch.guard.prompts import PromptView, plain, read_provider_message, tool_result
from loopwatch_collector.extract.messages import Message, read_messages
from loopwatch_collector.extract.replies import read_instructions
from loopwatch_collector.extract.values import dict_of, list_of, text_of

Api = Literal["chat", "responses", "messages"]
_PATHS: dict[str, Api] = {"/chat/completions": "chat", "/responses": "responses", "/v1/messages": "messages"}
_SET_BY_THREAD = ("thread", "system", "tools")  # only the request that creates Anthropic's thread has the last two
MAX_OPENING = 8  # messages
MAX_UNSEEN = 64  # messages that are read of a history that was made elsewhere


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
        """Its history, without the start of an answer that the caller has written for the model to go on from."""
        given = self._given_items
        last = _read(given[-1]) if given else ()
        is_prefilled = len(last) == 1 and last[0].role == "assistant" and not (last[0].calls or last[0].results)
        return given[:-1] if is_prefilled else given

    @property
    def model(self) -> str:
        return text_of(self.body.get("model"))

    @property
    def stored_history(self) -> str:
        """The id under which the provider keeps the messages before these, if it does."""
        conversation = self.body.get("conversation")
        previous = self.body.get("previous_response_id") or dict_of(self.body.get("thread")).get("previous_message_id")
        return text_of(previous or dict_of(conversation).get("id") or conversation or "")

    @property
    def may_be_stored(self) -> bool:
        """Whether the next request can name this one's reply in place of a history."""
        return self.api == "responses" or (self.api == "messages" and bool(self.body.get("thread")))

    @property
    def accepts_text(self) -> bool:
        """False if the caller will parse the answer or needs a tool call, so that a sentence would only crash it."""
        body, choice = self.body, self.body.get("tool_choice")
        inner = (dict_of(body.get(key)).get("format") for key in ("text", "output_config"))
        formats = filter(None, (body.get("response_format"), body.get("output_format"), *inner))
        is_forced = dict_of(choice).get("type", choice) in ("required", "any", "tool", "function", "custom")
        return not is_forced and all(dict_of(each).get("type") == "text" for each in formats)

    @cached_property
    def said(self) -> str:
        """What users have written since the model's last reply."""
        return without_counters("\n".join(filter(None, map(self.user_text, self._since_reply))))

    @property
    def answers_calls(self) -> bool:
        """Whether the model's last reply called a tool."""
        latest = range(max(self._since_reply.start - 1, 0), len(self.items))
        return any(message.calls or message.results for index in latest for message in self.messages_at(index))

    @property
    def is_from_teammate(self) -> bool:
        return any(message.name for index in self._since_reply for message in self.messages_at(index))

    def messages_at(self, index: int) -> Sequence[Message]:
        if index not in self._read:
            self._read[index] = _read(self.items[index])
        return self._read[index]

    def is_reply(self, index: int) -> bool:
        return any(message.role == "assistant" for message in self.messages_at(index))

    def user_text(self, index: int) -> str:
        """Empty unless a user wrote that message. Anthropic's API also gives tool results that role."""
        return "".join(each.text for each in self.messages_at(index) if each.role == "user" and not each.results)

    def fingerprint(self, index: int) -> int:
        """The same in later requests, even where a cache marker has moved."""
        return hash(
            tuple(
                (each.text, *(call.call_id for call in each.calls), *(result.call_id for result in each.results))
                for each in self.messages_at(index)
            )
        )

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

    def prompt(self, size: int, *, hides_note: bool = False) -> PromptView:
        """Its first `size` messages. The guard takes a user's message at the end for news, unless it is hidden."""

        def read(index: int) -> Sequence[Message]:
            is_text_result = any(not result.call_id for each in self.messages_at(index) for result in each.results)
            is_hidden = hides_note and index == size - 1 and self.user_text(index)
            return [tool_result("")] if is_text_result or is_hidden else read_provider_message(self.items[index])

        return PromptView(range(size), read)

    def after(self, refused: "ModelRequest") -> "ModelRequest":
        """For a request whose stored history should hold `refused`, which the provider has never seen."""
        body = dict(self.body)
        if self.api == "messages":
            body |= {key: refused.body[key] for key in _SET_BY_THREAD if key in refused.body}
        elif body.pop("previous_response_id", None) and refused.stored_history:
            body["previous_response_id"] = refused.stored_history
        unsent = (item for item in refused.items if item not in self.items)
        return ModelRequest(self.api, body | {self._items_key: [*unsent, *self.items]})

    def with_notice(self, notice: str) -> dict[str, Any]:
        """A copy of the body. The caller's own history stays as it is."""
        prefill = self._given_items[len(self.items) :]
        return {**self.body, self._items_key: [*self.items, {"role": "user", "content": notice}, *prefill]}

    @cached_property
    def _since_reply(self) -> range:
        size = len(self.items)
        latest = range(size - 1, max(size - MAX_UNSEEN, 0) - 1, -1)
        return range(next((index + 1 for index in latest if self.is_reply(index)), latest.stop + 1), size)

    @property
    def _given_items(self) -> Sequence[Any]:
        """Empty for an iterator, which only the client may read."""
        given = self.body.get(self._items_key)
        return [{"role": "user", "content": given}] if isinstance(given, str) else list_of(given)

    @property
    def _items_key(self) -> str:
        return "input" if self.api == "responses" else "messages"


def _read(item: Any) -> Sequence[Message]:
    return [with_text_calls(message) for message in read_messages([plain(item)]) or ()]
