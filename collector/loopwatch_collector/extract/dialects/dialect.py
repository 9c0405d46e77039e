"""What a dialect is, and what it returns."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from msgspec import Struct

from loopwatch_collector.extract.messages import Message
from loopwatch_collector.model.facts import Usage
from loopwatch_collector.model.span import Span

Attributes = dict[str, Any]
Kind = Literal["model", "tool", "agent"]
CALL_INSTRUMENT = "Call loopwatch.instrument() before the agent starts"


class ModelContent(Struct, frozen=True, gc=False):
    """A model call as a dialect reads it, with its text."""

    model: str = ""
    provider: str = ""
    response_id: str = ""
    usage: Usage | None = None
    input: list[Message] | None = None
    output: list[Message] | None = None
    tools: Sequence[str] = ()
    embeds: bool = False
    node: str = ""
    instructions: str = ""  # a system prompt that is given apart from `input`
    definitions: tuple[str, ...] = ()  # of the tools, as JSON text, in order
    # Where the span is not read as those of the run's earlier calls were, as past an attribute limit, only so many of
    # the first messages of `input` can be compared with theirs.
    comparable: int | None = None


class ToolContent(Struct, frozen=True, gc=False):
    """A tool call as a dialect reads it, with its arguments and result."""

    name: str
    call_id: str = ""
    arguments: Any = None
    result: Any = None
    failed: bool = False
    over_mcp: bool = False


@dataclass(frozen=True)
class Stack:
    """A framework or an instrumentor, with what its user must change for each kind of blind spot."""

    name: str  # stored with each blind spot, so never renamed
    scope: str  # a pattern, searched for in the name of the instrumentation scope
    fixes: Mapping[str, str]


@dataclass(frozen=True)
class StepLimitSigns:
    """How a dialect's frameworks show a step limit. One framework can be traced in several dialects, so these
    signs are looked for in the spans of all."""

    errors: tuple[str, ...] = ()  # patterns, searched for in the error of any failed span
    is_reported: Callable[[Span], bool] | None = None  # by an agent's span that did not fail
    may_be_silent: Callable[[Attributes], bool] | None = None  # the agent just returns after its last tool call
    limit_attribute: str = ""  # where an agent's span declares its limit


@dataclass(frozen=True, kw_only=True)
class Dialect:
    """One convention of attribute names. It sees one span at a time and keeps no state."""

    kind: Callable[[Attributes], Kind | None]  # None for a span of another dialect, or of no interest
    # What the model said. It is all that the span processor reads of a model span, so keep it quick.
    output: Callable[[Attributes], list[Message] | None]
    model: Callable[[Attributes, Span], ModelContent]  # the attributes include what the span's events add
    tool: Callable[[Attributes], ToolContent]
    agent: Callable[[Attributes], str]
    kept_without_content: tuple[str, ...] = ()  # attributes that never hold text of the conversation
    stacks: tuple[Stack, ...] = ()  # the first whose scope matches wins
    step_limit: StepLimitSigns = StepLimitSigns()
    # A span's attributes, with what its events add to them.
    with_events: Callable[[Attributes, Iterable[tuple[str, Attributes]]], Attributes] = lambda attributes, _: attributes
    # By how the event name begins: reads a log record's name, attributes and body into a part of a model call.
    log_readers: Mapping[str, Callable[[str, Attributes, Any], ModelContent | None]] = field(default_factory=dict)
    # For a sender whose log records are whole calls: the span that one stands for. Its ids may be empty.
    span_of_log: Callable[[Span], Span | None] | None = None
    # True of such a sender's own spans, which would only add empty traces to its runs, and look like unread calls.
    repeats_a_log: Callable[[Attributes], bool] | None = None
