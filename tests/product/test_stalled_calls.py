"""Calls that never return, in real agents' processes."""

import subprocess
import sys
from contextlib import contextmanager

import pytest

from tests.support.agents import FRAMEWORKS
from tests.support.interpreters import PRELUDE, spans_at
from tests.support.servers import ROOT, Server, environment, eventually, python
from tests.support.stalling_agents import CASES
from tests.support.story import report

TOOL = "lookup_orders"
# Open spans are looked at sooner, and say that they began long ago.
QUICK = """
    from loopwatch.sdk import open_calls
    open_calls.SCAN_INTERVAL = 0.01
    tracer = trace.get_tracer("app")
    def old_call(name, minutes=11, parent=None):
        began = time.time_ns() - int(minutes * 60e9)
        context = trace.set_span_in_context(parent) if parent else None
        return tracer.start_span(name, context, attributes=TOOL | {"gen_ai.tool.name": name}, start_time=began)
    def reported(span):
        while not open_calls._open[span.context.span_id].reported:
            time.sleep(0.01)
        time.sleep(0.05)
"""


def summaries(spans):
    return sorted(alert.summary for alert in report(spans).alerts)


def run_script(script, receiver, *arguments, **variables):
    done = python("-c", PRELUDE + QUICK + script, *arguments, **{"LOOPWATCH_ENDPOINT": receiver.address} | variables)
    return done, spans_at(receiver)


@contextmanager
def running(*arguments, **variables):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, *arguments], cwd=ROOT, env=environment(**variables), **pipes) as agent:
        try:
            yield agent
        finally:
            agent.kill()


@pytest.fixture(scope="module")
def live(tmp_path_factory, model):
    """Two agents' processes, and a server that starts after them."""
    server = Server(tmp_path_factory.mktemp("stalls"))
    (server.folder / "loopwatch.yaml").write_text("services: {shop: {rules: {stalled_call: {after: 5s}}}}")
    frameworks = "-m", "tests.support.stalling_agents", model.address, *FRAMEWORKS
    plain = PRELUDE + QUICK + '    loopwatch.instrument("plain")\n    hung = old_call("get")\n    sys.stdin.read()'
    with (
        running(*frameworks, LOOPWATCH_ENDPOINT=server.url, OPENAI_AGENTS_DISABLE_TRACING="") as agents,
        running("-c", plain, OTEL_EXPORTER_OTLP_ENDPOINT=server.url),
        server,
    ):
        yield server, agents


@pytest.mark.slow
def test_a_server_that_was_down_and_is_known_only_by_its_answer_hears_of_the_call(live):
    [alert] = eventually(lambda: live[0].alerts(service="plain"))
    assert (alert["rule"], alert["state"], alert["severity"]) == ("stalled_call", "open", "warning")


@pytest.mark.slow
def test_each_frameworks_hung_call_is_one_alert_that_ends_with_its_process(live):
    server, agents = live
    runs = [agents.stdout.readline().split() for _ in range(len(CASES) * len(FRAMEWORKS))]
    names = {trace_id: (framework, case) for framework, case, trace_id in runs}
    expected = [(each, *case) for each in FRAMEWORKS for case in (("inner", ""), ("model", ""), ("tool", TOOL))]

    def stalls(**query):
        return [(*names[each["trace_id"]], each["tool"] or "") for each in server.alerts(service="shop", **query)]

    eventually(lambda: set(stalls(state="open")) >= set(expected))
    for alert in server.alerts(tool=TOOL):
        assert "ada@example.com" in server.http.get(f"/alerts/{alert['id']}").text
    agents.communicate(timeout=60)
    assert agents.returncode == 0
    eventually(lambda: not stalls(state="open"))
    # On a busy machine, the model call before a tool can take five seconds too.
    assert sorted(each for each in stalls() if each[2] or each in expected) == sorted(expected)


