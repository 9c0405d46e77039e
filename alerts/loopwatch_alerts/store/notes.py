"""Small JSON records under a key, such as silences, erasures and the engine's cursor."""

from collections.abc import Iterable, Mapping
from typing import Generic, TypeVar

import msgspec

from loopwatch_collector.store.database import Database, chunks, ms
from loopwatch_collector.store.revisions import advance_past, next_revision

T = TypeVar("T")


class Notes(Generic[T]):
    """The rows of one kind in the `notes` table."""

    def __init__(self, database: Database, kind: str, shape: type[T]) -> None:
        self._database, self._kind, self._shape = database, kind, shape
        self._writes = 0
        self._is_past_stored = False  # new revisions are known to be higher than every stored one

    def put(self, key: str, value: T, keep_from: float) -> None:
        """Retention counts from `keep_from`."""
        self.put_all({key: value}, keep_from)

    def put_all(self, values: Mapping[str, T], keep_from: float) -> None:
        if not values:
            return
        if not self._is_past_stored:
            latest = "SELECT max(revision) FROM notes WHERE kind = {kind:String}"
            advance_past(self._database.value(latest, kind=self._kind))
            self._is_past_stored = bool(self._database.folder)  # no other process writes to an embedded store
        shared = {"kind": self._kind, "revision": next_revision(), "updated_ms": ms(keep_from)}
        rows = [shared | {"key": key, "body": msgspec.json.encode(value).decode()} for key, value in values.items()]
        try:
            self._database.insert("notes", rows)
        finally:
            self._writes += 1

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
            try:
                self._database.delete("notes", where, kind=self._kind, keys=part)
            finally:
                self._writes += 1

    def keys(self) -> set[str]:
        sql = "SELECT key FROM notes WHERE kind = {kind:String}"
        return {row["key"] for row in self._database.rows(sql, kind=self._kind)}

    def version(self) -> object:
        """Changes whenever a note does. An embedded store is not asked, so all writes must go through this object."""
        if self._database.folder:
            return self._writes
        sql = "SELECT sum(cityHash64(key, revision)) FROM notes WHERE kind = {kind:String}"
        return self._database.value(sql, kind=self._kind)

    def expire(self, cutoff: float) -> None:
        old = "SELECT key FROM notes FINAL WHERE kind = {kind:String} AND updated_ms < {at:UInt64}"
        self.erase([row["key"] for row in self._database.rows(old, kind=self._kind, at=ms(cutoff))])

    def _select(self, where: str, **parameters: object) -> dict[str, T]:
        sql = f"SELECT key, body FROM notes FINAL WHERE kind = {{kind:String}} AND {where}"
        rows = self._database.rows(sql, kind=self._kind, **parameters)
        return {row["key"]: msgspec.json.decode(row["body"], type=self._shape) for row in rows}
