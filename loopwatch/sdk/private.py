"""Every use of another package's private API, so that an upgrade of that package breaks only this file.

If an API has changed, its function falls back on a public one or does nothing. The tests run these on the oldest and
the newest OpenTelemetry SDK that `pyproject.toml` allows.
"""

import copy
import functools
import sys
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from contextlib import AbstractContextManager, ExitStack, suppress
from types import FrameType
from typing import Any, ParamSpec, TypeVar, cast

import wrapt
from opentelemetry import context, trace
from opentelemetry.exporter.otlp.proto.common._internal import _encode_attributes
from opentelemetry.sdk.trace import ReadableSpan, SpanProcessor, TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SimpleSpanProcessor
from opentelemetry.sdk.trace.sampling import Sampler
from opentelemetry.trace import propagation

from loopwatch_collector.extract.values import dict_of, text_of
from loopwatch_collector.internal_errors import report_internal_error

P = ParamSpec("P")
T = TypeVar("T")
MAX_WRAPPING_DEPTH = 8
MAX_SPAN_END_DEPTH = 24  # frames between a `with` block and the processors of the span that it ends
SDK_ON_END = (BatchSpanProcessor.on_end, SimpleSpanProcessor.on_end)
ANTHROPIC_WRAPPERS = "openinference.instrumentation.anthropic._wrappers"
LANGCHAIN_MODELS = ("langchain_core.language_models.chat_models", "langchain_core.language_models.llms")
# Each answer from LiteLLM's cache passes through it, inside the call.
LITELLM_CACHE_HIT = "litellm.caching.caching_handler:LLMCachingHandler._update_litellm_logging_obj_environment"
# For each instrumentor, the module and name of the function with which it writes a request as JSON.
JSON_ENCODERS = {
    "openinference.instrumentation.langchain": ("_tracer", "_json_dumps"),
    "openinference.instrumentation.openai": ("_utils", "safe_json_dumps"),
    "openinference.instrumentation.openai_agents": ("_processor", "safe_json_dumps"),
}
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


def _on_error_return(fallback: Any) -> Callable[[Callable[P, T]], Callable[P, T]]:
    """A decorator that reports any exception as an internal error, and returns `fallback`."""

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


def copy_with_ids(span: ReadableSpan, own: trace.SpanContext, parent: trace.SpanContext | None) -> ReadableSpan:
    """The public constructor would lose the counts of what the SDK's limits dropped."""
    copied = copy.copy(span)
    copied._context, copied._parent = own, parent
    return copied


def encode_attribute(key: str, value: Any) -> Iterable[Any]:
    """The attribute as an OTLP `KeyValue`, or nothing if the SDK can't encode its value."""
    return _encode_attributes({key: value}) or ()


def without_attributes(span: ReadableSpan) -> ReadableSpan:
    copied = copy.copy(span)
    copied._attributes = {}
    return copied


def processors_of(provider_or_span: Any) -> tuple[SpanProcessor, ...]:
    every = getattr(provider_or_span, "_active_span_processor", None) or getattr(
        provider_or_span, "_span_processor", None
    )
    return tuple(getattr(every, "_span_processors", ()))


@_on_error_return(None)
def replace_attribute_limit(provider: Any, default: int, limit: int) -> None:
    limits = getattr(provider, "_span_limits", None)
    if limits and limits.max_span_attributes == default:
        limits.max_span_attributes = limit


@_on_error_return(None)
def replace_sampler(provider: TracerProvider, sampler: Sampler) -> None:
    """Each tracer that was already handed out holds the old one."""
    for holder in (provider, *getattr(provider, "_tracers", {}).values()):
        holder.sampler = sampler


def provider_behind(provider: Any) -> Any:
    """Logfire's provider is a proxy for one of the SDK's."""
    inner = getattr(provider, "provider", None)
    return inner if isinstance(inner, TracerProvider) else provider


@_on_error_return(None)
def after_provider_is_swapped(proxy: Any, then: Callable[[], object]) -> None:
    """Each `logfire.configure()` puts a new provider behind the proxy."""
    swap = getattr(proxy, "set_provider", None)
    if swap and "set_provider" not in vars(proxy):

        def set_provider(provider: Any) -> None:
            swap(provider)
            then()

        proxy.set_provider = set_provider


@_on_error_return(None)
def let_global_provider_be_set_again(then: Callable[[], object]) -> None:
    """The API takes the first provider and ignores the rest, which would turn off the application's own tracing."""
    once = type(trace._TRACER_PROVIDER_SET_ONCE)()
    do_once = once.do_once

    def set_and_notify(set_provider: Callable[[], None]) -> bool:
        if was_set := do_once(set_provider):
            then()
        return was_set

    once.do_once = set_and_notify  # type: ignore[method-assign, assignment]
    trace._TRACER_PROVIDER_SET_ONCE = once


