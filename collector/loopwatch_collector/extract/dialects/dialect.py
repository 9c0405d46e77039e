"""What a dialect is, and what it returns."""

from collections.abc import Sequence
from typing import Any, Literal, Protocol

from msgspec import Struct

from loopwatch_collector.extract.messages import Message
from loopwatch_collector.model.facts import Usage

Attributes = dict[str, Any]
Kind = Literal["model", "tool", "agent"]


class ModelContent(Struct, frozen=True, gc=False):
    model: str = ""
    provider: str = ""
    response_id: str = ""
    usage: Usage | None = None
    input: list[Message] | None = None
    output: list[Message] | None = None
    tools: Sequence[str] = ()


class ToolContent(Struct, frozen=True, gc=False):
    name: str
    call_id: str = ""
    arguments: Any = None
    result: Any = None
    failed: bool = False


class Dialect(Protocol):
    """One convention of attribute names, as a module. It sees one span at a time and keeps no state."""

    def kind(self, attributes: Attributes) -> Kind | None:
        """None for a span of another dialect, or of no interest."""

    def output(self, attributes: Attributes) -> list[Message] | None:
        """What the model said. It is all that the span processor reads of a model span, so keep it quick."""

    def model(self, attributes: Attributes, dropped: bool) -> ModelContent:
        """`dropped` says that the SDK's limit cost the span some attributes."""

    def tool(self, attributes: Attributes) -> ToolContent: ...

    def agent(self, attributes: Attributes) -> str: ...
