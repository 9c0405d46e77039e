"""Has the proxy give a run's final answer, through the exception that LiteLLM's own guardrails use for that."""

import json
from dataclasses import dataclass
from typing import Any

from fastapi import HTTPException
from litellm.exceptions import ModifyResponseException

from loopwatch.guard.clients.final_answers import answer_events, answer_stream
from loopwatch.guard.clients.formats import ModelRequest

STREAM = "loopwatch_answer"


@dataclass(frozen=True)
class _AnswerStream:
    """A type of its own, since a caller can put any JSON under any key of the request."""

    chunks: list[Any]


class FinalAnswer(ModifyResponseException, HTTPException):  # type: ignore[misc]
    """As a client's error, it doesn't set off the proxy's alerts about failing models."""

    def __init__(self, text: str, request: ModelRequest, data: dict[str, Any]) -> None:
        HTTPException.__init__(self, 400, text)
        self.message, self.model, self.request_data = text, request.model, data
        self.guardrail_name, self.detection_info, self.original_response = "loopwatch", dict[str, Any](), None
        # LiteLLM's own stream would be billed for a chat, and has none of the Messages API's events.
        if request.body.get("stream") is True and request.api == "chat":
            data[STREAM] = _AnswerStream(list(map(json.dumps, answer_events(request, text))))
        elif request.body.get("stream") is True and request.api == "messages":
            data[STREAM] = _AnswerStream([answer_stream(request, text)])


def answer_chunks(data: dict[str, Any]) -> list[Any] | None:
    """What to stream in place of LiteLLM's own chunks."""
    return stream.chunks if isinstance(stream := data.get(STREAM), _AnswerStream) else None
