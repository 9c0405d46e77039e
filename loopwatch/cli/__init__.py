"""The `loopwatch` commands. Those that need the server's packages import them when they run."""

from importlib.metadata import version
from typing import Annotated

import typer

from loopwatch.cli import alert_tests, importing, local, problems, remote

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
app.add_typer(local.app)
app.add_typer(remote.app)
app.add_typer(importing.app)
app.add_typer(alert_tests.app)
app.add_typer(problems.app, name="problems")


def _show_version(wanted: bool) -> None:
    if wanted:
        print(version("loopwatch"))
        raise typer.Exit


@app.callback()
def loopwatch(
    _: Annotated[bool, typer.Option("--version", callback=_show_version, help="Print the version.")] = False,
) -> None:
    """Alerts on AI agents that loop on a tool, run a call twice or burn money."""
