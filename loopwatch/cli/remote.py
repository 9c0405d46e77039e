"""Commands that work on a running server."""

import json
import time
from collections import Counter
from typing import Annotated, Any
from urllib.parse import quote

import typer

from loopwatch.cli.client import Api
from loopwatch.cli.local import ConfigFile
from loopwatch.cli.tables import minute, print_table
from loopwatch.config.loading import load_settings
from loopwatch.errors import UserError
from loopwatch.terminal import escape_controls
from loopwatch_alerts.model.amounts import dollars, plural

app = typer.Typer()
channels = typer.Typer(no_args_is_help=True, help="See, test and retry the channels.")
silences = typer.Typer(no_args_is_help=True, help="Stop sending matching alerts for a time.")
app.add_typer(channels, name="channels")
app.add_typer(silences, name="silences")

Url = Annotated[str | None, typer.Option(envvar="LOOPWATCH_URL", help="The server.", show_default="the local one")]
Matcher = Annotated[str, typer.Option(help="Only those with this value.", show_default=False)]
AsJson = Annotated[bool, typer.Option("--json", help="Print the API's answer.")]
MAX_LISTED_CHANGES = 10


@app.command()
def alerts(
    service: Matcher = "",
    rule: Matcher = "",
    tool: Matcher = "",
    version: Matcher = "",
    problem: Matcher = "",
    state: Annotated[str, typer.Option(help="open, ended, retracted, acknowledged or unacknowledged.")] = "",
    since: Annotated[str, typer.Option(help="Such as 2h or 7d.")] = "",
    limit: int = 20,
    as_json: AsJson = False,
    file: ConfigFile = None,
    url: Url = None,
) -> None:
    """List alerts, newest first."""
    wanted = {"service": service, "rule": rule, "tool": tool, "state": state, "range": since, "limit": limit}
    answer = Api(load_settings(file), url).get("/api/alerts", version=version, problem=problem, **wanted)
    if as_json:
        print(json.dumps(answer))
        return
    rows = (
        (
            alert["id"],
            minute(alert["created_at"]),
            alert["state"] + (", acknowledged" if alert["acknowledged"] else ""),
            alert["service"],
            alert["rule"],
            None if alert["cost_usd"] is None else dollars(alert["cost_usd"]),
            alert["summary"],
        )
        for alert in answer["alerts"]
    )
    print_table(("Id", "Raised (UTC)", "State", "Service", "Rule", "Cost", "Summary"), rows, "No alerts.")


@app.command()
def ack(
    alert_id: str,
    note: str = "",
    undo: Annotated[bool, typer.Option("--undo", help="Undo the acknowledgement.")] = False,
    file: ConfigFile = None,
    url: Url = None,
) -> None:
    """Acknowledge an alert, to show that someone is handling it."""
    verb = "unacknowledge" if undo else "acknowledge"
    Api(load_settings(file), url).send("POST", f"/api/alerts/{quote(alert_id, '')}/{verb}", {"note": note})
    print(f"{verb.capitalize()}d {alert_id}.")


@app.command()
def stop(
    alert_id: str,
    wait: Annotated[float, typer.Option(min=0, help="Seconds to wait for the guard to confirm.")] = 5,
    file: ConfigFile = None,
    url: Url = None,
) -> None:
    """Stop an alert's run. Exits with 1 when it goes on, or has no guard that would end it."""
    api, path = Api(load_settings(file), url), f"/api/alerts/{quote(alert_id, '')}"
    status, deadline = api.send("POST", f"{path}/stop"), time.monotonic() + wait
    while status["state"] == "asked" and time.monotonic() < deadline:
        time.sleep(0.5)
        status = api.get(path)["stop"]
    asked = f"Asked to stop by {status['by']} at {minute(status['asked_at'])} UTC. " if status["by"] else ""
    print(escape_controls(asked + status["detail"]))
    if status["state"] not in ("asked", "stopped", "ended"):
        print(f"{status['fix'] or ''} See {api.url}/alerts/{quote(alert_id, '')}".strip())
        raise typer.Exit(1)


@app.command()
def pause(service: str, file: ConfigFile = None, url: Url = None) -> None:
    """Stop every guarded run of a service, and each new one, until it is resumed."""
    answer = Api(load_settings(file), url).send("POST", f"/api/services/{quote(service, '')}/pause")
    print(escape_controls(f"{answer['summary']}. {answer['detail']} The pause lasts until you resume it."))
    if answer["state"] == "paused" and not answer["guards_listening"]:
        print("No guard of it is listening to this server now. Runs with no guard go on.")


@app.command()
def resume(service: str, file: ConfigFile = None, url: Url = None) -> None:
    """Let a paused service run again."""
    answer = Api(load_settings(file), url).send("POST", f"/api/services/{quote(service, '')}/resume")
    print(escape_controls(f"Resumed {service}." if answer["was_paused"] else f"{service} was not paused."))


@silences.command("add")
def add_silence(
    duration: Annotated[str, typer.Option("--for", help="Such as 30m, 2h or 7d.")],
    reason: Annotated[str, typer.Option()],
    service: Matcher = "",
    environment: Matcher = "",
    rule: Matcher = "",
    tool: Matcher = "",
    severity: Matcher = "",
    cause: Matcher = "",
    force: Annotated[bool, typer.Option("--force", help="Take a name that looks like a slip for a known one.")] = False,
    file: ConfigFile = None,
    url: Url = None,
) -> None:
    """Silence the alerts that match. `*` stands for any text."""
    given = {"service": service, "environment": environment, "rule": rule, "tool": tool, "severity": severity}
    matchers = {name: value for name, value in (given | {"cause": cause}).items() if value}
    body = {"matchers": matchers, "duration": duration, "reason": reason} | ({"force": True} if force else {})
    silence = Api(load_settings(file), url).send("POST", "/api/silences", body)
    print(f"Silence {silence['id']} lasts until {minute(silence['expires_at'])} UTC.")
    if warning := silence.get("warning"):
        print(escape_controls(warning))


