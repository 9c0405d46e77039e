"""Tool calls and results that an agent writes as text, as in ReAct, and the notes that frameworks add to turns."""

import re

from msgspec.structs import replace

from loopwatch_collector.extract.calls import MessageCall, MessageResult
from loopwatch_collector.extract.messages import Message

MAX_NOTE_LENGTH = 300
# Some agents number their steps, as in "Action 3:".
_ACTION = re.compile(r"^Action(?: \d+)?: *(\S[^\n]{0,100})\s+Action Input(?: \d+)?:", re.MULTILINE)
_OBSERVATION = re.compile(r"^Observation(?: \d+)?:", re.MULTILINE)
_OTHER_RESULT = re.compile(r"Call id:|Tool (?:result|output|response)\b|<tool_(?:result|response)", re.IGNORECASE)
_COUNTS_TURNS = re.compile(r"\b(?:step|turn|iteration|attempt|token|time|budget)s?\b|\d:\d\d", re.IGNORECASE)


def with_text_calls(message: Message) -> Message:
    """A result comes as the next user message, or is appended to the model's own."""
    if message.calls or message.results or message.role == "system":
        return message
    if (label := _OBSERVATION.match(message.text)) or (message.role == "user" and _OTHER_RESULT.match(message.text)):
        return Message("tool", results=(MessageResult("", message.text[label.end() if label else 0 :].strip()),))
    if message.role == "assistant" and (action := _ACTION.search(message.text)):
        arguments, *shown = _OBSERVATION.split(message.text[action.end() :], maxsplit=1)
        call = MessageCall(action[1].strip(), "", arguments.strip())
        results = tuple(MessageResult("", text.strip()) for text in shown)
        return replace(message, text=message.text[: action.start()], calls=(call,), results=results)
    return message


def without_counters(note: str) -> str:
    """A note such as "Step 7 of 100" says nothing new, while "Row 7" may be where a tool has moved to."""
    return re.sub(r"\d+", "", note) if len(note) <= MAX_NOTE_LENGTH and _COUNTS_TURNS.search(note) else note
