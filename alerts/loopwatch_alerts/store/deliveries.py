"""Stored deliveries: what each channel is to be sent, and what became of it."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Literal

import msgspec
from msgspec import Struct

from loopwatch_alerts.model.alert import Alert, stable_id
from loopwatch_alerts.model.notification import Kind
from loopwatch_collector.runs.blind_spots import BlindSpot
from loopwatch_collector.store.database import Database, chunks, ms
from loopwatch_collector.store.revisions import advance_past, next_revision

# "held" waits for a silence to end, and "failed" was refused and is tried again later. Only old stores hold "silenced".
State = Literal["pending", "held", "sent", "failed", "silenced", "cancelled"]
UNSENT: tuple[State, ...] = ("pending", "held", "failed")
MAX_AT_ONCE = 20_000
MAX_LISTED_IDS = 100


class Delivery(Struct, frozen=True, kw_only=True):
    """One piece of news for one channel. A message carries one or several."""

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
    is_regression: bool = False  # its alert brought a resolved problem back
    is_move: bool = False  # its alert is not new, but has moved to another problem or route
    silence_id: str = ""  # it goes in the summary of this silence
    resolves: str = ""  # the problem whose incident it closes


Save = Callable[[list[Delivery]], None]


def group_of(kind: Kind, problem_id: str) -> str:
    """Deliveries of one group share a digest."""
    return stable_id(kind, problem_id)


class PendingBatch(Struct, frozen=True, kw_only=True):
    """Pending deliveries that go in one message: those of a message that was tried, or else those with one key."""

    channel: str
    by: Literal["kind", "group"]
    key: str
    message_id: str
    service: str
    is_critical: bool
    has_regression: bool
    size: int
    oldest: float
    newest: float
    updated: float
    next_attempt: float
    ids: list[str]  # in the order of writing, if there are no more than MAX_LISTED_IDS


_decoder = msgspec.json.Decoder(Delivery)


class DeliveryStore:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._writes = 0
        self._drained_at: dict[str, int] = {}  # by channel, the count of writes when it last had nothing pending

    def write(self, deliveries: Sequence[Delivery]) -> None:
        if not deliveries:
            return
        rows = [
            {
                "id": delivery.id,
                "revision": next_revision(),
                "updated_ms": ms(delivery.updated),
                "alert_id": delivery.alert.id if delivery.alert else "",
                "service": about.service if (about := delivery.alert or delivery.blind_spot) else "",
                "channel": delivery.channel,
                "state": delivery.state,
                "group": delivery.group,
                "kind": delivery.kind,
                "message_id": delivery.message_id,
                "critical": delivery.alert.severity == "critical" if delivery.alert else delivery.kind == "resolve",
                "regression": delivery.is_regression,
                "created": delivery.created,
                "next_attempt": delivery.next_attempt,
                "body": msgspec.json.encode(delivery).decode(),
            }
            for delivery in deliveries
        ]
        try:
            self._database.insert("deliveries", rows)
        finally:
            self._writes += 1

    def in_state(self, channel: str, *states: State, limit: int = MAX_AT_ONCE, offset: int = 0) -> list[Delivery]:
        """Oldest first."""
        return self._in_order(
            self._ids(channel, states, f"ORDER BY created, revision LIMIT {limit:d} OFFSET {offset:d}")
        )

    def pending(self, channel: str, by: Literal["kind", "group"]) -> list[PendingBatch]:
        """Oldest first."""
        writes = self._writes
        if self._database.folder and self._drained_at.get(channel) == writes:  # no other process can have written
            return []
        sql = f"""SELECT `{by}` AS key, message_id, count() AS size, min(created) AS oldest, max(created) AS newest,
                max(updated_ms) / 1000 AS updated, min(next_attempt) AS due, min(service) AS first_service,
                max(critical) AS is_critical, max(regression) AS has_regression, max(revision) AS last_revision,
                arrayMap(pair -> pair.2, arraySort(groupArray({MAX_LISTED_IDS})((revision, id)))) AS ids
            FROM deliveries FINAL WHERE channel = {{channel:String}} AND state = 'pending'
            GROUP BY key, message_id ORDER BY oldest, min(revision)"""
        rows = self._database.rows(sql, channel=channel)
        if not rows:
            self._drained_at[channel] = writes
        advance_past(max([row.pop("last_revision") for row in rows], default=0))  # any process may ask for a retry
        return [
            PendingBatch(channel=channel, by=by, next_attempt=row.pop("due"), service=row.pop("first_service"), **row)
            for row in rows
        ]

    def of_batch(self, batch: PendingBatch, limit: int) -> list[Delivery]:
        """Oldest first. Under a limit, each service has an equal share, and fills it with critical alerts first."""
        if batch.size <= min(limit, MAX_LISTED_IDS):  # all of it fits, so there is nothing to choose
            listed = self._in_order(batch.ids)
            return [
                delivery
                for delivery in listed
                if (delivery.state, delivery.message_id) == ("pending", batch.message_id)
            ]
        rest = f"""AND `{batch.by}` = {{key:String}} AND message_id = {{message_id:String}}
            ORDER BY row_number() OVER (PARTITION BY service ORDER BY critical DESC, created, revision),
                critical DESC, created, revision
            LIMIT {limit:d}"""
        return self._in_order(self._ids(batch.channel, ["pending"], rest, key=batch.key, message_id=batch.message_id))

    def all_in_state(
        self, channel: str, state: State, not_updated: tuple[float, float] = (1, 0)
    ) -> Iterator[list[Delivery]]:
        """In portions, however many there are. Those updated between the two times are left out."""
        since, until = map(ms, not_updated)
        ids = self._ids(channel, [state], f"AND updated_ms NOT BETWEEN {since:d} AND {until:d} ORDER BY revision")
        return (self._where_in("id", some) for some in chunks(ids))

    def of_alerts(self, alert_ids: Iterable[str]) -> list[Delivery]:
        return sorted(self._where_in("alert_id", alert_ids), key=lambda delivery: (delivery.created, delivery.channel))

    def by_id(self, ids: Iterable[str]) -> list[Delivery]:
        return self._where_in("id", ids)

    def channels_of(self, deliveries: Sequence[Delivery]) -> dict[str, set[str]]:
        """By delivery id, all the channels that ever had a delivery of the same news."""
        sql = """SELECT groupUniqArray(id) AS ids, groupUniqArray(channel) AS channels FROM deliveries
            WHERE alert_id IN {alerts:Array(String)} GROUP BY alert_id, service, kind, created"""
        rows = self._database.rows(
            sql, alerts=list({delivery.alert.id if delivery.alert else "" for delivery in deliveries})
        )
        return {delivery_id: set(row["channels"]) for row in rows for delivery_id in row["ids"]}

    def last_sent(self, channel: str, since: float, now: float) -> dict[str, float]:
        """When each group was last sent. Times in the future, from before a step back of the clock, are left out."""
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
        """An unsent delivery expires by when it was made, however lately it was retried."""
        old = """SELECT id FROM deliveries FINAL WHERE {at:UInt64} >
            if(state IN ('pending', 'failed'), toUInt64(created * 1000), updated_ms)"""
        self.erase("id", [row["id"] for row in self._database.rows(old, at=ms(cutoff))])

    def erase(self, column: Literal["id", "alert_id", "service"], values: Iterable[str]) -> None:
        for some in chunks(values):
            self._database.delete("deliveries", f"{column} IN {{values:Array(String)}}", values=some)

    def _in_order(self, ids: list[str]) -> list[Delivery]:
        position = {delivery_id: index for index, delivery_id in enumerate(ids)}
        return sorted(self._where_in("id", ids), key=lambda delivery: (delivery.created, position[delivery.id]))

    def _ids(self, channel: str, states: Sequence[State], rest: str, **parameters: str) -> list[str]:
        sql = f"""SELECT id, revision FROM deliveries FINAL
            WHERE channel = {{channel:String}} AND state IN {{states:Array(String)}} {rest}"""
        rows = self._database.rows(sql, channel=channel, states=list(states), **parameters)
        advance_past(max((row["revision"] for row in rows), default=0))  # any process may ask for a retry
        return [row["id"] for row in rows]

    def _where_in(self, column: str, values: Iterable[str]) -> list[Delivery]:
        sql = f"SELECT body FROM deliveries FINAL WHERE {column} IN {{values:Array(String)}}"
        return [
            delivery for some in chunks(values) for delivery in self._database.documents(_decoder, sql, values=some)
        ]