@_on_error_return(None)
def keep_this_thread_untraced() -> None:
    """Without this, an instrumented HTTP client would trace each export, and that span would be exported too."""
    context.attach(context.set_value(context._SUPPRESS_INSTRUMENTATION_KEY, True))


def endpoint_of(exporter: Any) -> str:
    return text_of(getattr(exporter, "_endpoint", None))


def is_grpc(exporter: Any) -> bool:
    return any(".otlp.proto.grpc." in kind.__module__ for kind in type(exporter).__mro__)


def exporters_in(processors: Iterable[Any], outer: tuple[Any, ...] = ()) -> Iterator[tuple[tuple[Any, ...], str]]:
    """Finds each OTLP exporter, also inside wrappers. Yields its holders, innermost first, and its attribute's name."""
    for holder in processors if len(outer) < MAX_WRAPPING_DEPTH else ():
        if type(holder).__module__.startswith("loopwatch."):  # these refer back to the provider's processors
            continue
        holders = (holder, *outer)
        for attribute, held in list(getattr(holder, "__dict__", {}).items()):
            if type(held).__module__ in OTLP_EXPORTERS:
                yield holders, attribute
            elif isinstance(held, tuple | list):
                yield from exporters_in([item for item in held if isinstance(item, SpanProcessor)], holders)
            elif attribute == "_batch_processor" or isinstance(held, SpanProcessor) or hasattr(type(held), "export"):
                yield from exporters_in([held], holders)


def is_batcher(holder: Any) -> bool:
    return hasattr(holder, "_schedule_delay")


def is_sdk_class(holder: Any) -> bool:
    """The SDK's own processors pass spans on unchanged."""
    return type(holder).__module__.startswith("opentelemetry.sdk.")


def has_queued(batcher: Any) -> bool:
    return bool(getattr(batcher, "_queue", None))


@_on_error_return(None)
def skip_queue(holders: tuple[Any, ...], take: Callable[[ReadableSpan], None]) -> None:
    """Sends spans straight to `take`, unless code of the application's would have seen them after the queue.

    The SDK's processors skip spans that aren't sampled, and its queue drops spans in a burst.
    """
    processor = holders[0]
    if is_batcher(processor):
        processor.emit, processor = take, holders[1]
    if getattr(getattr(processor, "on_end", None), "__func__", None) in SDK_ON_END:
        processor.on_end = take


@_on_error_return(None)
def after_queueing(batcher: Any, then: Callable[[], None]) -> None:
    emit = batcher.emit

    def emit_and_notify(span: ReadableSpan) -> None:
        emit(span)
        then()

    batcher.emit = emit_and_notify


@_on_error_return(None)
def shorten_delay(batcher: Any, delay: float) -> None:
    batcher._schedule_delay = min(batcher._schedule_delay, delay)
    batcher._worker_awaken.set()


@_on_error_return(None)
def drain(batcher: Any) -> None:
    """Flushes on a new thread, since a signal may have interrupted this one while it held the batcher's lock."""
    thread = threading.Thread(target=batcher.force_flush, daemon=True)
    thread.start()
    thread.join(1)


@_on_error_return(None)
def connection_of(exporter: Any) -> tuple[dict[str, str], Any] | None:
    """An exporter's headers, and its `requests` session or gRPC credentials."""
    if is_grpc(exporter):
        return dict(exporter._headers), None if exporter._insecure else exporter._credentials
    headers = {name.lower(): value for name, value in exporter._client._headers.items()}
    return headers, getattr(exporter._client._transport, "_session", None)


def autogen_model_name(client: Any) -> str:
    """A model client has no public attribute for its model. A cache wraps the real client."""
    return text_of(dict_of(getattr(getattr(client, "client", client), "_create_args", None)).get("model"))


@_on_error_return(("", "", None))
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


