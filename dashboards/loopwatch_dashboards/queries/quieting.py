"""What "This is not a problem" answers."""

import threading

import yaml
from msgspec import Struct, convert

from loopwatch_alerts.config.amendments import Amendment
from loopwatch_alerts.engine.backtest.quieting import NoSetting, Quieting
from loopwatch_dashboards.queries.alerts import PublicAlert, find_alert
from loopwatch_dashboards.site import Site

MAX_WAIT = 5  # seconds; a request that waits holds one of the server's threads
_searching = threading.Lock()  # one at a time, so that the engine keeps its share of the processor


class LastWeek(Struct, frozen=True):
    candidates: int  # other alerts that the setting could touch
    judged: int  # how many of them were judged again
    quieted: list[PublicAlert]
    added: list[PublicAlert]


class QuietSetting(Struct, frozen=True):
    setting: Amendment | None = None
    yaml: str | None = None
    last_week: LastWeek | None = None
    why_none: str | None = None


def quiet_setting(site: Site, alert_id: str) -> QuietSetting:
    alert = find_alert(site, alert_id)
    if not _searching.acquire(timeout=MAX_WAIT):
        return QuietSetting(why_none="Another alert is being judged again. Try again in a moment.")
    try:
        quieting = Quieting(site.stores, site.alerting.setup.settings, alert, site.now)
        setting = quieting.amendment()
        effects = quieting.effects(setting)
    except NoSetting as why:
        return QuietSetting(why_none=str(why))
    finally:
        _searching.release()
    last_week = LastWeek(
        effects.candidates,
        effects.judged,
        quieted=[convert(each.public(site.base_url), PublicAlert) for each in effects.quieted],
        added=[convert(each.public(None), PublicAlert) for each in effects.added],
    )
    return QuietSetting(setting, yaml.safe_dump(setting, sort_keys=False), last_week)
