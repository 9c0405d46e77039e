"""Guesses from a tool's name and parameters what a second, identical call would do."""

from functools import lru_cache

from loopwatch_alerts.patterns.tool_names import READ_VERBS, WRITE_VERBS, is_sleep, sets_state, undoes, words_in
from loopwatch_collector.identity.hashing import name_digest
from loopwatch_collector.model.facts import Arguments

INCREMENTAL_WORDS = frozenset(
    {"press", "click", "scroll", "tap", "swipe", "step", "next", "undo", "increment", "computer"}
)
RANDOM_WORDS = frozenset({"roll", "dice", "die", "flip", "coin", "random", "shuffle"})
MEDIA_WORDS = frozenset({"image", "picture", "illustration", "variation", "video", "audio", "logo"})
GENERATING_WORDS = frozenset({"create", "make", "generate", "generation", "gen", "draw", "render"})
CHECKING_WORDS = frozenset({"check", "verify", "status", "exist", "sent", "outbox", "history"})
IDEMPOTENCY_KEYS = frozenset(
    map(name_digest, ("idempotency_key", "idempotencyKey", "IdempotencyKey", "Idempotency-Key", "ClientToken"))
)


@lru_cache(maxsize=4096)
def _stems(name: str) -> frozenset[str]:
    words = words_in(name)
    return frozenset([*words, *(word.removesuffix("s") for word in words)])


def is_incremental(name: str) -> bool:
    """Whether each call advances something, like a key press, even though its result is always "ok"."""
    return is_sleep(name) or (bool(_stems(name) & INCREMENTAL_WORDS) and not _stems(name) & READ_VERBS)


def has_random_result(name: str) -> bool:
    """Whether the result is random, like a dice roll, so that equal results are a coincidence."""
    return bool(_stems(name) & RANDOM_WORDS)


def makes_media(name: str) -> bool:
    return bool(_stems(name) & MEDIA_WORDS and _stems(name) & GENERATING_WORDS)


def has_idempotency_key(arguments: Arguments | None) -> bool:
    return bool(arguments and not IDEMPOTENCY_KEYS.isdisjoint(arguments.fields or ()))


def is_safe_to_retry(name: str, arguments: Arguments | None) -> bool:
    return sets_state(name) or undoes(name) or has_idempotency_key(arguments)


def can_verify_write(read: str, of_read: Arguments | None, write: str, of_write: Arguments | None) -> bool:
    """Whether the read could show if the write succeeded: it is a status check, or has the same subject."""
    subjects = _stems(write) - WRITE_VERBS
    values = [set(((arguments and arguments.fields) or {}).values()) for arguments in (of_read, of_write)]
    return bool(_stems(read) & (CHECKING_WORDS | subjects) or values[0] & values[1])
