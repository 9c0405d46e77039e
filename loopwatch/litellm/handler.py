"""LiteLLM's hooks. Whatever goes wrong in one, the request and its reply pass unchanged."""

from collections.abc import AsyncIterable, AsyncIterator, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from fastapi import HTTPException
from litellm.integrations.custom_logger import CustomLogger

from loopwatch.guard.clients.formats import Api, ModelRequest
from loopwatch.guard.clients.run import Caller
from loopwatch.guard.clients.runs import ClientGuard
from loopwatch.guard.guard import Guard
from loopwatch.litellm.answers import FinalAnswer, answer_chunks
from loopwatch.litellm.call_span import CallSpan
from loopwatch.litellm.calls import ProxiedCall
from loopwatch.litellm.services import Service, Services
from loopwatch.sdk.redacting import RedactOptions
from loopwatch_collector.extract.dialects.common import CALLER, label
from loopwatch_collector.extract.values import dict_of
from loopwatch_collector.internal_errors import report_internal_error

APIS: dict[str, Api] = {"acompletion": "chat", "aresponses": "responses", "anthropic_messages": "messages"}


class ProxyHandler(CustomLogger):  # type: ignore[misc]
    """Traces and guards the requests of a LiteLLM proxy.

    LiteLLM looks for some hooks only in the class itself, so a subclass would lose them.

    Args:
        guard: The settings that each run's guard gets.
        redact: As for `instrument()`.
    """

    def __init__(self, guard: Guard | None = None, *, redact: bool | RedactOptions | None = None) -> None:
        super().__init__()
        self._clients, self._services = ClientGuard(guard or Guard()), Services(redact)

    async def async_pre_call_hook(
        self, user_api_key_dict: Any, cache: Any, data: dict[str, Any], call_type: str
    ) -> Exception | None:
        """LiteLLM raises an exception that is returned."""
        with _reporting("judge a proxy's request"):
            if call_type in APIS and "litellm_logging_obj" in data:
                return await self._begin(APIS[call_type], data, user_api_key_dict)
        return None

    async def async_moderation_hook(self, data: dict[str, Any], user_api_key_dict: Any, call_type: str) -> None:
        """It runs after every guardrail that masks a prompt."""
        with _reporting("trace a proxy's request"):
            if call := ProxiedCall.of(data):
                call.span.read_request(data)

    async def async_post_call_success_hook(self, data: dict[str, Any], user_api_key_dict: Any, response: Any) -> None:
        with _reporting("read a proxy's reply"):
            if call := ProxiedCall.of(data):
                call.read(response)
                call.note_delivered()

    async def async_post_call_streaming_iterator_hook(
        self, user_api_key_dict: Any, response: AsyncIterable[Any], request_data: dict[str, Any]
    ) -> AsyncIterator[Any]:
        if chunks := answer_chunks(request_data):
            for chunk in chunks:
                yield chunk
            return
        call = ProxiedCall.of(request_data)
        try:
            async for chunk in response:
                if call:
                    with _reporting("read a proxy's reply"):
                        call.read(chunk)
                yield chunk
        finally:
            if call:
                with _reporting("read a proxy's reply"):
                    call.note_delivered()

    async def async_log_success_event(
        self, kwargs: dict[str, Any], response_obj: Any, start_time: Any, end_time: Any
    ) -> None:
        with _reporting("trace a proxy's call"):
            if call := ProxiedCall.of(dict_of(kwargs.get("litellm_params"))):
                call.end_with_log(kwargs, response_obj)

    async def async_post_call_failure_hook(
        self, request_data: dict[str, Any], original_exception: Exception, user_api_key_dict: Any, **_: Any
    ) -> None:
        """It runs once for a request, after all retries and fallbacks."""
        with _reporting("trace a proxy's call"):
            if call := ProxiedCall.of(request_data):
                call.end_without_log(original_exception)

    async def _begin(self, api: Api, data: dict[str, Any], key: Any) -> Exception | None:
        service = self._services.of_key(key)
        await service.wait_for_orders()
        request, labels = ModelRequest(api, _as_judged(data)), _labels(service, key, data)
        turn = await self._clients.begin_async(request, Caller(scope=labels[CALLER], labels=labels, orders=service))
        if turn and turn.answer is not None:
            return HTTPException(400, turn.answer) if turn.must_raise else FinalAnswer(turn.answer, request, data)
        ProxiedCall(data, turn, CallSpan(service, request.model, labels, turn.guard.orders if turn else None))
        if turn and turn.notice:
            data.update(ModelRequest(api, data).with_notice(turn.notice))
        return None


def _labels(service: Service, key: Any, data: Mapping[str, Any]) -> dict[str, str]:
    user = label(key.end_user_id or data.get("user"))
    labels = {
        CALLER: service.listener.seal.digest(f"{service.name}\0{key.api_key}\0{user}"),
        "user.id": user,
        "session.id": label(data.get("litellm_session_id")),
        "litellm.team": label(key.team_alias or key.team_id),
    }
    return {name: value for name, value in labels.items() if value}


def _as_judged(data: dict[str, Any]) -> dict[str, Any]:
    """A copy. The proxy encrypts a response's id after this callback has read it, so the guard needs the plain one."""
    if not isinstance(previous := data.get("previous_response_id"), str):
        return dict(data)
    from litellm.proxy.hooks.responses_id_security import decrypted_response_id

    return data | {"previous_response_id": decrypted_response_id(previous)}


@contextmanager
def _reporting(task: str) -> Iterator[None]:
    try:
        yield
    except Exception:
        report_internal_error(task)
