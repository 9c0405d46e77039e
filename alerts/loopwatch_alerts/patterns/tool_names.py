"""What a tool's name says about it."""

import re
from functools import lru_cache

from loopwatch_collector.identity.hashing import name_digest
from loopwatch_collector.model.facts import Arguments


def _set(words: str) -> frozenset[str]:
    return frozenset(words.split())


# Verbs that change something, grouped by what a second, identical call does.
SETTING_VERBS = _set(  # leaves the same state
    "set unset toggle enable disable update edit modify change write overwrite save replace patch put upsert rename "
    "move reset restart reboot lock unlock assign unassign mark apply suspend resume"
)
UNDOING_VERBS = _set("delete remove drop destroy cancel revoke")
CREATING_VERBS = _set("create add attach insert append make register submit schedule")  # creates another
SENDING_VERBS = _set(  # sends a message, an order or money again
    "send resend forward reply notify invite share post book reserve place issue refund charge pay transfer purchase "
    "buy sell exchange return"
)
WRITE_VERBS = (
    SETTING_VERBS
    | UNDOING_VERBS
    | CREATING_VERBS
    | SENDING_VERBS
    | _set("commit push merge deploy publish upload reschedule archive grant approve reject")
)
# "post" is also an HTTP method, and "make" and "issue" have many meanings. With a READ_WORD, these read.
WEAK_VERBS = frozenset({"post", "make", "issue", "return", "exchange", "schedule", "book", "share", "commit", "place"})
# In `process_refund` and `execute_payment`, the noun says what is done.
_GENERIC_VERBS = _set("process execute initiate perform trigger do")
_PAYMENT_VERBS = _set("refund pay charge transfer purchase")
READ_WORDS = _set(
    "get list search query find read fetch lookup status info details detail history rate rates policy price prices "
    "log logs request time date count eligibility"
)
READ_VERBS = _set(
    "get list search query find read fetch lookup look view show describe count check can is has should verify "
    "validate preview simulate estimate calculate compute explain suggest draft plan dry test how last wait"
)
SLEEP_VERBS = frozenset({"sleep", "wait", "delay", "pause"})
_MOVEMENT_WORDS = _set("to up down left right forward back backward north east south west mouse cursor player robot")
_PROGRAM_INPUT = _set("key keys keystroke keystrokes hotkey click clicks command commands input")
_TERMINAL = _set("stdin terminal shell")
_SLEEP_MODIFIERS = _set("for until a while s sec secs second seconds ms minutes time tool execution")
_DELEGATING_WORDS = _set("task agent subagent delegate spawn dispatch")
LOOK_VERBS = _set(
    "get list ls search query find grep glob read cat fetch lookup look view show describe count check inspect "
    "retrieve status screenshot snapshot calculate think"
)
_HAND_OFF = re.compile(r"transfer (?:back )?to\b|hand ?(?:off|over|back)\b|(?:route|switch) to\b")
_HAND_OFF_FIELDS = frozenset(
    map(
        name_digest,
        _set(
            "agent agent_name to_agent target_agent next next_agent reason reasoning message note notes summary "
            "context input task task_description instructions"
        ),
    )
)

_NAMESPACE = re.compile(r"__|[./:]")
_WORD = re.compile(r"[A-Z]?[a-z0-9]+|[A-Z]+(?![a-z])")
MAX_PREFIX_WORDS = 3  # words of a namespace that is joined by single underscores, as in `mcp_github_create_issue`


def words_in(name: str) -> list[str]:
    return [word.lower() for word in _WORD.findall(name)]


