"""The `loopwatch` fixture: it collects a test's spans, and fails the test if a rule fires on them."""

from collections.abc import Callable, Generator, Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest
from opentelemetry import trace
from opentelemetry.sdk.trace import ReadableSpan, SpanProcessor

from loopwatch.errors import MissingExtra, UserError
from loopwatch.sdk.instrument import enrich, global_provider, outlet_of
from loopwatch.sdk.integrations.switches import set_integrations
from loopwatch.sdk.placement import placed
from loopwatch.sdk.private import processors_of
from loopwatch.stubs.limit import CallLimit
from loopwatch.stubs.tools import Errors, Recorded, Stub, stub_of
from loopwatch_collector.extract.dialects import recognise
from loopwatch_collector.extract.span_facts import sent_facts

if TYPE_CHECKING:
    from loopwatch.check.report import Report

FIXTURE_KEY = pytest.StashKey["LoopwatchFixture"]()


class LoopwatchFixture:
    """The value of the `loopwatch` fixture. It holds the test's spans."""

    def __init__(self, config: Path | None) -> None:
        self.spans: list[ReadableSpan] = []
        self._config = config
        self._allowed: set[str] = set()
        self._limit: CallLimit | None = None

    def allow(self, *rules: str) -> None:
        """These rules may fire in this test."""
        self._allowed.update(rules)

    def stubs(self, tools: Iterable[Recorded], max_calls: int = 30, errors: Errors | None = None) -> list[Stub]:
        """A function for each recorded tool. The agent is ended, and the test fails, past `max_calls` calls of them.

        `errors` has your own exception classes by name, for an agent that catches them.
        """
        self._limit = CallLimit(max_calls)
        return [stub_of(tool, self._limit, errors or {}) for tool in tools]

    @property
    def overrun(self) -> str | None:
        """Why the agent was ended, if it was."""
        return self._limit.failure if self._limit else None

    def watch(self, provider: trace.TracerProvider) -> None:
        """Also collects from a provider that is not the global one."""
        enrich(provider)
        collector = next(
            (processor for processor in processors_of(provider) if isinstance(processor, _Collector)), None
        )
        if collector is None:
            provider.add_span_processor(collector := _Collector())  # type: ignore[attr-defined]
        collector.collect = self._collect
        _Collector.in_use.append(collector)
        outlet = outlet_of(provider)
        outlet.test_collector = collector
        outlet.last_notices.clear()  # so that every test reports a missing instrumentor
        set_integrations(None)

    def report(self) -> "Report":
        """The traces, alerts and blind spots so far."""
        try:
            from opentelemetry.exporter.otlp.proto.common.trace_encoder import encode_spans

            from loopwatch.check.report import check
            from loopwatch.config.loading import load_settings
            from loopwatch_collector.otlp.from_protobuf import read_traces
        except ModuleNotFoundError as missing:
            raise MissingExtra("cli", missing) from None
        encoded = (encode_spans([span]).SerializeToString() for span in self.spans)
        return check((span for body in encoded for span in read_traces(body).spans), load_settings(self._config))

    def failure(self) -> str | None:
        report = self.report()
        from loopwatch.check.formats import describe

        alerts = [alert for alert in report.alerts if alert.rule not in self._allowed and alert.severity != "info"]
        if alerts or self.overrun:
            found = ["Loopwatch found:", *map(describe, alerts)] if alerts else []
            return "\n\n".join(filter(None, [*found, self.overrun]))
        return None if "blind_spot" in self._allowed else report.unchecked()

    def _collect(self, span: ReadableSpan) -> None:
        self.spans.append(placed(span))
        if self._limit and _is_model_call(dict(span.attributes or {})):
            self._limit.count("model")


def _is_model_call(attributes: dict[str, Any]) -> bool:
    if facts := sent_facts(attributes):
        return facts.model is not None
    recognised = recognise(attributes)
    return recognised is not None and recognised[1] == "model"


class _Collector(SpanProcessor):
    """Collects spans for the current test. It is reused, since a processor can't be removed from a provider."""

    in_use: list["_Collector"] = []
    collect: Callable[[ReadableSpan], None] | None = None

    def on_end(self, span: ReadableSpan) -> None:
        if self.collect:
            self.collect(span)

    def force_flush(self, timeout_millis: int = 30_000) -> bool:
        return True


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addini("loopwatch_config", "The settings file of the loopwatch fixture; by default, loopwatch.yaml.")


@pytest.fixture(name="loopwatch")
def loopwatch_fixture(request: pytest.FixtureRequest) -> Iterator[LoopwatchFixture]:
    """Fails the test if its agent loops, runs a call twice or trips another Loopwatch rule."""
    named = request.config.getini("loopwatch_config")
    config = request.config.rootpath / (named or "loopwatch.yaml")
    fixture = request.node.stash[FIXTURE_KEY] = LoopwatchFixture(config if named or config.exists() else None)
    fixture.watch(global_provider(None))
    yield fixture
    while _Collector.in_use:
        _Collector.in_use.pop().collect = None


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item: pytest.Item) -> Generator[None, Any, Any]:
    """Checks here rather than at teardown, so that pytest reports a loop as a failure and not an error."""
    result = None
    try:
        result = yield
    except BaseException as error:  # the limit's own, or what a framework made of it
        fixture = item.stash.get(FIXTURE_KEY, None)
        if isinstance(error, KeyboardInterrupt) or not (fixture and fixture.overrun):
            raise
    if fixture := item.stash.get(FIXTURE_KEY, None):
        try:
            failure = fixture.failure()
        except UserError as problem:
            failure = f"Loopwatch: {problem}"
        if failure:
            pytest.fail(failure, pytrace=False)
    return result
