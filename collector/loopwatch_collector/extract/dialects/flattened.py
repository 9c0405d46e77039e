"""OpenInference's messages, flattened into keys such as `llm.input_messages.2.message.tool_calls.0.tool_call.id`."""

import re
from collections import defaultdict
from functools import lru_cache
from typing import NamedTuple

from loopwatch_collector.extract.dialects.dialect import Attributes
from loopwatch_collector.extract.messages import ROLES, Call, Message, Result, read_message, text_of
from loopwatch_collector.identity.jsontext import parsed

_KEY = re.compile(
    r"llm\.(input|output)_messages\.(\d{1,6})\.(?:message\.)?"
    r"(?:(tool_calls|contents|function)\.(\d{1,6})\.?(?:tool_call\.|message_content\.)?)?(.{0,100})"
)
MOST_KEYS_REMEMBERED = 400


class _Keys(NamedTuple):
    """Where one message's fields are. An absent one has the key ""."""

    role: str
    name: str
    content: str
    call_id: str
    calls: list[tuple[str, str, str]]  # name, id, arguments
    texts: list[tuple[str, str]]  # type, text
    results: list[str]  # of the AgentChat instrumentor


@lru_cache(maxsize=256)  # an agent's spans have a few layouts between them
def _layout(keys: tuple[str, ...], side: str) -> list[_Keys]:
    messages: dict[int, dict[tuple[str, int], dict[str, str]]] = defaultdict(lambda: defaultdict(dict))
    for key in keys:
        if (found := _KEY.fullmatch(key)) and found[1] == side:
            messages[int(found[2])][found[3] or "", int(found[4] or 0)][found[5]] = key
    layout = []
    for _, parts in sorted(messages.items()):
        own = parts["", 0]
        message = _Keys(
            own.get("role", ""), own.get("name", ""), own.get("content", ""), own.get("tool_call_id", ""), [], [], []
        )
        for (group, _), part in sorted(parts.items()):
            if group == "tool_calls":
                message.calls.append(
                    (part.get("function.name", ""), part.get("id", ""), part.get("function.arguments", ""))
                )
            elif group == "contents":
                message.texts.append((part.get("type", ""), part.get("text") or part.get("image.image.url", "")))
            elif group == "function":
                message.results.append(part.get("", ""))
        layout.append(message)
    return layout


def flattened(attributes: Attributes, side: str) -> list[Message] | None:
    """`side` is "input" or "output"."""
    get, default_role = attributes.get, "user" if side == "input" else "assistant"
    find_layout = _layout if len(attributes) <= MOST_KEYS_REMEMBERED else _layout.__wrapped__
    messages = []
    for role_key, name, content, call_id, calls, texts, results in find_layout(tuple(attributes), side):
        role = text_of(get(role_key)) or default_role
        message = Message(ROLES.get(role, role), name and text_of(get(name)), content and text_of(get(content)))
        for tool, its_id, arguments in calls:
            message.calls += (Call(text_of(get(tool)), text_of(get(its_id)), get(arguments), False),)
        if texts and not message.text:
            message.text = "".join(text_of(get(text)) for kind, text in texts if get(kind) != "reasoning")
        if results:
            message.results = read_message({"role": "tool", "content": [parsed(get(key)) for key in results]}).results
        elif call_id or message.role == "tool":
            message.results, message.text = (Result(text_of(get(call_id)), message.text or None),), ""
        messages.append(message)
    return messages or None
