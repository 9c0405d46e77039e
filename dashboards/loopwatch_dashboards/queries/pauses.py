"""Pauses, and whether each is being obeyed."""

from collections.abc import Callable
from typing import Literal

from msgspec import Struct

from loopwatch_alerts.model.amounts import dollars, plural
from loopwatch_alerts.model.orders import StoredOrder
from loopwatch_collector.runs.summary import timestamp
from loopwatch_collector.store.obedience import calls_after_pause, guarded_services
from loopwatch_collector.store.upkeep import DAY
from loopwatch_dashboards.site import Site

PauseState = Literal["paused", "still_spending", "no_guard"]
NO_GUARD = "The pause holds for any guard that asks this server for orders. Runs with no such guard go on."
UNGUARDED_CALLS = "A pause holds only the model calls that pass a guard that can hear this server."


class PauseRow(Struct, frozen=True):
    """A paused service, and what it has spent since."""

    service: str
    by: str
    paused_at: str | None
    guards_listening: int  # processes, and only those at the server that answers
    state: PauseState
    summary: str
    detail: str
    model_calls_since: int
    cost_since_usd: float | None
    last_call_at: str | None


def obeys_orders(site: Site, at: float | None = None) -> Callable[[str], bool]:
    """Returns a function that tells whether a service has a guard that obeys orders.

    It goes by the service's spans since a day before `at`. If they show no guard, it goes by whether one is listening
    now.
    """
    guarded = guarded_services(site.stores.database, (at or site.now) - DAY)
    return lambda service: guarded.get(service, site.alerting.board.has_listener(service))


def pause_row(site: Site, pause: StoredOrder) -> PauseRow:
    service = pause.service
    since = calls_after_pause(site.stores.database, service, pause.created)
    state: PauseState
    if since["calls"]:
        cost = "" if since["usd"] is None else f", and spent {dollars(since['usd'])}"
        state, summary = "still_spending", f"{service} has gone on spending despite its pause"
        detail = f"It has made {plural(since['calls'], 'model call')} since{cost}. {UNGUARDED_CALLS}"
    elif obeys_orders(site, pause.created)(service):
        state, summary, detail = "paused", f"{service} is paused", "Its guarded runs end at their next step."
    else:
        state, summary, detail = "no_guard", f"No guard is known to obey the pause of {service}", NO_GUARD
    return PauseRow(
        service,
        pause.by,
        timestamp(pause.created),
        site.alerting.board.listeners_of(service),
        state,
        summary,
        detail,
        since["calls"],
        since["usd"],
        timestamp(since["last_at"]) if since["calls"] else None,
    )


def pause_orders(site: Site) -> dict[str, StoredOrder]:
    """The active pauses, by service."""
    return {order.service: order for order in site.stores.orders.in_force(site.now, "pause")}


def pauses_in_force(site: Site) -> list[PauseRow]:
    return [pause_row(site, order) for order in pause_orders(site).values()]
