"""Every private part of another package that Loopwatch relies on.

Where one has moved, its function falls back on the public API or does nothing. The tests run these on the oldest
and the newest SDK that `pyproject.toml` allows.
"""

import ctypes
import functools
import importlib.util
import threading
import weakref
from _queue import SimpleQueue  # gevent patches the one in `queue`
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from importlib.machinery import BuiltinImporter, ModuleSpec
from types import FrameType
from typing import Any, ParamSpec, TypeVar, cast

from opentelemetry import context, trace
from opentelemetry.sdk.trace import ReadableSpan, SpanProcessor, TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SimpleSpanProcessor
from opentelemetry.sdk.trace.sampling import Sampler

from loopwatch_collector.extract.messages import dict_of, text_of
from loopwatch_collector.internal_errors import report_internal_error

P = ParamSpec("P")
T = TypeVar("T")
DEEPEST_WRAPPING = 8
SDK_ON_END = (BatchSpanProcessor.on_end, SimpleSpanProcessor.on_end)
# The modules moved in 1.46, and the JSON exporter is a package of its own.
OTLP_EXPORTERS = {
    f"opentelemetry.exporter.otlp.{protocol}.{module}": name
    for protocol in ("proto.http", "proto.grpc", "json.http")
    for module, name in (
        ("trace_exporter", "OTLPSpanExporter"),
        ("log_exporter", "OTLPLogExporter"),
        ("_log_exporter", "OTLPLogExporter"),
    )
}


def _or_else(fallback: Any) -> Callable[[Callable[P, T]], Callable[P, T]]:
    def decorate(function: Callable[P, T]) -> Callable[P, T]:
        @functools.wraps(function)
        def safely(*args: P.args, **kwargs: P.kwargs) -> T:
            try:
                return function(*args, **kwargs)
            except Exception:
                report_internal_error(f"use another package's internals ({function.__name__})")
                return cast(T, fallback)

        return safely

    return decorate


@functools.cache
def _unpatched_threads() -> Any:
    """A second copy of `_thread`, since gevent patches the first, before or after Loopwatch starts."""
    module = importlib.util.module_from_spec(cast(ModuleSpec, BuiltinImporter.find_spec("_thread")))
    BuiltinImporter.exec_module(module)
    return module


def start_native_thread(work: Callable[..., None], *arguments: Any) -> None:
    """A daemon, and never a greenlet, which would stand still while the application computes and outlive a fork."""
    _unpatched_threads().start_new_thread(work, arguments)


def native_lock() -> "threading.RLock":
    return cast("threading.RLock", _unpatched_threads().RLock())


def native_queue() -> "SimpleQueue[None]":
    return SimpleQueue()


@functools.cache
def _getsig() -> Any:
    return ctypes.PYFUNCTYPE(ctypes.c_size_t, ctypes.c_int)(("PyOS_getsig", ctypes.pythonapi))


@_or_else(-1)
def handler_address(number: int) -> int:
    """What the system would run. `signal.getsignal` knows only of the handlers that Python has set."""
    return int(_getsig()(number))


def live_attributes(span: Any) -> dict[str, Any]:
    """The span's own dict. It is ten times as quick to read as the public view, and on 1.45 the only way to write
    to a span that is ending."""
    try:
        attributes: dict[str, Any] = span._attributes._dict
    except AttributeError:
        return dict(span.attributes or {})
    return attributes


def place_of(span: Any) -> tuple[int, int, int, int]:
    """The trace id, the parent's id, the start and the end."""
    try:
        own, parent, start, end = span._context, span._parent, span._start_time, span._end_time
    except AttributeError:
        own, parent, start, end = span.context, span.parent, span.start_time, span.end_time
    return own.trace_id, parent.span_id if parent else 0, start or 0, end or 0


def processors_of(provider_or_span: Any) -> tuple[SpanProcessor, ...]:
    every = getattr(provider_or_span, "_active_span_processor", None) or getattr(
        provider_or_span, "_span_processor", None
    )
    return tuple(getattr(every, "_span_processors", ()))


@_or_else(None)
def replace_attribute_limit(provider: Any, default: int, limit: int) -> None:
    limits = getattr(provider, "_span_limits", None)
    if limits and limits.max_span_attributes == default:
        limits.max_span_attributes = limit


@_or_else(None)
def replace_sampler(provider: TracerProvider, sampler: Sampler) -> None:
    """Each tracer that was already handed out holds the old one."""
    for holder in (provider, *getattr(provider, "_tracers", {}).values()):
        holder.sampler = sampler


def provider_behind(provider: Any) -> Any:
    """Logfire's provider is a proxy for one of the SDK's."""
    inner = getattr(provider, "provider", None)
    return inner if isinstance(inner, TracerProvider) else provider


@_or_else(None)
def after_provider_is_swapped(proxy: Any, then: Callable[[], object]) -> None:
    """Each `logfire.configure()` puts a new provider behind the proxy."""
    swap = getattr(proxy, "set_provider", None)
    if swap and "set_provider" not in vars(proxy):

        def set_provider(provider: Any) -> None:
            swap(provider)
            then()

        proxy.set_provider = set_provider


