"""Login sessions. The cookie is signed, so a login stores nothing. A logout is stored, so that every server sees it."""

import secrets
import time
from contextlib import suppress

from itsdangerous import BadSignature, TimestampSigner

from loopwatch_alerts.store.notes import Notes
from loopwatch_collector.store.database import Database
from loopwatch_dashboards.people import THE_ADMIN, People, Person

COOKIE = "loopwatch_session"
LIFETIME = 30 * 86_400


class Sessions:
    """Issues, verifies and revokes session cookies."""

    def __init__(self, database: Database, people: People) -> None:
        self._people = people
        self._ended = Notes(database, "ended_session", bool)

    def begin(self, person: Person) -> str:
        """Returns the value for a new session's cookie."""
        return _signer(person).sign(secrets.token_urlsafe(16)).decode()

    def person_of(self, cookie: str) -> Person | None:
        """The cookie's user, with their current role. None if the session is invalid or has ended."""
        person, session = self._read(cookie) or (None, "")
        return person if person and not self._ended.get(session) else None

    def end(self, cookie: str) -> bool:
        """Revokes the session. Returns whether the cookie was valid."""
        if found := self._read(cookie):
            self._ended.put(found[1], True, time.time())
        return found is not None

    def forget_expired(self) -> None:
        """Deletes old logouts. Retention doesn't do this, because it may be shorter than a cookie's lifetime."""
        self._ended.expire(time.time() - 2 * LIFETIME)

    def _read(self, cookie: str) -> tuple[Person, str] | None:
        """Returns the user and the session's id.

        The id comes from the signed data and not from the cookie, because base64 can spell one signature in several
        ways.
        """
        for person in self._people.everyone:
            with suppress(BadSignature):
                name, signed_at = _signer(person).unsign(cookie, LIFETIME, return_timestamp=True)
                return person, f"{name.decode()}.{signed_at.timestamp():.0f}"
        return None


def _signer(person: Person) -> TimestampSigner:
    """Signs with the user's token and name, so that changing or reassigning a token ends its sessions."""
    salt = "session" if person.name == THE_ADMIN else f"session of {person.name}"
    return TimestampSigner(person.token, salt=salt, key_derivation="hmac", digest_method="sha256")
