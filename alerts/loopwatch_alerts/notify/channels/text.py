"""What a message says to people, in plain text. Each channel escapes and lays it out."""

from collections import Counter
from dataclasses import dataclass, field

from loopwatch_alerts.model.alert import Alert
from loopwatch_alerts.model.amounts import dollars, plural, usd
from loopwatch_alerts.model.orders import StoredOrder
from loopwatch_alerts.notify.channels.channel import Excerpt, Notification

MAX_LISTED_RUNS, MAX_LISTED_PROBLEMS = 5, 10
PREFIXES = {"tenfold": "Still burning: ", "retraction": "False alarm: "}
STOPS = {
    "asked": "Being stopped by {by}",
    "stopped": "Stopped by {by}",
    "not_stopped": "Not stopped: {by} asked, but the run has gone on making calls",
    "no_guard": "Not stopped: {by} asked, but the agent has no guard",
    "observes": "Not stopped: {by} asked, but the guard only observes",
    "not_listening": "Not stopped: {by} asked, but the guard can't hear this server",
}
MAY_GO_ON = "Told to stop by {by}. Its guard sees only tool calls, so it may go on"


@dataclass(frozen=True)
class Hyperlink:
    text: str
    url: str


@dataclass(frozen=True)
class MessageText:
    """The parts of a message, before a channel lays them out."""

    title: str
    lead: str
    facts: list[tuple[str, str]] = field(default_factory=list)
    advice: str = ""
    listed: list[Hyperlink] = field(default_factory=list)
    links: list[Hyperlink] = field(default_factory=list)
    quoted: list[tuple[str, str]] = field(default_factory=list)
    footer: str = ""
    diagnosis: str = ""


def text_of(message: Notification) -> MessageText:
    if message.kind == "test":
        return MessageText(
            "Loopwatch test", "This channel works.", links=[Hyperlink("Open Loopwatch", message.base_url)]
        )
    if message.kind == "summary":
        return _summary(message)
    if message.blind_spots:
        return _blind_spots(message)
    return _one_alert(message, message.alerts[0]) if len(message.alerts) == 1 else _digest(message)


def _one_alert(message: Notification, alert: Alert) -> MessageText:
    title = _title(message, alert)
    links = links_of(alert, message.base_url)
    stop = message.stops.get(alert.id)
    run = [("Run", stop_outcome(stop))] if stop else []
    if message.kind == "retraction":
        lead = f"Spans that came later disprove this alert: {alert.summary}"
        return MessageText(title, lead, run if stop and stop.obeyed_at else [], links=links[:2])
    if alert.is_stoppable and alert.state == "open" and not stop:
        links.insert(2, Hyperlink("Stop this run", f"{message.base_url}/alerts/{alert.id}#stop"))
    facts = [
        ("Service", joined(alert.service, alert.environment, alert.version)),
        ("User", alert.evidence.user or ""),
        ("Tool", alert.tool or ""),
        ("Cause", alert.cause or ""),
        ("Count", f"{alert.count:,}" if alert.count and alert.count > 1 else ""),
        ("Cost so far", usd(alert.cost_usd) if alert.trace_id or alert.cost_usd else ""),
        ("Since turn", f"{alert.since_turn:,}" if alert.since_turn else ""),
        ("Wasted", dollars(alert.wasted_usd) if alert.wasted_usd else ""),
        *run,
        *_problem_facts(message, alert),
    ]
    more = f" · {message.more_to_come:,} more like it will follow in a digest" if message.more_to_come else ""
    return MessageText(
        title,
        alert.summary,
        [fact for fact in facts if fact[1]],
        alert.advice,
        links=links,
        quoted=quotes_of(alert, message.excerpts.get(alert.id)),
        footer=f"{alert.severity} · {alert.rule} · {alert.id}{more}",
        diagnosis=alert.diagnosis,
    )


