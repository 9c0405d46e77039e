"""One tool call or model call, with its content."""

from msgspec import Struct

from loopwatch_alerts.diffs.prompts import as_message
from loopwatch_alerts.model.alert import SpanRef
from loopwatch_collector.extract.messages import Message
from loopwatch_collector.model.run import Call, Execution, Run, Turn
from loopwatch_collector.runs.content import RunContent
from loopwatch_collector.runs.continuity import speaker_of
from loopwatch_collector.runs.summary import rfc3339
from loopwatch_dashboards.queries.trace.prompt_diff import Change, changes_between
from loopwatch_dashboards.queries.trace.texts import MAX_LENGTH, ShownMessage, cut, shown_message, why_absent
from loopwatch_dashboards.queries.trace.tokens import CacheMiss, PromptMakeup, Tokens, call_costs
from loopwatch_dashboards.site import Site

MAX_MESSAGES = 200
MAX_TOOL_LENGTH = 5000  # characters of one definition


class TurnRef(SpanRef, frozen=True):
    """A link to a model call, with its number in the run."""

    number: int


class CallRef(SpanRef, frozen=True):
    """A link to a tool call."""

    name: str
    call_id: str


class RequestedCall(Struct, frozen=True):
    """A tool call that a model's response asked for."""

    name: str
    call_id: str


class ToolDetails(SpanRef, frozen=True):
    """One execution of a tool call, with its arguments and result."""

    name: str
    call_id: str | None
    started_at: str
    duration_ms: float | None
    process: str
    args_hash: str | None
    arguments: str | None
    recovered: bool  # the arguments come from the model's output
    result: str | None
    told: str | None  # the result as the next prompt shows it
    result_hash: str | None
    in_next_prompt: bool | None
    ran: bool
    failed: bool
    prevented: str
    asked_by: TurnRef | None
    cost_usd: float | None
    read_by: SpanRef | None
    absent: str  # why a text is None


class ModelDetails(Struct, frozen=True):
    """One model call, with its messages and what changed in its prompt."""

    number: int
    model: str
    input_tokens: int | None
    output_tokens: int | None
    cache_read_tokens: int | None
    cache_write_tokens: int | None
    cost_usd: float | None
    tokens: Tokens | None
    prompt: PromptMakeup | None
    cache_miss: CacheMiss | None
    traced_by: int
    input: list[ShownMessage] | None
    input_size: int | None
    tools: list[ShownMessage]  # those that it was offered, where the span lists them
    output: list[ShownMessage] | None
    requests: list[RequestedCall]
    agent: str
    previous: SpanRef | None  # the call that its prompt is compared with
    previous_agent: str
    added_tokens: int | None
    changes: list[Change] | None
    missing_results: list[CallRef]


def tool_details(
    site: Site, run: Run, call: Call, execution: Execution | None, content: RunContent, max_length: int = MAX_LENGTH
) -> ToolDetails:
    execution = execution or call.untraced
    facts = execution.span if execution else call.span
    turn, outcome = call.turn, call.outcome
    has_own = execution is not None and execution.is_traced and execution.tool.arguments is not None
    return ToolDetails(
        trace_id=facts.trace_id,
        span_id=facts.span_id,
        name=call.name,
        call_id=call.call_id or None,
        started_at=rfc3339(facts.start),
        duration_ms=execution.duration_ms if execution else None,
        process=facts.process,
        args_hash=execution.args_hash if execution else call.args_hash,
        arguments=cut(content.arguments(call), max_length),
        recovered=not has_own and call.requested > 0 and call.arguments is not None,
        result=cut(content.result(call, execution), max_length),
        told=cut(content.told(call), max_length),
        result_hash=outcome.hash if outcome else None,
        in_next_prompt=call.shown,
        ran=execution is not None,
        failed=execution.failed if execution else bool(outcome and outcome.failed),
        prevented=execution.prevented if execution else "",
        asked_by=TurnRef(turn.span.trace_id, turn.span.span_id, run.turns.index(turn) + 1) if turn else None,
        cost_usd=turn.cost if turn else None,
        read_by=_reference(content.next_turn(turn)),
        absent=why_absent(site, content, turn.span if turn else facts),
    )


def model_details(run: Run, turn: Turn, content: RunContent) -> ModelDetails:
    usage, previous = turn.model.usage, compared_with(turn)
    prompt, output = content.input(turn), content.output(turn)
    before = previous.model.usage if previous else None
    unanswered = [call for call in run.calls if previous and call.turn is turn.previous and call.shown is False]
    [cost] = call_costs(run, [turn])
    return ModelDetails(
        number=cost.number,
        model=turn.model.model,
        input_tokens=usage.input if usage else None,
        output_tokens=usage.output if usage else None,
        cache_read_tokens=cost.tokens.cached if cost.tokens else None,
        cache_write_tokens=usage.cache_write if usage else None,
        cost_usd=turn.cost,
        tokens=cost.tokens,
        prompt=cost.prompt,
        cache_miss=cost.cache_miss,
        traced_by=1 + len(turn.duplicate_spans),
        input=[shown_message(message) for message in _system_and_latest(prompt)] if prompt else None,
        input_size=len(prompt) if prompt else turn.model.prompt.size if turn.model.prompt else None,
        tools=[shown_message(as_message(tool), MAX_TOOL_LENGTH) for tool in (content.tools(turn) or ())[:MAX_MESSAGES]],
        output=[shown_message(message) for message in output] if output else None,
        requests=[RequestedCall(request.name, request.call_id) for request in turn.model.requests or ()],
        agent=speaker_of(turn),
        previous=_reference(previous),
        previous_agent=speaker_of(previous) if previous else "",
        added_tokens=usage.input - before.input if usage and before else None,
        changes=changes_between(content, previous, turn) if previous else None,
        missing_results=[CallRef(c.span.trace_id, c.span.span_id, c.name, c.call_id) for c in unanswered],
    )


def compared_with(turn: Turn) -> Turn | None:
    """The same agent's last call. The nodes of a graph share one history, so the call just before may be another's."""
    earlier = turn.previous
    while earlier and speaker_of(earlier) != speaker_of(turn):
        earlier = earlier.previous
    return earlier or turn.previous


def _system_and_latest(prompt: list[Message]) -> list[Message]:
    system = prompt[:1] if len(prompt) > MAX_MESSAGES and prompt[0].role == "system" else []
    return system + prompt[len(system) - MAX_MESSAGES :]


def _reference(turn: Turn | None) -> SpanRef | None:
    return SpanRef(turn.span.trace_id, turn.span.span_id) if turn else None
