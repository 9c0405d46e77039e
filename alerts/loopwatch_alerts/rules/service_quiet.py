"""A service that was sending spans has stopped. Off by default, since many agents are idle at night."""

from collections.abc import Iterator
from typing import Any

from pydantic import model_validator

from loopwatch_alerts.model.durations import Duration, format_duration
from loopwatch_alerts.rules.rule import Finding, PeriodicContext, PeriodicRule, Rule
from loopwatch_alerts.rules.tuning import RuleSettings

RETIRED_AFTER = 7 * 86_400  # seconds of silence after which a service is forgotten


class QuietSettings(RuleSettings):
    enabled: bool = False
    after: Duration = 900

    @model_validator(mode="before")
    @classmethod
    def _giving_a_time_turns_it_on(cls, given: Any) -> Any:
        return {"enabled": True} | given if isinstance(given, dict) and "after" in given else given


def judge(moment: PeriodicContext) -> Iterator[Finding]:
    for service, last_seen in moment.history.last_heard(RETIRED_AFTER).items():
        after = moment.policy.tuning(service).settings(RULE.name, QuietSettings).after
        # Time that the server was down says nothing about the service, but a restart doesn't end an alert either.
        is_still_quiet = last_seen < moment.open_since.get(service, 0)
        quiet_since = last_seen if is_still_quiet else max(last_seen, moment.listening_since)
        if moment.now - quiet_since >= after:
            yield Finding(
                RULE.name, service, f"{service} has sent no span for over {format_duration(after)}.", subject=service
            )


RULE = Rule(
    "service_quiet",
    "Quiet service",
    "A service that was sending spans has stopped.",
    "warning",
    periodic=PeriodicRule(judge, live_only=True),
    advice="Check that the agent is running, and its exporter's endpoint and token. Its loops go unseen meanwhile.",
    settings=QuietSettings,
)
