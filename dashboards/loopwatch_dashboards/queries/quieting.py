"""The "This is not a problem" page: the smallest change of settings that would have prevented an alert."""

import threading

import yaml
from msgspec import Struct, convert

from loopwatch_alerts.config.amendments import Amendment
from loopwatch_alerts.engine.backtest.quieting import NoSetting, Quieting
from loopwatch_dashboards.queries.alerts import PublicAlert, find_alert
from loopwatch_dashboards.site import Site

LOCK_TIMEOUT = 5  # seconds; a request that waits holds one of the server's threads
_search_lock = threading.Lock()  # one search at a time, to leave CPU for the engine


class LastWeek(Struct, frozen=True):
    """What the change would have done to the last week's other alerts."""

    candidates: int  # other alerts that the setting could touch
    judged: int  # how many of them were judged again
    quieted: list[PublicAlert]
    added: list[PublicAlert]


class QuietSetting(Struct, frozen=True):
    """The suggested change and its effects, or the reason why there is none."""

    setting: Amendment | None = None
    yaml: str | None = None
    last_week: LastWeek | None = None
    why_none: str | None = None


def quiet_setting(site: Site, alert_id: str) -> QuietSetting:
    alert = find_alert(site, alert_id)
    if not _search_lock.acquire(timeout=LOCK_TIMEOUT):
        return QuietSetting(why_none="Another alert is being judged again. Try again in a moment.")
    try:
        quieting = Quieting(site.stores, site.alerting.setup.settings, alert, site.now)
        setting = quieting.amendment()
        effects = quieting.effects(setting)
    except NoSetting as reason:
        return QuietSetting(why_none=str(reason))
    finally:
        _search_lock.release()
    last_week = LastWeek(
        effects.candidates,
        effects.judged,
        quieted=[convert(other.public(site.base_url), PublicAlert) for other in effects.quieted],
        added=[convert(other.public(None), PublicAlert) for other in effects.added],
    )
    return QuietSetting(setting, yaml.safe_dump(_to_append(site, setting), sort_keys=False), last_week)


def _to_append(site: Site, setting: Amendment) -> Amendment:
    """Of a custom rule, only what changes. The rest would undo another suggestion, or a later edit of the rule."""
    if "custom_rules" not in setting:
        return setting
    current = {rule.name: rule.model_dump(mode="json") for rule in site.alerting.setup.settings.custom_rules}
    changes = [
        {"name": rule["name"]} | _changes(current.get(rule["name"], {}), rule) for rule in setting["custom_rules"]
    ]
    return setting | {"custom_rules": changes}


def _changes(old: Amendment, new: Amendment) -> Amendment:
    return {
        key: _changes(old.get(key, {}), value) if isinstance(value, dict) else value
        for key, value in new.items()
        if value != old.get(key)
    }
