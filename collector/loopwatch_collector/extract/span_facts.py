"""Turns one span into facts."""

import re
from collections import Counter, defaultdict, deque
from collections.abc import Sequence
from functools import partial

import msgspec
from msgspec.structs import astuple, replace

from loopwatch_collector.extract import step_limits
from loopwatch_collector.extract.calls import MessageResult
from loopwatch_collector.extract.dialects import LOG_READERS, common, recognise, repeats_a_log, signs
from loopwatch_collector.extract.dialects.common import label
from loopwatch_collector.extract.dialects.dialect import Attributes, ModelContent, ToolContent
from loopwatch_collector.extract.messages import Message
from loopwatch_collector.extract.outcomes import is_permanent, read_outcome
from loopwatch_collector.extract.pauses import is_paused
from loopwatch_collector.extract.prompt_prefix import read_prefix
from loopwatch_collector.extract.prompts import digest_prompt, earlier_call
from loopwatch_collector.extract.speech import read_speech
from loopwatch_collector.extract.subjects import conversation_and_user
from loopwatch_collector.extract.token_counts import FROM_CACHE, checked_for_media
from loopwatch_collector.identity.hashing import Hasher
from loopwatch_collector.internal_errors import report_internal_error
from loopwatch_collector.model.facts import ContentFacts, ModelCall, Outcome, Prompt, Request, SpanFacts, ToolCall
from loopwatch_collector.model.span import KIND_SERVER, Span

NOTHING = ContentFacts()
SPANS_AT_ONCE = 512  # their parsed prompts are all in memory together
_AROUND_TOOL_NAME = re.compile(r"^execute_tool |\.(?:__call__|acall)$")  # DSPy names the method too
_decode_sent = msgspec.json.Decoder(ContentFacts).decode


def content_of(span: Span) -> ModelContent | ToolContent | str | None:
    """A model call, a tool call or an agent's name."""
    if span.is_log:
        read = next((read for prefix, read in LOG_READERS.items() if span.name.startswith(prefix)), None)
        return read(span.name, span.attributes, span.body) if read else None
    recognised = recognise(span.attributes)
    if not recognised:
        return None
    dialect, kind = recognised
    attributes = span.attributes
    if kind == "agent":
        return dialect.agent(attributes) or span.name.removesuffix(".run")
    if span.events:
        attributes = dialect.with_events(attributes, ((event.name, event.attributes) for event in span.events))
    if kind == "model" and common.PREVENTED in attributes:
        return None
    if kind == "model":
        return dialect.model(attributes, span)
    tool = dialect.tool(attributes)
    return tool if tool.name else replace(tool, name=_AROUND_TOOL_NAME.sub("", span.name))


def read_facts(hasher: Hasher, spans: Sequence[Span]) -> list[SpanFacts]:
    found = []
    resource, (service, environment, version, process) = None, ("", "", "", "")
    for span, content_facts in zip(spans, read_content_facts(hasher, spans), strict=True):
        if span.resource is not resource:
            resource, (service, environment, version, process) = span.resource, common.origin(span.resource)
        found.append(
            SpanFacts(
                *astuple(content_facts),
                trace_id=span.trace_id,
                span_id=span.span_id,
                parent_id=span.parent_id,
                name=label(span.name),
                start=span.start,
                end=max(span.end, span.start),
                failed=common.has_failed(span),
                service=service,
                environment=environment,
                version=version,
                process=process,
                scope=label(span.scope),
                language=label(span.resource.get("telemetry.sdk.language")),
                dropped_attributes=span.dropped_attributes,
                is_log=span.is_log,
                is_server=span.kind == KIND_SERVER,
            )
        )
    return found


def sent_facts(attributes: Attributes) -> ContentFacts | None:
    """The facts that an agent sent in place of content."""
    try:
        return _decode_sent(attributes[common.FACTS])
    except (KeyError, ValueError, TypeError, RecursionError):
        return None  # cut by a length limit, perhaps; the other attributes may still tell something


