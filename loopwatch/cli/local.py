"""Commands that need no running server."""

import json
import logging
import sys
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from loopwatch import doctor
from loopwatch.check import formats
from loopwatch.check.report import check as check_spans
from loopwatch.config.loading import SettingsFile, find_file, load_settings
from loopwatch.errors import UserError
from loopwatch.terminal import escape_controls
from loopwatch_alerts.model.amounts import plural
from loopwatch_alerts.notify.channels import slack_app
from loopwatch_collector.otlp.files import BadFile, Omission, read_file

app = typer.Typer()
config = typer.Typer(no_args_is_help=True, help="Work with the settings.")
app.add_typer(config, name="config")
slack = typer.Typer(no_args_is_help=True, help="Set up the Slack app.")
app.add_typer(slack, name="slack")

ConfigFile = Annotated[Path | None, typer.Option("--config", help="The settings file.", show_default="loopwatch.yaml")]


class Format(StrEnum):
    text = "text"
    json = "json"
    junit = "junit"


@app.command()
def serve(
    file: ConfigFile = None,
    data: Annotated[Path | None, typer.Option(help="The data folder.", show_default="loopwatch-data")] = None,
    host: Annotated[str | None, typer.Option(help="Beyond loopback it needs tokens.", show_default="127.0.0.1")] = None,
    port: Annotated[int | None, typer.Option(help="For OTLP/HTTP and the dashboards.", show_default="4318")] = None,
    grpc_port: Annotated[int | None, typer.Option(help="For OTLP/gRPC; 0 turns it off.", show_default="4317")] = None,
    engine: Annotated[bool, typer.Option(help="Without the engine, only receive spans and show pages.")] = True,
) -> None:
    """Receive spans, raise alerts and serve the dashboards."""
    source = SettingsFile(file, data=data, host=host, port=port, grpc_port=grpc_port)
    settings = source.settings(contents := source.read())
    from loopwatch.server import process

    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    logging.getLogger("loopwatch").setLevel(logging.INFO)
    process.serve(settings, source, contents, engine)


@app.command()
def demo(
    port: Annotated[int | None, typer.Option(help="For the dashboards.", show_default="4318, or a free one")] = None,
    once: Annotated[bool, typer.Option("--once", help="Exit when the alerts have been delivered.")] = False,
) -> None:
    """Run real AutoGen agents against a scripted model, and watch their alerts arrive. It needs no API key."""
    from loopwatch.demo.show import run_demo

    run_demo(port, once)


@app.command()
def check(
    files: Annotated[list[Path], typer.Argument(help="Files or folders of traces, exports or transcripts.")],
    file: ConfigFile = None,
    output_format: Annotated[Format, typer.Option("--format")] = Format.text,
    junit: Annotated[Path | None, typer.Option(help="Also write JUnit XML to this file.")] = None,
    allow_blind_spots: Annotated[
        bool, typer.Option("--allow-blind-spots", help="Pass even if the files can't show a loop.")
    ] = False,
    include_content: Annotated[
        bool, typer.Option("--include-content", help="Quote results and prompt changes, with secrets masked.")
    ] = False,
) -> None:
    """Run the rules over files. Exits with 0 when clean, 1 on alerts or if no loop could be seen, 2 on bad input."""
    settings = load_settings(file)
    omissions: list[Omission] = []
    try:
        spans = (span for path in files for span in read_file(path, omissions.append))
        report = check_spans(spans, settings, include_content=include_content)
    except BadFile as bad_file:
        raise UserError(str(bad_file)) from None
    for omission in omissions:
        print(escape_controls(omission.text), file=sys.stderr)
    if not report.traces:
        raise UserError("the files hold no spans, so nothing was checked")
    damage = "Some files or lines can't be read." if any(omission.is_damage for omission in omissions) else None
    unchecked = None if allow_blind_spots else report.unchecked() or damage
    if junit:
        try:
            junit.parent.mkdir(parents=True, exist_ok=True)
            junit.write_text(formats.as_junit(report, unchecked))
        except OSError as error:
            raise UserError(f"can't write {junit}: {error.strerror}") from None
    if output_format is Format.json:
        print(json.dumps(report.as_json()))
    else:
        print(formats.as_text(report) if output_format is Format.text else formats.as_junit(report, unchecked))
    if unchecked:
        why = f"The check fails, since it could not have found a loop. {unchecked} Or pass --allow-blind-spots."
        print(escape_controls(why), file=sys.stderr)
    raise typer.Exit(bool(report.alerts or unchecked))


@app.command("doctor", help=doctor.SUMMARY)
def run_doctor(endpoint: str | None = None) -> None:
    raise typer.Exit(doctor.examine(endpoint))


@slack.command("manifest")
def print_manifest(
    name: Annotated[str, typer.Option(help="The app's name. Each Loopwatch needs an app of its own.")] = "Loopwatch",
) -> None:
    """Print the manifest to paste at https://api.slack.com/apps, under Create New App."""
    if not 0 < len(name) <= slack_app.MAX_APP_NAME_LENGTH:
        raise UserError(f"--name: Slack allows 1 to {slack_app.MAX_APP_NAME_LENGTH} characters")
    print(json.dumps(slack_app.manifest(name), indent=2))


@config.command("check")
def check_config(
    path: Annotated[Path | None, typer.Argument(help="The settings file.", show_default="loopwatch.yaml")] = None,
    file: ConfigFile = None,
) -> None:
    """Check the settings file and the LOOPWATCH_* variables, as `serve` would."""
    settings = load_settings(path or file)
    try:
        from loopwatch.server import checks, service
    except ModuleNotFoundError:
        print("The channels' addresses and the SQL were not checked: that needs the 'server' extra.")
    else:
        checks.check_access(settings)
        service.build_channels(settings)
        checks.check_sql(settings)
    counts = (
        (len(settings.all_channels), "channel"),
        (len(settings.routes), "route"),
        (len(settings.custom_rules), "custom rule"),
    )
    source = find_file(path or file) or "No settings file; the variables and defaults"
    print(f"{source}: valid, with {', '.join(plural(count, noun) for count, noun in counts)}.")
