"""The CPU that the guard adds to a call of the OpenAI client, beside that client's own. No network takes part."""

import json
import secrets
import statistics
import time

import httpx2
from openai import OpenAI

from bench.frameworks import python_source
from bench.measure import show
from loopwatch.guard.clients.switch import guard_clients
from tests.support.scripted_model import chat_completion

SHAPES = ((10, 200), (100, 4000), (10, 100_000))  # a run's turns, and the bytes of each tool result


def _reply(request: httpx2.Request) -> httpx2.Response:
    call = {
        "id": f"call_{secrets.token_hex(12)}",
        "name": "read",
        "arguments": json.dumps({"path": secrets.token_hex()}),
    }
    return httpx2.Response(
        200, json=chat_completion({"id": "1", "calls": [call], "calls_in_text": False, "cached_tokens": 0})
    )


def _last_turns_ms(turns: int, size: int) -> float:
    client = OpenAI(api_key="unused", http_client=httpx2.Client(transport=httpx2.MockTransport(_reply)))
    messages, times = [{"role": "user", "content": "Review this project."}], []
    for turn in range(turns):
        began = time.process_time()
        said = client.chat.completions.create(model="gpt-4o-mini", messages=messages).choices[0].message
        times.append(time.process_time() - began)
        result = (python_source() * 2)[turn * 4000 % len(python_source()) :][:size]
        messages += [
            said.model_dump(exclude_none=True),
            {"role": "tool", "tool_call_id": said.tool_calls[0].id, "content": result},
        ]
    return statistics.median(times[-9:]) * 1000


def run() -> None:
    for turns, size in SHAPES:
        best = {}
        for is_guarded in (False, True) * 3:
            guard_clients(is_guarded)
            best[is_guarded] = min(best.get(is_guarded, float("inf")), _last_turns_ms(turns, size))
        show(f"turn {turns}, results of {size:,} bytes", f"+{best[True] - best[False]:.1f} ms, on {best[False]:.1f} ms")
    guard_clients(False)