def content_facts_of(hasher: Hasher, span: Span) -> ContentFacts:
    return read_content_facts(hasher, [span])[0]


def read_content_facts(hasher: Hasher, spans: Sequence[Span]) -> list[ContentFacts]:
    """A span that can't be read has no facts, and the other spans keep theirs."""
    if len(spans) > SPANS_AT_ONCE:
        starts = range(0, len(spans), SPANS_AT_ONCE)
        return [facts for start in starts for facts in read_content_facts(hasher, spans[start : start + SPANS_AT_ONCE])]
    try:
        return _read_together(hasher, spans)
    except Exception as error:
        if len(spans) > 1:
            return [content_facts_of(hasher, span) for span in spans]
        if not isinstance(error, RecursionError):
            report_internal_error("read a span")
        return [NOTHING]


def _read_together(hasher: Hasher, spans: Sequence[Span]) -> list[ContentFacts]:
    """Each step takes all spans in turn. That keeps its code in the CPU's caches, and is quicker."""
    sent = [sent_facts(span.attributes) if common.FACTS in span.attributes else None for span in spans]
    contents = [None if known else content_of(span) for span, known in zip(spans, sent, strict=True)]
    models = iter(model_facts(hasher, [content for content in contents if isinstance(content, ModelContent)]))
    tools = iter(
        [
            _tool_facts(hasher, content, span)
            for span, content in zip(spans, contents, strict=True)
            if isinstance(content, ToolContent)
        ]
    )
    read = []
    for span, known, content in zip(spans, sent, contents, strict=True):
        if content is None and not known and repeats_a_log(span.attributes):
            read.append(NOTHING)
            continue
        is_agent = isinstance(content, str)
        guarded_run = label(span.attributes.get(common.GUARDED_RUN))
        conversation, user = conversation_and_user(span.attributes)
        if known and (conversation or user):
            known = replace(known, conversation=known.conversation or conversation, user=known.user or user)
        if known and guarded_run:  # it is put on a span after the facts that the span was made with
            known = replace(known, guarded_run=guarded_run, guard=common.guard_note(span.attributes) or known.guard)
        if known and known.model and common.PREVENTED in span.attributes:
            known = replace(known, model=None)
        read.append(
            known
            or ContentFacts(
                model=_with_signs(next(models), span) if isinstance(content, ModelContent) else None,
                tool=next(tools) if isinstance(content, ToolContent) else None,
                agent=label(content) if is_agent else "",
                conversation=conversation,
                user=user,
                step_limit=(is_agent or common.has_failed(span)) and step_limits.is_reported(span),
                stops_silently=is_agent and step_limits.may_be_silent(span),
                max_steps=step_limits.declared(span) if is_agent else 0,
                guard=common.guard_note(span.attributes),
                guarded_run=guarded_run,
                obeyed=label(span.attributes.get(common.OBEYED)),
                caller=label(span.attributes.get(common.CALLER)),
                is_user_message=is_agent and common.USER_MESSAGE in span.attributes,
                looks_like=signs.looks_like(span.attributes) if content is None and not span.is_log else "",
            )
        )
    return read


def model_facts(hasher: Hasher, contents: Sequence[ModelContent]) -> list[ModelCall]:
    requests = [None if content.output is None else _requests(hasher, content.output) for content in contents]
    prompts = [None if content.input is None else digest_prompt(hasher, content.input) for content in contents]
    return list(map(partial(_model_call, hasher), contents, requests, prompts))


def _with_signs(model: ModelCall, span: Span) -> ModelCall:
    """What else the span tells, in any dialect."""
    if span.attributes.get(signs.CACHE_HIT) is True:
        model = replace(model, usage=FROM_CACHE)
    if common.has_failed(span) and is_permanent(" ".join(common.error_of(span))):
        model = replace(model, refused=True)
    if not model.requests:
        return replace(model, asks_for_tools=True) if signs.asks_for_tools(span.attributes) else model
    if not any(map(_is_blank, model.requests)):
        return model
    needs = signs.needs_arguments(span.attributes)
    requests = (replace(r, needs_arguments=needs.get(r.name)) if _is_blank(r) else r for r in model.requests)
    return replace(model, requests=tuple(requests))


