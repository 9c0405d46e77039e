"""Results that tell little: acknowledgements, refusals, exit statuses, and stand-ins for an image."""

import re
from typing import Any

from loopwatch_collector.identity.sketches import words_of

MAX_BARE_LENGTH = 240  # bytes
MAX_WORDS = 10
MIN_MEDIA_LENGTH = 64  # characters; anything shorter stands in for the data

_FILLER_WORDS = frozenset(
    b"status success ok output stdout stderr result results error errors message data content text type null none true "
    b"false exit exited exitcode return returncode returned code command process tool failed with non zero nonzero the "
    b"a".split()
)
_STATUS_WORDS = frozenset(
    b"successfully succeeded done completed finished passed valid healthy no nothing empty".split()
)
# One answer to many different calls is as often "Saved" as "Wrong", and only its meaning tells which.
# Words such as "rejected" or "invalid" are left out, since they are as often the state of a record.
_REFUSAL = re.compile(
    r"\b(?:wrong|incorre[ct]\w*|nope|try again|not (?:the )?(?:correct|right)|(?:correct|solved)\W{1,4}false"
    r"|(?:access|permission) denied|(?:login|authentication) failed|invalid (?:flag|password|answer|code|key|solution)"
    r"|no (?:occurrences|replacement)|found 0 times"
    r"|falsch\w*|errad[oa]|sbagliat[oa]|mauvaise?|неверн\w*|неправильн\w*)\b|错误|不正确|不正解|間違|틀렸"
)
_NOTHING = re.compile(
    rb'^[\s"\[\]{}()]*(?:null|none|empty)?[\s"\[\]{}()]*$|^\{"(?!error|warning)\w+":\[\]\}$'
    rb'|"(?:results|items|hits|matches|rows|data)":\[\]|^(?:\{"\w+":"|\(|found )?(?:not(?:hing)? (?:was )?found'
    rb"|(?:no|0) (?!error|warning|issue|problem)(?:\w+ ){0,4}(?:found|match|result|output|record|rows\b|for\b))",
    re.IGNORECASE,
)
_DONE = re.compile(r"\b(?:sent|saved|created|updated|posted|recorded|added|queued)\b")
_EXIT_STATUS = re.compile(rb"exit|return_?code", re.IGNORECASE)
_ENDS_ON_STATUS = re.compile(rb"returned non-zero exit status \d+\.?$")  # Python's message, after the command
_MEDIA_TYPE = re.compile(r"image|audio|video|screenshot|^(?:binary|blob|media)$")
_MEDIA_FIELDS = ("type", "kind", "mimeType", "mime_type", "media_type", "mediaType", "modality")
_MEDIA_STAND_IN = re.compile(
    r"[\[<(] ?(?:image|screenshot|base64|binary)\b[^\]>)]{0,80}[\]>)]|<[\w.]*Image\w*[ .][^>]{0,120}>", re.IGNORECASE
)


def is_acknowledgement(text: bytes) -> bool:
    """It says "done" or "nothing found", which is a normal answer to many different calls."""
    if len(text) > MAX_BARE_LENGTH:
        return False
    words = _meaningful_words(text)
    return len(words) <= 1 or (
        len(words) <= MAX_WORDS and (not _STATUS_WORDS.isdisjoint(words) or b"not found" in text)
    )


def is_empty(text: bytes) -> bool:
    """It holds nothing, or begins by saying that nothing was found."""
    return len(text) <= MAX_BARE_LENGTH and _NOTHING.search(text) is not None


def declines(text: bytes) -> bool:
    """It says no in a few words, and is not marked as an error."""
    words = text.decode(errors="ignore").lower() if len(text) <= MAX_BARE_LENGTH else ""
    return bool(_REFUSAL.search(words)) and not _DONE.search(words)


def is_exit_status(text: bytes) -> bool:
    """A search with no match and a crash can both exit with 1."""
    if len(text) > MAX_BARE_LENGTH or not _EXIT_STATUS.search(text):
        return False
    return not set(_meaningful_words(text)) - {b"no"} or _ENDS_ON_STATUS.search(text) is not None


def _meaningful_words(text: bytes) -> list[bytes]:
    return [word for word in words_of(text) if word not in _FILLER_WORDS and not word.isdigit()]


def lacks_its_media(value: Any, depth: int = 0) -> bool:
    if isinstance(value, str):
        return len(value) <= MAX_BARE_LENGTH and _MEDIA_STAND_IN.search(value) is not None
    if depth > 2 or not isinstance(value, dict | list) or len(value) > MAX_WORDS:
        return False
    if isinstance(value, list):
        return any(lacks_its_media(item, depth + 1) for item in value)
    if any(isinstance(kind := value.get(name), str) and _MEDIA_TYPE.search(kind) for name in _MEDIA_FIELDS):
        return not _holds_media(value)
    return any(lacks_its_media(value[name], depth + 1) for name in ("content", "image", "screenshot") if name in value)


def _holds_media(part: dict[str, Any]) -> bool:
    """Whether it has the data itself, or an id, name or path that identifies it."""
    return any(
        _holds_media(item)
        if isinstance(item, dict)
        else isinstance(item, str) and (len(item) >= MIN_MEDIA_LENGTH or name in ("id", "file_id", "name", "path"))
        for name, item in part.items()
    )
