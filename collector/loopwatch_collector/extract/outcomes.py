"""Reads a tool's result or error: is it a failure, can a retry fix it, does it say to wait?"""

import ast
import re
from typing import Any

from msgspec.structs import replace

from loopwatch_collector.extract.calls import unwrap_text_blocks
from loopwatch_collector.extract.thin_results import (
    declines,
    is_acknowledgement,
    is_empty,
    is_exit_status,
    lacks_its_media,
)
from loopwatch_collector.extract.unclear_errors import is_unclear
from loopwatch_collector.extract.values import first_of
from loopwatch_collector.identity.hashing import Hasher, encoded, is_withheld
from loopwatch_collector.identity.jsontext import NOT_JSON, canonical_json, exact, parse
from loopwatch_collector.identity.numbering import without_numbering
from loopwatch_collector.identity.volatile import stable_form
from loopwatch_collector.model.facts import Outcome

GUARD_FIELD = "loopwatch_guard"  # the key under which a refusal tells the model why
MAX_LITERAL_LENGTH = 20_000  # Python's parser is slow, and crashes on some long input
ERROR_START_LENGTH = 400  # bytes; the kind of an error shows in its first words
MAX_NOTICE_LENGTH = 200  # in a longer text, "pending" is more likely data than a status

_ERROR_TEXT = re.compile(
    r"\s*(?:(?:tool |validation )?error(?: ?[:!-]| \d|$"
    r"| (?:executing|calling|invoking|running|parsing|in|while|from|code)\b)"
    r"|[\w.]{0,60}(?:Error|Exception)[:(]|an error occurred|traceback \(most recent|failed to\b|request failed\b"
    r"|unknown tool\b|\S{1,100} is not a valid tool|HTTP(?:/[\d.]+)? [45]\d\d\b|\d+ validation errors?\b)",
    re.IGNORECASE,
)
_STATUS = re.compile(
    r"(?:^\W{0,3}|\b(?:http|status|code|error|exception)\w{0,12}\W{1,4})([45]\d\d)\b"
    r"|\b([45]\d\d) (?:client|server) error",
    re.IGNORECASE | re.MULTILINE,
)
_TRANSIENT_STATUSES = ("408", "429", "502", "503", "504", "529")
_TRANSIENT = re.compile(
    r"timed? ?out|rate.?limit|too many requests|unavailable|overloaded|temporar|ENOTFOUND|connection", re.IGNORECASE
)
_MISSING = re.compile(
    r"(?<!key )(?<!token )(?<!command )(?<!module)not[ _]?found|no such|(?:does ?n[o']t|not) exist", re.IGNORECASE
)
_EXITED = re.compile(rb"exit(?:ed)?(?: with)?[ _]?(?:code|status)|exited with|return_?code", re.IGNORECASE)
_PERMANENT = re.compile(
    r"not ?found|bad ?request|unauthori[sz]ed|unauthenticated|forbidden|permission.?denied|unprocessable"
    r"|invalid.?(?:argument|param|input|request|value)|authentication.?error",
    re.IGNORECASE,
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
_STATE_NAMES = ("status", "state", "phase")
_DONE_NAMES = ("done", "ready", "finished", "complete", "completed")
_FAILED_STATES = ("error", "failed", "failure")
_ERROR_FIELDS = {
    *("error", "message", "code", "status", "type", "reason", "detail", "details", "hint", "retryable"),
    *("success", "ok", "data", "result", "tool", "attempt", "timestamp", "request_id"),
}
_NOTICE_FIELDS = ("message", "status", "result", "output", "text", "detail")
_MCP_FIELDS = {"content", "isError", "is_error", "structuredContent", "meta", "_meta"}
MAX_STATE_DEPTH = 2
# The tokens that `repr` writes. Python's parser warns about some others, and no thread can silence that safely.
_REPR = re.compile(
    r"""(?>(?:[\s\[\]{}(),:+-]++|True|False|None|set\(\)|(?>\d+(?:\.\d*)?(?:e[+-]?\d+)?)(?![\w.])"""
    r"""|'(?!'')(?>(?:[^'\\\n]+|\\[\\'"abfnrtvxuU])*)'|"(?!"")(?>(?:[^"\\\n]+|\\[\\'"abfnrtvxuU])*)\""""
    r")*)"
)


def read_outcome(hasher: Hasher, given: Any, *, failed: bool = False, error_type: str = "") -> Outcome | None:
    """None when there is nothing to know."""
    if not isinstance(given, str):
        return _read_outcome(hasher, given, failed, error_type)
    key = hash(given), failed, error_type
    if (outcome := hasher.outcomes[key]) is None and (outcome := _read_outcome(hasher, given, failed, error_type)):
        hasher.outcomes.remember(key, outcome)
    return outcome


def _read_outcome(hasher: Hasher, given: Any, failed: bool, error_type: str) -> Outcome | None:
    value: Any = NOT_JSON if given is None else _value_of(given)
    if isinstance(value, dict | list):
        failed = failed or (isinstance(value, dict) and True in (value.get("isError"), value.get("is_error")))
        value = _value_of(inner) if isinstance(inner := unwrapped(value), str) else inner
    if value is NOT_JSON:
        return _failure(None, None, error_type) if failed else None
    if isinstance(value, dict) and isinstance(value.get(GUARD_FIELD), str):
        return Outcome(prevented="loop")
    is_text = isinstance(value, str)
    text = encoded(value) if is_text else canonical_json(value)
    if len(text) < 80 and is_withheld(text):
        return _failure(None, None, error_type) if failed else None
    whole = hasher.hash(text)
    try:
        stable = encoded(stable_form(value)) if is_text else canonical_json(stable_form(value))
    except RecursionError:
        stable = text
    stable_hash = whole if stable == text else hasher.hash(stable)
    says_failed = _says_failed(value)
    waiting = not failed and not (is_text and says_failed) and says_wait(value, by_state_only=says_failed)
    unnumbered = without_numbering(stable)
    words, phrases = hasher.words_or_phrases(unnumbered)
    kilobytes = kilobytes_of(len(stable))
    if failed or (says_failed and not waiting):
        failure = _failure(whole, stable_hash, f"{text[:ERROR_START_LENGTH].decode(errors='replace')}\n{error_type}")
        exited = _EXITED.search(text[:ERROR_START_LENGTH] + text[-ERROR_START_LENGTH:]) is not None
        return replace(
            failure, words=words, phrases=phrases, is_bare=is_exit_status(stable), exited=exited, kilobytes=kilobytes
        )
    if lacks_its_media(value):
        return Outcome(whole, unrecorded=True, kilobytes=kilobytes)
    return Outcome(
        whole,
        stable_hash,
        None if unnumbered is stable else hasher.hash(unnumbered),
        waiting=waiting,
        words=words,
        phrases=phrases,
        is_bare=is_acknowledgement(stable),
        is_empty=is_empty(stable),
        declines=not phrases and declines(stable),
        kilobytes=kilobytes,
    )


def kilobytes_of(size: int) -> int:
    """Give it the size of the stable form, so that outcomes with one hash stay equal."""
    return (size + 500) // 1000


def is_permanent(error: str) -> bool:
    return _failure(None, None, error).permanent


def status_in(error: str) -> str:
    """The HTTP status that it names, if any."""
    return (status[1] or status[2]) if (status := _STATUS.search(error)) else ""


def _failure(whole: str | None, stable: str | None, text: str) -> Outcome:
    if code := status_in(text):
        permanent, transient = code.startswith("4") and code not in ("408", "429"), code in _TRANSIENT_STATUSES
    else:
        transient = bool(_TRANSIENT.search(text))
        permanent = "validation" in text.lower() or (bool(_PERMANENT.search(text)) and not transient)
    rejected = bool(_REJECTED.search(text))
    return Outcome(
        whole,
        stable,
        failed=True,
        permanent=permanent,
        transient=transient and not permanent,
        missing=not rejected and (code in ("404", "410") or bool(_MISSING.search(text))),
        unclear=is_unclear(text, code),
        rejected=rejected,
    )


def _value_of(given: Any) -> Any:
    if not isinstance(given, str):
        return exact(given)
    if not given.lstrip().startswith(("{", "[", '"')):
        return given
    value = parse(given)
    if value is NOT_JSON and len(given) <= MAX_LITERAL_LENGTH:
        value = _python_literal(given)
    return given if value is NOT_JSON else value


def _python_literal(text: str) -> Any:
    """AutoGen and others show the model `str(result)`."""
    if not _REPR.fullmatch(text):
        return NOT_JSON
    try:
        return exact(ast.literal_eval(text))
    except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
        return NOT_JSON


def unwrapped(value: Any) -> Any:
    """MCP wraps a result in text blocks, and Google ADK in `{"result": …}`."""
    inner = value
    if isinstance(value, dict) and value.keys() == {"result"} and value["result"] is not None:
        inner = value["result"]
    elif isinstance(value, dict) and value.keys() <= _MCP_FIELDS and isinstance(value.get("content"), list):
        inner = text if isinstance(text := unwrap_text_blocks(value["content"]), str) else value
    return unwrap_text_blocks(inner)


def _says_failed(value: Any) -> bool:
    if isinstance(value, str):
        return _ERROR_TEXT.match(value) is not None
    if not isinstance(value, dict):
        return False
    status = first_of(value, "statusCode", "status_code", "status")
    return bool(
        # With an id it is a stored record of an error, and reading it succeeded.
        (value.get("error") and len(value.keys() - _ERROR_FIELDS) <= 1 and "id" not in value)
        or (
            isinstance(value.get("errors"), list)
            and value["errors"]
            and value.keys() <= {"errors", "data"}
            and not value.get("data")
        )
        or value.get("success") is False
        or value.get("ok") is False
        # With more fields it is more likely a record, such as a payment, that was read and says "failed".
        or (isinstance(status, str) and status.lower() in _FAILED_STATES and (status == "error" or len(value) <= 2))
        or (type(status) is int and 400 <= status < 600)
    )


def says_wait(value: Any, depth: int = 0, *, by_state_only: bool = False) -> bool:
    if isinstance(value, str):
        value = value if len(value) <= MAX_NOTICE_LENGTH else value[: MAX_NOTICE_LENGTH + 1].partition("\n")[0]
        if len(value) > MAX_NOTICE_LENGTH or by_state_only:
            return False
        lowered = value.lower()
        return any(hint in lowered for hint in _WAIT_HINTS) and _WAIT_TEXT.search(value) is not None
    if not isinstance(value, dict) or depth > MAX_STATE_DEPTH:
        return False
    for key, item in value.items():
        name = key.lower()
        if item is False:
            found = name.removeprefix("is").lstrip("_") in _DONE_NAMES
        elif isinstance(item, str):
            found = name.endswith(_STATE_NAMES) and _WAIT_STATE.fullmatch(item) is not None
            found = found or (name in _NOTICE_FIELDS and says_wait(item, by_state_only=by_state_only))
        else:
            found = says_wait(item, depth + 1, by_state_only=by_state_only)
        if found:
            return True
    return False
