"""A stand-in for OpenAI's chat API that follows a script. Point a client at `<address>/<scenario>`."""

import json
import secrets
import time
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

from loopwatch.demo.local_server import json_server

SMALL, LARGE = "gpt-4o-mini-2024-07-18", "gpt-4o-2024-08-06"
RESPONSE_SECONDS = 0.15
ToolRequest = tuple[str, dict[str, Any]]


@dataclass(frozen=True)
class Scenario:
    """A task, and what the model does about it: the tool requests of each turn, and then its answer."""

    task: str
    turns: list[list[ToolRequest]]
    answer: str
    model: str = LARGE
    tokens_per_turn: int = 380
    afterwards: tuple[str, ...] = ()  # replies to any later messages, in rotation


_FRUITLESS_LOOKUP = ("lookup_orders", {"customer": "new-customer@example.com"})
_REFUND = ("refund_order", {"order": "A-1042", "amount": 49})
SCENARIOS = {
    "healthy": Scenario(
        "Where is the order of buyer@example.com?",
        [[("lookup_orders", {"customer": "buyer@example.com"})], [("track_parcel", {"order": "A-1042"})]],
        "Order A-1042 is out for delivery.",
        SMALL,
    ),
    "loop": Scenario(
        "Find the last order of new-customer@example.com.", [[_FRUITLESS_LOOKUP]] * 6, "I could not find an order."
    ),
    "duplicate": Scenario("Refund order A-1042.", [[_REFUND, _REFUND]], "The refund is on its way."),
    "costly": Scenario(
        "Which of our policies mention returns?",
        [[("read_policy", {"chapter": chapter})] for chapter in range(1, 60)],
        "Chapters 2 and 5 do.",
        tokens_per_turn=6000,
    ),
    "writer": Scenario(
        "Write a reply to the customer whose parcel is late.",
        [],
        "We are sorry that your parcel is late. It is out for delivery today.",
        afterwards=(
            "Thank you! Let me know if you need anything else.",
            "Let me know if you need anything. Thank you!",
        ),
    ),
    "reviewer": Scenario(
        "Review the reply.",
        [],
        "That reads well, so it has my approval.",
        afterwards=("You are welcome! Glad that I could help.", "Glad I could help. You are welcome!"),
    ),
}


def scripted_model() -> AbstractContextManager[str]:
    """A context manager that yields the model's address."""
    return json_server(_complete)


def _complete(path: str, request: Any) -> dict[str, Any]:
    scenario = SCENARIOS[path.split("/")[1]]
    turn = sum(message["role"] == "assistant" for message in request["messages"])
    asks = scenario.turns[turn] if turn < len(scenario.turns) else []
    # The same call twice in one response gets one id, as from a gateway that merged a stream badly.
    ids = {json.dumps(ask): f"call_{secrets.token_hex(12)}" for ask in asks}
    calls = [
        {"id": ids[json.dumps(ask)], "type": "function", "function": {"name": ask[0], "arguments": json.dumps(ask[1])}}
        for ask in asks
    ]
    text, since_answer = scenario.answer, turn - len(scenario.turns)
    if since_answer > 0 and scenario.afterwards:
        text = scenario.afterwards[(since_answer - 1) % len(scenario.afterwards)]
    message = {"role": "assistant", "content": None if calls else text, "tool_calls": calls or None}
    tokens = 2400 + turn * scenario.tokens_per_turn
    time.sleep(RESPONSE_SECONDS)
    return {
        "id": f"chatcmpl-{secrets.token_hex(12)}",
        "object": "chat.completion",
        "created": int(time.time()),
        "model": request["model"],
        "choices": [{"index": 0, "message": message, "finish_reason": "tool_calls" if calls else "stop"}],
        "usage": {"prompt_tokens": tokens, "completion_tokens": 45, "total_tokens": tokens + 45},
    }