@_on_error_return(None)
def autogen_ending_tool_call(name: str, has_failed: bool) -> tuple[Any, str | None] | None:
    """The arguments and result of the tool whose span is ending. Its event comes only after the span has left,
    and an MCP workbench logs none."""
    frame: FrameType | None = sys._getframe()
    for _ in range(MAX_SPAN_END_DEPTH):
        if (frame := frame and frame.f_back) is None:
            break
        module = frame.f_globals.get("__name__")
        if module == "autogen_core.tools._base":
            variables = frame.f_locals
            if variables["self"]._name != name:  # the span is one that this tool made inside itself
                break
            if has_failed or variables.get("return_value") is None:
                return variables["args"], None
            with suppress(Exception):  # the tool's own code, which AutoGen runs next and reports on
                return variables["args"], variables["self"].return_value_as_string(variables["return_value"])
            break
        if module == "autogen_ext.tools.mcp._workbench":
            variables = frame.f_locals
            texts = [text_of(part.content) or "[image]" for part in variables.get("result_parts", ())]
            return variables["arguments"], "\n".join(texts) if texts else None
    return None


def autogen_team_id(team: Any) -> str:
    return str(team._team_id)


def around_autogen_deliveries(runtime: type, around: Callable[[str], AbstractContextManager[object]]) -> None:
    """`around` gets the key of the agents that a message is for, which in a team is the team's id."""

    def wrap(name: str, key_of: Callable[[Any], str]) -> None:
        deliver = getattr(runtime, name)

        @functools.wraps(deliver)
        async def deliver_within(self: Any, message_envelope: Any) -> None:
            with around(_on_error_return("")(key_of)(message_envelope)):
                await deliver(self, message_envelope)

        setattr(runtime, name, deliver_within)

    wrap("_process_send", lambda envelope: envelope.recipient.key)
    wrap("_process_publish", lambda envelope: envelope.topic_id.source)
    wrap("_process_response", lambda envelope: envelope.sender.key if envelope.sender else "")


def redirect_handoff(handoff: Any, view: Callable[[Any], Any]) -> Any:
    """A saved run of OpenAI Agents finds its agent through this reference. Without it, it resumes unguarded."""
    with suppress(AttributeError, TypeError):
        target = view(handoff._agent_ref())
        handoff._agent_ref = weakref.ref(target)
        return target
    return None


def span_in(place: context.Context | None) -> trace.Span:
    """The current span, even if `filter_current_span` would hide it."""
    span = context.get_value(getattr(propagation, "_SPAN_KEY", ""), place)
    return span if isinstance(span, trace.Span) else trace.INVALID_SPAN


@_on_error_return(False)
def filter_current_span(as_seen_by: Callable[[Any, FrameType], Any]) -> bool:
    """Passes each answer of `get_current_span()` through this, with the caller's frame. That function is imported by
    name everywhere, so the filter sits in the one that it calls."""
    api: Any = propagation
    get_value, _ = api.get_value, api._SPAN_KEY

    def get_filtered(key: str, context: Any = None) -> Any:
        asker = sys._getframe(1)
        return as_seen_by(get_value(key, context), asker.f_back or asker)

    api.get_value = get_filtered
    return "get_value" in api.get_current_span.__code__.co_names


@_on_error_return(())
def active_instrumentors() -> Iterable[Any]:
    """Each OpenTelemetry instrumentor that is on."""
    base = getattr(sys.modules.get("opentelemetry.instrumentation.instrumentor"), "BaseInstrumentor", None)
    kinds = [base] if base else []
    for kind in kinds:
        kinds += kind.__subclasses__()
    return [kind._instance for kind in kinds if kind._instance and kind._instance.is_instrumented_by_opentelemetry]


@_on_error_return("")
def version_conflict(instrumentor: Any) -> str:
    """The requirement of an instrumentor that the installed library fails."""
    conflict = instrumentor._check_dependency_conflicts()
    return str(conflict.required or conflict.required_any[0]) if conflict else ""


def instrument_unannounced(instrumentor: Any, **options: Any) -> None:
    """Turns an instrumentor on without setting its flag, so that an application that checks the flag still turns it on.

    The caller reports errors.
    """
    instrumentor._instrument(**options)


def uninstrument_unannounced(instrumentor: Any) -> None:
    instrumentor._uninstrument()


@_on_error_return(None)
def wrap_json_encoder(package: str, wrap: Callable[[Any], Any], undo: ExitStack) -> None:
    if package in JSON_ENCODERS:
        submodule, name = JSON_ENCODERS[package]
        module = sys.modules.get(f"{package}.{submodule}")
        if encode := getattr(module, name, None):
            setattr(module, name, wrap(encode))
            undo.callback(setattr, module, name, encode)


