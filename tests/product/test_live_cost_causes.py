"""Real frameworks on a model with a real prefix cache: the alerts name the change that was made."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from http.server import ThreadingHTTPServer

import pytest

from loopwatch_collector.otlp.to_json import write_document
from tests.support import caching_model
from tests.support.interpreters import spans_at
from tests.support.receivers import Receiver
from tests.support.servers import python

SERVICES = {
    "pydantic_ai": ["north:anthropic:on", "south:openai:off"],
    "langgraph": ["east:openai:on", "west:anthropic:off"],
}


@pytest.fixture
def spans():
    with ThreadingHTTPServer(("127.0.0.1", 0), caching_model.Handler) as model, Receiver() as receiver:
        threading.Thread(target=model.serve_forever, args=[0.01], daemon=True).start()

        def run(framework):
            arguments = framework, f"http://127.0.0.1:{model.server_port}", *SERVICES[framework]
            python("-m", "tests.support.order_desk", *arguments, LOOPWATCH_ENDPOINT=receiver.address)

        with ThreadPoolExecutor() as pool:
            list(pool.map(run, SERVICES))
        model.shutdown()
        return spans_at(receiver)


@pytest.mark.slow
def test_a_large_result_and_a_deploy_that_breaks_the_cache_are_named(start, spans):
    server = start()
    server.step(time.time() - server.now)
    large = {span.trace_id for span in spans if span.name.endswith("export_orders")}
    usual = [span for span in spans if span.trace_id not in large]
    first, second = ([s for s in usual if s.resource["service.version"] == version] for version in ("1.0", "1.1"))
    for batch in (first, [span for span in spans if span.trace_id in large], second):
        server.http.post("/v1/traces", json=write_document(batch)).raise_for_status()
        server.wait(1).wait(61)
    alerts = server.alerts
    assert len(alerts) == 8
    said = {(alert["service"], alert["rule"], alert["cause"]): alert["summary"] for alert in alerts}
    for service, _, content in (each.split(":") for services in SERVICES.values() for each in services):
        place = " at its first line" if content == "on" else ""
        assert said[service, "cost_regression", "cache_miss"].endswith(f"to 0%: the system prompt now changes{place}.")
        assert "export_orders returned about 65,000 tokens" in said[service, "cost_per_trace", "large_result"]
