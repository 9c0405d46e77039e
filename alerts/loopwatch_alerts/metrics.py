"""Prometheus metrics. Service and tool names come from spans, so the number of label values is capped."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from itertools import islice

from prometheus_client import CollectorRegistry, Counter, Gauge, Summary, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from loopwatch_alerts.model.alert import Alert
from loopwatch_alerts.model.normals import Normals
from loopwatch_alerts.rules import RULES
from loopwatch_collector.store.errors import StoreError

OTHER = "other"
MAX_SERVICES, MAX_TOOLS, MAX_NORMALS = 100, 500, 500


class Metrics:
    """The server's Prometheus registry, with a method for each event that it counts."""

    def __init__(self) -> None:
        self._registry = registry = CollectorRegistry()
        self.before_exposition: Callable[[], object] = lambda: None
        self._from_zero = _CountersFromZero(registry)
        self._services: set[str] = set()
        self._tools: set[tuple[str, str]] = set()

        def counter(name: str, text: str, *labels: str) -> Counter:
            return Counter(f"loopwatch_{name}", text, labels, registry=registry)

        self._alerts = counter("alerts", "Alerts raised.", "service", "rule")
        self._by_tool = {
            name: counter(rule.counter.name, rule.counter.help, "service", "tool")
            for name, rule in RULES.items()
            if rule.counter
        }
        self._spend = counter("spend_usd", "List price of model calls.", "service")
        self._cached = counter("cached_input_tokens", "Input tokens that a provider's cache served.", "service")
        self._reported = counter("cache_reported_input_tokens", "Input of the calls with a cache figure.", "service")
        # A gauge, because retracting an alert lowers it.
        self._wasted = Gauge(
            "loopwatch_wasted_usd", "List price of wasted model calls.", ["service"], registry=registry
        )
        self._prevented = counter("prevented_calls", "Tool calls that a guard stopped.", "service")
        self._stops = counter("stops", "Stops asked for, by a person or a rule.", "service", "by")
        self._stopped = counter("stopped_runs", "Stops that a guard obeyed.", "service")
        self._delivered = counter("deliveries", "Notifications that a channel took.", "channel")
        self._failures = counter("failed_deliveries", "Messages that a channel did not take.", "channel")
        self._internal_errors = counter("internal_errors", "Bugs of Loopwatch's own, by what it was doing.", "task")
        self._internal_errors.labels(OTHER)  # so that the sum over tasks starts at 0
        self.ticks = Summary("loopwatch_engine_tick_seconds", "Ticks that had spans to judge.", registry=registry)

    def watch(
        self,
        channels: Iterable[str],
        lag: Callable[[], float],
        ingest: Mapping[str, int],
        deliveries: Callable[[], Mapping[tuple[str, str], int]],
    ) -> None:
        self.add_channels(channels)
        self._registry.register(_ScrapeTimeMetrics(lag, ingest, deliveries))

    def watch_normals(self, normals: Callable[[], Normals]) -> None:
        self._registry.register(_NormalMetrics(normals, self._services))

    def add_channels(self, channels: Iterable[str]) -> None:
        for channel in channels:  # a series that begins at 1 shows no increase
            self._delivered.labels(channel)
            self._failures.labels(channel)

    def alerted(self, alert: Alert) -> None:
        service = self._service(alert.service)
        self._alerts.labels(service, alert.rule).inc()
        if counter := self._by_tool.get(alert.rule):
            pair = service, alert.tool or ""
            if len(self._tools) < MAX_TOOLS:
                self._tools.add(pair)
            counter.labels(service, pair[1] if pair in self._tools else OTHER).inc()

    def grew(self, service: str, usd: float, prevented: int) -> None:
        self._service(service)
        if usd > 0:
            self._spend.labels(self._service(service)).inc(usd)
        if prevented > 0:
            self._prevented.labels(self._service(service)).inc(prevented)

    def cache_reported(self, service: str, input_tokens: float, cached_tokens: float) -> None:
        """A service that reports no cache figure has no series, so that its hit rate is unknown and not 0."""
        if input_tokens > 0 or cached_tokens > 0:
            self._reported.labels(self._service(service)).inc(input_tokens)
            self._cached.labels(self._service(service)).inc(cached_tokens)

    def wasted(self, service: str, usd: float) -> None:
        self._wasted.labels(self._service(service)).inc(usd)

    def stop_asked(self, service: str, by: str) -> None:
        self._stops.labels(self._service(service), by).inc()

    def run_stopped(self, service: str) -> None:
        self._stopped.labels(self._service(service)).inc()

    def delivered(self, channel: str, count: int) -> None:
        self._delivered.labels(channel).inc(count)

    def delivery_failed(self, channel: str) -> None:
        self._failures.labels(channel).inc()

    def internal_error(self, task: str) -> None:
        self._internal_errors.labels(task).inc()

    def register(self, collector: Collector) -> None:
        self._registry.register(collector)

    def exposition(self) -> bytes:
        self.before_exposition()
        return generate_latest(self._from_zero)

    def _service(self, name: str) -> str:
        if name not in self._services and len(self._services) < MAX_SERVICES:
            self._services.add(name)
            for rule in RULES:  # so that every scraper has seen a 0 before the first alert
                self._alerts.labels(name, rule)
            self._prevented.labels(name)
            self._stopped.labels(name)
        return name if name in self._services else OTHER


