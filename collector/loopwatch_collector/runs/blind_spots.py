"""What can't be seen of a service, and the setting that fixes it for that service's stack."""

import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache

from loopwatch_collector.extract.dialects import DIALECTS
from loopwatch_collector.extract.dialects.dialect import CALL_INSTRUMENT
from loopwatch_collector.model.run import Run
from loopwatch_collector.model.totals import Sighting

STACKS = [stack for dialect in DIALECTS for stack in dialect.stacks]
CUT = "cut"  # stands for the stack where the spans show that a length limit cut the arguments
PROBLEMS = {
    "arguments_unseen": "Tool arguments can't be seen, so loops are missed.",
    "attributes_dropped": "The SDK's limit drops attributes of model spans, so long runs lose calls and tokens.",
    "no_usage": "Model calls report no tokens, so their cost is unknown.",
    "no_model_spans": "Tools run, but no model call is traced, so tokens and cost are unknown.",
    "no_price": "There is no price for {models}, so the cost is unknown.",
    "spans_dropped": "The agent dropped {count:,} spans that it could not send, so loops and cost were missed.",
    "content_dropped": "The agent dropped the content of {count:,} spans that it could not send. Their facts arrived.",
}
KEEP_MORE = (
    "The server was out of reach for longer than the agent's buffer lasts, or a proxy refused the spans as too large. "
    "Raise LOOPWATCH_BUFFER_MB, or the proxy's limit."
)
GENERAL_FIXES = {  # where the stack has none of its own
    "arguments_unseen": "Put gen_ai.tool.call.arguments on tool spans, or gen_ai.output.messages on model spans.",
    "attributes_dropped": f"{CALL_INSTRUMENT}, or set OTEL_SPAN_ATTRIBUTE_COUNT_LIMIT=10000.",
    "no_usage": 'Streams carry no usage unless asked: pass stream_options={"include_usage": True} to the model client '
    "(stream_usage=True in LangChain).",
    "no_model_spans": "Instrument the model client, for example with openinference-instrumentation-openai.",
    "no_price": "Add to loopwatch.yaml, in dollars a million tokens: prices: {{{first}: {{input: 1, output: 4}}}}",
    "spans_dropped": KEEP_MORE,
    "content_dropped": KEEP_MORE,
}
STACK_FIXES = {(stack.name, kind): fix for stack in STACKS for kind, fix in stack.fixes.items()} | {
    (CUT, "arguments_unseen"): "A length limit cuts them: unset OTEL_ATTRIBUTE_VALUE_LENGTH_LIMIT and "
    "OTEL_SPAN_ATTRIBUTE_VALUE_LENGTH_LIMIT, and exempt them from any scrubber."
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


@lru_cache(maxsize=256)
def _stack(scope: str) -> str:
    return next((stack.name for stack in STACKS if re.search(stack.scope, scope)), "")


def sightings(run: Run) -> dict[str, set[Sighting]]:
    """By trace id."""
    found: dict[str, set[Sighting]] = defaultdict(set)
    for call in run.calls:
        for execution in call.executions:
            trace_id = execution.span.trace_id
            if execution.args_hash is None:
                requester = call.turn.span if call.turn else execution.span
                was_cut = call.requested or (call.turn and call.turn.model.prompt and not call.turn.model.requests)
                stack = _stack(requester.scope)
                if not requester.dropped_attributes:
                    found[trace_id].add(("arguments_unseen", CUT if was_cut and stack == "" else stack, ""))
            if not run.turns:
                found[trace_id].add(("no_model_spans", _stack(execution.span.scope), ""))
    for turn in run.turns:
        if turn.span.dropped_attributes:
            found[turn.span.trace_id].add(("attributes_dropped", "", ""))
        if turn.unpriced and turn.model.usage:
            found[turn.span.trace_id].add(("no_price", "", turn.model.model))
        elif turn.unpriced and not turn.span.dropped_attributes:
            found[turn.span.trace_id].add(("no_usage", _stack(turn.span.scope), ""))
    for span in (span for trace in run.traces for span in trace.spans.values()):
        if lost := span.dropped:
            counts = {"spans_dropped": lost.spans, "content_dropped": lost.content}
            found[span.trace_id] |= {(kind, "", str(count)) for kind, count in counts.items() if count}
    return found


def blind_spots_of(runs: Sequence[Run]) -> list[BlindSpot]:
    traces = Counter((run.service, seen) for run in runs for each in sightings(run).values() for seen in each)
    return blind_spots(traces, {run.service: run.traces[0].first_call.environment for run in runs})


def blind_spots(traces_with: Mapping[tuple[str, Sighting], int], environments: Mapping[str, str]) -> list[BlindSpot]:
    by_kind: dict[tuple[str, str], list[tuple[int, str, str]]] = defaultdict(list)
    for (service, (kind, stack, model)), traces in traces_with.items():
        by_kind[service, kind].append((traces, stack, model))
    spots = []
    for (service, kind), seen in sorted(by_kind.items()):
        seen.sort(reverse=True)
        traces, stack, _ = seen[0]
        problem, fix = PROBLEMS[kind], STACK_FIXES.get((stack, kind), GENERAL_FIXES[kind])
        models = tuple(model for _, _, model in seen if model)
        if kind in ("spans_dropped", "content_dropped"):
            problem, models = problem.format(count=sum(notices * int(count) for notices, _, count in seen)), ()
        elif kind == "no_price" and models:
            problem, fix = problem.format(models=", ".join(models[:5])), fix.format(first=f'"{models[0]}"')
        elif kind == "no_price":
            problem, fix = "Model calls name no model, so the cost is unknown.", "Set gen_ai.request.model on them."
        spots.append(BlindSpot(service, kind, traces, problem, fix, models, environments.get(service, "")))
    return spots
