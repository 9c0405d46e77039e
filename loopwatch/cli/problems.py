"""Commands for a running server's problems."""

import json
from typing import Annotated
from urllib.parse import quote

import typer

from loopwatch.cli.client import Api
from loopwatch.cli.local import ConfigFile
from loopwatch.cli.remote import AsJson, Matcher, Url
from loopwatch.cli.tables import minute, print_table
from loopwatch.config.loading import load_settings
from loopwatch.terminal import escape_controls
from loopwatch_alerts.model.amounts import usd

app = typer.Typer(no_args_is_help=True, help="See, acknowledge, resolve and reopen problems.")
Note = Annotated[str, typer.Option(help="Kept in the problem's history.", show_default=False)]


@app.command("list")
def list_problems(
    service: Matcher = "",
    rule: Matcher = "",
    tool: Matcher = "",
    version: Matcher = "",
    state: Annotated[str, typer.Option(help="open, regressed, acknowledged or resolved.")] = "",
    since: Annotated[str, typer.Option(help="Such as 2h or 7d.")] = "",
    limit: int = 20,
    as_json: AsJson = False,
    file: ConfigFile = None,
    url: Url = None,
) -> None:
    """List problems: those that need attention first, costliest first."""
    wanted = {"service": service, "rule": rule, "tool": tool, "version": version, "state": state, "range": since}
    answer = Api(load_settings(file), url).get("/api/problems", limit=limit, **wanted)
    if as_json:
        print(json.dumps(answer))
        return
    rows = (
        (
            problem["id"],
            minute(problem["last_seen_at"]),
            problem["state"] + (", regressed" if problem["regression"] else ""),
            problem["service"],
            problem["rule"],
            problem["alert_count"],
            usd(problem["wasted_usd"]),
            problem["summary"],
        )
        for problem in answer["problems"]
    )
    print_table(("Id", "Last (UTC)", "State", "Service", "Rule", "Alerts", "Wasted", "Latest"), rows, "No problems.")


@app.command()
def show(problem_id: str, file: ConfigFile = None, url: Url = None) -> None:
    """Show whether a problem's fix worked, and who did what about it."""
    problem = Api(load_settings(file), url).get(f"/api/problems/{quote(problem_id, '')}")
    print(escape_controls(f"{problem['title']} in {problem['service']}, {problem['state']}: {problem['url']}"))
    if check := problem.get("fix_check"):
        for line in f"{check['title']}: {check['summary']}", *check["caveats"]:
            print(escape_controls(line))
    rows = (
        (minute(event["at"]), event["action"], event["by"], event["version"], event["note"])
        for event in problem["history"]
    )
    print_table(("When (UTC)", "Action", "By", "Version", "Note"), rows, "Nobody has acted on it.")


@app.command()
def ack(problem_id: str, note: Note = "", file: ConfigFile = None, url: Url = None) -> None:
    """Acknowledge a problem: it stays quiet unless it grows tenfold."""
    _act(Api(load_settings(file), url), problem_id, "acknowledge", note)


@app.command()
def resolve(problem_id: str, note: Note = "", file: ConfigFile = None, url: Url = None) -> None:
    """Resolve a problem: if a later run has it, that is a regression."""
    _act(Api(load_settings(file), url), problem_id, "resolve", note)


@app.command()
def reopen(problem_id: str, note: Note = "", file: ConfigFile = None, url: Url = None) -> None:
    """Undo an acknowledgement or a resolution."""
    _act(Api(load_settings(file), url), problem_id, "reopen", note)


@app.command("note")
def add_note(problem_id: str, text: str, file: ConfigFile = None, url: Url = None) -> None:
    """Add a note to a problem."""
    _act(Api(load_settings(file), url), problem_id, "note", text)


def _act(api: Api, problem_id: str, verb: str, note: str) -> None:
    problem = api.send("POST", f"/api/problems/{quote(problem_id, '')}/{verb}", {"note": note})
    print(escape_controls(f"Problem {problem['id']} is {problem['state']}."))
