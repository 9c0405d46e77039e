"""The services that are paused."""

from msgspec import Struct

from loopwatch_alerts.model.orders import StoredOrder
from loopwatch_collector.runs.summary import timestamp
from loopwatch_dashboards.site import Site


class PauseRow(Struct, frozen=True):
    service: str
    by: str
    paused_at: str | None
    guards_listening: int  # processes, and only those at the server that answers


def pause_row(site: Site, pause: StoredOrder) -> PauseRow:
    return PauseRow(pause.service, pause.by, timestamp(pause.created), site.alerting.board.listeners_of(pause.service))


def pauses_in_force(site: Site) -> list[PauseRow]:
    return [pause_row(site, order) for order in site.stores.orders.in_force(site.now) if order.kind == "pause"]
