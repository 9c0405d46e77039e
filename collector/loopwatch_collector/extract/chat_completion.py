"""OpenAI's chat completion, which most providers and gateways also speak.

Decoding it by type takes a fraction of the time of the general reader, which handles whatever doesn't fit here.
"""

from typing import Any, Literal

import msgspec
from msgspec import Raw, Struct

from loopwatch_collector.extract.calls import MessageCall
from loopwatch_collector.extract.messages import Message


class _Function(Struct, gc=False):
    name: str
    arguments: str


class _ToolCall(Struct, gc=False):
    id: str
    function: _Function


class _Message(Struct, gc=False):
    role: Literal["assistant"]
    name: str = ""
    content: str | None = None
    tool_calls: tuple[_ToolCall, ...] | None = None
    function_call: None = None


class _Choice(Struct, gc=False):
    message: _Message


class ChatCompletion(Struct, gc=False):
    id: str
    model: str
    choices: tuple[_Choice]
    usage: Raw = Raw(b"null")
    service_tier: str | None = None

    def output(self) -> list[Message]:
        said = self.choices[0].message
        calls = [MessageCall(call.function.name, call.id, call.function.arguments) for call in said.tool_calls or ()]
        return [Message("assistant", said.name, said.content or "", tuple(calls))]


_decode = msgspec.json.Decoder(ChatCompletion).decode


def as_chat_completion(value: Any) -> ChatCompletion | None:
    if not isinstance(value, str) or '"choices"' not in value:
        return None
    try:
        return _decode(value)
    except (ValueError, RecursionError):
        return None
