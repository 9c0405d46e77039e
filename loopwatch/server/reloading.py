"""Reloads the settings file while a server runs.

It polls the file by its path and compares the bytes. Unlike a file watcher, that also sees a rename, a swapped symlink
and a write through a mount.
"""

import logging
from collections.abc import Callable

from prometheus_client import Gauge

from loopwatch.config.cut_short import keys_lost_to_truncation, refuse_if_cut_short
from loopwatch.config.loading import FileSnapshot, SettingsFile
from loopwatch.config.settings import Settings
from loopwatch.errors import UserError
from loopwatch.server.checks import check_access, check_queries
from loopwatch.server.service import Service
from loopwatch.terminal import escape_controls
from loopwatch_alerts.config.judging_settings import JudgingSettings
from loopwatch_collector.store.errors import StoreError

logger = logging.getLogger("loopwatch")
# All in seconds.
POLL_INTERVAL = 0.5
SETTLE_TIME = 2.0  # a half-written file is often valid YAML, so wait until it stops changing
TRUNCATED_SETTLE_TIME = 60.0  # if its end is missing: the writer may have stalled, or the last rule was deleted
RETRY_INTERVAL = 10.0  # after a refusal, whose cause may be elsewhere: a missing secret file, or the store
CHANNEL_KEYS = *(key for key in Settings.model_fields if key.startswith(("slack_", "webhook_"))), "channels", "routes"
APPLIED_LIVE = frozenset({*JudgingSettings.model_fields, *CHANNEL_KEYS, "users", "retention", "redact"})


class Reloader:
    """Applies changes of the settings file to a running service, or records why it can't."""

    def __init__(
        self, service: Service, file: SettingsFile, contents: FileSnapshot, steady: Callable[[], float]
    ) -> None:
        """`contents` is the snapshot that the service was started with."""
        self._service, self._file, self._steady = service, file, steady
        self._applied = self._seen = contents
        self._due = float("inf")
        self._accept_truncated_at = 0.0  # from this time on, a file whose end is missing is accepted
        self.is_asked = False  # set by the SIGHUP handler, which can't take a lock
        refused = Gauge("loopwatch_settings_refused", "1 while the settings file can't be applied.", registry=None)
        refused.set_function(lambda: service.reloads.refusal is not None)
        service.alerting.metrics.register(refused)

    def look(self) -> None:
        if is_asked := self.is_asked:
            self.is_asked = False
        contents, steady = self._file.read(), self._steady()
        if contents != self._seen:
            is_renamed = self._seen.inode not in (0, contents.inode)  # a renamed file was written in full first
            self._accept_truncated_at = steady + (0 if is_renamed else TRUNCATED_SETTLE_TIME)
            self._seen, self._due = contents, steady + SETTLE_TIME
        if is_asked or steady >= self._due:
            self._due = steady + RETRY_INTERVAL
            if self._reload(contents, is_asked):
                self._due = float("inf")

    def _reload(self, contents: FileSnapshot, is_asked: bool) -> bool:
        service, reloads = self._service, self._service.reloads
        try:
            refuse_if_cut_short(contents, self._applied)
            wanted = self._file.settings(contents)
            if not is_asked:
                self._refuse_if_truncated(contents)
            settings = self._reloadable_part(wanted)
            known = {rule.sql for rule in service.settings.custom_rules}
            check_queries(service.stores, [rule for rule in settings.custom_rules if rule.sql not in known])
            service.apply(settings)
        except (UserError, StoreError) as problem:
            if is_asked or str(problem) != reloads.refusal:
                logger.error(
                    "The settings were not applied, and the old ones stay in force: %s", escape_controls(str(problem))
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

    def _refuse_if_truncated(self, contents: FileSnapshot) -> None:
        if self._steady() < self._accept_truncated_at and (keys := keys_lost_to_truncation(contents, self._applied)):
            raise UserError(
                f"{contents.path}: the file lacks its end, with part of {', '.join(keys)}, so it may be half-written; "
                "it applies if it stays so for a minute, or at once after kill -HUP"
            )

    def _reloadable_part(self, wanted: Settings) -> Settings:
        """The current settings, with the keys that need no restart taken from `wanted`. The mix is checked too."""
        current = self._service.settings
        settings = current.model_copy(update={key: getattr(wanted, key) for key in APPLIED_LIVE})
        if current.people and not settings.people:
            raise UserError("users: with none left, the server would let anyone in; if that is meant, restart it")
        check_access(settings)
        for name, user in settings.users.items():
            if user.token and user.token in (current.ingest_token, current.admin_token):
                raise UserError(f"users.{name}.token: it is the ingest or admin token until the server is restarted")
        return settings
