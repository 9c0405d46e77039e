"""Follows the settings file while a server runs.

It compares the file's bytes, read by its path. That sees a rename, a swapped symlink and a write through a mount
alike, some of which send no event to a watcher of the file.
"""

import logging
from collections.abc import Callable

from prometheus_client import Gauge

from loopwatch.config.cut_short import lifted_by_lost_end, refuse_if_cut_short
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
LOST_END_SETTLES_IN = 60.0  # its writer may have stalled, or someone may have deleted the last rule
RETRY_EVERY = 10.0  # the cause may lie outside the file: a secret's file that comes late, or the store
CHANNEL_KEYS = "slack_webhook_url", "webhook_url", "webhook_secret", "channels", "routes"
APPLIED_LIVE = frozenset({*JudgingSettings.model_fields, *CHANNEL_KEYS, "users", "retention", "redact"})


class Reloader:
    def __init__(self, service: Service, file: SettingsFile, contents: Contents, steady: Callable[[], float]) -> None:
        """`contents` are those that the service was made from."""
        self._service, self._file, self._steady = service, file, steady
        self._applied = self._seen = contents
        self._due = float("inf")
        self._whole_at = 0.0  # when the file counts as whole, even if it lacks its end
        self.is_asked = False  # a signal handler sets it, and so can take no lock
        refused = Gauge("loopwatch_settings_refused", "1 while the settings file can't be applied.", registry=None)
        refused.set_function(lambda: service.reloads.refusal is not None)
        service.alerting.metrics.register(refused)

    def look(self) -> None:
        if is_asked := self.is_asked:
            self.is_asked = False
        contents, steady = self._file.read(), self._steady()
        if contents != self._seen:
            is_renamed = self._seen.inode not in (0, contents.inode)  # so it was written elsewhere first
            self._whole_at = steady + (0 if is_renamed else LOST_END_SETTLES_IN)
            self._seen, self._due = contents, steady + SETTLES_IN
        if is_asked or steady >= self._due:
            self._due = steady + RETRY_EVERY
            if self._reload(contents, is_asked):
                self._due = float("inf")

    def _reload(self, contents: Contents, is_asked: bool) -> bool:
        service, reloads = self._service, self._service.reloads
        try:
            refuse_if_cut_short(contents, self._applied)
            wanted = self._file.settings(contents)
            if not is_asked:
                self._wait_for_lost_end(contents)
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
        reloads.applied_at, reloads.refusal = service.alerting.clock.now(), None
        reloads.need_restart = [key for key, value in wanted if value != getattr(settings, key)]
        logger.info("The settings were applied. Alerts go to: %s", ", ".join(settings.all_channels) or "the dashboard")
        if reloads.need_restart:
            logger.warning("These settings change only with a restart: %s", ", ".join(reloads.need_restart))
        return True

    def _wait_for_lost_end(self, contents: Contents) -> None:
        if self._steady() < self._whole_at and (keys := lifted_by_lost_end(contents, self._applied)):
            raise UserError(
                f"{contents.path}: the file lacks its end, with part of {', '.join(keys)}, so it may be half-written; "
                "it applies if it stays so for a minute, or at once after kill -HUP"
            )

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
