"""Ends a run of the OpenAI Agents SDK with no further request. The SDK has no hook for that, so a stand-in answers."""

from collections.abc import AsyncIterator
from typing import Any

from agents import Model, ModelResponse, Usage
from agents.models.fake_id import FAKE_RESPONSES_ID
from openai.types.responses import (
    Response,
    ResponseCompletedEvent,
    ResponseOutputMessage,
    ResponseOutputText,
    ResponseTextDeltaEvent,
)


class FinalAnswer(Model):
    """A model that answers with a fixed text."""

    def __init__(self, text: str) -> None:
        self._text = text
        part = ResponseOutputText(type="output_text", text=text, annotations=[])
        self._message = ResponseOutputMessage(
            id=FAKE_RESPONSES_ID, type="message", role="assistant", status="completed", content=[part]
        )

    async def get_response(self, *args: Any, **kwargs: Any) -> ModelResponse:
        return ModelResponse([self._message], Usage(), response_id=None)

    async def stream_response(self, *args: Any, **kwargs: Any) -> AsyncIterator[Any]:
        yield ResponseTextDeltaEvent(
            type="response.output_text.delta",
            delta=self._text,
            item_id=FAKE_RESPONSES_ID,
            output_index=0,
            content_index=0,
            logprobs=[],
            sequence_number=0,
        )
        fields: dict[str, Any] = {"id": None, "output": [self._message], "usage": None}  # no provider knows of it
        response = Response.model_construct(**fields)
        yield ResponseCompletedEvent(type="response.completed", response=response, sequence_number=1)
