"""Every store over one database."""

from typing import Literal

from msgspec import Struct

from loopwatch_alerts.silences import Acknowledgement, Silence
from loopwatch_alerts.store import schema as alert_schema
from loopwatch_alerts.store.alerts import AlertStore
from loopwatch_alerts.store.deliveries import DeliveryStore
from loopwatch_alerts.store.notes import Notes
from loopwatch_alerts.store.user_sql import UserSql
from loopwatch_collector.store import schema as span_schema
from loopwatch_collector.store.browsing import Browser
from loopwatch_collector.store.database import Database
from loopwatch_collector.store.migrations import Schemas
from loopwatch_collector.store.runs import RunStore
from loopwatch_collector.store.spans import SpanStore
from loopwatch_collector.store.totals import TotalsStore
from loopwatch_collector.store.upkeep import DAY, Upkeep

SCHEMAS: Schemas = {"spans": span_schema.STEPS, "alerts": alert_schema.STEPS}
Erasable = Literal["trace", "conversation", "service"]


class ChannelHealth(Struct, frozen=True):
    last_success: float = 0.0
    last_error: str = ""
    last_error_at: float = 0.0
    paused_until: float = 0.0


class Stores:
    def __init__(self, database: Database) -> None:
        self.database = database
        self.spans = SpanStore(database)
        self.runs = RunStore(database, self.spans)
        self.totals = TotalsStore(database)
        self.browse = Browser(database)
        self.upkeep = Upkeep(database)
        self.alerts = AlertStore(database)
        self.deliveries = DeliveryStore(database)
        self.user_sql = UserSql(database)
        self.silences = Notes(database, "silence", Silence)
        self.acknowledgements = Notes(database, "acknowledgement", Acknowledgement)
        self.channel_health = Notes(database, "channel", ChannelHealth)
        self.rule_errors = Notes(database, "rule_error", str)
        self.reusing_ids = Notes(database, "reusing_ids", float)
        self.engine = Notes(database, "engine", float)

    def expire(self, now: float, content_days: float, fact_days: float) -> None:
        self.upkeep.expire(now, content_days, fact_days)
        for store in (self.alerts, self.deliveries, self.silences, self.acknowledgements, self.reusing_ids):
            store.expire(now - fact_days * DAY)

    def erase(self, kind: Erasable, name: str) -> dict[str, int]:
        """Deletes the spans, totals, alerts and deliveries from disk."""
        traces = self.upkeep.count_traces("trace_id" if kind == "trace" else kind, name)
        trace_ids = self.spans.traces_of_conversation(name) if kind == "conversation" else [name]
        if kind == "service":
            alert_ids = self.alerts.ids_of_service(name)
            self.deliveries.erase("service", [name])
            self.reusing_ids.erase([name])
        else:
            alert_ids = [*(alert.id for alert in self.alerts.of_traces(trace_ids)), *self.alerts.ids_about(name)]
            self.deliveries.erase("alert_id", alert_ids)
        self.acknowledgements.erase(alert_ids)
        self.alerts.erase(alert_ids)
        # The spans go last, so that an erasure that was cut short finds them when it is run again.
        if kind == "service":
            self.upkeep.erase_service(name)
        else:
            self.upkeep.erase_traces(trace_ids)
        return {"traces": traces, "alerts": len(alert_ids)}

    def close(self) -> None:
        self.spans.close()
        self.user_sql.close()
        self.database.close()
