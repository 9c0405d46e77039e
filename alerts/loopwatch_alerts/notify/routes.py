"""Which channels an alert goes to."""

from typing import Annotated

from pydantic import BeforeValidator

from loopwatch_alerts.model.alert import Severity
from loopwatch_alerts.model.matchers import Patterns, matches, one_or_many
from loopwatch_alerts.model.section import Section


class Route(Section):
    """Sends the alerts that match all its patterns to its channels."""

    service: Patterns = ()
    environment: Patterns = ()
    rule: Patterns = ()
    severity: Annotated[tuple[Severity, ...], BeforeValidator(one_or_many)] = ()
    channels: Patterns

    def takes(self, service: str, environment: str, rule: str, severity: str) -> bool:
        wanted = (self.service, service), (self.environment, environment), (self.rule, rule), (self.severity, severity)
        return all(matches(patterns, value) for patterns, value in wanted)
