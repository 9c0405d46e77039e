"""Active silences."""

from msgspec import Struct

from loopwatch_alerts.model.silences import Matcher, Silence
from loopwatch_collector.runs.summary import timestamp
from loopwatch_dashboards.site import Site


class SilenceRow(Struct, frozen=True):
    id: str
    matchers: dict[Matcher, str]
    reason: str
    created_at: str | None
    expires_at: str | None
    by: str


def silence_row(silence: Silence) -> SilenceRow:
    created, expires = timestamp(silence.created), timestamp(silence.expires)
    return SilenceRow(silence.id, silence.matchers, silence.reason, created, expires, silence.by)


def silences_in_force(site: Site) -> list[SilenceRow]:
    active = (silence for silence in site.stores.silences.all(site.now).values() if silence.is_in_force(site.now))
    return [silence_row(silence) for silence in sorted(active, key=lambda silence: silence.expires)]