@_on_error_return(None)
def bypass_instrumentor(method: str, is_muted: Callable[[], bool], undo: ExitStack) -> None:
    """While `is_muted()`, calls of module:Class.method skip the wrapper that an instrumentor has just put on it.

    The wrapper would serialise the whole request before it finds out that its span is not recorded.
    """
    owner, name, traced = wrapt.resolve_path(*method.split(":"))
    if not isinstance(traced, wrapt.FunctionWrapper):
        return
    should_skip = _on_error_return(False)(is_muted)

    def call(bound: Any, _: Any, args: Any, kwargs: Any) -> Any:
        return (bound.__wrapped__ if should_skip() else bound)(*args, **kwargs)

    setattr(owner, name, wrapt.FunctionWrapper(traced, call))
    undo.callback(setattr, owner, name, traced)


@_on_error_return(None)
def start_resumed_trace(instrumentor: Any, resumed: Any) -> Callable[[], None] | None:
    """Tells OpenInference's processor, and no other, of an OpenAI Agents trace. Returns what ends it there."""
    processor = instrumentor._processor
    if resumed.trace_id in processor._root_spans:
        return None
    processor.on_trace_start(resumed)
    return functools.partial(processor.on_trace_end, resumed)


@_on_error_return(None)
def openai_agents_root_span(processor: Any, started: Any) -> Any:
    """The span that OpenInference's processor has made for an OpenAI Agents trace."""
    return processor._root_spans.get(started.trace_id)


@_on_error_return(None)
def running_pool_job() -> "Future[Any] | None":
    """The job of a `ThreadPoolExecutor` that this thread is running. Its callbacks run here, before the next job."""
    pools = sys.modules.get("concurrent.futures.thread")
    frame: FrameType | None = sys._getframe()
    while pools and frame:
        if frame.f_code is pools._WorkItem.run.__code__:
            job: Future[Any] = frame.f_locals["self"].future
            return job
        frame = frame.f_back
    return None


@functools.cache
@_on_error_return(None)
def replace_openai_agents_model(stand_in: Callable[[Any], Any]) -> None:
    """Where `stand_in(agent)` gives a model, the turn uses that one, whatever the run's config names."""
    preparation: Any = sys.modules["agents.run_internal.turn_preparation"]
    select = preparation.get_model_selection
    preparation.get_model_selection = lambda agent, run_config: stand_in(agent) or select(agent, run_config)


@_on_error_return(None)
def extend_openai_agents_chat_usage(read_more: Callable[[Any], dict[str, int]]) -> None:
    """Adds `read_more(usage)` to the attributes that OpenInference makes of a Chat Completions call's usage."""
    processor: Any = sys.modules["openinference.instrumentation.openai_agents._processor"]
    read, read_safely = processor._get_attributes_from_chat_completions_usage, _on_error_return({})(read_more)
    processor._get_attributes_from_chat_completions_usage = lambda usage: [*read_safely(usage).items(), *read(usage)]


def default_pydantic_ai_settings(agent_class: Any, default: Callable[[], Any]) -> bool:
    """For agents that have no tracing settings. `instrument_all()` would replace the application's, and tell
    Pydantic AI's Temporal plugin that there are some."""
    if resolve := getattr(agent_class, "_resolve_instrumentation_settings", None):

        def resolve_or_default(agent: Any) -> Any:
            return resolve(agent) or (default() if getattr(agent, "instrument", None) is None else None)

        agent_class._resolve_instrumentation_settings = resolve_or_default
    return bool(resolve)


def _langchain_tracer() -> Any:
    """OpenInference's LangChain tracer, or None while it is off."""
    kind = getattr(sys.modules.get("openinference.instrumentation.langchain"), "LangChainInstrumentor", None)
    return getattr(getattr(kind, "_instance", None), "_tracer", None)


@_on_error_return(None)
def shorten_langchain_state(shorten: Callable[[Any], Any]) -> None:
    """Passes each chain's input and output through `shorten` before the current tracer puts them on a span."""
    tracer = _langchain_tracer()
    end_trace = tracer._end_trace

    @_on_error_return(None)
    def shortened(run: Any) -> Any:
        return run.model_copy(update={"inputs": shorten(run.inputs), "outputs": shorten(run.outputs)})

    tracer._end_trace = lambda run: end_trace((run.run_type in ("chain", "prompt") and shortened(run)) or run)


@_on_error_return({})
def langchain_open_calls() -> dict[int, tuple[str, str, str]]:
    """The kind, name and call id of each, by its span's id. The span itself gets no attribute until it ends."""
    tracer, calls = _langchain_tracer(), {}
    for run_id, span in tracer._spans_by_run.copy().items() if tracer else ():
        run, span_id = tracer.run_map.get(str(run_id)), span.get_span_context().span_id
        if run and run.run_type == "tool":
            calls[span_id] = "tool", run.name, text_of(dict_of(run.extra).get("tool_call_id"))
        elif run and run.run_type in ("llm", "chat_model"):
            calls[span_id] = "model", text_of(dict_of(dict_of(run.extra).get("metadata")).get("ls_model_name")), ""
    return calls


