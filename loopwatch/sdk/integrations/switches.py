"""Turns each integration on when its library is imported, and off when the application traces that library itself.

This runs inside imports, so it never waits for a lock: the thread that holds it may be waiting for this import.
"""

import functools
import logging
import threading
from collections.abc import Callable
from typing import Any

import wrapt

from loopwatch.sdk import private
from loopwatch.sdk.integrations import (
    callers,
    clients,
    crewai,
    langchain,
    litellm,
    llama_index,
    openai_agents,
    outlets,
    pydantic_ai,
)
from loopwatch.sdk.integrations.hidden_spans import HiddenProvider, can_hide_spans, current_call_span
from loopwatch.sdk.integrations.integration import InstrumentorUnavailable, Integration, wrap_on_import
from loopwatch.sdk.variables import is_on
from loopwatch_collector.internal_errors import report_internal_error

logger = logging.getLogger("loopwatch")
INTEGRATIONS = (
    clients.OPENAI,
    clients.ANTHROPIC,
    litellm.LITELLM,
    langchain.LANGCHAIN,
    openai_agents.OPENAI_AGENTS,
    pydantic_ai.PYDANTIC_AI,
    crewai.CREWAI,
    llama_index.LLAMA_INDEX,
)
BASE_INSTRUMENTOR = "opentelemetry.instrumentation.instrumentor"
OTHER_PROVIDER = (
    "its instrumentor was given another tracer provider. Add: loopwatch.instrument(tracer_provider=that_provider)"
)


