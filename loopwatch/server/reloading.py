"""Follows the settings file while a server runs.

It compares the file's bytes, read by its path. That sees a rename, a swapped symlink and a write through a mount
alike, some of which send no event to a watcher of the file.
"""

import logging
from collections.abc import Callable

from prometheus_client import Gauge

from loopwatch.config.loading import Contents, SettingsFile
from loopwatch.config.settings import Settings
from loopwatch.errors import UserError
from loopwatch.server.checks import check_access, check_queries
from loopwatch.server.service import Service
from loopwatch.terminal import harmless
from loopwatch_alerts.config.judging_settings import JudgingSettings
from loopwatch_collector.store.errors import StoreError

logger = logging.getLogger("loopwatch")
# All in seconds.
LOOK_EVERY = 0.25
SETTLES_IN = 2.0  # a file that is still being written is often valid, and says less than it will
RETRY_EVERY = 10.0  # the cause may lie outside the file: a secret's file that comes late, or the store
CHANNEL_KEYS = "slack_webhook_url", "webhook_url", "webhook_secret", "channels", "routes"
APPLIED_LIVE = frozenset({*JudgingSettings.model_fields, *CHANNEL_KEYS, "users", "retention"})


class Reloader:
    def __init__(self, service: Service, file: SettingsFile, contents: Contents, steady: Callable[[], float]) -> None:
        """`contents` are those that the service was made from."""
        self._service, self._file, self._steady = service, file, steady
        self._applied = self._seen = contents
        self._due = float("inf")
        self.is_asked = False  # a signal handler sets it, and so can take no lock
        refused = Gauge("loopwatch_settings_refused", "1 while the settings file can't be applied.", registry=None)
        refused.set_function(lambda: service.reloads.refusal is not None)
        service.alerting.metrics.register(refused)

    def look(self) -> None:
        if is_asked := self.is_asked:
            self.is_asked = False
        contents, steady = self._file.read(), self._steady()
        if contents != self._seen:
            self._seen, self._due = contents, steady + SETTLES_IN
        if is_asked or steady >= self._due:
            self._due = steady + RETRY_EVERY
            if self._reload(contents, is_asked):
                self._due = float("inf")

    def _reload(self, contents: Contents, is_asked: bool) -> bool:
        service, reloads = self._service, self._service.reloads
        try:
            _check_whole(contents, self._applied)
            wanted = self._file.settings(contents)
            settings = self._within_reach(wanted)
            known = {rule.sql for rule in service.settings.custom_rules}
            check_queries(service.stores, [rule for rule in settings.custom_rules if rule.sql not in known])
            service.apply(settings)
        except (UserError, StoreError) as problem:
            if is_asked or str(problem) != reloads.refusal:
                logger.error(
                    "The settings were not applied, and the old ones stay in force: %s", harmless(str(problem))
                )
            reloads.refusal = str(problem)
            return False
        self._applied = contents
        reloads.applied_at, reloads.refusal = service.alerting.clock(), None
        reloads.need_restart = [key for key, value in wanted if value != getattr(settings, key)]
        logger.info("The settings were applied. Alerts go to: %s", ", ".join(settings.all_channels) or "the dashboard")
        if reloads.need_restart:
            logger.warning("These settings change only with a restart: %s", ", ".join(reloads.need_restart))
        return True

    def _within_reach(self, wanted: Settings) -> Settings:
        """What applies without a restart, over the rest as it is. The two must be sound together, too."""
        current = self._service.settings
        settings = current.model_copy(update={key: getattr(wanted, key) for key in APPLIED_LIVE})
        if current.people and not settings.people:
            raise UserError("users: with none left, the server would let anyone in; if that is meant, restart it")
        check_access(settings)
        for name, user in settings.users.items():
            if user.token in (current.ingest_token, current.admin_token):
                raise UserError(f"users.{name}.token: it is the ingest or admin token until the server is restarted")
        return settings


def _check_whole(new: Contents, old: Contents) -> None:
    """At the start these would mean the defaults. Later, a save that failed is far likelier."""
    if new.error:
        raise UserError(f"{new.path}: {new.error}")
    if old.has_text and not new.has_text:
        state = "is empty" if new.path else "is gone"
        raise UserError(f"{new.path or old.path}: the file {state}; for no settings, write {{}} in it")
    rest = old.data[len(new.data) :] if old.data.startswith(new.data) else b""
    if old.has_text and rest.endswith(b"\n") and rest.splitlines()[0].strip() and not new.data.endswith(b"\n"):
        raise UserError(f"{new.path}: the file is cut off within a line; if that is meant, end it with a line break")
