"""The command that makes a test from an alert."""

from pathlib import Path
from typing import Annotated
from urllib.parse import quote

import typer

from loopwatch.cli.client import Api
from loopwatch.cli.local import ConfigFile
from loopwatch.cli.remote import Url
from loopwatch.config.loading import load_settings
from loopwatch.errors import UserError
from loopwatch.terminal import escape_controls

app = typer.Typer()


@app.command()
def make_test(
    alert_id: str,
    output: Annotated[Path, typer.Option("--output", "-o", help="A new file, or a folder for it.")] = Path(),
    file: ConfigFile = None,
    url: Url = None,
) -> None:
    """Write a pytest file with an alert's input, and its tools' recorded results as stubs."""
    made = Api(load_settings(file), url).get(f"/api/alerts/{quote(alert_id, '')}/test")
    path = output / Path(made["filename"]).name if output.is_dir() else output
    try:
        with path.open("x", encoding="utf-8") as new:
            new.write(made["source"])
    except FileExistsError:
        raise UserError(f"{path} exists; remove it, or give another --output") from None
    except OSError as error:
        raise UserError(f"can't write {path}: {error.strerror}") from None
    for line in f"Wrote {path}. Put your agent in its run_agent(), and run: pytest {path}", *made["caveats"]:
        print(escape_controls(line))