def _words(name: str) -> list[str]:
    """The name's words, starting at its verb and without its namespace."""
    parts = [part for part in _NAMESPACE.split(name) if part and not part.isdigit()]
    words = words_in(parts[-1]) if parts else []
    for at, word in enumerate(words[: MAX_PREFIX_WORDS + 1]):
        if word in READ_VERBS:
            break
        if word in _GENERIC_VERBS and (noun := words[-1].removesuffix("ment")) in _PAYMENT_VERBS:
            return [noun]
        has_object = at + 1 < len(words) and READ_WORDS.isdisjoint(words[at + 1 :])
        if word in WRITE_VERBS and (at == 0 or has_object or word == "edit"):
            return words[at:]
    return words


@lru_cache(maxsize=4096)
def is_write(name: str) -> bool:
    """Its name leads with a verb that changes something, after any namespace."""
    verb, *rest = _words(name) or [""]
    if verb == "move" and _MOVEMENT_WORDS.issuperset(rest):
        return False
    # The same keystrokes do something different each time, so they are not writes. `send_api_key` still is.
    if verb == "send" and rest and (rest[0] in _PROGRAM_INPUT or rest[-1] in _PROGRAM_INPUT - {"key", "keys"}):
        return False
    if verb in ("send", "write") and not _TERMINAL.isdisjoint(rest[:2]):
        return False
    return verb in WRITE_VERBS and not (verb in WEAK_VERBS and READ_WORDS.intersection(rest))


@lru_cache(maxsize=4096)
def sets_state(name: str) -> bool:
    return not SETTING_VERBS.isdisjoint(_words(name)[:1])


@lru_cache(maxsize=4096)
def adds(name: str) -> bool:
    """Each call makes or sends one more."""
    return not (CREATING_VERBS | SENDING_VERBS).isdisjoint(_words(name)[:1])


def sends(name: str) -> bool:
    """What it adds reaches somebody else, as with `refund`, `create_refund` and `make_payment`."""
    return adds(name) and any(word.removesuffix("ment") in SENDING_VERBS for word in _words(name))


def is_about_a_refund(name: str) -> bool:
    return "refund" in name.lower()


def keeps_notes(name: str) -> bool:
    """Whether the tool edits the agent's own to-do list, which is not progress on the task."""
    return "todo" in name.lower() or name == "update_plan"


@lru_cache(maxsize=4096)
def undoes(name: str) -> bool:
    return not UNDOING_VERBS.isdisjoint(_words(name)[:1])


def may_repeat(name: str, arguments: Arguments | None) -> bool:
    """Whether repeats are normal: a toggle undoes itself, an editor also views, and a hand-off changes no data."""
    words = _words(name)
    is_editor = "editor" in words or words[-2:] == ["edit", "tool"]
    return is_hand_off(name, arguments) or words[:1] == ["toggle"] or is_editor


@lru_cache(maxsize=4096)
def delegates(name: str) -> bool:
    words = {word.removesuffix("s") for word in words_in(name)}
    return not words.isdisjoint(_DELEGATING_WORDS) and words.isdisjoint(READ_VERBS | {"output"})


def is_hand_off(name: str, arguments: Arguments | None) -> bool:
    """Tells a transfer to an agent from one of money: it has at most an agent's name and a note, and no amount."""
    if not _is_named_like_a_hand_off(name):
        return False
    return arguments is None or _HAND_OFF_FIELDS.issuperset(arguments.fields or ())


@lru_cache(maxsize=4096)
def _is_named_like_a_hand_off(name: str) -> bool:
    return _HAND_OFF.match(" ".join(_words(name))) is not None


@lru_cache(maxsize=4096)
def is_read_only(name: str) -> bool:
    words = _words(name)
    return not is_write(name) and not (LOOK_VERBS.isdisjoint(words[:2]) and LOOK_VERBS.isdisjoint(words[-1:]))


@lru_cache(maxsize=4096)
def is_sleep(name: str) -> bool:
    """Whether the tool only waits. `sleep_score` and `delay_shipment` don't."""
    verb, *rest = _words(name) or [""]
    return verb in SLEEP_VERBS and (verb == "wait" or _SLEEP_MODIFIERS.issuperset(rest))
