"""What a tool's name says about it."""

import re
from functools import lru_cache


def _set(words: str) -> frozenset[str]:
    return frozenset(words.split())


# Running one of these again after some other change is a way back to a state, and no duplicate.
SETTING_VERBS = _set(
    "set unset toggle enable disable update edit modify change write overwrite save replace patch put upsert rename "
    "move reset restart reboot lock unlock assign unassign mark apply suspend resume"
)
WRITE_VERBS = SETTING_VERBS | _set(
    "create add insert append make book reserve schedule reschedule register submit upload publish deploy commit "
    "push merge delete remove drop destroy cancel revoke archive send resend forward reply notify invite share "
    "refund charge pay transfer purchase buy sell place issue exchange return grant approve reject post"
)
# "post" is also an HTTP method, and "make" and "issue" go with anything.
WEAK_VERBS = frozenset({"post", "make", "issue", "return", "exchange", "schedule", "book", "share", "commit", "place"})
READ_WORDS = _set(
    "get list search query find read fetch lookup status info details detail history rate rates policy price prices "
    "log logs request"
)
SLEEP_VERBS = frozenset({"sleep", "wait", "delay"})

_NAMESPACE = re.compile(r"__|[./:]")
_WORD = re.compile(r"[A-Z]?[a-z0-9]+|[A-Z]+(?![a-z])")
_SERVICE_PREFIXES = _set(
    "github gitlab slack gmail jira stripe notion linear discord shopify salesforce hubspot zendesk twilio calendar "
    "db crm aws s3"
)


def _words(name: str) -> list[str]:
    parts = [part for part in _NAMESPACE.split(name) if part and not part.isdigit()]
    words = [word.lower() for word in _WORD.findall(parts[-1])] if parts else []
    return words[1:] if len(words) > 1 and words[0] in _SERVICE_PREFIXES else words


@lru_cache(maxsize=4096)
def is_write(name: str) -> bool:
    """Its name leads with a verb that changes something, after any namespace."""
    verb, *rest = _words(name) or [""]
    return verb in WRITE_VERBS and not (verb in WEAK_VERBS and READ_WORDS.intersection(rest))


@lru_cache(maxsize=4096)
def sets_state(name: str) -> bool:
    return not SETTING_VERBS.isdisjoint(_words(name)[:1])


@lru_cache(maxsize=4096)
def undoes_itself(name: str) -> bool:
    return _words(name)[:1] == ["toggle"]


@lru_cache(maxsize=4096)
def is_sleep(name: str) -> bool:
    return not SLEEP_VERBS.isdisjoint(_words(name)[:1])
