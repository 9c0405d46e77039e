"""Begins and ends silences."""

import secrets
from collections.abc import Mapping

from msgspec.structs import replace

from loopwatch_alerts.model.silences import Label, Silence
from loopwatch_dashboards.queries.errors import Invalid, NotFound
from loopwatch_dashboards.queries.scope import duration
from loopwatch_dashboards.queries.silences import SilenceRow, silence_row
from loopwatch_dashboards.site import Site


def begin_silence(site: Site, patterns: Mapping[Label, str], length: str, reason: str) -> SilenceRow:
    matchers = {name: pattern for name, pattern in patterns.items() if pattern}
    if not matchers:
        raise Invalid("A silence needs a matcher. To silence everything, match the service '*'.")
    if not reason:
        raise Invalid("A silence needs a reason.")
    rule = matchers.get("rule", "*")
    if "*" not in rule and rule not in site.alerting.rules:
        raise Invalid(f"rule: no such rule; allowed: {', '.join(site.alerting.rules)}")
    now = site.now
    silence = Silence(secrets.token_hex(6), matchers, reason, now, now + duration(length, "duration"))
    site.stores.silences.put(silence.id, silence, silence.expires)
    return silence_row(silence)


def expire_silence(site: Site, silence_id: str) -> SilenceRow:
    silence = site.stores.silences.get(silence_id)
    if not silence:
        raise NotFound("There is no such silence.")
    silence = replace(silence, expires=min(silence.expires, site.now))
    site.stores.silences.put(silence.id, silence, silence.expires)
    site.alerting.wake()
    return silence_row(silence)
