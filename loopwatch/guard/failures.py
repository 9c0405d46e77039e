"""Whether a write that failed can still have taken effect."""

import dis
import re
import sysconfig
import traceback
from enum import Enum, auto
from types import TracebackType

from loopwatch.guard.retries import follows_another_attempt
from loopwatch_collector.extract.outcomes import ERROR_START_LENGTH, status_in
from loopwatch_collector.extract.unclear_errors import is_unclear, says_never_sent, without_addresses


class WriteEffect(Enum):
    """What is known about the effect of a write that failed."""

    NONE = auto()  # it is known not to have happened
    UNREADABLE = auto()  # nothing says either way
    IN_DOUBT = auto()  # it was under way when the answer was lost


# By the names of an exception's classes, since no client library is imported here.
_NEVER_SENT_TYPE = re.compile(r"Connect(?:Timeout|ionTimeoutError|(?:or)?Error|ionRefused)|PoolTimeout|gaierror")
_NO_ANSWER_TYPE = re.compile(r"Timeout|Cancelled|Reset|Aborted|BrokenPipe|Disconnect|(?:Read|Write|RemoteProtocol)Err")
_PARSER_TYPE = re.compile(r"(?:Validation|Decode|Pars(?:e|er|ing)|YAML)Error")
_DECLINING_TYPES = frozenset({"ValueError", "PermissionError", "ModelRetry", "ToolFailed", "ToolException"})
_DECLINE = re.compile(
    r"declin|denied|reject|insufficient|not enough|forbidden|unauthori[sz]ed|not (?:allowed|permitted|eligible)"
    r"|not ?f(?:ou|i)nd|no such|not a valid tool|invalid|input validation|validation errors? for \w*arg",
    re.IGNORECASE,
)
_RELAYED = re.compile(r"error (?:executing|calling|invoking|running) tool", re.IGNORECASE)  # by an MCP server
# The words of a crash, or of a reply that couldn't be used, as `return {"error": str(error)}` passes them on.
_CRASH_TEXT = re.compile(
    r"\b(?:Key|Index|Type|Attribute)Error|object (?:is not|has no)|index out of range|indices must|unsupported operand"
    r"|invalid literal|could not convert|codec can't|while decompressing|(?<!input )validation errors? for (?!\w*arg)"
    r"|\b(?:missing|no|not found)\b[^.]{0,40}\b(?:response|reply|JSON)\b"
    r"|\b(?:response|reply)\b[^.:]{0,20}\b(?:missing|has no|lacks)\b",
    re.IGNORECASE,
)
# As a catch-all puts it. A word in single quotes is all the text of a KeyError.
_NO_REASON = re.compile(
    r"(?>(?:'\w+'|\W|(?:failed to|unable to|could not)(?: (?!because|since)\w+){1,5}"
    r"|(?:\w+ ){0,2}(?:failed(?! to)|(?:service|API) (?:is )?(?:temporarily )?unavailable)"
    r"|\b(?:an?|the|tool|error|exception|occurred|while|running|unknown|unexpected|internal|server|something"
    r"|went|wrong|please|try|again|status|message|success|ok|false|none|later)\b)*)|.*:\W*",
    re.IGNORECASE | re.DOTALL,
)
# The first two tell of a timeout. A conflict is also how a server answers a copy of a request that it is working on.
_UNDECIDED_STATUSES = ("408", "499", "409")
_LIBRARIES = tuple({sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")})


def effect_of_exception(error: BaseException) -> WriteEffect:
    """A timeout or lost connection anywhere among the causes counts, whatever was raised because of it."""
    try:
        if _lost_its_answer(error):
            return WriteEffect.IN_DOUBT
        return WriteEffect.NONE if _was_declined(error, set()) else WriteEffect.UNREADABLE
    except Exception:  # its attributes are the application's code
        return WriteEffect.UNREADABLE


def effect_of_error_text(text: str, *, is_tools_own: bool) -> WriteEffect:
    """An error that the tool chose to return means that nothing happened. A framework's text may hide a crash."""
    text = text[:ERROR_START_LENGTH]
    status = status_in(text)
    if is_unclear(text, status):
        return WriteEffect.IN_DOUBT
    has_no_reason = status or _RELAYED.search(text) or _CRASH_TEXT.search(text) or _NO_REASON.fullmatch(text)
    is_own_reason = is_tools_own and not has_no_reason
    return WriteEffect.NONE if is_own_reason or _says_declined(text, status) else WriteEffect.UNREADABLE


def _lost_its_answer(outermost: BaseException) -> bool:
    waiting, seen = [(outermost, False)], set()
    while waiting:
        error, is_under_connect_timeout = waiting.pop()
        if id(error) in seen:
            continue
        seen.add(id(error))
        types = _type_names(error)
        # A client raises its connect timeout from the socket's or the event loop's plain one.
        is_explained = is_under_connect_timeout and type(error).__name__ in ("TimeoutError", "CancelledError")
        if _NEVER_SENT_TYPE.search(types):
            is_under_connect_timeout |= "Timeout" in type(error).__name__
        elif not is_explained and (_NO_ANSWER_TYPE.search(types) or is_unclear(_text(error), _status(error))):
            return True
        waiting += [(cause, is_under_connect_timeout) for cause in _causes(error)]
    return False


def _was_declined(error: BaseException, seen: set[int]) -> bool:
    if follows_another_attempt(error):
        return False
    if _NEVER_SENT_TYPE.search(_type_names(error)):
        return True
    place = _raise_statement(error)
    if id(error) in seen or (place is None and error.__traceback__):
        return False  # a crash, such as a KeyError, can come after the write as well as before
    causes, status = _causes(error), _status(error)
    if not status and any(map(_is_parsers, [error, *causes])):
        return False  # what it couldn't read may be the reply
    is_declined = _says_declined(_text(error), status)
    if status or (is_declined and not any(map(_status, causes))):  # a status counts for more than words
        return is_declined
    if causes:
        return all(_was_declined(cause, seen | {id(error)}) for cause in causes)
    is_declining_type = type(error).__name__ in _DECLINING_TYPES
    return is_declining_type and effect_of_error_text(str(error), is_tools_own=_is_tools_own(error)) is WriteEffect.NONE


def _is_parsers(error: BaseException) -> bool:
    return bool(_PARSER_TYPE.search(_type_names(error))) and not _is_tools_own(error)


def _is_tools_own(error: BaseException) -> bool:
    place = _raise_statement(error)
    return place is not None and not place.tb_frame.f_code.co_filename.startswith(_LIBRARIES)


def _says_declined(text: str, status: str) -> bool:
    """A 500 or a 502 can follow the work."""
    if status:
        return (status.startswith("4") and status not in _UNDECIDED_STATUSES) or status in ("501", "503")
    return not _CRASH_TEXT.search(text) and (says_never_sent(text) or bool(_DECLINE.search(without_addresses(text))))


def _causes(error: BaseException) -> list[BaseException]:
    """The exception's direct causes, also one that `from None` hides."""
    if isinstance(error, BaseExceptionGroup):
        return list(error.exceptions)
    return [cause] if (cause := error.__cause__ or error.__context__) else []


def _raise_statement(error: BaseException) -> TracebackType | None:
    """Where it was raised on purpose. None if the interpreter or compiled code raised it."""
    place = error.__traceback__
    while place and place.tb_next:
        place = place.tb_next
    is_raise = place and dis.opname[place.tb_frame.f_code.co_code[place.tb_lasti]] == "RAISE_VARARGS"
    return place if is_raise else None


def _type_names(error: BaseException) -> str:
    return " ".join(kind.__name__ for kind in type(error).__mro__)


def _text(error: BaseException) -> str:
    return "".join(traceback.format_exception_only(error))[:ERROR_START_LENGTH]


def _status(error: BaseException) -> str:
    """The HTTP status, where the client keeps it or else in the text."""
    holders = error, getattr(error, "response", None)
    given = (getattr(holder, name, None) for holder in holders for name in ("status_code", "http_status", "status"))
    return next((str(int(code)) for code in given if isinstance(code, int) and code >= 400), status_in(_text(error)))
