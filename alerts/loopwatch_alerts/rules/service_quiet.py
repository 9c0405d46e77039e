"""A service that was sending spans has stopped. Off by default, since many agents are idle at night."""

from collections.abc import Iterator

from loopwatch_alerts.config.policy import Policy
from loopwatch_alerts.model.durations import spelled
from loopwatch_alerts.rules.rule import Finding, Rule

MEMORY = 7 * 86_400  # after this long a service is taken to be retired


def judge_silence(service: str, heard: float, listening_since: float, now: float, policy: Policy) -> Iterator[Finding]:
    after = policy.tuning(service).rules.service_quiet.after
    # Time that the server was down says nothing about the service.
    if now - max(heard, listening_since) >= after:
        yield Finding(RULE.name, service, f"{service} has sent no span for over {spelled(after)}.", subject=service)


RULE = Rule(
    "service_quiet",
    "Quiet service",
    "A service that was sending spans has stopped.",
    "warning",
    None,
    advice="Check that the agent is running, and its exporter's endpoint and token. Its loops go unseen meanwhile.",
)
