"""The first page's lines work as they are shown, on another port and with an ingest token."""

import os
import re
import sys
from html import unescape
from pathlib import Path

import pytest

from tests.support.servers import Server, eventually, run

TOKEN = "an-ingest-token+of/some=length"
PLAIN_EXPORTER = """
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.trace import TracerProvider, export
provider = TracerProvider()
provider.add_span_processor(export.SimpleSpanProcessor(OTLPSpanExporter()))
provider.get_tracer("plain").start_span("request").end()
"""
ONE_SPAN = '\nfrom opentelemetry import trace\ntrace.get_tracer("agent").start_span("request").end()'


@pytest.mark.slow
def test_each_line_reaches_this_server(tmp_path):
    with Server(tmp_path, LOOPWATCH_INGEST_TOKEN=TOKEN) as server:
        page = server.http.get("/").text
        shown = {name: unescape(text) for name, text in re.findall(r'<pre id="(\w+)">([^<]*)', page)}
        assert TOKEN not in page and all(server.url in shown[name] for name in ("lines", "doctor", "endpoint"))

        def shell(lines, script=""):
            commands = f"{shown['token'].replace('YOUR_TOKEN', TOKEN)}\n{lines}"
            path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
            return run("sh", "-c", commands, PATH=path, SCRIPT=script, LOOPWATCH_INTEGRATIONS="false").stdout

        assert re.search(rf"(?m)^ok .*{server.port}", shell(shown["doctor"]))
        shell(f'{shown["endpoint"]}\npython -c "$SCRIPT"', PLAIN_EXPORTER)
        shell('python -c "$SCRIPT"', shown["lines"] + ONE_SPAN)
        eventually(lambda: server.get("/api/stats") == {"spans": 2}, 10)
