"""Guards LiteLLM's functions, which reach most providers without those providers' own clients."""

from collections.abc import AsyncIterator, Iterator
from functools import partial
from typing import Any, Self

import wrapt

from loopwatch.guard.clients import calling
from loopwatch.guard.clients.final_answers import answer_body, answer_events
from loopwatch.guard.clients.formats import Api, ModelRequest
from loopwatch.guard.clients.runs import ClientTurn
from loopwatch.sdk.integrations.litellm import imported_names_follow
from loopwatch_collector.internal_errors import report_internal_error

FUNCTIONS: dict[str, Api] = {"completion": "chat", "responses": "responses"}
POSITIONAL = {"chat": ("model", "messages"), "responses": ("input", "model")}
# A cache would give the answer to a neighbour, and callbacks would book tokens that nobody used.
UNRECORDED = {"cache": {"no-cache": True, "no-store": True}, "no-log": True}


def watch_litellm() -> None:
    wrapt.register_post_import_hook(_wrap, "litellm")


def _wrap(litellm: Any) -> None:
    try:
        with imported_names_follow():
            for name, api in FUNCTIONS.items():
                wrapt.wrap_function_wrapper(litellm, name, partial(_call, litellm, api))
                wrapt.wrap_function_wrapper(litellm, f"a{name}", partial(_call_async, litellm, api))
    except Exception:
        report_internal_error("guard this version of LiteLLM")


def _call(litellm: Any, api: Api, send: Any, _: Any, args: Any, kwargs: Any) -> Any:
    if not (request := _model_request(api, args, kwargs)):
        return send(*args, **kwargs)
    guard = calling.guard_for_call()
    turn = guard.begin(request, calling.caller()) if guard else None
    with calling.sending(turn, reads_reply=False):
        if turn and turn.answer and (ready := _ready_answer(litellm, request, turn.answer)) is not None:
            return ready
        changed = _changed_arguments(turn)
        return _read(turn, send(**changed) if changed else send(*args, **kwargs))


async def _call_async(litellm: Any, api: Api, send: Any, _: Any, args: Any, kwargs: Any) -> Any:
    if not (request := _model_request(api, args, kwargs)):
        return await send(*args, **kwargs)
    guard = calling.guard_for_call()
    turn = await guard.begin_async(request, calling.caller()) if guard else None
    with calling.sending(turn, reads_reply=False):
        if turn and turn.answer and (ready := _ready_answer(litellm, request, turn.answer)) is not None:
            return ready
        changed = _changed_arguments(turn)
        return _read(turn, await (send(**changed) if changed else send(*args, **kwargs)))


def _model_request(api: Api, args: Any, kwargs: Any) -> ModelRequest | None:
    if len(args) > len(POSITIONAL[api]) or not calling.is_outermost():
        return None
    return ModelRequest(api, dict(zip(POSITIONAL[api], args, strict=False)) | kwargs)


def _ready_answer(litellm: Any, request: ModelRequest, text: str) -> Any:
    """None for a streamed chat, whose callers expect a wrapper that only LiteLLM can make."""
    if request.api == "chat":
        return None if request.body.get("stream") else litellm.ModelResponse(**answer_body(request, text))
    if not request.body.get("stream"):
        return litellm.ResponsesAPIResponse(**answer_body(request, text))
    kind_of = litellm.OpenAIResponsesAPIConfig.get_event_model_class
    return _Events([kind_of(event["type"])(**event) for event in answer_events(request, text)])


def _changed_arguments(turn: ClientTurn | None) -> dict[str, Any] | None:
    if turn and turn.answer:
        return {**turn.request.body, **UNRECORDED, "mock_response": turn.answer}
    return turn.changed_body if turn else None


def _read(turn: ClientTurn | None, reply: Any) -> Any:
    if turn and not turn.answer:
        if proxy := _STREAMS.get((hasattr(reply, "__next__"), hasattr(reply, "__anext__"))):
            return proxy(reply, turn)
        turn.read(reply)
    return reply


class _Events:
    """A finished stream, for both kinds of loop."""

    def __init__(self, events: list[Any]) -> None:
        self._events = iter(events)

    def __iter__(self) -> Iterator[Any]:
        return self._events

    async def __aiter__(self) -> AsyncIterator[Any]:
        for event in self._events:
            yield event


class _ReadStream(wrapt.ObjectProxy):  # type: ignore[type-arg]
    """Shows the turn each event on its way to the caller."""

    def __init__(self, stream: Any, turn: ClientTurn) -> None:
        super().__init__(stream)
        self._self_turn = turn


class _PlainStream(_ReadStream):
    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        self._self_turn.read(event := next(self.__wrapped__))
        return event


class _AsyncStream(_ReadStream):
    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Any:
        self._self_turn.read(event := await anext(self.__wrapped__))
        return event


class _EitherStream(_PlainStream, _AsyncStream):
    pass


# Callers tell a stream's kind by these two methods, so its proxy has the same ones.
_STREAMS = {(True, False): _PlainStream, (False, True): _AsyncStream, (True, True): _EitherStream}
