"""Small records under a key: silences, acknowledgements and what the engine must remember."""

from collections.abc import Iterable
from typing import Generic, TypeVar

import msgspec

from loopwatch_collector.store.database import Database, chunks, ms
from loopwatch_collector.store.revisions import advance_past, next_revision

T = TypeVar("T")


class Notes(Generic[T]):
    def __init__(self, database: Database, kind: str, shape: type[T]) -> None:
        self._database, self._kind, self._shape = database, kind, shape

    def put(self, key: str, value: T, keep_from: float) -> None:
        """Retention counts from `keep_from`."""
        latest = "SELECT max(revision) FROM notes WHERE kind = {kind:String} AND key = {key:String}"
        advance_past(self._database.value(latest, kind=self._kind, key=key))
        body = msgspec.json.encode(value).decode()
        row = {"kind": self._kind, "key": key, "revision": next_revision(), "updated_ms": ms(keep_from), "body": body}
        self._database.insert("notes", [row])

    def get(self, key: str) -> T | None:
        return self.some([key]).get(key)

    def some(self, keys: Iterable[str]) -> dict[str, T]:
        where = "key IN {keys:Array(String)}"
        return {key: value for part in chunks(keys) for key, value in self._select(where, keys=part).items()}

    def all(self, since: float = 0) -> dict[str, T]:
        return self._select("updated_ms >= {since:UInt64}", since=ms(since))

    def erase(self, keys: Iterable[str]) -> None:
        for part in chunks(keys):
            where = "kind = {kind:String} AND key IN {keys:Array(String)}"
            self._database.delete("notes", where, kind=self._kind, keys=part)

    def expire(self, cutoff: float) -> None:
        old = "SELECT key FROM notes FINAL WHERE kind = {kind:String} AND updated_ms < {at:UInt64}"
        self.erase([row["key"] for row in self._database.rows(old, kind=self._kind, at=ms(cutoff))])

    def _select(self, where: str, **parameters: object) -> dict[str, T]:
        sql = f"SELECT key, body FROM notes FINAL WHERE kind = {{kind:String}} AND {where}"
        rows = self._database.rows(sql, kind=self._kind, **parameters)
        return {row["key"]: msgspec.json.decode(row["body"], type=self._shape) for row in rows}
