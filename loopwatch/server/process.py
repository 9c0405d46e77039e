"""Runs a server in the foreground, until a signal stops it."""

import logging
import resource
import signal
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from loopwatch.config.loading import FileSnapshot, SettingsFile
from loopwatch.config.settings import Settings
from loopwatch.server.listening import running
from loopwatch.server.reloading import POLL_INTERVAL, Reloader
from loopwatch_alerts.engine.runtime.scheduler import Scheduler
from loopwatch_collector.ingest.allocation import tune_for_batches
from loopwatch_collector.model.facts import Usage

logger = logging.getLogger("loopwatch")
MAX_OPEN_FILES = 65_536


def stop_on_signals() -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    signal.signal(signal.SIGINT, signal.default_int_handler)


def wait_for_signal() -> None:
    with suppress(KeyboardInterrupt):
        while True:
            time.sleep(1)  # a signal that lands on one of chDB's threads would not end a longer sleep


def allow_open_files() -> None:
    """Each guarded process keeps a connection open, and the usual limit is 1,024."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):  # macOS can refuse less than its hard limit
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, MAX_OPEN_FILES)), hard))


@contextmanager
def _reloading(reloader: Reloader) -> Iterator[None]:
    scheduler = Scheduler()
    scheduler.add("apply the settings", POLL_INTERVAL, reloader.look)
    scheduler.start()
    signal.signal(signal.SIGHUP, lambda number, frame: setattr(reloader, "is_asked", True))
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGHUP])
    try:
        yield
    finally:
        signal.signal(signal.SIGHUP, signal.SIG_IGN)  # at its exit, Python would put the default back for a handler
        scheduler.stop()


def serve(settings: Settings, file: SettingsFile, contents: FileSnapshot, judges: bool = True) -> None:
    """`contents` is the snapshot of `file` that `settings` were loaded from."""
    stop_on_signals()
    # Threads and child processes inherit this mask, so a SIGHUP sent to the whole process group can't kill a worker,
    # even one that is still starting.
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGHUP])
    allow_open_files()
    with running(settings, judges) as service, _reloading(Reloader(service, file, contents, time.monotonic)):
        settings.price_list().cost("gpt-4o", "", Usage(), 0)  # loads the prices, which would delay the first alert
        tune_for_batches()
        # A request releases the GIL about fifty times, and each time waits this long to get it back from a busy engine.
        sys.setswitchinterval(0.0005)
        if judges:
            names = ", ".join(settings.all_channels)
            logger.info("Alerts go to: %s", names or "the dashboard only; set LOOPWATCH_SLACK_WEBHOOK_URL for Slack")
        wait_for_signal()
        logger.info("Stopping")
