"""Guards the OpenAI and Anthropic clients, which are generated from one template and so work alike inside."""

import copy
import inspect
import json
import sys
from datetime import timedelta
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import wrapt

from loopwatch.guard.clients import calling
from loopwatch.guard.clients.final_answers import answer_body, answer_stream
from loopwatch.guard.clients.formats import ModelRequest, api_of
from loopwatch.guard.clients.runs import ClientTurn
from loopwatch_collector.internal_errors import report_internal_error

_turns: WeakKeyDictionary[Any, ClientTurn] = WeakKeyDictionary()  # by HTTP request, since a stream is read later


def watch_providers() -> None:
    for library in ("openai", "anthropic"):
        wrapt.register_post_import_hook(_wrap, library)


def _wrap(library: Any) -> None:
    try:
        base = library._base_client
        wrapt.wrap_function_wrapper(base.BaseClient, "_build_request", _tag_request)
        wrapt.wrap_function_wrapper(base.BaseClient, "_process_response_data", _read_reply)
        for kind, wrapper in ((base.SyncAPIClient, _request), (base.AsyncAPIClient, _request_async)):
            # An instrumentor that came first has put the base's own method on a subclass.
            for each in (kind, *(each for each in kind.__subclasses__() if "request" in vars(each))):
                wrapt.wrap_function_wrapper(each, "request", wrapper)
    except Exception:
        report_internal_error(f"guard this version of {library.__name__}")


def _request(send: Any, client: Any, args: Any, kwargs: Any) -> Any:
    if not (request := _model_request(args, kwargs)):
        return send(*args, **kwargs)
    guard = calling.guard_for_call()
    turn = guard.begin(request, calling.caller()) if guard else None
    with calling.sending(turn):
        return _send_or_answer(turn, send, client, args, kwargs)


async def _request_async(send: Any, client: Any, args: Any, kwargs: Any) -> Any:
    if not (request := _model_request(args, kwargs)):
        return await send(*args, **kwargs)
    guard = calling.guard_for_call()
    turn = await guard.begin_async(request, calling.caller()) if guard else None
    with calling.sending(turn):
        return await _send_or_answer(turn, send, client, args, kwargs)


def _model_request(args: Any, kwargs: Any) -> ModelRequest | None:
    options = kwargs.get("options") or next(iter(args[1:]), None)
    url, body = getattr(options, "url", ""), getattr(options, "json_data", None)
    api = api_of(url) if isinstance(url, str) and calling.is_outermost() else None
    return ModelRequest(api, body) if api and isinstance(body, dict) else None


def _send_or_answer(turn: ClientTurn | None, send: Any, client: Any, args: Any, kwargs: Any) -> Any:
    if not (turn and (turn.answer or turn.changed_body)):
        return send(*args, **kwargs)
    given = dict(zip(("cast_to", "options"), args, strict=False)) | kwargs
    given["options"] = options = copy.copy(given["options"])
    if not turn.answer:
        options.json_data = turn.changed_body
        return send(**given)
    options.json_data = {"model": turn.request.model}
    return _answer(client, turn.request, turn.answer, **given)


def _answer(
    client: Any, request: ModelRequest, text: str, cast_to: Any, options: Any, stream: bool = False, **more: Any
) -> Any:
    """Has the client read the answer as if it had come over HTTP, so that its parsers and stream helpers all work."""
    base: Any = next(kind for kind in type(client).__mro__ if kind.__name__ == "BaseClient")
    client = copy.copy(client)
    client._make_sse_decoder = partial(base._make_sse_decoder, client)  # Bedrock's client expects another encoding
    cast_to, sent = client._maybe_override_cast_to(cast_to, options), base._build_request(client, options)
    httpx = sys.modules[type(sent).__module__.partition(".")[0]]  # or httpx2
    is_stream = stream or request.body.get("stream") is True
    content = answer_stream(request, text) if is_stream else json.dumps(answer_body(request, text))
    headers = {"content-type": "text/event-stream" if is_stream else "application/json"}
    response = httpx.Response(200, headers=headers, content=content, request=sent)
    response.elapsed = timedelta(0)
    streaming = {"stream": stream, "stream_cls": more.get("stream_cls")}
    return client._process_response(cast_to=cast_to, options=options, response=response, **streaming)


def _tag_request(build: Any, client: Any, args: Any, kwargs: Any) -> Any:
    request = build(*args, **kwargs)
    if turn := calling.current_turn():
        _turns[request] = turn
    elif _model_request((None, *args), kwargs):  # an instrumentor that was turned off has taken the guard with it
        is_async = inspect.iscoroutinefunction(client._process_response)
        wrapt.wrap_function_wrapper(type(client), "request", _request_async if is_async else _request)
    return request


def _read_reply(process: Any, client: Any, args: Any, kwargs: Any) -> Any:
    request = getattr(kwargs.get("response"), "_request", None)
    if request is not None and (turn := _turns.get(request)):
        turn.read(kwargs.get("data"))
    return process(*args, **kwargs)
