"""A platform freezes the process as soon as its handler returns. SIGSTOP does the same."""

import signal
import subprocess
import sys
from contextlib import contextmanager

import psutil
import pytest

from tests.support.interpreters import PRELUDE, Agent, spans_at
from tests.support.servers import ROOT, environment, eventually

HANDLER = """
    loopwatch.instrument("frozen")
    from loopwatch.sdk import listener
    listener.MIN_CATCH_UP_INTERVAL, listener.FIRST_ANSWER_TIMEOUT = 0, 30
    guard = loopwatch.Guard()
    for line in sys.stdin:
        with trace.get_tracer("app").start_as_current_span("handler"):
            try:
                guard.fresh().before_model_call()
                call()
                print("ran", flush=True)
            except loopwatch.RunStopped:
                print("refused", flush=True)
        os.kill(os.getpid(), signal.SIGSTOP)
"""
# It ends with no flush, as a frozen process that is never thawed does.
DIES = "; os.kill(os.getpid(), signal.SIGKILL)"
NO_BACKGROUND_SENDING = {"OTEL_BSP_SCHEDULE_DELAY": 600_000, "status": -signal.SIGKILL}


@contextmanager
def function(url):
    variables = environment(LOOPWATCH_ENDPOINT=url, AWS_LAMBDA_FUNCTION_NAME="shop")
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
    with subprocess.Popen([sys.executable, "-c", PRELUDE + HANDLER], cwd=ROOT, env=variables, **pipes) as process:

        def invoke():
            process.stdin.write("go\n")
            process.send_signal(signal.SIGCONT)
            answer = process.stdout.readline().strip()
            eventually(lambda: psutil.Process(process.pid).status() == psutil.STATUS_STOPPED)
            return answer

        try:
            yield invoke
        finally:
            process.kill()


@pytest.mark.slow
def test_a_frozen_function_has_sent_its_spans_and_hears_of_a_pause_and_a_resume(server):
    with function(server.url) as invoke:
        assert invoke() == "ran"
        eventually(lambda: server.get("/api/traces", service="frozen")["traces"])
        server.http.post("/api/services/frozen/pause", json={}).raise_for_status()
        assert invoke() == "refused"
        server.http.post("/api/services/frozen/resume", json={}).raise_for_status()
        assert invoke() == "ran"


@pytest.mark.parametrize(
    ("variables", "sent"),
    [
        ({"K_SERVICE": "shop"}, 1),
        ({"LOOPWATCH_SERVERLESS": "true"}, 1),
        ({"K_SERVICE": "shop", "LOOPWATCH_SERVERLESS": "false"}, 0),
        ({}, 0),
    ],
    ids=str,
)
def test_only_a_serverless_process_waits_at_a_root_spans_end(receiver, variables, sent):
    script = f"    loopwatch.instrument(); call(){DIES}"
    assert len(Agent(sys.executable, receiver).sent(script, **NO_BACKGROUND_SENDING, **variables)) == sent


@pytest.mark.parametrize("exporter", ["OTLPSpanExporter()", "Wrapper(OTLPSpanExporter())"])
def test_it_also_sends_through_the_applications_own_exporter(receiver, exporter):
    script = f"""
        class Wrapper(SpanExporter):
            def __init__(self, inner):
                self.inner = inner
            def export(self, spans):
                return self.inner.export(spans)
        trace.set_tracer_provider(provider := TracerProvider())
        provider.add_span_processor(BatchSpanProcessor({exporter}))
        loopwatch.instrument(); call(){DIES}
    """
    assert len(Agent(sys.executable, receiver).sent(script, **NO_BACKGROUND_SENDING, VERCEL=1)) == 1


def test_beside_other_requests_only_the_last_waits(receiver):
    script = f"""
        loopwatch.instrument(); call("first")
        slow = trace.get_tracer("app").start_span("slow")
        call("beside"); call("beside"); slow.end(){DIES}
    """
    Agent(sys.executable, receiver).run(script, **NO_BACKGROUND_SENDING, K_SERVICE="shop")
    assert (len(receiver.requests), len(spans_at(receiver))) == (2, 4)
