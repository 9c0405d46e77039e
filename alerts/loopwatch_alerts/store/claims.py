"""Claims on a lease, such as the engine's. Each is a row among the notes, whose revision counts its renewals."""

from dataclasses import dataclass
from typing import Literal

from loopwatch_alerts.store.notes import Notes
from loopwatch_collector.store.database import Database, ms

ENDED = 2**62  # above every count, so a renewal that arrives late can't revive a claim


@dataclass(frozen=True)
class StoredClaim:
    renewals: int
    written_at: float  # by the time of day, so it is only for reports
    lag: float  # of its server's engine


class ClaimStore:
    def __init__(self, database: Database, kind: Literal["lease", "migration"] = "lease") -> None:
        self._database, self._kind = database, kind

    def write(self, claim_id: str, claim: StoredClaim) -> None:
        row = {"key": claim_id, "revision": claim.renewals, "updated_ms": ms(claim.written_at), "body": str(claim.lag)}
        self._database.insert("notes", [row | {"kind": self._kind}])

    def end(self, claim_id: str, now: float) -> None:
        self.write(claim_id, StoredClaim(ENDED, now, 0.0))

    def active(self) -> dict[str, StoredClaim]:
        """Those that have not been ended, by id."""
        sql = f"""SELECT key, revision, updated_ms, body FROM notes FINAL
            WHERE kind = '{self._kind}' AND revision < {ENDED}"""
        rows = self._database.rows(sql)
        return {row["key"]: StoredClaim(row["revision"], row["updated_ms"] / 1000, float(row["body"])) for row in rows}

    def any_written_between(self, since: float, until: float) -> bool:
        sql = f"""SELECT 1 FROM notes
            WHERE kind = '{self._kind}' AND updated_ms BETWEEN {{since:UInt64}} AND {{until:UInt64}} LIMIT 1"""
        return bool(self._database.value(sql, since=ms(since), until=ms(until)))

    def expire(self, cutoff: float) -> None:
        Notes(self._database, self._kind, float).expire(cutoff)
