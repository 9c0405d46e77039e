"""Stored deliveries: what each channel is owed, and what became of it."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Literal

import msgspec
from msgspec import Struct

from loopwatch_alerts.model.alert import Alert
from loopwatch_collector.runs.blind_spots import BlindSpot
from loopwatch_collector.store.database import Database, chunks, ms
from loopwatch_collector.store.revisions import advance_past, next_revision

Kind = Literal["alert", "tenfold", "retraction", "blind_spot", "test"]
# "held" waits for a silence to end, and "failed" was refused and waits an hour. Only old stores hold "silenced".
State = Literal["pending", "held", "sent", "failed", "silenced", "cancelled"]
MOST_AT_ONCE = 20_000


class Delivery(Struct, frozen=True, kw_only=True):
    id: str
    channel: str
    kind: Kind
    group: str
    alert: Alert | None = None  # as it was; a crash can leave a delivery whose alert is not stored yet
    blind_spot: BlindSpot | None = None
    state: State = "pending"
    created: float
    updated: float
    attempts: int = 0
    next_attempt: float = 0.0
    message_id: str = ""  # kept, so that a retry is the same message
    error: str = ""


_decoder = msgspec.json.Decoder(Delivery)


class DeliveryStore:
    def __init__(self, database: Database) -> None:
        self._database = database

    def write(self, deliveries: Sequence[Delivery]) -> None:
        rows = [
            {
                "id": each.id,
                "revision": next_revision(),
                "updated_ms": ms(each.updated),
                "alert_id": each.alert.id if each.alert else "",
                "service": about.service if (about := each.alert or each.blind_spot) else "",
                "channel": each.channel,
                "state": each.state,
                "group": each.group,
                "body": msgspec.json.encode(each).decode(),
            }
            for each in deliveries
        ]
        self._database.insert("deliveries", rows)

    def in_state(self, channel: str, *states: State, limit: int = MOST_AT_ONCE) -> list[Delivery]:
        """Oldest first."""
        ids = self._ids(channel, states, f"ORDER BY revision LIMIT {limit:d}")
        position = {each: index for index, each in enumerate(ids)}
        return sorted(self._where_in("id", ids), key=lambda each: (each.created, position[each.id]))

    def all_in_state(
        self, channel: str, state: State, not_updated: tuple[float, float] = (1, 0)
    ) -> Iterator[list[Delivery]]:
        """In portions, however many there are. Those updated between the two times are left out."""
        since, until = map(ms, not_updated)
        ids = self._ids(channel, [state], f"AND updated_ms NOT BETWEEN {since:d} AND {until:d} ORDER BY revision")
        return (self._where_in("id", some) for some in chunks(ids))

    def of_alerts(self, alert_ids: Iterable[str]) -> list[Delivery]:
        return sorted(self._where_in("alert_id", alert_ids), key=lambda each: (each.created, each.channel))

    def known(self, ids: Iterable[str]) -> set[str]:
        return {each.id for each in self._where_in("id", ids)}

    def last_sent(self, channel: str, since: float, now: float) -> dict[str, float]:
        """By group. A time that lies in the future, since the clock stepped back, says nothing."""
        sql = """SELECT group, argMax(updated_ms, revision) AS at FROM deliveries
            WHERE channel = {channel:String} AND state = 'sent' AND updated_ms >= {since:UInt64}
            GROUP BY group HAVING at <= {now:UInt64}"""
        rows = self._database.rows(sql, channel=channel, since=ms(since), now=ms(now + 1))
        return {row["group"]: row["at"] / 1000 for row in rows}

    def counts(self) -> dict[tuple[str, str], int]:
        """By channel and state."""
        rows = self._database.rows("SELECT channel, state, count() AS n FROM deliveries FINAL GROUP BY channel, state")
        return {(row["channel"], row["state"]): row["n"] for row in rows}

    def expire(self, cutoff: float) -> None:
        """Retries don't keep a delivery young."""
        old = """SELECT id FROM deliveries FINAL WHERE {at:UInt64} >
            if(state IN ('pending', 'failed'), toUInt64(JSONExtractFloat(body, 'created') * 1000), updated_ms)"""
        self.erase("id", [row["id"] for row in self._database.rows(old, at=ms(cutoff))])

    def erase(self, column: Literal["id", "alert_id", "service"], values: Iterable[str]) -> None:
        for some in chunks(values):
            self._database.delete("deliveries", f"{column} IN {{values:Array(String)}}", values=some)

    def _ids(self, channel: str, states: Sequence[State], rest: str) -> list[str]:
        sql = f"""SELECT id, revision FROM deliveries FINAL
            WHERE channel = {{channel:String}} AND state IN {{states:Array(String)}} {rest}"""
        rows = self._database.rows(sql, channel=channel, states=list(states))
        advance_past(max((row["revision"] for row in rows), default=0))  # any process may ask for a retry
        return [row["id"] for row in rows]

    def _where_in(self, column: str, values: Iterable[str]) -> list[Delivery]:
        sql = f"SELECT body FROM deliveries FINAL WHERE {column} IN {{values:Array(String)}}"
        return [each for some in chunks(values) for each in self._database.documents(_decoder, sql, values=some)]
