"""The guard for Pydantic AI: `Agent(model, capabilities=[GuardCapability()])`."""

from dataclasses import replace
from typing import Any

from pydantic_ai import RunContext
from pydantic_ai.capabilities import AbstractCapability
from pydantic_ai.exceptions import SkipModelRequest
from pydantic_ai.messages import ModelResponse, TextPart, ToolCallPart

from loopwatch.guard import marks
from loopwatch.guard.guard import Guard, RunStopped

__all__ = ["GuardCapability"]


class GuardCapability(AbstractCapability[Any]):
    """A stopped run's output is the reason. An agent whose output can't be text raises RunStopped instead."""

    def __init__(self, guard: Guard | None = None) -> None:
        self._guard = guard or Guard()

    @classmethod
    def get_serialization_name(cls) -> None:
        return None

    async def for_run(self, ctx: RunContext[Any]) -> "GuardCapability":
        return GuardCapability(self._guard.fresh())

    async def before_model_request(self, ctx: RunContext[Any], request_context: Any) -> Any:
        try:
            self._guard.before_model_call()
        except RunStopped as reason:
            parameters = request_context.model_request_parameters
            if not parameters.allow_text_output or parameters.output_object:
                raise
            marks.mark_model_call_skipped()
            raise SkipModelRequest(ModelResponse([TextPart(str(reason))])) from None
        return request_context

    async def after_model_request(
        self, ctx: RunContext[Any], *, request_context: Any, response: ModelResponse
    ) -> ModelResponse:
        if not self._guard.stopped:
            usage = response.usage
            counts = usage.input_tokens, usage.output_tokens, usage.cache_read_tokens, usage.cache_write_tokens
            self._guard.record_usage(response.model_name or "", *counts, provider=response.provider_name or "")
        # Pydantic AI fails the whole run on a response that holds one call twice.
        seen, parts = set(), []
        for part in response.parts:
            if isinstance(part, ToolCallPart):
                call = part.tool_call_id, part.tool_name, part.args_as_json_str()
                if call in seen and self._guard.drops_repeat(part.tool_name, part.tool_call_id):
                    continue
                seen.add(call)
            parts.append(part)
        return response if len(parts) == len(response.parts) else replace(response, parts=parts)

    async def wrap_tool_execute(
        self, ctx: RunContext[Any], *, call: ToolCallPart, tool_def: Any, args: Any, handler: Any
    ) -> Any:
        async with self._guard.attempt(call.tool_name, call.args or {}, call.tool_call_id) as attempt:
            return attempt.finish(await handler(args)) if attempt.may_run else attempt.answer
