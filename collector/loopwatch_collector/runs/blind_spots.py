"""What can't be seen of a service, and the setting that fixes it for that service's stack."""

import json
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from loopwatch_collector.extract.dialects.dialect import CALL_INSTRUMENT
from loopwatch_collector.model.run import Run
from loopwatch_collector.runs.blind_spot_records import BLANK, CUT, NOT_PYTHON, SERVES_TOOLS, STACKS, blind_spots_in

Cause = tuple[str, str, str]  # a blind spot's kind, stack and detail
PROBLEMS = {
    "arguments_unseen": "Tool arguments can't be seen, so loops are missed.",
    "outputs_unseen": "What the model answers can't be seen, so any tool calls that it asks for are missed.",
    "prompts_unseen": "The model asks for tools, but no tool span or prompt shows that they ran, so loops are missed.",
    "turns_not_joined": "Each model call is a trace of its own, and no id joins them into a run, so loops are missed.",
    "attributes_dropped": "The SDK's limit drops attributes of model spans, so long runs lose calls and tokens.",
    "no_usage": "Model calls report no tokens, so their cost is unknown.",
    "no_model_spans": "Tools run, but no model call is traced, so tokens and cost are unknown.",
    "no_price": "There is no price for {names}, so the cost is unknown.",
    "uninstrumented": "The agent uses a library whose instrumentor is not installed, so its calls are missed.",
    "unread_model_spans": "Spans from {names} look like model calls but aren't understood, so they are missed.",
    "unread_tool_spans": "Spans from {names} look like tool calls but aren't understood, so they are missed.",
    "only_http_spans": "A model's API is called, but only the HTTP requests are traced, so loops and cost are missed.",
    "no_calls": "Spans arrive, but none is a model call or a tool call, so there is nothing to judge.",
    "spans_dropped": "{count:,} spans were dropped by the agent or refused on arrival, so loops and cost were missed.",
    "content_dropped": "The agent dropped the content of {count:,} spans that it could not send. Their facts arrived.",
}
LOSSES = ("spans_dropped", "content_dropped")  # no later run makes up for these
# Only a run that uses tools can show that one of these is fixed.
OF_TOOL_CALLS = ("arguments_unseen", "prompts_unseen", "unread_tool_spans", "turns_not_joined")
LACK_OF_EVIDENCE = ("no_calls", "outputs_unseen", SERVES_TOOLS)  # nothing need be wrong, so channels aren't told
KEEP_MORE = (
    "The logs of the agent and the server give the cause. If the server was out of reach for long, raise "
    "LOOPWATCH_BUFFER_MB. If a proxy refused the spans as too large, raise its limit."
)
# In words that hold for any language, since no span may say which it is.
TRACE_THE_CLIENT = (
    "Call Loopwatch's instrument(), from its Python or TypeScript package, before the agent starts. "
    "Or trace the model client with an OpenInference or OpenTelemetry instrumentor."
)
GENERAL_FIXES = {  # where the stack has none of its own
    "arguments_unseen": "Put gen_ai.tool.call.arguments on tool spans, or gen_ai.output.messages on model spans.",
    "outputs_unseen": "Put gen_ai.input.messages and gen_ai.output.messages on model spans.",
    "prompts_unseen": "Put gen_ai.input.messages on model spans, or unset OPENINFERENCE_HIDE_INPUTS and "
    "OPENINFERENCE_HIDE_INPUT_MESSAGES. Or give each tool call a span.",
    "turns_not_joined": "Run the agent's loop inside one span, or set gen_ai.conversation.id on its model calls.",
    "attributes_dropped": f"{CALL_INSTRUMENT}, or set OTEL_SPAN_ATTRIBUTE_COUNT_LIMIT=10000.",
    "no_usage": 'Streams carry no usage unless asked: pass stream_options={"include_usage": True} to the model client '
    "(stream_usage=True in LangChain), and read each stream to its end.",
    "no_model_spans": "Instrument the model client, for example with openinference-instrumentation-openai.",
    "no_price": "Add this line to loopwatch.yaml, with your own prices in dollars a million tokens: "
    "prices: {{{prices}}}",
    "uninstrumented": "Run this in the agent's environment, and restart it: pip install {packages}",
    "unread_model_spans": f"{TRACE_THE_CLIENT} Spans of your own need gen_ai.operation.name=chat.",
    "unread_tool_spans": "Give them gen_ai.operation.name=execute_tool, gen_ai.tool.name and "
    "gen_ai.tool.call.arguments, or trace the model client, whose prompts show the calls.",
    "only_http_spans": TRACE_THE_CLIENT,
    "no_calls": f"{TRACE_THE_CLIENT} If this service is no agent, set ignore: true for it under services.",
    "spans_dropped": KEEP_MORE,
    "content_dropped": KEEP_MORE,
}
FIXES_OUTSIDE_PYTHON = {  # in place of the general ones that name Python's calls or packages
    "attributes_dropped": "Set OTEL_SPAN_ATTRIBUTE_COUNT_LIMIT=10000.",
    "no_usage": "Streams carry no usage unless asked: set include_usage in the request's stream_options, and read "
    "each stream to its end.",
    "no_model_spans": "Trace the model client with an OpenInference or OpenTelemetry instrumentor. In the Vercel AI "
    "SDK, call instrument() from Loopwatch's TypeScript package.",
}
CAPTURE_FIXES = {stack.name: fix for stack in STACKS if (fix := stack.fixes.get("arguments_unseen"))}
STACK_FIXES = {
    **{(stack, "outputs_unseen"): fix for stack, fix in CAPTURE_FIXES.items()},
    **{(stack.name, kind): fix for stack in STACKS for kind, fix in stack.fixes.items()},
    (CUT, "arguments_unseen"): "A length limit cuts them: unset OTEL_ATTRIBUTE_VALUE_LENGTH_LIMIT and "
    "OTEL_SPAN_ATTRIBUTE_VALUE_LENGTH_LIMIT, and exempt them from any scrubber.",
    (BLANK, "arguments_unseen"): "They are recorded as {}, which some gateways and stream readers do. Trace the model "
    "client in the agent's process, or put gen_ai.tool.call.arguments on tool spans.",
}


