"""The server's state, as queries and actions see it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from loopwatch_alerts.engine.runtime.alerting import Alerting
from loopwatch_alerts.engine.runtime.retention import KeptDays
from loopwatch_alerts.engine.runtime.size_limit import SizeLimit
from loopwatch_alerts.store.stores import Stores
from loopwatch_collector.ingest.importing import SpanImporter
from loopwatch_collector.redaction.masker import Masker
from loopwatch_dashboards.people import People


@dataclass
class ReloadStatus:
    """The result of the latest attempt to reload the settings file."""

    applied_at: float
    refusal: str | None = None  # why the current file could not be applied
    need_restart: Sequence[str] = ()  # changed keys that apply only after a restart


@dataclass(frozen=True)
class Site:
    """Everything that a query or an action needs from the running server. Routes only pass it on."""

    alerting: Alerting
    people: People
    guards_ingest: bool  # OTLP requests need the ingest token
    stores_content: bool
    kept: Callable[[], KeptDays]
    size_limit: SizeLimit
    reloads: ReloadStatus
    importer: SpanImporter
    new_masker: Callable[[], Masker]  # for text that leaves in a file; it masks also where `redact` is off

    @property
    def content_days(self) -> float:
        return self.kept().content

    @property
    def facts_days(self) -> float:
        return self.kept().facts

    @property
    def stores(self) -> Stores:
        return self.alerting.stores

    @property
    def base_url(self) -> str:
        return self.alerting.base_url

    @property
    def now(self) -> float:
        return self.alerting.clock.now()
