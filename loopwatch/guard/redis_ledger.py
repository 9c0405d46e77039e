"""The ledger for several hosts."""

import json
import threading
import time
import uuid
from collections import deque
from collections.abc import Callable
from operator import methodcaller
from typing import Any

from loopwatch.guard.ledgers import LedgerEntry, encode, lifetime

SOCKET_TIMEOUT = 2  # seconds
UNCONFIRMED_LIFETIME = 10  # seconds
WITHDRAW_INTERVAL, WITHDRAW_TIMEOUT = 0.2, 600  # seconds
MAX_UNCONFIRMED = 10_000
_DELETE_IF_EQUAL = "if redis.call('GET', KEYS[1]) == ARGV[1] then redis.call('DEL', KEYS[1]) end"


class RedisLedger:
    """A ledger for several hosts. It needs Redis 7 or later, alone or as a cluster, and the `redis` extra."""

    def __init__(self, url: str, prefix: str = "loopwatch:call:") -> None:
        import redis

        self._url, self._prefix = url, prefix
        self._redis: Any = self._connect(redis.Redis)
        self._lock = threading.Lock()
        self._unconfirmed: deque[tuple[str, LedgerEntry]] = deque(maxlen=MAX_UNCONFIRMED)
        self._withdrawer: threading.Thread | None = None

    def claim(self, key: str) -> LedgerEntry | None:
        """Redis still runs a command after its client has given up, so a claim that got no answer may stand.

        Such a claim is withdrawn. In case this process ends first, a claim also lapses soon until it is confirmed.
        """
        name = self._prefix + key
        own = LedgerEntry(
            time.time(), result=uuid.uuid4().hex
        )  # older workers can't read an entry with a further field
        try:
            earlier = _entry(
                self._send(lambda client: client.set(name, encode(own), nx=True, get=True, ex=UNCONFIRMED_LIFETIME))
            )
            if earlier and earlier != own:
                return earlier
            if _entry(self._send(lambda client: client.getex(name, ex=lifetime(key)))) != own:
                raise TimeoutError("The claim lapsed before it was confirmed")
            return None
        except Exception:
            self._withdraw_later(name, own)
            raise

    def get(self, key: str) -> LedgerEntry | None:
        return _entry(self._send(lambda client: client.get(self._prefix + key)))

    def finish(self, key: str, result: Any) -> None:
        entry = encode(LedgerEntry(time.time(), True, result))
        self._send(lambda client: client.set(self._prefix + key, entry, ex=lifetime(key)))

    def release(self, key: str) -> None:
        self._send(lambda client: client.delete(self._prefix + key))

    def _withdraw_later(self, name: str, own: LedgerEntry) -> None:
        with self._lock:
            self._unconfirmed.append((name, own))
            if not (self._withdrawer and self._withdrawer.is_alive()):  # as after a fork
                self._withdrawer = threading.Thread(target=self._withdraw, name="loopwatch-ledger", daemon=True)
                self._withdrawer.start()

    def _withdraw(self) -> None:
        while True:
            with self._lock:
                if not self._unconfirmed:
                    self._withdrawer = None
                    return
                name, own = self._unconfirmed.pop()
            try:
                self._send(methodcaller("eval", _DELETE_IF_EQUAL, 1, name, encode(own)))
            except Exception:
                if time.time() - own.started < WITHDRAW_TIMEOUT:
                    self._unconfirmed.appendleft((name, own))
                    time.sleep(WITHDRAW_INTERVAL)

    def _send(self, command: Callable[[Any], Any]) -> Any:
        """Runs a command. A redirect shows that the server is a cluster node, and that the command has not run."""
        import redis

        try:
            return command(self._redis)
        except redis.ResponseError as error:
            if not (isinstance(error, redis.exceptions.AskError) or str(error).startswith(("MOVED ", "ASK "))):
                raise
        self._redis = self._connect(redis.RedisCluster)
        return command(self._redis)

    def _connect(self, kind: Any) -> Any:
        """Connects with no retries: a delete that is sent again could remove another worker's claim."""
        from redis.backoff import NoBackoff
        from redis.retry import Retry

        return kind.from_url(
            self._url, socket_timeout=SOCKET_TIMEOUT, socket_connect_timeout=SOCKET_TIMEOUT, retry=Retry(NoBackoff(), 0)
        )


def _entry(stored: bytes | None) -> LedgerEntry | None:
    return LedgerEntry(**json.loads(stored)) if stored else None