@dataclass(frozen=True)
class BlindSpot:
    service: str
    kind: str
    traces: int
    problem: str
    fix: str
    models: tuple[str, ...] = ()
    environment: str = ""


@dataclass
class Activity:
    """Of one service."""

    environment: str = ""
    traces: int = 0
    has_calls: bool = False  # with those that the guard stopped
    has_model_calls: bool = False
    has_answers: bool = False  # a model has reported output tokens


@dataclass(frozen=True)
class Coverage:
    blind_spots: list[BlindSpot]
    seen: list[str]  # the services with no blind spot, and with model calls to prove it


def blind_spots_of(runs: Sequence[Run]) -> list[BlindSpot]:
    traces: Counter[tuple[str, Cause]] = Counter()
    services: dict[str, Activity] = defaultdict(Activity)
    for run in runs:
        unseen = blind_spots_in(run)
        for trace in run.traces:
            seen = unseen.get(trace.trace_id, ())
            traces.update({(each.service, (each.kind, each.stack, each.detail)) for each in seen})
            environments = {each.service: each.environment for each in seen}
            for service, environment in (environments | {trace.service: trace.first_call.environment}).items():
                activity = services[service]
                activity.environment = environment
                activity.traces += 1
                activity.has_calls |= bool(trace.turns or trace.executions)
            for turn in trace.turns:
                services[turn.span.service].has_calls = services[turn.span.service].has_model_calls = True
    return coverage(traces, services).blind_spots


def coverage(traces_with: Mapping[tuple[str, Cause], int], services: Mapping[str, Activity]) -> Coverage:
    by_kind: dict[tuple[str, str], list[tuple[int, str, str]]] = defaultdict(list)
    for (service, (kind, stack, detail)), traces in traces_with.items():
        # Some instrumentors leave the HTTP request of a traced model call in a trace of its own.
        if service in services and not (kind == "only_http_spans" and services[service].has_model_calls):
            by_kind[service, kind].append((traces, stack, detail))
    tool_servers = {service for service in services if by_kind.pop((service, SERVES_TOOLS), None)}
    blind = {service for service, _ in by_kind}
    for service, activity in services.items():
        if not (service in blind or service in tool_servers or activity.has_calls):
            by_kind[service, "no_calls"].append((activity.traces, "", ""))
        if (service, "arguments_unseen") in by_kind:
            by_kind.pop((service, "outputs_unseen"), None)  # the same setting fixes both
    return Coverage(
        [
            _spot(service, kind, seen, services[service].environment)
            for (service, kind), seen in sorted(by_kind.items())
        ],
        sorted(service for service, activity in services.items() if activity.has_answers and service not in blind),
    )


def _fix(kind: str, stack: str) -> str:
    own = STACK_FIXES.get((stack.removeprefix(NOT_PYTHON), kind), "")
    if not stack.startswith(NOT_PYTHON):
        return own or GENERAL_FIXES[kind]
    return own if own and CALL_INSTRUMENT not in own else FIXES_OUTSIDE_PYTHON.get(kind, GENERAL_FIXES[kind])


def _spot(service: str, kind: str, seen: list[tuple[int, str, str]], environment: str) -> BlindSpot:
    seen.sort(reverse=True)
    traces, stack, _ = seen[0]
    problem, fix = PROBLEMS[kind], _fix(kind, stack)
    details = tuple(detail for _, _, detail in seen if detail)
    named = list(dict.fromkeys(details))[:5]
    if kind in LOSSES:
        problem = problem.format(count=sum(notices * int(count) for notices, _, count in seen))
    elif kind == "no_price" and not details:
        problem, fix = "Model calls name no model, so the cost is unknown.", "Set gen_ai.request.model on them."
    else:
        problem = problem.format(names=", ".join(named) or "an unnamed scope")
        if kind in ("no_price", "uninstrumented"):
            prices = ", ".join(f"{json.dumps(model)}: {{input: INPUT_PRICE, output: OUTPUT_PRICE}}" for model in named)
            fix = fix.format(prices=prices, packages=" ".join(sorted(details[:10])))
    return BlindSpot(service, kind, traces, problem, fix, details if kind == "no_price" else (), environment)
