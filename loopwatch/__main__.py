"""The `loopwatch` command."""

import atexit
import gc
import io
import sys

from loopwatch import doctor
from loopwatch.errors import MissingExtra, UserError
from loopwatch.terminal import escape_controls
from loopwatch_collector.store.errors import StoreError

EXTRAS = {"serve": "server", "demo": "demo"}


def main() -> None:
    # Imports allocate many long-lived objects. Garbage-collecting them takes half of a command's start and exit time.
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace", line_buffering=True)
    command = next(iter(sys.argv[1:]), "--help")
    if command == "doctor":  # the other commands need an extra
        sys.exit(doctor.main(sys.argv[2:]))
    try:
        try:
            from loopwatch.cli import app

            app(prog_name="loopwatch")
        except ModuleNotFoundError as missing:
            extra = MissingExtra(EXTRAS.get(command, "cli"), missing)
            if command != "--help":
                raise extra from None
            print(f"loopwatch doctor  {doctor.SUMMARY}\n\nFor the other commands, {extra}")
    except (UserError, StoreError) as problem:
        print(f"loopwatch: {escape_controls(str(problem))}", file=sys.stderr)
        sys.exit(2)


if __name__ == "__main__":
    main()
