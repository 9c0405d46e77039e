"""The command that loads saved traces into a running server."""

from functools import partial
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeRemainingColumn

from loopwatch.cli.client import Api
from loopwatch.cli.local import ConfigFile
from loopwatch.cli.remote import Url
from loopwatch.cli.tables import print_table
from loopwatch.config.loading import load_settings
from loopwatch.errors import UserError
from loopwatch.importing.loading import load
from loopwatch.importing.outcome import Outcome
from loopwatch.terminal import escape_controls
from loopwatch_alerts.model.amounts import dollars
from loopwatch_collector.otlp.files import BadFile, Omission, read_file

app = typer.Typer()
MAX_LISTED_PROBLEMS = 10


@app.command("import")
def import_files(
    files: Annotated[list[Path], typer.Argument(help="Files and folders of any kind that `check` reads.")],
    file: ConfigFile = None,
    url: Url = None,
) -> None:
    """Load saved traces into a server, at their own times. It tells no channel and stops nothing."""
    post = partial(Api(load_settings(file), url).send, "POST")
    columns = "{task.description}", BarColumn(), MofNCompleteColumn(), "spans", TimeRemainingColumn()
    progress = Progress(*columns, console=Console(stderr=True))

    def tell(omission: Omission) -> None:
        progress.console.out(escape_controls(omission.text), highlight=False)

    try:
        with progress:
            outcome = load((span for path in files for span in read_file(path, tell)), post, progress)
    except BadFile as bad_file:
        raise UserError(str(bad_file)) from None
    except KeyboardInterrupt:
        progress.console.out("The import is not complete, and goes on if you run it again.", highlight=False)
        raise
    print(*outcome.storage_lines(), sep="\n")
    if not outcome.is_empty:
        _print_findings(outcome)
    elif not outcome.spans["known"]:  # otherwise it has them under their agent's ids
        raise UserError("the server has none of these traces")


def _print_findings(outcome: Outcome) -> None:
    rows = [
        (each.id, each.title, each.service, each.tool, each.alerts, _amount(each.wasted_usd))
        for each in outcome.problems[:MAX_LISTED_PROBLEMS]
    ]
    print()
    print_table(("Id", "Problem", "Service", "Tool", "Alerts", "Wasted"), rows, "The rules found nothing.")
    print(f"\n{outcome.summary()}\n{escape_controls(outcome.link)}")


def _amount(usd: float | None) -> str:
    return "" if usd is None else dollars(usd)