def test_reports_go_to_loopwatch_alone_hold_no_content_and_come_while_the_thread_is_blocked(receiver):
    script = """
    trace.set_tracer_provider(provider := TracerProvider())
    provider.add_span_processor(SimpleSpanProcessor(own := InMemorySpanExporter()))
    loopwatch.instrument(content=False)
    late = tracer.start_span("a private question", start_time=time.time_ns() - 660 * 10**9)
    time.sleep(0.05)
    late.set_attributes(TOOL)
    reported(late)
    late.end()
    assert [span.name for span in own.get_finished_spans()] == ["a private question"]
    """
    _, spans = run_script(script, receiver)
    assert len(spans) == 2 and "private" not in repr(spans)
    assert summaries(spans[:1]) == ["The tool get has not returned after 11 minutes."]
    assert summaries(spans) == ["The tool get ended only after 11 minutes."]
    assert [len(trace.executions) for trace in report(spans).traces] == [1]


def test_a_call_with_progress_inside_is_no_stall_and_a_forked_child_reports_only_its_own(receiver):
    script = """
    loopwatch.instrument()
    open_calls.SCAN_INTERVAL = 0.3
    delegating = old_call("delegate")
    agent = tracer.start_span("agent", trace.set_span_in_context(delegating))
    old_call("step", 0, agent).end()
    reported(hung := old_call("in_parent"))
    if not (pid := os.fork()):
        reported(own := old_call("in_child"))
        os._exit(0)
    os.waitpid(pid, 0)
    """
    _, spans = run_script(script, receiver)
    assert summaries(spans) == [f"The tool in_{each} was given up after 11 minutes." for each in ("child", "parent")]
    assert len(spans) == 7  # the step, and a first and a last report of each other call


def test_an_address_that_may_be_another_backends_gets_no_report(receiver):
    script = """
    from loopwatch.sdk.export import warn_once
    loopwatch.instrument()
    hung = old_call("get")
    while not warn_once.cache_info().currsize:
        time.sleep(0.01)
    """
    done, spans = run_script(script, receiver, LOOPWATCH_ENDPOINT="", OTEL_EXPORTER_OTLP_ENDPOINT=receiver.address)
    assert spans == []
    assert "can't report a call that never returns" in done.stderr and "set LOOPWATCH_ENDPOINT" in done.stderr


def test_a_failed_autogen_model_call_is_one_failed_span_with_its_prompt_and_error(receiver, model):
    script = """
    import asyncio, contextlib, http.server, threading
    from tests.support import agents
    trace.set_tracer_provider(provider := TracerProvider())
    provider.add_span_processor(SimpleSpanProcessor(own := InMemorySpanExporter()))
    loopwatch.instrument()

    class Refusing(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers["content-length"]))
            self.send_response(401)
            self.send_header("content-type", "application/json")
            self.end_headers()
            self.wfile.write(b'{"error": {"message": "Unauthorized: a confidential refusal"}}')
    refusing = http.server.HTTPServer(("127.0.0.1", 0), Refusing)
    threading.Thread(target=refusing.serve_forever, daemon=True).start()
    url = f"http://127.0.0.1:{refusing.server_port}/v1"

    def fail(**options):
        with contextlib.suppress(Exception):
            asyncio.run(agents.autogen(url, agents.Shop(), **options))
    fail(), fail(stream=True), fail(guard=loopwatch.Guard())
    assert "confidential" not in "".join(s.to_json() for s in own.get_finished_spans() if "model call" in s.name)
    asyncio.run(agents.autogen(sys.argv[1], agents.Shop()))
    agents.turn_on_tracing("autogen", ["openai"])
    fail()
    """
    _, spans = run_script(script, receiver, model.url("cached_tokens"))
    traces = sorted(report(spans).traces, key=lambda trace: trace.start)
    *failed, healthy, traced_twice = (trace for trace in traces if trace.turns)
    assert [[turn.span.failed for turn in trace.turns] for trace in (*failed, traced_twice)] == [[True]] * 4
    by_id = {span.span_id: span for span in spans}
    for turn in (trace.turns[0] for trace in failed):
        assert (turn.model.model, turn.model.prompt) == ("gpt-4o-mini", healthy.turns[0].model.prompt)
        assert turn.model.refused
        assert "a confidential refusal" in by_id[turn.span.span_id].status_message
        assert "A confidential question." in by_id[turn.span.span_id].attributes["gen_ai.input.messages"]
