"""Logins. A cookie is signed, so logging in needs no store. Logging out is stored, so every server knows of it."""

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
    def __init__(self, database: Database, people: People) -> None:
        self._people = people
        self._ended = Notes(database, "ended_session", bool)

    def begin(self, person: Person) -> str:
        """The cookie's value."""
        return _signer(person).sign(secrets.token_urlsafe(16)).decode()

    def person_of(self, cookie: str) -> Person | None:
        """As the settings have them now."""
        person, session = self._read(cookie) or (None, "")
        return person if person and not self._ended.get(session) else None

    def end(self, cookie: str) -> bool:
        """Whether the cookie was of a session."""
        if found := self._read(cookie):
            self._ended.put(found[1], True, time.time())
        return found is not None

    def forget_expired(self) -> None:
        """Not under retention, which may be shorter than a cookie's life."""
        self._ended.expire(time.time() - 2 * LIFETIME)

    def _read(self, cookie: str) -> tuple[Person, str] | None:
        """A session is named by what was signed, since one signature has several spellings in base64."""
        for person in self._people.everyone:
            with suppress(BadSignature):
                name, signed_at = _signer(person).unsign(cookie, LIFETIME, return_timestamp=True)
                return person, f"{name.decode()}.{signed_at.timestamp():.0f}"
        return None


def _signer(person: Person) -> TimestampSigner:
    """A new token ends the person's sessions, and so does giving theirs to someone else."""
    salt = "session" if person.name == THE_ADMIN else f"session of {person.name}"
    return TimestampSigner(person.token, salt=salt, key_derivation="hmac", digest_method="sha256")
