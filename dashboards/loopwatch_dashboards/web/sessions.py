"""Logins. A cookie is signed, so logging in needs no store. Logging out is stored, so every server knows of it."""

import secrets
import time

from itsdangerous import BadSignature, TimestampSigner

from loopwatch_alerts.store.notes import Notes
from loopwatch_collector.store.database import Database

COOKIE = "loopwatch_session"
LIFETIME = 30 * 86_400


class Sessions:
    def __init__(self, database: Database, admin_token: str) -> None:
        """A new token ends every session."""
        self._signer = TimestampSigner(admin_token, salt="session", key_derivation="hmac", digest_method="sha256")
        self._ended = Notes(database, "ended_session", bool)

    def begin(self) -> str:
        """The cookie's value."""
        return self._signer.sign(secrets.token_urlsafe(16)).decode()

    def is_live(self, cookie: str) -> bool:
        session = self._session_of(cookie)
        return session is not None and not self._ended.get(session)

    def end(self, cookie: str) -> None:
        if session := self._session_of(cookie):
            self._ended.put(session, True, time.time())

    def forget_expired(self) -> None:
        """Not under retention, which may be shorter than a cookie's life."""
        self._ended.expire(time.time() - 2 * LIFETIME)

    def _session_of(self, cookie: str) -> str | None:
        """Named by what was signed, since one signature has several spellings in base64."""
        try:
            name, signed_at = self._signer.unsign(cookie, LIFETIME, return_timestamp=True)
        except BadSignature:
            return None
        return f"{name.decode()}.{signed_at.timestamp():.0f}"
