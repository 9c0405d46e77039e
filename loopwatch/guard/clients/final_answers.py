"""The answer that ends a stopped run, as each API would have sent it. It uses no tokens."""

import json
import time
from typing import Any

from loopwatch.guard.clients.formats import ModelRequest
from loopwatch_collector.extract.values import dict_of

Json = dict[str, Any]
MAX_CHOICES = 128


def answer_body(request: ModelRequest, text: str) -> Json:
    unique, now, model = request.answer_id, int(time.time()), request.model
    if request.api == "chat":
        choice = {"message": {"role": "assistant", "content": text}, "finish_reason": "stop"}
        count = min(asked, MAX_CHOICES) if isinstance(asked := request.body.get("n"), int) and asked > 0 else 1
        usage = {"prompt_tokens": 0, "completion_tokens": 0, "total_tokens": 0}
        about = {"id": f"chatcmpl-{unique}", "object": "chat.completion", "created": now, "model": model}
        return about | {"choices": [choice | {"index": index} for index in range(count)], "usage": usage}
    message: Json = {"id": f"msg_{unique}", "type": "message", "role": "assistant"}
    tokens: Json = {"input_tokens": 0, "output_tokens": 0}
    if request.api == "messages":
        ending = {"stop_reason": "end_turn", "stop_sequence": None, "usage": tokens}
        return message | {"model": model, "content": [{"type": "text", "text": text}]} | ending
    part = {"type": "output_text", "text": text, "annotations": [], "logprobs": []}
    details = {"input_tokens_details": {"cached_tokens": 0}, "output_tokens_details": {"reasoning_tokens": 0}}
    return {
        "id": f"resp_{unique}",
        "object": "response",
        "created_at": now,
        "model": model,
        "status": "completed",
        "output": [message | {"status": "completed", "content": [part]}],
        "parallel_tool_calls": True,
        "tool_choice": "auto",
        "tools": [],
        "usage": tokens | details | {"total_tokens": 0},
    }


def answer_events(request: ModelRequest, text: str) -> list[Json]:
    body = answer_body(request, text)
    if request.api == "chat":
        return _chat_chunks(body, bool(dict_of(request.body.get("stream_options")).get("include_usage")))
    return _message_events(body) if request.api == "messages" else _response_events(body)


def answer_stream(request: ModelRequest, text: str) -> bytes:
    """As server-sent events."""
    events = answer_events(request, text)
    if request.api == "chat":
        return "".join(f"data: {data}\n\n" for data in (*map(json.dumps, events), "[DONE]")).encode()
    return "".join(f"event: {event['type']}\ndata: {json.dumps(event)}\n\n" for event in events).encode()


def _chat_chunks(body: Json, with_usage: bool) -> list[Json]:
    about = {key: body[key] for key in ("id", "created", "model")} | {"object": "chat.completion.chunk"}
    deltas: list[tuple[Json, str | None]] = [(body["choices"][0]["message"], None), ({}, "stop")]
    chunks = [about | {"choices": [{"index": 0, "delta": delta, "finish_reason": end}]} for delta, end in deltas]
    return chunks + [about | {"choices": [], "usage": body["usage"]}] * with_usage


def _message_events(body: Json) -> list[Json]:
    [block], ending = body["content"], {key: body[key] for key in ("stop_reason", "stop_sequence")}
    return [
        {"type": "message_start", "message": body | {"content": [], "stop_reason": None}},
        {"type": "content_block_start", "index": 0, "content_block": block | {"text": ""}},
        {"type": "content_block_delta", "index": 0, "delta": block | {"type": "text_delta"}},
        {"type": "content_block_stop", "index": 0},
        {"type": "message_delta", "delta": ending, "usage": body["usage"]},
        {"type": "message_stop"},
    ]


def _response_events(body: Json) -> list[Json]:
    [item] = body["output"]
    [part], begun = item["content"], {"status": "in_progress"}
    place = {"item_id": item["id"], "output_index": 0, "content_index": 0}
    events: dict[str, Json] = {
        "created": {"response": body | begun | {"output": [], "usage": None}},
        "output_item.added": {"output_index": 0, "item": item | begun | {"content": []}},
        "content_part.added": place | {"part": part | {"text": ""}},
        "output_text.delta": place | {"delta": part["text"], "logprobs": []},
        "output_text.done": place | {"text": part["text"], "logprobs": []},
        "content_part.done": place | {"part": part},
        "output_item.done": {"output_index": 0, "item": item},
        "completed": {"response": body},
    }
    return [{"type": f"response.{kind}", "sequence_number": at} | events[kind] for at, kind in enumerate(events)]
