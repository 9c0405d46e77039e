"""One model call of a LangGraph node. A notice goes to the model, and never into the graph's state."""

import copy
import uuid
from dataclasses import replace
from typing import Any

from langchain_core.messages import AIMessage, HumanMessage, ToolMessage, convert_to_messages
from langgraph.types import Command

from loopwatch.guard.ending import RunStopped
from loopwatch.guard.guard import Guard
from loopwatch.guard.prompts import OTHER_MESSAGE, PromptView, text_of, tool_result
from loopwatch_collector.extract.messages import Message


class ModelTurn:
    """One model call, with the notice to add to it, or the final answer that replaces it."""

    def __init__(self, guard: Guard, agent: str, messages: list[Any]) -> None:
        self.guard, self._agent, self._messages = guard, agent, messages
        self.final: AIMessage | None = None  # the answer of a run that has been stopped
        self._notice: HumanMessage | None = None
        try:
            if notice := guard.begin_turn(agent, PromptView(messages, _read)):
                self._notice = HumanMessage(notice, id=str(uuid.uuid4()))
        except RunStopped as reason:
            self.final = AIMessage(str(reason))

    def request(self, request: Any) -> Any:
        return request.override(messages=[*self._messages, self._notice]) if self._notice else request

    def state(self, state: Any, key: str) -> Any:
        if not self._notice:
            return state
        messages = [*self._messages, self._notice]
        if isinstance(state, list | dict):
            return messages if isinstance(state, list) else state | {key: messages}
        told = copy.copy(state)
        object.__setattr__(told, key, messages)  # it may be frozen
        return told

    def without_notice(self, update: Any) -> Any:
        """Removes the notice from a node's update, since a node may return its whole history."""
        if not self._notice:
            return update
        if isinstance(update, Command):
            return replace(update, update=self.without_notice(update.update))
        if type(update) in (list, tuple):
            kept = (item for item in update if getattr(item, "id", None) != self._notice.id)
            return type(update)(map(self.without_notice, kept))
        if type(update) is dict:
            return {key: self.without_notice(value) for key, value in update.items()}
        for value in getattr(update, "__dict__", {}).values():  # a state that is a model or a dataclass
            if isinstance(value, list) and any(item is self._notice for item in value):
                value[:] = [item for item in value if item is not self._notice]
        return update

    def record(self, reply: AIMessage) -> None:
        calls = [(call["name"] or "", call["args"], call["id"] or "") for call in reply.tool_calls]
        calls += [(call["name"] or "", {}, call["id"] or "") for call in reply.invalid_tool_calls]
        self.guard.record_reply(reply.text, calls, self._agent)


def _read(given: Any) -> list[Message]:
    try:
        [message] = convert_to_messages([given])
    except (ValueError, NotImplementedError):  # a state may keep anything under its key
        return [OTHER_MESSAGE]
    if isinstance(message, HumanMessage):
        return [Message("user", message.name or "", text_of(message.content))]
    return [tool_result(message.tool_call_id) if isinstance(message, ToolMessage) else OTHER_MESSAGE]