def _never_raises(method: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(method)
    def safely(switch: "IntegrationSwitch", *args: Any) -> None:
        try:
            method(switch, *args)
        except Exception:
            report_internal_error(f"trace {switch.integration.title}")

    return safely


class IntegrationSwitch:
    """The state of one integration: whether its library is imported, and who traces it."""

    is_wanted = True  # for the whole process; once off, it stays off

    def __init__(self, integration: Integration) -> None:
        self.integration = integration
        self.was_reported = False
        self._is_imported = self._is_on = self._is_watched = self._is_unavailable = False
        self._app_instrumentors: dict[
            type, Any
        ] = {}  # the application's instrumentors, with the provider that each was given
        self._turn_on_lock = threading.Lock()

    @property
    def is_traced(self) -> bool:
        """Whether the library's spans reach Loopwatch, by anyone's doing."""
        if self._app_instrumentors:
            return any(
                provider is None or outlets.is_joined(provider) for provider in list(self._app_instrumentors.values())
            )
        return self._is_on or (self._is_imported and self.integration.traces_itself())

    @_never_raises
    def on_import(self, module: Any) -> None:
        if self.integration.is_library(module):
            self._is_imported = True
            for instrumentor in filter(self.integration.is_traced_by, private.active_instrumentors()):
                self._app_instrumentors.setdefault(type(instrumentor), None)
            self.review()

    @_never_raises
    def review(self) -> None:
        if not (self._is_imported and IntegrationSwitch.is_wanted):
            return
        try:
            self._turn_on()
        except Exception:  # perhaps in the middle of a circular import; its first use tries again, and reports
            logger.debug("Loopwatch can't trace %s yet", self.integration.title, exc_info=True)
        if not self.is_traced and not self._is_watched:
            self._is_watched = True
            self.integration.watch_use(self._on_use)

    def _turn_on(self) -> None:
        if (
            self._is_on
            or self._app_instrumentors
            or not outlets.any_takes_content()
            or not self._turn_on_lock.acquire(blocking=False)
        ):
            return
        try:
            if not can_hide_spans():
                raise InstrumentorUnavailable("with this version of OpenTelemetry, turn its instrumentor on yourself")
            self.integration.turn_on(HiddenProvider(self.integration.owner, self._is_muted))
            self._is_on = True
        finally:
            self._turn_on_lock.release()

    @_never_raises
    def yield_to_app(self, instrumentor: Any, provider: Any) -> None:
        """Called before the application turns an instrumentor on. Ours is turned off if it is the same one. Another
        vendor's may wrap ours, so ours is only muted."""
        if self.integration.is_traced_by(instrumentor) or type(instrumentor).__module__ == self.integration.owner:
            self._app_instrumentors.setdefault(type(instrumentor), provider)
            if self._is_on and type(instrumentor).__module__ == self.integration.owner:
                self._is_on = False
                self.integration.turn_off()

    @_never_raises
    def resume_after_app(self, instrumentor: Any) -> None:
        """Called after the application has turned an instrumentor on or off, or failed to."""
        if type(instrumentor) in self._app_instrumentors:
            if not instrumentor.is_instrumented_by_opentelemetry:
                del self._app_instrumentors[type(instrumentor)]
            self.review()

    def _is_muted(self) -> bool:
        if (
            not IntegrationSwitch.is_wanted
            or (self._app_instrumentors and self.is_traced)
            or self.integration.traces_itself()
        ):
            return True
        if self.integration.is_client and self._is_call_traced():
            return True
        outlet = outlets.current_outlet()
        if outlet and not outlet.takes_content:  # that has changed since it was turned on
            self._report(outlet.why_no_content)
        return not (outlet and outlet.takes_content)

    def _is_call_traced(self) -> bool:
        """Whether a framework already traces the model call that is being made."""
        if current_call_span("model"):
            return True
        modules = callers.calling_modules()
        return any(module.startswith(callers.SELF_TRACING) for module in modules) or any(
            switch.integration.traces_every_call and switch.is_traced for switch in self._frameworks_in(modules)
        )

    def _frameworks_in(self, modules: set[str]) -> list["IntegrationSwitch"]:
        others = (switch for switch in SWITCHES if switch is not self)
        return [
            switch for switch in others if any(name.startswith(switch.integration.model_modules) for name in modules)
        ]

    @_never_raises
    def _on_use(self) -> None:
        outlet = outlets.current_outlet()
        if not IntegrationSwitch.is_wanted or self.is_traced or outlet is None:
            return
        if self.integration.is_client and (
            self._is_call_traced()
            or any(switch.was_reported for switch in self._frameworks_in(callers.calling_modules()))
        ):
            return
        if self._app_instrumentors:
            self._report(OTHER_PROVIDER)
        elif not self.was_reported:
            self._try_again(outlet)
        if self._is_unavailable:
            outlet.report_missing(self.integration.package)

    def _try_again(self, outlet: outlets.Outlet) -> None:
        problems = []
        try:
            self.integration.load()
            self._turn_on()
        except InstrumentorUnavailable as problem:
            problems.append(str(problem))
        except Exception as error:
            problems.append(f"its instrumentor failed with {error!r}. Run: pip install -U {self.integration.package}")
        self._is_unavailable = bool(problems)
        if not outlet.takes_content:
            problems.insert(0, outlet.why_no_content)
        if problems:
            self._report("; and ".join(problems))

    def _report(self, why: str) -> None:
        if not self.was_reported:
            self.was_reported = True
            logger.warning("Loopwatch does not trace %s: %s", self.integration.title, why)


SWITCHES = tuple(map(IntegrationSwitch, INTEGRATIONS))


def set_integrations(is_wanted: bool | None) -> None:
    """Turns the integrations on, or off for good. Call it once an outlet exists."""
    IntegrationSwitch.is_wanted &= is_on("LOOPWATCH_INTEGRATIONS") if is_wanted is None else is_wanted
    if IntegrationSwitch.is_wanted:
        _watch_imports()
        for switch in SWITCHES:
            switch.review()


@functools.cache
def _watch_imports() -> None:
    callers.watch_calls_from_tasks()
    litellm.watch_cache()
    wrap_on_import(f"{BASE_INSTRUMENTOR}:BaseInstrumentor.instrument", _around_instrument)
    wrap_on_import(f"{BASE_INSTRUMENTOR}:BaseInstrumentor.uninstrument", _around_uninstrument)
    for switch in SWITCHES:
        wrapt.register_post_import_hook(switch.on_import, switch.integration.module)


def _around_instrument(instrument: Any, instrumentor: Any, args: Any, kwargs: Any) -> Any:
    for switch in SWITCHES:
        switch.yield_to_app(instrumentor, kwargs.get("tracer_provider"))
    return _around_uninstrument(instrument, instrumentor, args, kwargs)


def _around_uninstrument(change: Any, instrumentor: Any, args: Any, kwargs: Any) -> Any:
    try:
        return change(*args, **kwargs)
    finally:
        for switch in SWITCHES:
            switch.resume_after_app(instrumentor)