@silences.command("list")
def list_silences(file: ConfigFile = None, url: Url = None) -> None:
    """List the active silences."""
    rows = (
        (row["id"], minute(row["expires_at"]), " ".join(map("=".join, row["matchers"].items())), row["reason"])
        for row in Api(load_settings(file), url).get("/api/silences")["silences"]
    )
    print_table(("Id", "Until (UTC)", "Matchers", "Reason"), rows, "No silences.")


@silences.command("end")
def end_silence(silence_id: str, file: ConfigFile = None, url: Url = None) -> None:
    """End a silence now."""
    Api(load_settings(file), url).send("DELETE", f"/api/silences/{quote(silence_id, '')}")
    print(f"Ended {silence_id}.")


@channels.command("list")
def list_channels(file: ConfigFile = None, url: Url = None) -> None:
    """Show each channel's undelivered alerts and last error."""
    rows = (
        (row["name"], row["type"], row["sent"], row["pending"], row["failed"], row["last_error"])
        for row in Api(load_settings(file), url).get("/api/channels")["channels"]
    )
    print_table(("Name", "Type", "Sent", "Pending", "Failed", "Last error"), rows, "No channels.")


@channels.command("test")
def test_channels(
    names: Annotated[list[str] | None, typer.Argument(help="By default, all.")] = None,
    file: ConfigFile = None,
    url: Url = None,
) -> None:
    """Have the server send a test message. Exits with 1 when a channel fails."""
    api = Api(load_settings(file), url)
    names = names or [row["name"] for row in api.get("/api/channels")["channels"]]
    if not names:
        raise UserError("the server has no channel; set LOOPWATCH_SLACK_WEBHOOK_URL and start it again")
    errors = {name: api.send("POST", f"/api/channels/{quote(name, '')}/test")["error"] for name in names}
    for name, error in errors.items():
        print(f"{name}: {error or 'delivered'}")
    raise typer.Exit(any(errors.values()))


@channels.command("retry")
def retry_channel(name: str, file: ConfigFile = None, url: Url = None) -> None:
    """Retry a channel's failed deliveries."""
    answer = Api(load_settings(file), url).send("POST", f"/api/channels/{quote(name, '')}/retry")
    print(f"{plural(answer['retried'], 'notification')} will be sent again.")


@app.command()
def backtest(
    since: Annotated[str, typer.Option(help="How far back to look.")] = "7d",
    as_json: AsJson = False,
    file: ConfigFile = None,
    url: Url = None,
) -> None:
    """Show what a settings file would have fired on the stored data. Nothing is sent."""
    settings = load_settings(file)
    body = {"since": since, "settings": settings.judging_only().model_dump(mode="json", exclude_unset=True)}
    result: dict[str, Any] = Api(settings, url).send("POST", "/api/backtest", body)
    if as_json:
        print(json.dumps(result))
        return
    added, removed = (Counter(alert["rule"] for alert in result[key]) for key in ("added", "removed"))
    same = Counter(result["unchanged"])
    print(f"{plural(result['traces'], 'trace')} in the last {since}.")
    rows = ((r, same[r] + removed[r], same[r] + added[r], added[r], removed[r]) for r in sorted(same + added + removed))
    print_table(("Rule", "Fired", "Would fire", "New", "Gone"), rows, "Nothing fired, and nothing would.")
    for mark, key in (("+", "added"), ("-", "removed"), ("would stop:", "would_stop")):
        for alert in result[key][:MAX_LISTED_CHANGES]:
            print(
                escape_controls(
                    f"{mark} {alert['rule']} in {alert['service']}: {alert['summary']} {alert['trace_id'] or ''}"
                )
            )
        if len(result[key]) > MAX_LISTED_CHANGES:
            print(f"{mark} and {len(result[key]) - MAX_LISTED_CHANGES:,} more; --json lists them all")
    if runs := sum(bool(alert["trace_id"]) for alert in result["would_stop"]):
        print(f"It would have stopped {plural(runs, 'run')}, given a guard and a further step.")
    for note in result["notes"]:
        print(escape_controls(note))


@app.command()
def erase(
    trace: Annotated[str, typer.Option(help="A trace id. The whole run that its page shows is erased.")] = "",
    conversation: Annotated[str, typer.Option(help="A conversation id.")] = "",
    service: Annotated[str, typer.Option(help="A service's name.")] = "",
    yes: Annotated[bool, typer.Option("--yes", help="Don't ask first.")] = False,
    file: ConfigFile = None,
    url: Url = None,
) -> None:
    """Delete one trace, conversation or service from disk, with its alerts, and refuse its late spans."""
    given = [
        (kind, name) for kind, name in (("trace", trace), ("conversation", conversation), ("service", service)) if name
    ]
    if len(given) != 1:
        raise UserError("give exactly one of --trace, --conversation and --service")
    [(kind, name)] = given
    if not yes:
        rest = ", with the rest of its run," if kind == "trace" else ""
        typer.confirm(f"Erase the {kind} {name}{rest} for good?", abort=True)
    erased = Api(load_settings(file), url).send("POST", "/api/erase", {"kind": kind, "name": name})
    print(f"Erased {plural(erased['traces'], 'trace')} and {plural(erased['alerts'], 'alert')}.")
