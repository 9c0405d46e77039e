"""Makes one fact of several reports of it, so that a field that is added later is kept without a change here."""

from collections.abc import Sequence
from typing import Any, TypeVar

from msgspec.structs import replace

from loopwatch_collector.model.facts import Fact

F = TypeVar("F", bound=Fact)


def merged(reports: Sequence[F], **chosen: Any) -> F:
    """Each field that is not `chosen` comes from the first report that has it."""
    for name in reports[0].__struct_fields__:
        if name not in chosen and (value := next(filter(None, (getattr(report, name) for report in reports)), None)):
            chosen[name] = value
    return replace(reports[0], **chosen)
