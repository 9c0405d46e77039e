"""Adds and ends silences."""

import secrets
import threading
from collections.abc import Mapping
from difflib import get_close_matches

from msgspec.structs import replace

from loopwatch_alerts.model.silences import LABELS, Label, Matcher, Silence
from loopwatch_dashboards.actions.activity import record
from loopwatch_dashboards.queries.alerts import find_alert
from loopwatch_dashboards.queries.errors import Invalid, NotFound
from loopwatch_dashboards.queries.misspellings import silenceable_rules, unmatched
from loopwatch_dashboards.queries.problems import find_problem
from loopwatch_dashboards.queries.scope import duration
from loopwatch_dashboards.queries.silences import SilenceRow, silence_row
from loopwatch_dashboards.site import Site

DUPLICATE_WINDOW = 60  # seconds; an identical request within this time returns the existing silence
_lock = threading.Lock()


class Misspelt(Invalid):
    """A matcher matches nothing, and is very like a name that is known."""

    def __init__(self, matchers: Mapping[Matcher, str], meant: dict[Label, str]) -> None:
        hints = (f"No {label} matches '{matchers[label]}'. Did you mean '{name}'?" for label, name in meant.items())
        self.hint, self.meant = " ".join(hints), meant
        super().__init__(f"{self.hint} To add it as it is, set force.")


def begin_silence(
    site: Site, patterns: Mapping[Matcher, str], length: str, reason: str, who: str, force: bool = False
) -> SilenceRow:
    """A name that is not known yet is taken, with a warning. One that looks like a slip needs `force`."""
    matchers = {name: pattern for name, pattern in patterns.items() if pattern}
    if not matchers:
        raise Invalid("A silence needs a matcher. To silence everything, match the service '*'.")
    rule = matchers.get("rule", "*")
    if "*" not in rule and rule not in (rules := silenceable_rules(site)):
        hint = "".join(f" (did you mean {close}?)" for close in get_close_matches(rule, rules, 1))
        raise Invalid(f"rule: no such rule{hint}; allowed: {', '.join(rules)}")
    unknown = unmatched(site, matchers)
    if not force and (meant := {label: name for label, name in unknown.items() if name}):
        raise Misspelt(matchers, meant)
    return _add(site, matchers, length, reason, who, tuple(unknown))


def silence_problem(site: Site, problem_id: str, length: str, reason: str, who: str) -> SilenceRow:
    """Silences this problem and no other. The labels beside its id are there to be read."""
    alert = find_alert(site, find_problem(site, problem_id).summary.latest_alert_id)
    labels: dict[Matcher, str] = {
        name: value for name in LABELS if name != "severity" and (value := getattr(alert, name))
    }
    return _add(site, labels | {"problem_id": problem_id}, length, reason, who)


def _add(
    site: Site, matchers: dict[Matcher, str], length: str, reason: str, who: str, unknown: tuple[Label, ...] = ()
) -> SilenceRow:
    if not reason:
        raise Invalid("A silence needs a reason.")
    now = site.now
    silence = Silence(secrets.token_hex(6), matchers, reason, now, now + duration(length, "duration"), who, unknown)
    with _lock:
        for earlier in site.stores.silences.all(now).values():
            if earlier.is_in_force(now) and _is_duplicate(earlier, silence):
                return silence_row(earlier)
        site.stores.silences.put(silence.id, silence, silence.expires)
    record(site, who, f"added a silence for {length}", matchers.get("service"), silence_id=silence.id)
    return silence_row(silence)


def _is_duplicate(earlier: Silence, silence: Silence) -> bool:
    is_same = (earlier.matchers, earlier.reason, earlier.by) == (silence.matchers, silence.reason, silence.by)
    seconds_apart = silence.created - earlier.created
    return (
        is_same
        and abs(seconds_apart) < DUPLICATE_WINDOW
        and abs(silence.expires - earlier.expires - seconds_apart) < 0.01
    )


def expire_silence(site: Site, silence_id: str, who: str) -> SilenceRow:
    silence = site.stores.silences.get(silence_id)
    if not silence:
        raise NotFound("There is no such silence.")
    if silence.is_in_force(site.now):
        record(site, who, "ended a silence", silence.matchers.get("service"), silence_id=silence.id)
    silence = replace(silence, expires=min(silence.expires, site.now))
    site.stores.silences.put(silence.id, silence, silence.expires)
    site.alerting.wake()
    return silence_row(silence)
