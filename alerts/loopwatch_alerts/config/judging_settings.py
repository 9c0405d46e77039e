"""The settings that decide which alerts fire. They hold no secret, so a backtest can send them to a server."""

from typing import Self

from pydantic import Field, model_validator

from loopwatch_alerts.config.policy import Policy, PolicySettings
from loopwatch_alerts.model.section import Section
from loopwatch_alerts.rules import RULES
from loopwatch_alerts.rules.custom import CustomRule
from loopwatch_collector.model.price import Price
from loopwatch_collector.runs.prices import PriceList


class PriceSettings(Section):
    """Dollars per million tokens."""

    input: float = Field(ge=0, allow_inf_nan=False)
    output: float = Field(ge=0, allow_inf_nan=False)
    cache_read: float | None = Field(None, ge=0, allow_inf_nan=False)
    cache_write: float | None = Field(None, ge=0, allow_inf_nan=False)
    cache_write_1h: float | None = Field(None, ge=0, allow_inf_nan=False)
    input_audio: float | None = Field(None, ge=0, allow_inf_nan=False)
    input_image: float | None = Field(None, ge=0, allow_inf_nan=False)
    output_audio: float | None = Field(None, ge=0, allow_inf_nan=False)
    output_image: float | None = Field(None, ge=0, allow_inf_nan=False)


class JudgingSettings(PolicySettings):
    prices: dict[str, PriceSettings] = {}
    custom_rules: list[CustomRule] = []

    @model_validator(mode="after")
    def _names_are_unique(self) -> Self:
        taken = {*RULES, "blind_spot"}
        for index, rule in enumerate(self.custom_rules):
            if rule.name in taken:
                raise ValueError(f"custom_rules[{index}].name: '{rule.name}' is already the name of a rule")
            taken.add(rule.name)
        return self

    @property
    def budgeted(self) -> tuple[str, ...]:
        """The span attributes that budgets group by. The service and the model are always read, so are left out."""
        return tuple(sorted({rule.spend_by for rule in self.custom_rules if rule.spend_by} - {"service", "model"}))

    def judging_only(self) -> "JudgingSettings":
        return JudgingSettings(**{name: getattr(self, name) for name in JudgingSettings.model_fields})

    def policy(self) -> Policy:
        over_runs = [rule for rule in self.custom_rules if rule.trace]
        basis = self.judging_only().model_copy(update={"custom_rules": over_runs}).model_dump_json(exclude_unset=True)
        return Policy(self.judging_only(), {rule.name for rule in self.custom_rules if rule.stop}, basis)

    def price_list(self) -> PriceList:
        return PriceList({model: Price(**price.model_dump()) for model, price in self.prices.items()})
