"""What the rules on one run's cost and model calls share: a limit that is fixed, or learned from the service."""

from collections.abc import Iterator, Sequence
from typing import Any, ClassVar, NamedTuple

from msgspec.structs import replace
from pydantic import ValidationError, ValidatorFunctionWrapHandler, WrapValidator

from loopwatch_alerts.model.normals import Limit, Measure, Normal, Normals
from loopwatch_alerts.rules.rule import Cause, Context, PassedLimit
from loopwatch_alerts.rules.tuning import RuleSettings
from loopwatch_collector.model.run import Run, Task
from loopwatch_collector.runs.task_costs import root_agent

COST_CAUSES = {
    "cache_miss": Cause(
        "Prompts that the provider's cache could have served were paid for in full.",
        "Keep the start of the prompt the same on every call: move times, ids and user details to its end, and keep "
        "the tools in one order. With Anthropic, also set a cache breakpoint.",
    ),
    "large_result": Cause(
        "A tool's large result was paid for again in each later prompt.",
        "Have the tool return less: a page, a few fields or a summary. Or drop its result from the history once read.",
    ),
    "large_prompt": Cause(
        "The system prompt, the tool definitions or the history is large.",
        "Shorten that part, offer only the tools that the task needs, or summarise the history.",
    ),
    "many_calls": Cause(
        "Many model calls were made.",
        "Give the agent a step limit and a clear definition of done, or a tool that does the work in one call.",
    ),
    "costlier_model": Cause(
        "A costlier model than usual did the work.",
        "Check whether a deploy, a router or a fallback chose that model, and keep it for the steps that need it.",
    ),
    "long_output": Cause(
        "The model wrote or reasoned at length.",
        "Set a limit on output tokens, lower the reasoning effort, or ask for a shorter answer.",
    ),
}


def or_auto(what: str) -> WrapValidator:
    """One plain message, where a union would give one for each of its members."""

    def validate(given: Any, handler: ValidatorFunctionWrapHandler) -> Any:
        try:
            return handler(given)
        except ValidationError:
            raise ValueError(f"give {what}, or auto") from None

    return WrapValidator(validate)


class LimitSettings(RuleSettings):
    """A subclass has a field that is named by its measure's key."""

    measure: ClassVar[Measure]

    @property
    def fixed(self) -> float | None:
        given: float | str = getattr(self, self.measure.key)
        return None if isinstance(given, str) else given


class LimitInForce(NamedTuple):
    limit: Limit
    normal: Normal | None
    stops_at: float | None = None  # with `stop: true`; a run that is stopped is always told of

    def passed(self, measure: Measure, amount: float) -> PassedLimit:
        limit, stops = self.limit, self.stops_at is not None and amount >= self.stops_at
        is_routine = not stops and amount < limit.told_once_below
        is_told_few_times = not stops and limit.is_learned and amount < measure.always_told
        return PassedLimit(limit.value, limit.is_learned, is_routine, is_told_few_times, stops or self.stops_at is None)


def limit_in_force(
    settings: LimitSettings, normals: Normals | None, service: str, environment: str, agent: str
) -> LimitInForce:
    """With no normals, as in `check`, `auto` is the default limit."""
    measure = settings.measure
    if normals is None:
        return LimitInForce(Limit(settings.fixed or measure.default), None)
    limit, normal = normals.limit(measure, service, environment, agent)
    if settings.fixed:
        return LimitInForce(Limit(settings.fixed), normal)
    if not settings.stop:
        return LimitInForce(limit, normal)
    # Nobody has asked to stop at a learned limit unless `auto` is written.
    if measure.key in settings.model_fields_set:
        return LimitInForce(replace(limit, told_once_below=0), normal, limit.value)
    is_lower = limit.is_learned and limit.value < measure.default
    lower = replace(limit, told_once_below=min(limit.told_once_below, measure.default))
    return LimitInForce(lower if is_lower else Limit(measure.default), normal, measure.default)


def tasks_over(
    kind: type[LimitSettings], runs: Sequence[Run], context: Context
) -> Iterator[tuple[Run, Task, LimitInForce]]:
    measure = kind.measure
    for run in runs:
        settings = context.policy.tuning(run.service).settings(measure.rule, kind)
        for task in run.tasks:
            if measure.is_passed(task.counts, settings.fixed or measure.floor):  # most runs are below any limit
                last = task.traces[-1]
                place = last.service, last.first_call.environment
                in_force = limit_in_force(settings, context.normals, *place, root_agent(task))
                if measure.is_passed(task.counts, in_force.limit.value):
                    yield run, task, in_force


def times(ratio: float) -> str:
    return f"{ratio:,.0f} times" if ratio >= 5 else f"{ratio:.1f} times".replace(".0 ", " ")
