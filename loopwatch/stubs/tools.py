"""Makes a function that answers as a tool did in a recorded run."""

import builtins
import json
import sys
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from loopwatch.stubs.limit import CallLimit
from loopwatch.stubs.signatures import parameter_name, schema_of, signature_of
from loopwatch_collector.extract.values import dict_of

Stub = Callable[..., str]
Recorded = Mapping[str, Any]
Errors = Mapping[str, Callable[[str], Exception]]
# The errors that a framework hands to the model, where it lets others end the run: each one's module and class.
_FRAMEWORK_ERRORS = {
    "ToolRetryError": ("pydantic_ai", "ModelRetry"),
    "ModelRetry": ("pydantic_ai", "ModelRetry"),
    "ToolException": ("langchain_core.tools", "ToolException"),
}


def stub_of(tool: Recorded, limit: CallLimit, errors: Errors) -> Stub:
    calls = tool.get("calls", ())
    schema = _object_in(tool.get("parameters", "")) or schema_of([_object_in(call["arguments"]) for call in calls])
    signature, answers = signature_of(schema), _Answers(calls)
    defaults = {name: parameter.default for name, parameter in signature.parameters.items()}

    def stub(*positional: Any, **named: Any) -> str:
        limit.count("tool")
        if not calls:
            raise RuntimeError("No result of this tool was recorded.")
        call = answers.next_for(dict(zip(signature.parameters, positional, strict=False)) | named, defaults)
        if "raises" in call:
            raise _error(call["raises"], call["message"], errors)
        result: str = call["result"]
        return result

    stub.__name__ = stub.__qualname__ = tool["name"]
    stub.__doc__ = tool.get("description") or tool["name"]
    stub.__signature__ = signature  # type: ignore[attr-defined]
    stub.__annotations__ = {name: each.annotation for name, each in signature.parameters.items()} | {"return": str}
    return stub


class _Answers:
    """The same arguments get their recorded answers in order, and then the last one again."""

    def __init__(self, calls: Sequence[Recorded]) -> None:
        self._calls = [(_object_in(call["arguments"]), call) for call in calls]
        self._asked: Counter[str] = Counter()

    def next_for(self, arguments: Mapping[str, Any], defaults: Mapping[str, Any]) -> Recorded:
        """A model seldom words a call the same way twice, so new arguments are answered as the most alike were."""
        wanted, keyed = _key(arguments, defaults), [(_key(given, defaults), call) for given, call in self._calls]
        key = max((key for key, _ in keyed), key=lambda key: (key == wanted, _likeness(key, wanted)))
        answers = [call for known, call in keyed if known == key for _ in range(call.get("times", 1))]
        self._asked[key] += 1
        return answers[min(self._asked[key], len(answers)) - 1]


def _key(arguments: Mapping[str, Any], defaults: Mapping[str, Any]) -> str:
    """Without the defaults, which a framework fills in."""
    named = {parameter_name(name): value for name, value in arguments.items()}
    given = {name: value for name, value in named.items() if value is not None and value != defaults.get(name)}
    return json.dumps(given, sort_keys=True, default=str)


def _likeness(one: str, other: str) -> float:
    """The share of their three-letter pieces that two texts have in common."""
    first, second = ({text[at : at + 3] for at in range(len(text))} for text in (one, other))
    return len(first & second) / len(first | second)


def _object_in(text: str) -> dict[str, Any]:
    try:
        return dict_of(json.loads(text))
    except (ValueError, RecursionError):
        return {}


def _error(recorded_type: str, message: str, errors: Errors) -> Exception:
    """The name is text from a span, so it can choose only among known classes, and imports nothing."""
    name = recorded_type.rpartition(".")[2]
    if name in errors:
        return errors[name](message)
    module, known = _FRAMEWORK_ERRORS.get(name, (builtins.__name__, name))
    kind = getattr(sys.modules.get(module), known, None)
    try:
        return kind(message) if isinstance(kind, type) and issubclass(kind, Exception) else RuntimeError(message)
    except TypeError:  # such as UnicodeDecodeError, which takes more than a message
        return RuntimeError(message)
