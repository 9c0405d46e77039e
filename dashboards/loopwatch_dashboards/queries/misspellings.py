"""Finds the matchers of a silence that match nothing, and what they may have been meant to say."""

import re
from collections.abc import Collection, Mapping
from difflib import get_close_matches
from typing import get_args

from loopwatch_alerts.model.alert import Severity
from loopwatch_alerts.model.matchers import matches
from loopwatch_alerts.model.silences import LABELS, Label, Matcher
from loopwatch_alerts.store.known_names import known_names
from loopwatch_dashboards.site import Site

MIN_MISSPELT_WORD = 4  # letters; shorter words that differ by one are siblings, as in shop-eu and shop-ru


def silenceable_rules(site: Site) -> list[str]:
    return [*site.alerting.setup.rules, "blind_spot"]


def unmatched(site: Site, matchers: Mapping[Matcher, str]) -> dict[Label, str | None]:
    """Each label whose pattern matches nothing known, with the name that it is a slip for, if any."""
    found = {}
    for label in LABELS:
        if (pattern := matchers.get(label, "")).strip("*"):
            known = _known(site, label)
            if not any(matches((pattern,), name) for name in known):
                found[label] = _meant(label, pattern, sorted(known))
    return found


def _known(site: Site, label: Label) -> Collection[str]:
    match label:
        case "severity":
            return get_args(Severity)
        case "rule":
            return silenceable_rules(site)
        case "cause":
            return {cause for rule in site.alerting.setup.rules.values() for cause in rule.causes}
        case _:
            return known_names(site.stores.database, label)


def _meant(label: Label, pattern: str, known: list[str]) -> str | None:
    in_other_case = [name for name in known if matches((pattern.casefold(),), name.casefold())]
    if label in ("severity", "rule", "cause"):  # no new ones will come, so any likeness will do
        alike = get_close_matches(pattern.casefold(), known, 1)
    else:
        alike = [name for name in known if _is_slip(pattern, name)]
    return next(iter(in_other_case + alike), None)


def _is_slip(typed: str, name: str) -> bool:
    """Whether only punctuation or one letter differs. `worker-2` beside `worker-1` is a new name, and no slip."""
    ours, theirs = (re.findall(r"[^\W\d_]+|\d+", text.casefold()) for text in (typed, name))
    if len(ours) != len(theirs):
        return "".join(ours) == "".join(theirs)
    differing = [(one, other) for one, other in zip(ours, theirs, strict=True) if one != other]
    return bool(ours) and len(differing) <= 1 and all(_is_one_letter_off(*pair) for pair in differing)


def _is_one_letter_off(one: str, other: str) -> bool:
    if not (one + other).isalpha() or max(len(one), len(other)) < MIN_MISSPELT_WORD:
        return False
    for _ in range(2):  # takes off what they share at each end
        while one and one[0] == other[:1]:
            one, other = one[1:], other[1:]
        one, other = one[::-1], other[::-1]
    return max(len(one), len(other)) == 1 or (len(one) == 2 and one == other[::-1])
