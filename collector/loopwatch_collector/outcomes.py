"""Reads a tool's result or error: is it a failure, can a retry fix it, does it say to wait?"""

import ast
import re
import warnings
from typing import Any

from loopwatch_collector.facts import Outcome
from loopwatch_collector.hashing import Hasher, encoded, is_withheld
from loopwatch_collector.jsontext import NOT_JSON, exact, parse, spell
from loopwatch_collector.volatile import gist

GUARD_FIELD = "loopwatch_guard"  # the key under which a refusal tells the model why
LONGEST_LITERAL = 20_000  # Python's parser is slow, and crashes on some long input
HEAD = 400  # the verdict of an error is in its first words
SHORT_NOTICE = 200  # in a longer text, "pending" is more likely data than a status

_ERROR_TEXT = re.compile(
    r"\s*(?:(?:tool |validation )?error\b(?! (?:rate|count|log|budget)s?\b)|[\w.]{0,60}(?:Error|Exception)[:(]"
    r"|an error occurred|traceback \(most recent|failed to\b|\d+ validation errors?\b)",
    re.IGNORECASE,
)
_PASSING = re.compile(r"\b(?:408|429|50[0234])\b|timed? ?out|rate.?limit|too many requests|unavailable", re.IGNORECASE)
_PERMANENT = re.compile(
    r"(?:^|\b(?:http|status|code|error|exception)\w{0,12}\W{1,4})4\d\d\b|\b4\d\d client error"
    r"|not ?found|bad ?request|unauthori[sz]ed|unauthenticated|forbidden|permission.?denied|unprocessable"
    r"|validation|invalid.?(?:argument|param|input|request|value)|authentication.?error",
    re.IGNORECASE | re.MULTILINE,
)
_REJECTED = re.compile(
    r"\b(?:tool|function) \S{1,100} (?:is |was )?not (?:found|available|registered)"
    r"|is not a valid tool|unknown tool|no such tool|unavailable tool",
    re.IGNORECASE,
)
_WAIT_STATE = re.compile(
    r"(?:status[_ ])?(?:pending|queued|(?:still[_ -]?)?running|in[_ -]?progress|processing|waiting|provisioning"
    r"|starting|creating|building|deploying|initiali[sz]ing|not[_ -]?ready|in[_ -]?queue)",
    re.IGNORECASE,
)
_WAIT_TEXT = re.compile(
    r"(?:^|\b(?:is|still|status|state)\W{1,4})(?:pending|queued|running|processing|waiting)\b(?! \w+s\b)"
    r"|\bin[ _-]progress\b|\bnot (?:yet )?(?:ready|finished|done|complete)|\b(?:check back|please wait)\b"
    r"|\b(?:try|check|poll) again (?:later|in|shortly|soon)",
    re.IGNORECASE,
)
_WAIT_HINTS = ("ing", "queued", "progress", "not ", "check back", "wait", "again")
_STATE_FIELDS = ("status", "state", "phase", "job_status", "Status", "State")
_DONE_FIELDS = ("done", "ready", "finished", "complete")
_WRAPPER_FIELDS = ("result", "data", "job", "task", "run", "operation", "status")


def read_outcome(hasher: Hasher, given: Any, *, failed: bool = False, error_type: str = "") -> Outcome | None:
    """None when there is nothing to know."""
    value: Any = NOT_JSON if given is None else _value_of(given)
    if value is NOT_JSON:
        return _failure(None, None, error_type) if failed else None
    if isinstance(value, dict) and isinstance(value.get(GUARD_FIELD), str):
        return Outcome(prevented="loop")
    is_text = isinstance(value, str)
    text = encoded(value) if is_text else spell(value)
    if len(text) < 80 and is_withheld(text):
        return _failure(None, None, error_type) if failed else None
    whole = hasher.hash(text)
    try:
        stable = encoded(gist(value)) if is_text else spell(gist(value))
    except RecursionError:
        stable = text
    stable_hash = whole if stable == text else hasher.hash(stable)
    if failed or _says_failed(value):
        return _failure(whole, stable_hash, f"{text[:HEAD].decode(errors='replace')}\n{error_type}")
    return Outcome(whole, stable_hash, waiting=_says_wait(value))


def _failure(whole: str | None, stable: str | None, text: str) -> Outcome:
    permanent = bool(_PERMANENT.search(text)) and not _PASSING.search(text)
    return Outcome(whole, stable, failed=True, permanent=permanent, rejected=bool(_REJECTED.search(text)))


def _value_of(given: Any) -> Any:
    if not isinstance(given, str):
        return exact(given)
    if not given.lstrip().startswith(("{", "[", '"')):
        return given
    value = parse(given)
    if value is NOT_JSON and len(given) <= LONGEST_LITERAL:
        value = _python_literal(given)
    return given if value is NOT_JSON else value


def _python_literal(text: str) -> Any:
    """AutoGen and others show the model `str(result)`."""
    try:
        with warnings.catch_warnings(action="ignore"):
            return exact(ast.literal_eval(text))
    except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
        return NOT_JSON


def _says_failed(value: Any) -> bool:
    if isinstance(value, str):
        return _ERROR_TEXT.match(value) is not None
    if not isinstance(value, dict):
        return False
    return bool(
        value.get("error")
        or value.get("isError") is True
        or value.get("is_error") is True
        or value.get("success") is False
        or value.get("ok") is False
        or value.get("status") == "error"
    )


def _says_wait(value: Any, depth: int = 0) -> bool:
    if isinstance(value, str):
        if len(value) > SHORT_NOTICE:
            return False
        lowered = value.lower()
        return any(hint in lowered for hint in _WAIT_HINTS) and _WAIT_TEXT.search(value) is not None
    if not isinstance(value, dict) or depth > 1:
        return False
    return (
        any(isinstance(state := value.get(name), str) and _WAIT_STATE.fullmatch(state) for name in _STATE_FIELDS)
        or any(value.get(name) is False for name in _DONE_FIELDS)
        or any(_says_wait(value[name], depth + 1) for name in (*_WRAPPER_FIELDS, "message") if name in value)
    )