@_on_error_return(None)
def langchain_running_span() -> Any:
    """The span of the LangChain tool or node whose code is running."""
    tracer, runnables = _langchain_tracer(), sys.modules.get("langchain_core.runnables.config")
    if not (tracer and runnables):  # the instrumentor can be on in a process that never uses LangChain
        return None
    config = runnables.var_child_runnable_config.get()
    return tracer.get_span(getattr(dict_of(config).get("callbacks"), "parent_run_id", None))


@_on_error_return(None)
def calling_span() -> Any:
    """OpenInference's span of the model call on the stack: LangChain's, or that of Anthropic's `messages.stream()`."""
    tracer = _langchain_tracer()
    if not (tracer and tracer._spans_by_run) and ANTHROPIC_WRAPPERS not in sys.modules:
        return None
    frame: FrameType | None = sys._getframe()
    while frame := frame and frame.f_back:
        module = frame.f_globals.get("__name__")
        if module == ANTHROPIC_WRAPPERS and frame.f_code.co_name in ("__enter__", "__aenter__"):
            return getattr(getattr(frame.f_locals.get("self"), "_self_with_span", None), "_span", None)
        if module in LANGCHAIN_MODELS and (run_id := getattr(frame.f_locals.get("run_manager"), "run_id", None)):
            return tracer.get_span(run_id) if tracer else None
    return None


def langchain_running_span_id() -> int:
    span = langchain_running_span()
    return int(span.get_span_context().span_id) if span else 0


@_on_error_return(None)
def wrap_langchain_tool(
    tool: Any, around_run: Callable[[], AbstractContextManager[object]], on_invalid_arguments: Callable[[], None]
) -> Any:
    """A copy of the tool, which parses its arguments and runs by the original's methods."""

    @functools.wraps(tool._run)
    def run(*args: Any, **kwargs: Any) -> Any:
        with around_run():
            return tool._run(*args, **kwargs)

    @functools.wraps(tool._arun)
    async def run_async(*args: Any, **kwargs: Any) -> Any:
        with around_run():
            return await tool._arun(*args, **kwargs)

    def parse_input(*args: Any, **kwargs: Any) -> Any:
        try:
            return tool._parse_input(*args, **kwargs)
        except Exception:
            on_invalid_arguments()
            raise

    wrapped = tool.model_copy()
    vars(wrapped).update(_run=run, _arun=run_async, _parse_input=parse_input)
    return wrapped


@_on_error_return(None)
def on_autogen_tool_error(workbench: Any, on_error: Callable[[Exception], None]) -> None:
    """Calls `on_error` with a tool's exception. A workbench keeps only its text, which is empty for most timeouts."""
    describe = getattr(workbench, "_format_errors", None)
    if describe and "_format_errors" not in vars(workbench):

        def notify_and_describe(error: Exception) -> Any:
            on_error(error)
            return describe(error)

        workbench._format_errors = notify_and_describe


@_on_error_return(None)
def on_openai_agents_tool_error(invoker: Any, on_error: Callable[[Exception], None]) -> None:
    """Calls `on_error` with a tool's exception. The invoker catches it, and returns one fixed sentence."""
    if invoke := getattr(invoker, "_invoke_tool_impl", None):

        @functools.wraps(invoke)
        async def invoke_and_notify(*args: Any) -> Any:
            try:
                return await invoke(*args)
            except Exception as error:
                on_error(error)
                raise

        invoker._invoke_tool_impl = invoke_and_notify


@_on_error_return(None)
def suspend_openai_agents_mcp_retries(is_suspended: Callable[[], bool]) -> None:
    """An MCP server's `max_retry_attempts` sends a call again after a timeout, and no single call can opt out."""
    if module := sys.modules.get("agents.mcp.server"):
        module._MCPServerWithClientSession.max_retry_attempts = property(
            lambda server: 0 if is_suspended() else vars(server)["max_retry_attempts"],
            lambda server, attempts: vars(server).update(max_retry_attempts=attempts),
        )


@_on_error_return(None)
def skip_openai_agents_output_schema(tool_context: Any) -> None:
    """The SDK fails a run on a result that doesn't fit its tool's `output_type`, unless it is its own error text."""
    setattr(tool_context, sys.modules["agents.tool"]._DEFAULT_FAILURE_HANDLED_ATTR, True)
