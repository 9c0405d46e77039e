"""Runs agent scripts in virtual environments with different versions of the OpenTelemetry SDK."""

import os
import re
import sys
from pathlib import Path

import pytest

from loopwatch_collector.otlp import from_protobuf
from tests.support.servers import ROOT, run

UV = Path(sys.executable).with_name("uv")
OLDEST = re.search(r"opentelemetry-sdk>=([\d.]+)", (ROOT / "pyproject.toml").read_text())[1]
SDKS = {"oldest": [f"opentelemetry-sdk=={OLDEST}", "logfire"], "newest": ["--upgrade", "gevent"]}
# For tests that don't depend on the SDK's private APIs, and so on its version.
on_one_sdk = pytest.mark.parametrize("agent", ["newest"], indirect=True)
PATHS = os.pathsep.join(str(ROOT / folder) for folder in (".", "collector", "alerts"))
PRELUDE = """
import loopwatch, logging, os, signal, sys, time
from loopwatch_collector import internal_errors
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider, SpanLimits
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SimpleSpanProcessor, SpanExporter
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
internal_errors.raise_errors = True
TOOL = {"gen_ai.tool.name": "get", "gen_ai.tool.call.arguments": '{"q": "private"}'}
def call(name="call", **more):
    trace.get_tracer("app").start_span(name, attributes=TOOL | more).end()
if True:
"""


def build(folder, requirements):
    python = folder / "bin/python"
    packages = ["-r", "pyproject.toml", "opentelemetry-exporter-otlp-proto-grpc", *requirements]
    for command in (["venv", "--python", sys.executable, folder], ["pip", "install", "--python", python, *packages]):
        done = run(UV, *command, timeout=400)
        assert done.returncode == 0, done.stderr
    return python


def spans_at(receiver):
    """The spans in the requests that a receiver accepted."""
    accepted = (request for request in receiver.requests if request.status == 200)
    return [span for request in accepted for span in from_protobuf.read_traces(request.body).spans]


class Agent:
    """Runs a script, after `PRELUDE`, in a process that exports to `receiver`."""

    def __init__(self, python, receiver):
        self.python, self.receiver = python, receiver

    def run(self, script, status=0, **variables):
        defaults = {"OTEL_EXPORTER_OTLP_ENDPOINT": self.receiver.address, "PYTHONPATH": PATHS}
        done = run(self.python, "-c", PRELUDE + script, **defaults | variables)
        assert done.returncode == status, done.stdout + done.stderr
        return done

    def sent(self, script, status=0, **variables):
        self.run(script, status, **variables)
        return spans_at(self.receiver)
