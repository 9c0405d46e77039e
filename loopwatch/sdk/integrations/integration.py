"""One library, and the instrumentor that traces it."""

import importlib
import logging
import re
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import wrapt

from loopwatch.sdk import private
from loopwatch.sdk.integrations.hidden_spans import HiddenProvider
from loopwatch.sdk.integrations.repeated_prompts import encode_prompts_quickly
from loopwatch.sdk.withheld_content import config_that_shows_messages
from loopwatch_collector.internal_errors import report_internal_error

logger = logging.getLogger("loopwatch")


class InstrumentorUnavailable(Exception):
    """The instrumentor is missing, or doesn't fit the library's version. The text says what to do."""


@dataclass(eq=False)
class Integration:
    """How to turn the tracing of one library on and off. By default, that uses OpenInference's instrumentor."""

    title: str
    distribution: str  # the library's name on PyPI
    module: str  # whose import turns it on
    instrumentor: str  # as module:class
    entry_points: tuple[str, ...] = ()  # as module:function; a call of one shows that the library is in use
    model_modules: tuple[str, ...] = ()  # where it calls a model client
    is_client: bool = False  # a framework may be tracing the same call
    traces_every_call: bool = True  # False where tracing can be off for one run, so only an open span proves it
    request_methods: tuple[str, ...] = ()  # as module:function; those of a client that its instrumentor wraps
    _patches: ExitStack = field(default_factory=ExitStack)  # undone when the application takes the instrumentor over

    @property
    def owner(self) -> str:
        return self.instrumentor.partition(":")[0]

    @property
    def package(self) -> str:
        """The instrumentor's name on PyPI."""
        return re.sub(r"[._]", "-", self.owner)

    def is_library(self, module: Any) -> bool:
        return True

    def traces_itself(self) -> bool:
        """Whether the application has turned on the library's own OpenTelemetry spans."""
        return False

    def is_traced_by(self, instrumentor: Any) -> bool:
        """Whether an instrumentor, from any vendor, lists this library among its dependencies."""
        required = {re.split(r"[^\w.-]", requirement)[0] for requirement in instrumentor.instrumentation_dependencies()}
        names = {re.sub(r"[._]", "-", name.lower()).removesuffix("-core") for name in required}
        return self.distribution.removesuffix("-core") in names

    def load(self) -> Any:
        """The instrumentor. There is one for the process, which the application may take over."""
        try:
            module = importlib.import_module(self.owner)
        except ModuleNotFoundError as missing:
            if f"{self.owner}.".startswith(f"{missing.name}."):
                raise InstrumentorUnavailable(f"its instrumentor is missing. Run: pip install {self.package}") from None
            raise
        instrumentor = getattr(module, self.instrumentor.partition(":")[2])()
        if conflict := private.version_conflict(instrumentor):
            raise InstrumentorUnavailable(f"its instrumentor needs another version. Run: pip install '{conflict}'")
        return instrumentor

    def turn_on(self, provider: HiddenProvider, **options: Any) -> None:
        instrumentor = self.load()
        private.instrument_unannounced(
            instrumentor, tracer_provider=provider, config=config_that_shows_messages(), **options
        )
        private.wrap_json_encoder(self.owner, encode_prompts_quickly, self._patches)
        for method in self.request_methods:
            private.bypass_instrumentor(method, provider.is_muted, self._patches)

    def turn_off(self) -> None:
        self._patches.close()
        private.uninstrument_unannounced(self.load())

    def watch_use(self, on_use: Callable[[], None]) -> None:
        def note_use(wrapped: Any, _: Any, args: Any, kwargs: Any) -> Any:
            on_use()
            return wrapped(*args, **kwargs)

        for entry_point in self.entry_points:
            wrap_on_import(entry_point, note_use)


def wrap_on_import(target: str, wrapper: Callable[..., Any]) -> None:
    """Wraps module:function with wrapt, now or once the module is imported."""
    module, _, name = target.partition(":")
    wrapt.register_post_import_hook(partial(_wrap, name, wrapper), module)


def _wrap(name: str, wrapper: Callable[..., Any], module: Any) -> None:
    try:
        wrapt.wrap_function_wrapper(module, name, wrapper)
    except AttributeError:
        logger.debug("This version of %s has no %s", module.__name__, name)
    except Exception:
        report_internal_error(f"wrap {module.__name__}.{name}")
