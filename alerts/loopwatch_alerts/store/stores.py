"""Every store over one database."""

import math
from functools import partial

from msgspec import Struct

from loopwatch_alerts.model.activity import ActivityEntry
from loopwatch_alerts.model.silences import Silence
from loopwatch_alerts.store import schema as alert_schema
from loopwatch_alerts.store.acknowledgements import Acknowledgements
from loopwatch_alerts.store.alerts import AlertStore
from loopwatch_alerts.store.claims import ClaimStore
from loopwatch_alerts.store.deliveries import DeliveryStore
from loopwatch_alerts.store.erasing import Eraser
from loopwatch_alerts.store.normals import NormalStore
from loopwatch_alerts.store.notes import Notes
from loopwatch_alerts.store.orders import OrderStore
from loopwatch_alerts.store.problem_runs import ProblemRuns
from loopwatch_alerts.store.problem_summaries import ProblemSummaries
from loopwatch_alerts.store.problems import ProblemStore
from loopwatch_alerts.store.run_traits import RunTraits
from loopwatch_alerts.store.threads import ThreadStore
from loopwatch_alerts.store.user_sql import UserSql
from loopwatch_alerts.store.waste import WasteStore
from loopwatch_collector.identity.sealing import Seal
from loopwatch_collector.store import schema as span_schema
from loopwatch_collector.store.browsing import Browser
from loopwatch_collector.store.cost_profiles import CostProfiles
from loopwatch_collector.store.database import Database
from loopwatch_collector.store.erasures import Erasable as Erasable
from loopwatch_collector.store.erasures import ErasureLog, StoredErasure
from loopwatch_collector.store.figures import Figures
from loopwatch_collector.store.migrations import Schemas
from loopwatch_collector.store.runs import RunStore
from loopwatch_collector.store.spans import SpanStore
from loopwatch_collector.store.totals import TotalsStore
from loopwatch_collector.store.upkeep import DAY, Upkeep, attempt_all

SCHEMAS: Schemas = {"spans": span_schema.STEPS, "alerts": alert_schema.STEPS}


class ChannelHealth(Struct, frozen=True):
    """The latest success and the latest failure of a channel."""

    last_success: float = 0.0
    last_error: str = ""
    last_error_at: float = 0.0
    paused_until: float = 0.0
    by_test: bool = False  # the later of the two came from a test message

    @property
    def is_failing(self) -> bool:
        return self.last_error_at > self.last_success


class Trigger(Struct, frozen=True):
    """The latest alert that a pager was sent for a problem."""

    alert_id: str
    reports: int
    at: float


class Stores:
    """One object for each kind of stored data."""

    def __init__(self, database: Database, ingest_token: str | None = None) -> None:
        self.database, self._ingest_token = database, ingest_token
        self._erasure_notes = Notes(database, "erasure", StoredErasure)
        self.erasures = ErasureLog(self._erasure_notes)
        self.spans = SpanStore(database, self.erasures)
        self.runs = RunStore(database, self.spans)
        self.totals = TotalsStore(database)
        self.browse = Browser(database)
        self.figures = Figures(database)
        self.cost_profiles = CostProfiles(database)
        self.normals = NormalStore(database)
        self.run_traits = RunTraits(database)
        self.waste = WasteStore(database)
        self.upkeep = Upkeep(database)
        self.problems = ProblemStore(database)
        self.alerts = AlertStore(database, self.problems.outgrown)
        self.deliveries = DeliveryStore(database)
        self.claims = ClaimStore(database)
        self.orders = OrderStore(database)
        self.user_sql = UserSql(database)
        self.activity = Notes(database, "action", ActivityEntry)
        self.silences = Notes(database, "silence", Silence)
        self.acknowledgements = Acknowledgements(database, self.problems)
        self.problem_summaries = ProblemSummaries(database, self.problems.outgrown)
        self.problem_runs = ProblemRuns(database)
        self.channel_health = Notes(database, "channel", ChannelHealth)
        self.incidents = Notes(database, "incidents", dict[str, Trigger])  # by problem
        self.threads = ThreadStore(database)
        self.presses = Notes(database, "slack_press", float)  # those that were carried out, since Slack may resend one
        self.socket_errors = Notes(database, "slack_socket", str)  # by channel; empty while its buttons work
        self.rule_errors = Notes(database, "rule_error", str)
        self.reusing_ids = Notes(database, "reusing_ids", float)
        self.engine = Notes(database, "engine", float)
        self.eraser = Eraser(
            database,
            self.spans,
            self.alerts,
            self.deliveries,
            self.orders,
            self.acknowledgements.history,
            self.problems.history,
            self.reusing_ids,
            self.normals,
            self.engine,
        )

    @property
    def seal(self) -> Seal:
        """Keys the digests that stand in for names where content is not stored."""
        return Seal.shared(self._ingest_token)

    def expire(self, now: float, content_days: float, fact_days: float, judged_until: float = math.inf) -> None:
        """Deletes what is past its retention, except spans that the engine has yet to judge."""
        records = (
            self.threads,  # before its alerts, or their expiry would look like an erasure and blank a message
            self.presses,
            self.alerts,
            self.deliveries,
            self.silences,
            self.activity,
            self.reusing_ids,
            self.claims,
            self.normals,
        )
        histories = self.acknowledgements.history, self.problems.history  # after their alerts
        attempt_all(
            [
                partial(self.upkeep.expire, now, content_days, fact_days, judged_until),
                *(partial(store.expire, now - fact_days * DAY) for store in (*records, *histories, self.orders)),
                partial(self._expire_erasures, now, now - fact_days * DAY),
            ]
        )

    def close(self) -> None:
        self.spans.close()
        self.user_sql.close()
        self.database.close()

    def _expire_erasures(self, now: float, cutoff: float) -> None:
        self.eraser.finish(now)  # none is forgotten before it was carried out
        self._erasure_notes.expire(cutoff)
        self.eraser.sweeps.expire(cutoff)
        self.eraser.merge(now)
