"""Response schemas for the OpenAPI document. They list the guaranteed fields, and a response may have more."""

from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from loopwatch_alerts.model.alert import Severity, State
from loopwatch_alerts.model.problems import ProblemState

Json = dict[str, Any]


class Extensible(BaseModel):
    model_config = ConfigDict(extra="allow")


class ToolCall(Extensible):
    name: str
    call_id: str | None
    args_hash: str | None = Field(description="Null when the arguments are unknown.")
    started_at: str


class Trace(Extensible):
    trace_id: str
    service: str
    llm_calls: int
    input_tokens: int
    output_tokens: int
    unpriced_calls: int
    cost_usd: float | None = Field(description="The sum of the priced calls; null when there is none.")
    tool_calls: list[ToolCall]


class Alert(Extensible):
    id: str
    problem_id: str
    rule: str
    severity: Severity
    state: State
    service: str
    trace_id: str | None
    tool: str | None
    count: int | None
    cause: str | None
    summary: str
    diagnosis: str = Field(description="What happened in this run, with no content. It may be empty.")
    advice: str
    cost_usd: float | None
    wasted_usd: float | None
    url: str
    acknowledged: bool = Field(description="By itself, or with its problem.")
    needs_someone: bool


class Alerts(Extensible):
    alerts: list[Alert]


class Problem(Extensible):
    id: str
    service: str
    environment: str
    rule: str
    tool: str | None
    cause: str | None
    state: ProblemState
    alert_count: int
    wasted_usd: float | None = Field(description="The sum of what is known; null when nothing is.")
    url: str


class Problems(Extensible):
    problems: list[Problem]


StateFilter = Literal["", "open", "ended", "retracted", "acknowledged", "unacknowledged"]
