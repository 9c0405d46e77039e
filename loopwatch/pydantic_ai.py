"""The guard for Pydantic AI: `Agent(model, capabilities=[GuardCapability()])`."""

from dataclasses import replace
from functools import partial
from itertools import pairwise
from typing import Any

from pydantic import BaseModel, TypeAdapter
from pydantic_ai import DeferredToolRequests, RunContext
from pydantic_ai.capabilities import AbstractCapability
from pydantic_ai.exceptions import ApprovalRequired, CallDeferred, SkipModelRequest
from pydantic_ai.messages import (
    ModelMessage,
    ModelRequest,
    ModelResponse,
    TextPart,
    ToolCallPart,
    ToolReturn,
    UserPromptPart,
)
from pydantic_core import to_jsonable_python

from loopwatch.guard import marks
from loopwatch.guard.attempt import ResultFormat
from loopwatch.guard.ending import RunStopped
from loopwatch.guard.guard import Guard
from loopwatch.guard.large.json_writer import ascii_text, is_plain_json, json_bytes
from loopwatch.guard.large.slices import is_large
from loopwatch.guard.prompts import OTHER_MESSAGE, PromptView, text_of, tool_result
from loopwatch_collector.extract.messages import Message
from loopwatch_collector.extract.token_counts import count, tier_of, usage_from
from loopwatch_collector.model.facts import Usage

__all__ = ["GuardCapability"]
AGENT = "agent"  # a run has only one
KINDS_OF_TOKEN = (
    *("input", "output", "cache_read", "cache_write", "cache_write_1h"),
    *("input_audio", "cache_audio_read", "output_audio"),
)


class GuardCapability(AbstractCapability[Any]):
    """Guards an agent. A stopped run's output is the reason, or RunStopped is raised if the output can't be text."""

    def __init__(self, guard: Guard | None = None) -> None:
        self._guard = guard or Guard()
        self._resumed: Guard | None = None

    @classmethod
    def get_serialization_name(cls) -> None:
        return None

    async def for_run(self, ctx: RunContext[Any]) -> "GuardCapability":
        # A run inherits the conversation id of its history, and many users may start from one history.
        run = GuardCapability(self._guard.for_run(ctx.run_id, None if ctx.messages else ctx.conversation_id))
        if ctx.messages:
            run._resumed = self._guard.for_run(_last_asking_run(ctx.messages))
        return run

    async def before_model_request(self, ctx: RunContext[Any], request_context: Any) -> Any:
        self._resumed = None
        try:
            notice = self._guard.begin_turn(AGENT, PromptView(request_context.messages, _read))
        except RunStopped as reason:
            parameters = request_context.model_request_parameters
            if not parameters.allow_text_output or parameters.output_object:
                raise
            marks.mark_model_call_skipped()
            raise SkipModelRequest(ModelResponse([TextPart(str(reason))])) from None
        if notice:  # in a list of its own, which the run's history doesn't follow
            request_context.messages = [*request_context.messages, ModelRequest([UserPromptPart(notice)])]
        return request_context

    async def after_model_request(
        self, ctx: RunContext[Any], *, request_context: Any, response: ModelResponse
    ) -> ModelResponse:
        if not self._guard.stopped:
            self._guard.spend(response.model_name or "", _usage_of(response), response.provider_name or "")
            calls = [(call.tool_name, call.args or {}, call.tool_call_id) for call in response.tool_calls]
            # Words with no call end the run, or the framework asks again as often as the agent's `retries` allow.
            self._guard.record_reply(response.text if calls else None, calls, AGENT)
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

    async def after_run(self, ctx: RunContext[Any], *, result: Any) -> Any:
        if not isinstance(result.output, DeferredToolRequests):
            self._guard.free_results()
        return result

    async def wrap_tool_execute(
        self, ctx: RunContext[Any], *, call: ToolCallPart, tool_def: Any, args: Any, handler: Any
    ) -> Any:
        # A call that the history left open belongs to the run that asked for it.
        guard = self._resumed or self._guard
        async with guard.attempt(call.tool_name, call.args or {}, call.tool_call_id, _RESULTS) as attempt:
            return attempt.finish(await handler(args)) if attempt.may_run else attempt.answer


def _usage_of(response: ModelResponse) -> Usage | None:
    counts = {kind: count(getattr(response.usage, f"{kind}_tokens", 0)) for kind in KINDS_OF_TOKEN}
    return usage_from(counts, tier=tier_of((response.provider_details or {}).get("service_tier")))


def _read(message: ModelMessage) -> list[Message]:
    if isinstance(message, ModelResponse):
        return [OTHER_MESSAGE]
    results = [tool_result(part.tool_call_id) for part in message.parts if part.part_kind == "tool-return"]
    said = [text_of(part.content) for part in message.parts if isinstance(part, UserPromptPart)]
    return [*results, *(Message("user", text=text) for text in said)]


def _last_asking_run(messages: list[ModelMessage]) -> str | None:
    """The id of the run that last called the model. It is read from the request: a cached response may have another
    user's."""
    pairs = reversed(list(pairwise(messages)))
    asked = (one for one, next_one in pairs if isinstance(one, ModelRequest) and isinstance(next_one, ModelResponse))
    return next((request.run_id for request in asked), None)


class _Results(ResultFormat):
    """Reads and stores a tool's result, which may be a `ToolReturn`."""

    pauses = (ApprovalRequired, CallDeferred)
    _adapter: TypeAdapter[ToolReturn[Any]] = TypeAdapter(ToolReturn)

    def read(self, result: Any) -> tuple[Any, bool]:
        if isinstance(result, ToolReturn):
            return [result.return_value, result.content] if result.content else result.return_value, False
        return result, False

    def to_json(self, result: Any) -> Any:
        if is_large(result) and is_plain_json(result, also=(BaseModel,)):
            convert = partial(to_jsonable_python, by_alias=False, fallback=str)
            return [True, ascii_text(json_bytes({"return_value": result}, convert))]
        is_bare = not isinstance(result, ToolReturn)
        return [is_bare, self._adapter.dump_json(ToolReturn(result) if is_bare else result, fallback=str).decode()]

    def from_json(self, stored: Any) -> Any:
        is_bare, text = stored
        result = self._adapter.validate_json(text)
        return result.return_value if is_bare else result


_RESULTS = _Results()