def links_of(alert: Alert, base_url: str) -> list[Hyperlink]:
    paths = [
        ("Open the alert", f"/alerts/{alert.id}"),
        ("Open the problem", f"/problems/{alert.problem_id}"),
        ("Open the trace", alert.trace_id and f"/traces/{alert.trace_id}?alert={alert.id}"),
        ("How to fix it", alert.fix_path),
    ]
    return [Hyperlink(name, base_url + path) for name, path in paths if path]


def quotes_of(alert: Alert, excerpt: Excerpt | None) -> list[tuple[str, str]]:
    if not excerpt:
        return []
    result = "Result" if alert.tool and alert.cause != "handoff_cycle" else "From the model"
    quoted = ("Arguments", excerpt.arguments), (result, excerpt.result), ("New in the prompt", excerpt.new_in_prompt)
    return [pair for pair in quoted if pair[1]]


def regression_prefix(version: str) -> str:
    return f"Regression in {version}: " if version else "Regression: "


def _digest(message: Notification) -> MessageText:
    alerts = sorted(message.alerts, key=lambda a: (a.wasted_usd or 0, a.cost_usd or 0, a.count or 0), reverse=True)
    worst = alerts[0]
    wasted = [alert.wasted_usd for alert in alerts if alert.wasted_usd is not None]
    costs = {alert.trace_id or alert.id: alert.cost_usd for alert in alerts if alert.cost_usd is not None}
    stopped = sum(stop.progress in ("asked", "stopped") for stop in message.stops.values())
    facts = [
        ("Service", joined(worst.service, worst.environment)),
        ("Tool", worst.tool or ""),
        ("Alerts", f"{len(alerts):,}"),
        ("Cost of these runs", dollars(sum(costs.values())) if costs else "unknown"),
        ("Wasted in all", dollars(sum(wasted)) if wasted else ""),
        ("Runs told to stop", f"{stopped:,}" if stopped else ""),
        ("Runs not stopped", f"{len(message.stops) - stopped:,}" if len(message.stops) > stopped else ""),
        ("Cause", ", ".join(dict.fromkeys(alert.cause for alert in alerts if alert.cause))),
        *_problem_facts(message, worst),
    ]
    listed = [
        Hyperlink(
            alert.summary + ("" if alert.cost_usd is None else f" ({dollars(alert.cost_usd)})"),
            f"{message.base_url}/alerts/{alert.id}",
        )
        for alert in alerts[:MAX_LISTED_RUNS]
    ]
    retracted = message.kind == "retraction"
    return MessageText(
        f"{_title(message, worst)}: {len(alerts):,} more",
        "Spans that came later disprove these alerts." if retracted else "Since the last message. The worst:",
        [] if retracted else [fact for fact in facts if fact[1]],
        "" if retracted else worst.advice,
        listed,
        [_problem_link(message, worst)],
        footer=f"{worst.severity} · {worst.rule}",
    )


def _summary(message: Notification) -> MessageText:
    """What a silence held: a line for each problem, the critical and the most wasteful first."""
    live = [alert for alert in message.alerts if alert.state != "retracted"]
    problems: dict[str, list[Alert]] = {}
    for alert in live:
        problems.setdefault(alert.problem_id, []).append(alert)
    worst = sorted(
        problems.values(),
        key=lambda alerts: (any(alert.severity == "critical" for alert in alerts), _waste(alerts), len(alerts)),
        reverse=True,
    )
    silence, spots = message.silence, message.blind_spots
    stops = Counter(map(stop_outcome, message.stops.values()))
    held = [
        f"{counted(len(live), 'alert')} of {counted(len(problems), 'problem')}" if live else "",
        counted(len(message.alerts) - len(live), "false alarm"),
        counted(len(spots), "blind spot"),
    ]
    facts = [
        ("Silence", ", ".join(f"{name}: {pattern}" for name, pattern in silence.matchers.items()) if silence else ""),
        ("Reason", silence.reason if silence else ""),
        ("Still going", counted(sum(alert.state == "open" for alert in live), "alert")),
        ("Runs", "; ".join(f"{what} ({count:,})" for what, count in stops.most_common(5))),
        ("Not listed", counted(len(worst[MAX_LISTED_PROBLEMS:]), "problem")),
    ]
    listed = [
        Hyperlink(_line(message, alerts), _problem_link(message, alerts[0]).url)
        for alerts in worst[:MAX_LISTED_PROBLEMS]
    ]
    listed += [Hyperlink(f"{spot.service}: {spot.problem}", f"{message.base_url}/#blind-spots") for spot in spots[:5]]
    return MessageText(
        f"Silence ended: {', '.join(filter(None, held))}",
        "This is what it held.",
        [fact for fact in facts if fact[1]],
        listed=listed,
        links=[Hyperlink("Open Loopwatch", message.base_url)],
    )


