"""What the model is told in place of a call that doesn't run."""

import json
from dataclasses import dataclass
from typing import Any

from loopwatch.guard.large.previews import preview_of
from loopwatch.guard.large.slices import CANT_BE_SLICED
from loopwatch.guard.values import ValueConverter
from loopwatch_collector.extract.outcomes import GUARD_FIELD

MAX_QUOTE_LENGTH = 2000  # characters
DUPLICATE_WRITE = "duplicate_write"


@dataclass(frozen=True)
class BlockedCall:
    """A call that doesn't run: the reason, and what the model gets in its place."""

    reason: str
    answer: Any
    is_refusal: bool = True  # False if the answer is the earlier result of the same call id


def refusal(reason: str, message: str, **more: Any) -> BlockedCall:
    return BlockedCall(reason, {GUARD_FIELD: reason, "executed": False, "retryable": False, "message": message, **more})


def quote_of(result: Any) -> str:
    convert = ValueConverter().of_result
    try:
        value = preview_of(result, convert, MAX_QUOTE_LENGTH + 1)
    except CANT_BE_SLICED:
        value = convert(result)
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)
    return text if len(text) <= MAX_QUOTE_LENGTH else f"{text[:MAX_QUOTE_LENGTH]}… (cut)"


def repeated_write(quote: str, *, may_retry: bool) -> BlockedCall:
    advice = (
        "If you do mean to do it one more time, make the same call again, and it will run."
        if may_retry
        else "Use that result, and don't repeat the call."
    )
    message = f"Not run: this exact call already ran, and first_result is what it returned then. {advice}"
    return refusal(DUPLICATE_WRITE, message, retryable=may_retry, first_result=quote)


def outcome_unknown(*, may_retry: bool) -> BlockedCall:
    message = (
        "Not run: this call was already started and has not reported how it ended, so it may have taken effect. "
        "Check its effect before you ask for it again."
    )
    return refusal("outcome_unknown", message + " Asking again will run it." * may_retry, retryable=may_retry)


ALREADY_EXECUTED = (
    "already_executed",
    "Not run: a call with this id was already executed, and its result can't be shown here. "
    "Check its effect, and make a new call if it is still needed.",
)
ONCE_EXECUTED = (
    "already_executed",
    "Not run: this may be run only once, and it already was, perhaps in another run or with other details. "
    "That result can't be shown here. Don't ask for it again: look up what came of it, or tell the user.",
)
ONCE_UNKNOWN = (
    "outcome_unknown",
    "Not run: this may be done only once, and an earlier attempt may have taken effect. "
    "Don't ask for it again: look up whether it did, and tell the user.",
)
LEDGER_DOWN = (
    "ledger_unavailable",
    "Not run: this may be done only once, and the record of whether it was can't be reached. "
    "Tell the user that it has to be tried again later.",
)