def _is_blank(request: Request) -> bool:
    return request.arguments is not None and request.arguments.is_empty


def _model_call(
    hasher: Hasher, content: ModelContent, requests: tuple[Request, ...] | None, prompt: Prompt | None
) -> ModelCall:
    if prompt and prompt.calls and (not requests or any(map(_is_blank, requests))):
        last = next(
            message for message in reversed(content.input or ()) if message.role == "assistant" and message.calls
        )
        prompt = replace(prompt, requests=_requests(hasher, [last]))
    shows_ids = requests and any(request.call_id for request in requests)
    twice: tuple[str, ...] = ()
    unlisted: tuple[str, ...] = ()
    if requests and content.tools and all(content.tools) and not _lists_each_once(content.tools, requests):
        listed, requested = Counter(content.tools), dict.fromkeys(r.name for r in requests if not r.outcome)
        twice = tuple(name for name in requested if listed[name] > 1)
        unlisted = tuple(name for name in requested if name not in listed)
    names = label(content.model), label(content.provider), label(content.response_id)
    usage, embeds = checked_for_media(content.usage, names[0]), content.embeds or "embed" in names[0]
    speech = None if content.output is None else read_speech(hasher, content.output)
    prefix = None if embeds else read_prefix(hasher, content, prompt)
    return ModelCall(
        *names,
        usage,
        requests,
        prompt,
        twice,
        unlisted,
        embeds=embeds,
        speech=speech,
        node=label(content.node),
        prefix=prefix,
        earlier_call="" if shows_ids else earlier_call(content.input or ()),
    )


def _lists_each_once(tools: Sequence[str], requests: Sequence[Request]) -> bool:
    distinct = set(tools)
    return len(distinct) == len(tools) and distinct.issuperset([request.name for request in requests])


def _requests(hasher: Hasher, output: Sequence[Message]) -> tuple[Request, ...]:
    """A call whose result is in the same response was run by the provider."""
    results: dict[str, deque[MessageResult]] = defaultdict(deque)
    for message in output:
        for result in message.results:
            results[result.call_id].append(result)
    requests = []
    for call in (call for message in output for call in message.calls if call.name):
        outcome = Outcome() if call.ran else None
        if results.get(call.call_id) and (call.ran or call.call_id):
            result = results[call.call_id].popleft()
            outcome = read_outcome(hasher, result.value, failed=result.failed) or Outcome()
        arguments = hasher.arguments(call.arguments, whole=call.whole)
        if arguments and arguments.broken and not call.arguments.lstrip().startswith("{"):
            arguments = replace(arguments, broken=False)  # a custom tool takes free text, such as a patch
        requests.append(Request(label(call.name), label(call.call_id), arguments, outcome))
    return tuple(requests)


def _tool_facts(hasher: Hasher, content: ToolContent, span: Span) -> ToolCall:
    outcome: Outcome | None
    if paused := is_paused(span, content):
        outcome = None
    elif common.PREVENTED in span.attributes:
        outcome = Outcome(prevented=label(span.attributes[common.PREVENTED]) or "loop")
    elif common.has_failed(span):
        kind, message = common.error_of(span)
        outcome = read_outcome(hasher, message or content.result or kind or None, failed=True, error_type=kind)
    else:
        outcome = read_outcome(hasher, content.result, failed=content.failed)
    return ToolCall(
        label(content.name),
        label(content.call_id),
        hasher.arguments(content.arguments, whole=False),
        label(span.attributes.get(common.ARGS_HASH)) or None,
        outcome,
        paused=paused,
        over_mcp=content.over_mcp,
    )