class _CountersFromZero(Collector):
    """Reports a new counter as 0 in its first scrape, since Prometheus's `increase()` misses a first value."""

    def __init__(self, registry: CollectorRegistry) -> None:
        self._registry = registry
        self._shown: set[tuple[str, ...]] | None = None  # until the first scrape

    def collect(self) -> list[Metric]:
        families, shown = list(self._registry.collect()), set()
        for family in (family for family in families if family.type == "counter"):
            for index, sample in enumerate(family.samples):
                shown.add(series := (sample.name, *sample.labels.values()))
                if self._shown is not None and series not in self._shown and sample.name.endswith("_total"):
                    family.samples[index] = sample._replace(value=0.0)
        self._shown = shown
        return families


class _NormalMetrics(Collector):
    """What has been learned of each service. Limits can't be added up, so there is no `other`."""

    def __init__(self, normals: Callable[[], Normals], named: set[str]) -> None:
        self._normals, self._named = normals, named

    def collect(self) -> Iterator[Metric]:
        def gauge(name: str, text: str) -> GaugeMetricFamily:
            return GaugeMetricFamily(f"loopwatch_{name}", text, labels=["service", "environment", "agent"])

        typical = gauge("typical_run_usd", "The median list price of a run in a service's normal.")
        limits = {
            "usd": gauge("learned_limit_usd", "The learned limit on one run's list price."),
            "calls": gauge("learned_limit_calls", "The learned limit on one run's model calls."),
        }
        by_place, named = self._normals().by_place, set(self._named)
        # A service that has sent nothing since the start takes no label from one that may yet.
        named.update(sorted({service for service, _ in by_place} - named)[: MAX_SERVICES - len(named)])
        places = sorted(place for place in by_place if place[0] in named)
        every = (([*place, agent], normal) for place in places for agent, normal in by_place[place].by_agent.items())
        for labels, normal in islice((each for each in every if each[1].is_known), MAX_NORMALS):
            if normal.usual.usd.runs:
                typical.add_metric(labels, normal.usual.usd.median)
            for key, limit in normal.limits.items():
                if limit.is_learned:
                    limits[key].add_metric(labels, limit.value)
        yield from (typical, *limits.values())


class _ScrapeTimeMetrics(Collector):
    """Metrics that are read from the receiver, the engine and the store at each scrape."""

    def __init__(
        self,
        lag: Callable[[], float],
        ingest: Mapping[str, int],
        deliveries: Callable[[], Mapping[tuple[str, str], int]],
    ) -> None:
        self._lag, self._ingest, self._deliveries = lag, ingest, deliveries

    def collect(self) -> Iterator[Metric]:
        for key, name, text in (
            ("traces", "ingested_spans", "Spans stored."),
            ("logs", "ingested_logs", "GenAI log records stored."),
            ("rejected", "rejected_spans", "Spans and log records refused as malformed, past a limit or erased."),
            (
                "refused",
                "refused_requests",
                "OTLP requests refused whole: malformed, too large or with no valid token.",
            ),
            ("unavailable", "unavailable_requests", "Requests answered with 503."),
        ):
            yield CounterMetricFamily(f"loopwatch_{name}", text, self._ingest.get(key, 0))
        undelivered = GaugeMetricFamily("loopwatch_undelivered", "Notifications not sent.", labels=["channel", "state"])
        with suppress(StoreError):  # the other metrics matter most when the store is down
            yield GaugeMetricFamily("loopwatch_engine_lag_seconds", "How far the engine is behind.", self._lag())
            for (channel, state), count in self._deliveries().items():
                if state in ("pending", "failed"):
                    undelivered.add_metric([channel, state], count)
        yield undelivered
