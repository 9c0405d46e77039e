"""The set-up for agents that are recorded under several instrumentors: a stack's packages choose which."""

from importlib.metadata import entry_points

from opentelemetry._logs import set_logger_provider
from opentelemetry.exporter.otlp.proto.http._log_exporter import OTLPLogExporter
from opentelemetry.sdk._logs import LoggerProvider
from opentelemetry.sdk._logs.export import BatchLogRecordProcessor
from plain_otlp import set_global_otlp_tracer_provider


def turn_on_installed_instrumentors() -> None:
    set_global_otlp_tracer_provider()
    logs = LoggerProvider()
    logs.add_log_record_processor(BatchLogRecordProcessor(OTLPLogExporter()))
    set_logger_provider(logs)
    # The order decides whose span is the parent when two trace one call.
    for instrumentor in sorted(entry_points(group="opentelemetry_instrumentor"), key=lambda entry: entry.value):
        instrumentor.load()().instrument()
