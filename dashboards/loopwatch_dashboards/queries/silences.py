"""Silences in force."""

from msgspec import Struct

from loopwatch_alerts.model.silences import Label, Silence
from loopwatch_collector.runs.summary import timestamp
from loopwatch_dashboards.site import Site


class SilenceRow(Struct, frozen=True):
    id: str
    matchers: dict[Label, str]
    reason: str
    created_at: str | None
    expires_at: str | None
    by: str


def silence_row(silence: Silence) -> SilenceRow:
    created, expires = timestamp(silence.created), timestamp(silence.expires)
    return SilenceRow(silence.id, silence.matchers, silence.reason, created, expires, silence.by)


def silences_in_force(site: Site) -> list[SilenceRow]:
    active = (each for each in site.stores.silences.all(site.now).values() if each.is_in_force(site.now))
    return [silence_row(each) for each in sorted(active, key=lambda each: each.expires)]