@_or_else(None)
def let_global_provider_be_set_again(then: Callable[[], object]) -> None:
    """The API takes the first provider and ignores the rest, which would turn off the application's own tracing."""
    once = type(trace._TRACER_PROVIDER_SET_ONCE)()
    do_once = once.do_once

    def set_and_tell(set_provider: Callable[[], None]) -> bool:
        if was_set := do_once(set_provider):
            then()
        return was_set

    once.do_once = set_and_tell  # type: ignore[method-assign, assignment]
    trace._TRACER_PROVIDER_SET_ONCE = once


@_or_else(None)
def keep_this_thread_untraced() -> None:
    """Or an instrumented HTTP client would trace each export, and export that."""
    context.attach(context.set_value(context._SUPPRESS_INSTRUMENTATION_KEY, True))


def endpoint_of(exporter: Any) -> str:
    return text_of(getattr(exporter, "_endpoint", None))


def is_grpc(exporter: Any) -> bool:
    return any(".otlp.proto.grpc." in kind.__module__ for kind in type(exporter).__mro__)


def exporters_in(processors: Iterable[Any], outer: tuple[Any, ...] = ()) -> Iterator[tuple[tuple[Any, ...], str]]:
    """Each OTLP exporter, also inside wrappers: all that holds it, innermost first, and under which attribute."""
    for holder in processors if len(outer) < DEEPEST_WRAPPING else ():
        holders = (holder, *outer)
        for attribute, held in list(getattr(holder, "__dict__", {}).items()):
            if type(held).__module__ in OTLP_EXPORTERS:
                yield holders, attribute
            elif isinstance(held, tuple | list):
                yield from exporters_in([each for each in held if isinstance(each, SpanProcessor)], holders)
            elif attribute == "_batch_processor" or isinstance(held, SpanProcessor) or hasattr(type(held), "export"):
                yield from exporters_in([held], holders)


def is_batcher(holder: Any) -> bool:
    return hasattr(holder, "_schedule_delay")


def has_queued(batcher: Any) -> bool:
    return bool(getattr(batcher, "_queue", None))


@_or_else(None)
def skip_queue(holders: tuple[Any, ...], take: Callable[[ReadableSpan], None]) -> None:
    """The SDK's processors skip spans that aren't sampled, and its queue drops a burst. This takes the spans before
    either, wherever no code of the application's comes after."""
    processor = holders[0]
    if is_batcher(processor):
        processor.emit, processor = take, holders[1]
    if getattr(getattr(processor, "on_end", None), "__func__", None) in SDK_ON_END:
        processor.on_end = take


@_or_else(None)
def after_queueing(batcher: Any, then: Callable[[], None]) -> None:
    emit = batcher.emit

    def emit_and_tell(span: ReadableSpan) -> None:
        emit(span)
        then()

    batcher.emit = emit_and_tell


@_or_else(None)
def hurry(batcher: Any, delay: float) -> None:
    batcher._schedule_delay = min(batcher._schedule_delay, delay)
    batcher._worker_awaken.set()


@_or_else(None)
def drain(batcher: Any) -> None:
    """On a thread of its own, since a signal may have interrupted this one while it held the batcher's lock."""
    thread = threading.Thread(target=batcher.force_flush, daemon=True)
    thread.start()
    thread.join(1)


@_or_else(None)
def connection_of(exporter: Any) -> tuple[dict[str, str], Any] | None:
    """Its headers, and its `requests` session or gRPC credentials."""
    if is_grpc(exporter):
        return dict(exporter._headers), None if exporter._insecure else exporter._credentials
    headers = {name.lower(): value for name, value in exporter._client._headers.items()}
    return headers, getattr(exporter._client._transport, "_session", None)


def autogen_model_name(client: Any) -> str:
    """A model client has no public word for it. A cache wraps the real client."""
    return text_of(dict_of(getattr(getattr(client, "client", client), "_create_args", None)).get("model"))


@_or_else(("", "", None))
def autogen_stream_details(client_frame: FrameType) -> tuple[str, str, dict[str, Any] | None]:
    """The model, response id and usage. A stream's event has none, but the client that logs it has them in hand."""
    variables = client_frame.f_locals
    chunk = variables.get("chunk")
    requested = text_of(dict_of(variables.get("create_args")).get("model")) or autogen_model_name(variables.get("self"))
    usage = getattr(chunk, "usage", None)
    return (
        text_of(getattr(chunk, "model", None)) or requested,
        text_of(getattr(chunk, "id", None)),
        usage.model_dump() if usage and hasattr(usage, "model_dump") else None,
    )


def redirect_handoff(handoff: Any, view: Callable[[Any], Any]) -> Any:
    """A saved run of OpenAI Agents finds its agent through this reference. Without it, it resumes unguarded."""
    with suppress(AttributeError, TypeError):
        target = view(handoff._agent_ref())
        handoff._agent_ref = weakref.ref(target)
        return target
    return None
