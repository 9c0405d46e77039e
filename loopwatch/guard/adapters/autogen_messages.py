"""Reads AutoGen's messages for the guard, and adds its notice to a request."""

from collections.abc import Sequence

from autogen_core.models import CreateResult, FunctionExecutionResultMessage, LLMMessage, UserMessage

from loopwatch.guard.guard import Guard
from loopwatch.guard.prompts import OTHER_MESSAGE, text_of, tool_result
from loopwatch_collector.extract.messages import Message


def read_message(message: LLMMessage) -> list[Message]:
    if isinstance(message, UserMessage):
        return [Message("user", message.source, text_of(message.content))]
    if isinstance(message, FunctionExecutionResultMessage):
        return [tool_result(result.call_id) for result in message.content]
    return [OTHER_MESSAGE]


def record_reply(guard: Guard, result: CreateResult, agent: str) -> None:
    if isinstance(result.content, str):
        guard.record_reply(result.content, (), agent)
    else:
        guard.record_reply(result.thought, [(call.name, call.arguments, call.id) for call in result.content], agent)


def with_notice(messages: Sequence[LLMMessage], notice: str) -> list[LLMMessage]:
    """Not as a system message: some clients refuse one that comes late."""
    return [*messages, UserMessage(content=notice, source="loopwatch")]
