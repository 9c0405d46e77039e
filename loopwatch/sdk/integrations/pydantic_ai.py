"""Pydantic AI, which brings its own tracing. It is given settings only for an agent that the application gave none."""

import sys
from collections.abc import Callable
from typing import Any

from opentelemetry import metrics

from loopwatch.sdk import private
from loopwatch.sdk.integrations.hidden_spans import HiddenProvider
from loopwatch.sdk.integrations.integration import InstrumentorUnavailable, Integration


class PydanticAI(Integration):
    """The integration for Pydantic AI, which supplies default instrumentation settings."""

    _settings: Any = None
    _on_use: Callable[[], None] | None = None
    _is_wrapped = False

    @property
    def package(self) -> str:
        return self.distribution

    def load(self) -> Any:
        if not self._is_wrapped:
            self._is_wrapped = private.default_pydantic_ai_settings(sys.modules[self.module].Agent, self._default)
        if not self._is_wrapped:
            raise InstrumentorUnavailable("with this version, call Agent.instrument_all() yourself")
        return None

    def turn_on(self, provider: HiddenProvider, **options: Any) -> None:
        self.load()
        settings = sys.modules[self.module].InstrumentationSettings
        self._settings = settings(tracer_provider=provider, meter_provider=metrics.NoOpMeterProvider())

    def turn_off(self) -> None:
        self._settings = None

    def watch_use(self, on_use: Callable[[], None]) -> None:
        self._on_use = on_use
        self.load()

    def _default(self) -> Any:
        if self._on_use and not self._settings:
            self._on_use()
        return self._settings


PYDANTIC_AI = PydanticAI(
    "Pydantic AI",
    "pydantic-ai-slim",
    "pydantic_ai",
    "pydantic_ai",
    model_modules=("pydantic_ai.models.",),
    traces_every_call=False,
)