def stop_outcome(stop: StoredOrder) -> str:
    is_in_doubt = stop.progress == "asked" and stop.guard == "tools_only"
    return (MAY_GO_ON if is_in_doubt else STOPS[stop.progress]).format(by=stop.by)


def _line(message: Notification, alerts: list[Alert]) -> str:
    alert = next((alert for alert in alerts if alert.id in message.regressions), alerts[0])
    state = message.statuses[alert.problem_id].state
    wasted = f"{dollars(waste)} wasted" if (waste := _waste(alerts)) else ""
    where = joined(_title(message, alert), alert.environment, alert.tool, alert.cause)
    return f"{where}: {joined(counted(len(alerts), 'alert'), wasted, '' if state == 'open' else state)}"


def _title(message: Notification, alert: Alert) -> str:
    prefix, status = PREFIXES.get(message.kind, ""), message.statuses.get(alert.problem_id)
    if alert.id in message.regressions:
        prefix = regression_prefix(alert.version)
    elif message.kind == "alert" and status and status.acknowledgement:
        prefix = "Grown since acknowledged: "
    return f"{prefix}{alert.title} in {alert.service}"


def _problem_facts(message: Notification, alert: Alert) -> list[tuple[str, str]]:
    """What people have done about its problem, and how large that is now."""
    status, size = message.statuses.get(alert.problem_id), message.sizes.get(alert.problem_id)
    if not status or not size:
        return []
    wasted = f"{dollars(size.wasted_usd)} wasted" if size.wasted_usd else ""
    facts = [("Whole problem", joined(counted(size.alert_count, "alert"), wasted))] if size.alert_count > 1 else []
    if taken := status.acknowledgement:
        facts.append(("Acknowledged", joined(taken.by, f"when it had {plural(taken.size.alert_count, 'alert')}")))
    if status.resolution and alert.id in message.regressions:
        facts.append(("Was resolved by", status.resolution.by))
    elif status.state == "resolved" and message.kind == "tenfold":
        facts.append(("Resolved", "Yes, but this began before that, and is still spending"))
    return facts


def _problem_link(message: Notification, alert: Alert) -> Hyperlink:
    return Hyperlink("Open the problem", f"{message.base_url}/problems/{alert.problem_id}")


def _waste(alerts: list[Alert]) -> float:
    return sum(alert.wasted_usd or 0 for alert in alerts)


def counted(count: int, noun: str) -> str:
    return plural(count, noun) if count else ""


def joined(*parts: str | None) -> str:
    return " · ".join(filter(None, parts))


def _blind_spots(message: Notification) -> MessageText:
    spots = message.blind_spots
    services = list(dict.fromkeys(spot.service for spot in spots))
    named = "{spot.service}: {spot.problem}" if len(services) > 1 else "{spot.problem}"
    return MessageText(
        f"Blind spot in {services[0]}" if len(services) == 1 else f"Blind spots in {len(services):,} services",
        "\n".join(named.format(spot=spot) for spot in spots[:10]),
        advice="\n".join(dict.fromkeys(spot.fix for spot in spots[:10])),
        links=[Hyperlink("Open Loopwatch", f"{message.base_url}/#blind-spots")],
        footer="This is about what Loopwatch can't see, and is sent only once.",
    )
