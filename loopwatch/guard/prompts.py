"""What the guard reads of a request to the model: how long it is, and the message that it ends on."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any
from zlib import crc32

from loopwatch_collector.extract.calls import MessageResult
from loopwatch_collector.extract.messages import Message, read_messages
from loopwatch_collector.extract.prompts import digest_prompt
from loopwatch_collector.identity.hashing import Hasher
from loopwatch_collector.model.facts import UserText

MAX_READ_MESSAGES = 12  # the latest, so that a turn costs the same however long the run is
OTHER_MESSAGE = Message("assistant")
_DIGITS_AS_LETTERS = str.maketrans("0123456789", "ghijklmnop")  # a number could be left out as a time or an id


@dataclass(frozen=True)
class PromptView:
    """A model request's messages in a framework's own format, with the function that reads one."""

    messages: Sequence[Any]
    read: Callable[[Any], Sequence[Message]]  # one of a framework's messages

    @property
    def size(self) -> int:
        return len(self.messages)

    def heard(self, hasher: Hasher) -> UserText | None:
        """The user message that the prompt ends on, if it does."""
        if not any(message.role == "user" for last in self.messages[-1:] for message in self.read(last)):
            return None
        latest = [part for message in self.messages[-MAX_READ_MESSAGES:] for part in self.read(message)]
        users = digest_prompt(hasher, latest).users
        return users[-1] if users and users[-1].unanswered else None


def tool_result(call_id: str) -> Message:
    """A tool message without its content, which the guard has read already."""
    return Message("tool", results=(MessageResult(call_id, None),))


def text_of(content: Any) -> str:
    """A message's content as text. An image becomes a checksum, since it may be all that has changed."""
    parts = content if isinstance(content, list | tuple) else [content]
    return "\n".join(map(_part_as_text, parts))


def _part_as_text(part: Any) -> str:
    text = part.get("text") if isinstance(part, dict) else part
    if isinstance(text, str):
        return text
    data = part.to_base64() if hasattr(part, "to_base64") else getattr(part, "data", part)
    return f"image{crc32(data if isinstance(data, bytes) else repr(data).encode())}".translate(_DIGITS_AS_LETTERS)


def prompt_of(messages: Sequence[Any]) -> PromptView:
    """The prompt for messages in a provider's own format."""
    return PromptView(messages, read_provider_message)


def plain(value: Any) -> Any:
    """Applications put the client's own objects back into their history, at any depth."""
    if isinstance(value, Mapping):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    return value.model_dump(mode="json", warnings=False) if hasattr(value, "model_dump") else value


def read_provider_message(message: Any) -> Sequence[Message]:
    given = plain(message)
    read = read_messages([given]) or []
    if len(read) == 1 and read[0].role == "user" and not read[0].results and isinstance(given, dict):
        read[0].text = text_of(given.get("content") or given.get("parts") or read[0].text)
    for part in read:  # the guard has read each result already, and a large one would take long
        part.results = tuple(MessageResult(result.call_id, None) for result in part.results)
    return read
