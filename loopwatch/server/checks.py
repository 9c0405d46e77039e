"""Checks of the settings that run before a server starts, and in `loopwatch config check`."""

import tempfile
from collections.abc import Iterable
from contextlib import ExitStack
from pathlib import Path

from loopwatch.config.settings import Settings
from loopwatch.errors import UserError
from loopwatch.server.service import open_stores
from loopwatch_alerts.rules.custom import CustomRule
from loopwatch_alerts.store.stores import Stores
from loopwatch_collector.store.errors import StoreError


def check_access(settings: Settings) -> None:
    for name, user in settings.users.items():
        if not user.token and not user.slack:
            variable = f", or set LOOPWATCH_USERS__{name.upper()}__TOKEN" if name == name.lower() else ""
            raise UserError(f"users.{name}: has no token; give one in the file{variable}")
    if not settings.is_loopback and not (settings.ingest_token and settings.people):
        raise UserError(
            f"listening on {settings.host} needs both LOOPWATCH_INGEST_TOKEN and LOOPWATCH_ADMIN_TOKEN, "
            "or users in place of the admin token"
        )


def check_sql(settings: Settings) -> None:
    """Runs each custom rule's query on an empty store."""
    if not any(rule.sql for rule in settings.custom_rules):
        return
    with tempfile.TemporaryDirectory() as folder, ExitStack() as closing:
        check_queries(open_stores(Settings(data=Path(folder), min_free_mb=0), closing), settings.custom_rules)


def check_queries(stores: Stores, rules: Iterable[CustomRule]) -> None:
    """Validates each SQL rule with `LIMIT 0`, which is quick even on a full store."""
    for rule in rules:
        try:
            if rule.sql:
                stores.user_sql.rows(f"SELECT * FROM (\n{rule.sql.strip().removesuffix(';')}\n) LIMIT 0")
        except StoreError as problem:
            raise UserError(f"custom rule '{rule.name}': sql: {problem}") from None
