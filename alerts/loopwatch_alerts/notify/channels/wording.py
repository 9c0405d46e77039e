"""What a message says to people, in plain text. Each channel escapes and lays it out."""

from dataclasses import dataclass, field
from urllib.parse import urlencode

from loopwatch_alerts.model.alert import Alert
from loopwatch_alerts.model.amounts import dollars, usd
from loopwatch_alerts.notify.channels.channel import Message

WORST_RUNS = 5
PREFIXES = {"tenfold": "Still burning: ", "retraction": "False alarm: "}
STOPS = {
    "asked": "Being stopped by {by}",
    "stopped": "Stopped by {by}",
    "no_guard": "Not stopped: {by} asked, but the agent has no guard",
    "observes": "Not stopped: {by} asked, but the guard only observes",
}


@dataclass(frozen=True)
class Link:
    text: str
    url: str


@dataclass(frozen=True)
class Wording:
    title: str
    lead: str
    facts: list[tuple[str, str]] = field(default_factory=list)
    advice: str = ""
    listed: list[Link] = field(default_factory=list)
    links: list[Link] = field(default_factory=list)
    quoted: list[tuple[str, str]] = field(default_factory=list)
    footer: str = ""


def word(message: Message) -> Wording:
    if message.kind == "test":
        return Wording("Loopwatch test", "This channel works.", links=[Link("Open Loopwatch", message.base_url)])
    if message.blind_spots:
        return _blind_spots(message)
    return _one_alert(message, message.alerts[0]) if len(message.alerts) == 1 else _digest(message)


def _one_alert(message: Message, alert: Alert) -> Wording:
    title = f"{PREFIXES.get(message.kind, '')}{alert.title} in {alert.service}"
    links = [Link("Open the alert", f"{message.base_url}/alerts/{alert.id}")]
    stop = message.stops.get(alert.id)
    run = [("Run", STOPS[stop.progress].format(by=stop.by))] if stop else []
    if message.kind == "retraction":
        lead = f"Spans that came later disprove this alert: {alert.summary}"
        return Wording(title, lead, run if stop and stop.obeyed_at else [], links=links)
    if alert.trace_id and alert.state == "open" and not stop:
        links.append(Link("Stop this run", f"{message.base_url}/alerts/{alert.id}#stop"))
    if alert.trace_id:
        links.append(Link("Open the trace", f"{message.base_url}/traces/{alert.trace_id}"))
    if alert.fix_path:
        links.append(Link("How to fix it", message.base_url + alert.fix_path))
    facts = [
        ("Service", " · ".join(filter(None, (alert.service, alert.environment, alert.version)))),
        ("Tool", alert.tool or ""),
        ("Cause", alert.cause or ""),
        ("Count", f"{alert.count:,}" if alert.count and alert.count > 1 else ""),
        ("Cost so far", usd(alert.cost_usd) if alert.trace_id or alert.cost_usd else ""),
        ("Wasted", dollars(alert.wasted_usd) if alert.wasted_usd else ""),
        *run,
    ]
    excerpt = message.excerpts.get(alert.id)
    result = "Result" if alert.tool else "From the model"
    quoted = [("Arguments", excerpt.arguments), (result, excerpt.result)] if excerpt else []
    more = f" · {message.more_to_come:,} more like it will follow in a digest" if message.more_to_come else ""
    return Wording(
        title,
        alert.summary,
        [fact for fact in facts if fact[1]],
        alert.advice,
        links=links,
        quoted=[pair for pair in quoted if pair[1]],
        footer=f"{alert.severity} · {alert.rule} · {alert.id}{more}",
    )


def _digest(message: Message) -> Wording:
    alerts = sorted(message.alerts, key=lambda a: (a.wasted_usd or 0, a.cost_usd or 0, a.count or 0), reverse=True)
    worst = alerts[0]
    wasted = [alert.wasted_usd for alert in alerts if alert.wasted_usd is not None]
    costs = {alert.trace_id or alert.id: alert.cost_usd for alert in alerts if alert.cost_usd is not None}
    stopped = sum(stop.progress in ("asked", "stopped") for stop in message.stops.values())
    facts = [
        ("Service", worst.service),
        ("Tool", worst.tool or ""),
        ("Alerts", f"{len(alerts):,}"),
        ("Cost of these runs", dollars(sum(costs.values())) if costs else "unknown"),
        ("Wasted in all", dollars(sum(wasted)) if wasted else ""),
        ("Runs told to stop", f"{stopped:,}" if stopped else ""),
        ("Cause", ", ".join(dict.fromkeys(alert.cause for alert in alerts if alert.cause))),
    ]
    listed = [
        Link(
            alert.summary + ("" if alert.cost_usd is None else f" ({dollars(alert.cost_usd)})"),
            f"{message.base_url}/alerts/{alert.id}",
        )
        for alert in alerts[:WORST_RUNS]
    ]
    retracted = message.kind == "retraction"
    query = urlencode({"service": worst.service, "rule": worst.rule, "tool": worst.tool or ""})
    return Wording(
        f"{PREFIXES.get(message.kind, '')}{worst.title} in {worst.service}: {len(alerts):,} more",
        "Spans that came later disprove these alerts." if retracted else "Since the last message. The worst:",
        [] if retracted else [fact for fact in facts if fact[1]],
        "" if retracted else worst.advice,
        listed,
        [Link("See them all", f"{message.base_url}/alerts?{query}")],
        footer=f"{worst.severity} · {worst.rule}",
    )


def _blind_spots(message: Message) -> Wording:
    spots = message.blind_spots
    services = list(dict.fromkeys(spot.service for spot in spots))
    named = "{spot.service}: {spot.problem}" if len(services) > 1 else "{spot.problem}"
    return Wording(
        f"Blind spot in {services[0]}" if len(services) == 1 else f"Blind spots in {len(services):,} services",
        "\n".join(named.format(spot=spot) for spot in spots[:10]),
        advice="\n".join(dict.fromkeys(spot.fix for spot in spots[:10])),
        links=[Link("Open Loopwatch", f"{message.base_url}/#blind-spots")],
        footer="This is no alert, and is told once.",
    )
