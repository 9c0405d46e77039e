"""What a guarded process asks of a server, and how it fares when the server is slow, old or gone."""

import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, urlsplit

import msgspec
import pytest

from loopwatch_collector.model.orders import Order, Orders, key_of
from tests.support.interpreters import PRELUDE
from tests.support.servers import python

PAUSE = Order("p", "pause", "paused")
HELPERS = """
    from loopwatch.sdk import listener
    listener.FIRST_ANSWER_TIMEOUT, listener.PAUSE_WHILE_DOWN = float(os.environ.get("FIRST_ANSWER", 30)), 0.05
    def may_run(guard):
        try:
            guard.before_model_call()
        except loopwatch.RunStopped:
            return False
        return True
    def until(probe):
        while not probe():
            time.sleep(0.01)
"""


@contextmanager
def serving(*replies):
    """Each poll gets the next reply, orders or a status. The polls after those hang."""
    asked, replies, over = [], list(replies), threading.Event()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append((parse_qs(urlsplit(self.path).query), self.headers["Authorization"]))
            if not replies:
                over.wait()
            elif isinstance(reply := replies.pop(0), int):
                self.answer(reply)
            else:
                self.answer(200, msgspec.json.encode(Orders(str(len(asked)), reply)))

        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            self.answer(200)

        def answer(self, status, body=b""):
            self.send_response(status)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *args):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", asked
        finally:
            over.set()
            server.shutdown()


def run(script, **variables):
    done = python("-c", PRELUDE + HELPERS + script, timeout=40, **variables)
    assert done.stderr == ""


def test_a_process_that_starts_paused_is_refused_through_an_outage_and_its_child_hears_of_the_end():
    script = """
    logging.getLogger("loopwatch").setLevel(logging.ERROR)
    guard = loopwatch.Guard()
    listener._jitter.uniform = lambda *_: 1000 if os.getpid() == parent else 0.01  # only the child asks again
    parent = os.getpid()
    loopwatch.instrument("shop")
    assert not may_run(guard)
    if not os.fork():
        assert not may_run(guard)
        until(lambda: may_run(guard))
        os._exit(0)
    assert os.wait()[1] == 0 and not may_run(guard)
    """
    with serving((PAUSE,), 503, 502, ()) as (address, asked):
        run(script, LOOPWATCH_ENDPOINT=address, LOOPWATCH_INGEST_TOKEN="secret", PYTHONWARNINGS="ignore")
    assert [query.get("known") for query, _ in asked[:4]] == [None, ["1"], ["1"], ["1"]]
    assert {(query["service"][0], token) for query, token in asked} == {("shop", "Bearer secret")}


def test_a_guard_that_a_pause_ended_in_mid_run_works_again_after_the_resume():
    script = """
    logging.getLogger("loopwatch").setLevel(logging.ERROR)
    answered = threading.Semaphore(0)
    listener._jitter.uniform = lambda *_: answered.acquire() * 0.01  # each poll waits for its turn
    loopwatch.instrument("shop")
    guard = loopwatch.Guard()
    assert may_run(guard)
    answered.release()
    until(lambda: not may_run(guard))
    answered.release()
    until(lambda: may_run(guard))
    """
    with serving((), (PAUSE,), ()) as (address, _):
        run("    import threading" + script, LOOPWATCH_ENDPOINT=address)


@pytest.mark.parametrize(
    ("reply", "observe", "why"), [((), False, None), ((), True, "observes"), (404, False, "not_listening")]
)
def test_a_guard_that_would_obey_no_order_says_so_on_its_calls(reply, observe, why):
    script = f"""
    loopwatch.instrument("shop")
    loopwatch.Guard(observe={observe}).before_model_call()
    with trace.get_tracer("app").start_as_current_span("chat", attributes={{"gen_ai.operation.name": "chat"}}) as span:
        pass
    assert "loopwatch.guard.run" in span.attributes
    assert span.attributes.get("loopwatch.guard.ignores_orders") == {why!r}
    """
    with serving(reply) as (address, _):
        run(script, LOOPWATCH_ENDPOINT=address)


def test_a_budget_holds_only_its_subject_and_environment_and_runs_out_with_no_word_from_the_server():
    script = """
    logging.getLogger("loopwatch").setLevel(logging.ERROR)
    loopwatch.instrument("shop")
    def may_run_for(user):
        with trace.get_tracer("app").start_as_current_span("request", attributes={"enduser.id": user}):
            return may_run(loopwatch.Guard())
    assert [may_run_for("ada"), may_run_for("bob")] == [False, True]
    steady = time.monotonic
    time.monotonic = lambda: steady() + 3600
    assert may_run_for("ada")
    """
    budget = Order("b", "budget", "spent", (key_of("user", "ada"),), "user", seconds_left=3600)
    with serving((budget, msgspec.structs.replace(PAUSE, environment="staging"))) as (address, _):
        run(script, LOOPWATCH_ENDPOINT=address)


@pytest.mark.parametrize(("replies", "wait"), [([404], 30), ([], 0.01)], ids=["too old", "never answers"])
def test_a_server_with_no_orders_to_give_holds_up_neither_a_call_nor_the_exit(replies, wait):
    with serving(*replies) as (address, _):
        run(
            "    loopwatch.instrument()\n    assert may_run(loopwatch.Guard())",
            LOOPWATCH_ENDPOINT=address,
            FIRST_ANSWER=wait,
        )


@pytest.mark.parametrize(
    ("variable", "line"),
    [
        ("LOOPWATCH_ENDPOINT", "call(); time.sleep(0.2)"),
        ("OTEL_EXPORTER_OTLP_ENDPOINT", "assert may_run(loopwatch.Guard())"),
    ],
    ids=["no guard", "another vendor"],
)
def test_nothing_is_asked(variable, line):
    with serving((PAUSE,)) as (address, asked):
        python("-c", f"{PRELUDE}{HELPERS}    loopwatch.instrument()\n    {line}", **{variable: address})
    assert asked == []
