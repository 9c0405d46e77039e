"""The `loopwatch` command."""

import io
import sys

from loopwatch.errors import MissingExtra, UserError
from loopwatch.terminal import harmless
from loopwatch_collector.store.errors import StoreError

EXTRAS = {"serve": "server", "demo": "demo"}


def main() -> None:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace", line_buffering=True)
    try:
        try:
            from loopwatch.cli import app

            app(prog_name="loopwatch")
        except ModuleNotFoundError as missing:
            raise MissingExtra(EXTRAS.get(next(iter(sys.argv[1:]), ""), "cli"), missing) from None
    except (UserError, StoreError) as problem:
        print(f"loopwatch: {harmless(str(problem))}", file=sys.stderr)
        sys.exit(2)


if __name__ == "__main__":
    main()
