"""What a second, equal call does, as far as the tool's name and parameters tell."""

from functools import lru_cache

from loopwatch_alerts.patterns.tool_names import READ_VERBS, WRITE_VERBS, is_sleep, sets_state, undoes, words_in
from loopwatch_collector.identity.hashing import name_digest
from loopwatch_collector.model.facts import Arguments

STEPS = frozenset({"press", "click", "scroll", "tap", "swipe", "step", "next", "undo", "increment", "computer"})
CHANCE = frozenset({"roll", "dice", "die", "flip", "coin", "random", "shuffle"})
MEDIA = frozenset({"image", "picture", "illustration", "variation", "video", "audio", "logo"})
MAKING = frozenset({"create", "make", "generate", "generation", "gen", "draw", "render"})
DELEGATING = frozenset({"task", "agent", "subagent", "delegate", "spawn", "dispatch"})
CHECKS = frozenset({"check", "verify", "status", "exist", "sent", "outbox", "history"})
IDEMPOTENCY_KEYS = frozenset(
    map(name_digest, ("idempotency_key", "idempotencyKey", "IdempotencyKey", "Idempotency-Key", "ClientToken"))
)


@lru_cache(maxsize=4096)
def _stems(name: str) -> frozenset[str]:
    words = words_in(name)
    return frozenset([*words, *(word.removesuffix("s") for word in words)])


def is_step(name: str) -> bool:
    """Three presses of a key go three steps, though each says only "ok"."""
    return is_sleep(name) or (bool(_stems(name) & STEPS) and not _stems(name) & READ_VERBS)


def is_chance(name: str) -> bool:
    """Two throws can come out equal."""
    return bool(_stems(name) & CHANCE)


def makes_media(name: str) -> bool:
    return bool(_stems(name) & MEDIA and _stems(name) & MAKING)


def delegates(name: str) -> bool:
    return bool(_stems(name) & DELEGATING) and not _stems(name) & READ_VERBS


def has_idempotency_key(arguments: Arguments | None) -> bool:
    return bool(arguments and not IDEMPOTENCY_KEYS.isdisjoint(arguments.fields or ()))


def is_safe_to_retry(name: str, arguments: Arguments | None) -> bool:
    return sets_state(name) or undoes(name) or has_idempotency_key(arguments)


def looks_into(read: str, of_read: Arguments | None, write: str, of_write: Arguments | None) -> bool:
    """Whether the read can have shown if the write went through: it is a check, or is about the same thing."""
    subjects = _stems(write) - WRITE_VERBS
    values = [set(((arguments and arguments.fields) or {}).values()) for arguments in (of_read, of_write)]
    return bool(_stems(read) & (CHECKS | subjects) or values[0] & values[1])
