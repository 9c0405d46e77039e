"""`once`: which writes are the same across runs and workers, by the arguments that the user has chosen."""

import uuid
from collections.abc import Callable, Mapping, Sequence
from difflib import SequenceMatcher
from functools import lru_cache
from typing import Any

from loopwatch.guard.budget import warn_once
from loopwatch.guard.identity import LedgerClaim, SharedLedgers
from loopwatch.guard.large.slices import is_large
from loopwatch.guard.values import ValueConverter
from loopwatch.guard.writes import TaskCall
from loopwatch_collector.identity.jsontext import canonical_json, exact, parsed

Field = str | Callable[[], object]  # an argument's name or dotted path, or a function that gives, say, the tenant
OnceFields = Mapping[str, Sequence[Field]]


class OnceWrites:
    """The tools in `Guard(once=...)`, with the fields that identify each one's calls."""

    def __init__(self, fields: OnceFields, records: SharedLedgers) -> None:
        self._records = records
        self._fields = {tool: [given] if isinstance(given, str) else list(given) for tool, given in fields.items()}
        for tool, chosen in self._fields.items():
            names = [field for field in chosen if not callable(field)]
            if not names or not all(isinstance(name, str) and name for name in names):
                raise ValueError(f"once[{tool!r}] must name the arguments that tell its calls apart, as ['order_id']")
        self.tools = self._unseen_tools = frozenset(self._fields)

    def note_tool(self, tool: str) -> None:
        self._unseen_tools -= {tool}

    def look_for_misspelling(self, tool: str, *, is_write: bool) -> None:
        """Warns of a name in `once` that nearly matches a called tool. The guard has no list of tools to check it
        against."""
        self.note_tool(tool)
        for name in () if tool in self.tools else self._unseen_tools:
            if _may_mean(name.lower(), tool.lower(), is_write):
                warn_once(f"`once` names {name!r}, which was never called. If that means {tool!r}, correct it")

    def claim(self, call: TaskCall, arguments: Any, values: ValueConverter) -> LedgerClaim | None:
        subject = self._subject(call.step.tool, arguments, values)
        same_call = f"{call.step.arguments or uuid.uuid4()} {call.scope}"  # unknown arguments equal nothing
        return self._records.once(subject, call.conversation, same_call) if subject else None

    def release(self, tool: str, arguments: Any, values: ValueConverter) -> None:
        if tool not in self.tools or not (subject := self._subject(tool, arguments, values)):
            raise ValueError(f"{tool} is not in `once`, or one of its fields has no value")
        claim = self._records.once(subject)
        claim.ledger.release(claim.key)

    def _subject(self, tool: str, arguments: Any, values: ValueConverter) -> str | None:
        """The values that identify the write. None if a field is empty, since all such calls would count as one."""
        given, named, computed = parsed(values.of_arguments(self._chosen(tool, arguments))), {}, []
        for field in self._fields[tool]:
            value = _value_of(field, given)
            if value is None and isinstance(field, str) and _lacks(given, field):
                warn_once(f"`once` found no {field!r} in a call of {tool}, so it goes by all the call's arguments")
                value = _as_text(exact(parsed(values.of_arguments(arguments))))
            if value is None or value in ("", [], {}):
                label = field if isinstance(field, str) else getattr(field, "__qualname__", "its function")
                warn_once(f"`once` found no value for {label!r} in a call of {tool}, so it may run again in other runs")
                return None
            if isinstance(field, str):
                named[field] = value
            else:
                computed.append(value)
        return repr((tool, sorted(named.items()), computed))

    def _chosen(self, tool: str, arguments: Any) -> Any:
        """Without the large arguments that no field names, which would take long to convert."""
        if not isinstance(arguments, dict):
            return arguments
        paths = [field for field in self._fields[tool] if isinstance(field, str)]
        names = {*paths, *(path.partition(".")[0] for path in paths)}
        return {name: value for name, value in arguments.items() if name in names or not is_large(value)}


@lru_cache(maxsize=1024)
def _may_mean(name: str, tool: str, is_write: bool) -> bool:
    is_part = is_write and (name in tool or tool in name)
    return is_part or SequenceMatcher(None, name, tool).ratio() >= 0.8


def _lacks(arguments: Any, field: str) -> bool:
    """Whether the field is absent, as when its name is misspelt. An empty field is not absent."""
    if isinstance(arguments, dict) and field not in arguments:
        name, _, rest = field.partition(".")
        return name not in arguments or _lacks(arguments[name], rest)
    return False


def _value_of(field: Field, arguments: Any) -> Any:
    if not isinstance(field, str):
        try:
            return _as_text(exact(field()))
        except Exception:  # such as a context variable that isn't set
            return None
    value = arguments
    for name in [field] if isinstance(arguments, dict) and field in arguments else field.split("."):
        value = value.get(name) if isinstance(value, dict) else None
    return _as_text(exact(value))


def _as_text(value: Any) -> Any:
    """Normalises a value, since a model may send one id as 17, 17.0 or "17"."""
    if isinstance(value, dict):
        return {name: _as_text(item) for name, item in sorted(value.items())}
    if isinstance(value, list):
        return [_as_text(item) for item in value]
    if isinstance(value, str):
        return value.strip()
    return None if value is None else canonical_json(value).decode()
