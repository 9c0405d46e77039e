"""Loopwatch itself: the rules in force, channels, the engine and storage."""

from fastapi import APIRouter, HTTPException, Request, Response
from fastapi.responses import RedirectResponse

from loopwatch_alerts.engine.isolation import rule_task
from loopwatch_alerts.notify.courier import Courier
from loopwatch_alerts.rules import RULES
from loopwatch_alerts.store.stores import ChannelHealth
from loopwatch_collector.runs.summary import timestamp
from loopwatch_dashboards.pages.alerts import shown_delivery
from loopwatch_dashboards.pages.shapes import Json
from loopwatch_dashboards.pages.silences import silences
from loopwatch_dashboards.rendering import render
from loopwatch_dashboards.site import CurrentSite, Site

router = APIRouter(tags=["Status"])


def _courier(site: Site, name: str) -> Courier:
    if name not in site.alerting.couriers:
        raise HTTPException(
            404, f"There is no such channel; this server has: {', '.join(site.alerting.couriers) or 'none'}"
        )
    return site.alerting.couriers[name]


@router.get("/api/channels")
def channels(site: CurrentSite) -> Json:
    """Each channel's counts, last error and oldest undelivered notifications. Never its address."""
    counts, health = site.stores.deliveries.counts(), site.stores.channel_health.all()
    listed = []
    for name, courier in site.alerting.couriers.items():
        known = health.get(name, ChannelHealth())
        undelivered = site.stores.deliveries.in_state(name, "failed", "pending", limit=10)
        listed.append(
            {"name": name, "type": courier.settings.type}
            | {state: counts.get((name, state), 0) for state in ("sent", "pending", "failed", "held")}
            | {
                "is_failing": known.last_error_at > known.last_success,
                "last_success_at": timestamp(known.last_success),
                "last_error": known.last_error or None,
                "last_error_at": timestamp(known.last_error_at),
                "undelivered": [shown_delivery(each) for each in undelivered],
            }
        )
    return {"channels": listed}


@router.post("/api/channels/{name}/test")
def test_channel(site: CurrentSite, name: str) -> Json:
    """Sends a test message now. `error` is null when it was delivered."""
    return {"error": _courier(site, name).test()}


@router.post("/api/channels/{name}/retry")
def retry_channel(site: CurrentSite, name: str) -> Json:
    """Sends again what the channel failed to take."""
    return {"retried": site.alerting.outbox.retry(_courier(site, name).name, site.now)}


@router.get("/api/status")
def status(site: CurrentSite) -> Json:
    """Rules in force, channels, routes, silences, engine lag, internal errors and storage."""
    alerting, errors = site.alerting, site.stores.rule_errors.all()
    internal = alerting.errors.of_last_day()
    general = alerting.policy.settings.rules.model_dump(mode="json", exclude_none=True)
    rules = [
        {
            "name": name,
            "built_in": name in RULES,
            "fires_when": rule.fires_when,
            "enabled": (given := general.get(name, {})).pop("enabled", True),
            "severity": given.pop("severity", rule.severity),
            "settings": given,
            "error": errors.get(name) or (bug.error if rule.judge and (bug := internal.get(rule_task(name))) else None),
        }
        for name, rule in alerting.rules.items()
    ]
    folder = site.stores.database.folder
    return {
        "problems": alerting.problems(),
        "engine": {"in_this_process": alerting.judges, "lag_seconds": round(alerting.lag(), 3)},
        "internal_errors": [
            {"task": task, "error": each.error, "count": each.count, "last_at": timestamp(each.at)}
            for task, each in sorted(internal.items())
        ],
        "rules": rules,
        "overrides": alerting.settings.model_dump(mode="json", include={"services", "tools"}, exclude_unset=True),
        "routes": [route.model_dump(exclude_unset=True) for route in alerting.routes],
        "storage": {
            "kind": "embedded" if folder else "server",
            "free_bytes": folder.free_mb() * 2**20 if folder else None,
            "content_days": site.content_days if site.stores_content else 0,
            "facts_days": site.facts_days,
            "tables": site.stores.upkeep.sizes(),
        },
        **channels(site),
        **silences(site),
    }


@router.get("/status", include_in_schema=False)
def page(request: Request, site: CurrentSite) -> Response:
    return render(request, "status.html", tested=None, **status(site))


@router.post("/channels/{name}/test", include_in_schema=False)
def test_form(request: Request, site: CurrentSite, name: str) -> Response:
    return render(
        request, "status.html", tested={"name": name} | test_channel(site, name), path="/status", **status(site)
    )


@router.post("/channels/{name}/retry", include_in_schema=False)
def retry_form(site: CurrentSite, name: str) -> Response:
    retry_channel(site, name)
    return RedirectResponse("/status#channels", 303)
