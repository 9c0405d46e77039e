"""However a process ends, its last spans arrive, and it ends as it would have."""

import signal

import pytest

from tests.support.interpreters import PATHS, on_one_sdk
from tests.support.servers import run

NEVER = {"OTEL_BSP_SCHEDULE_DELAY": 600_000}  # so that only a flush can send
OWN_EXPORTER = """
        trace.set_tracer_provider(provider := TracerProvider())
        provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
"""
WORKERS = """
        import multiprocessing
        from concurrent.futures import ProcessPoolExecutor
        loopwatch.instrument().force_flush()
        call("parent")
        fork = multiprocessing.get_context("fork")
        (process := fork.Process(target=call, args=["process"])).start(); process.join()
        with ProcessPoolExecutor(1, fork) as pool:
            pool.submit(call, "executor").result()
        with fork.Pool(1) as pool:  # it ends its workers with SIGTERM
            pool.apply(call, ["pool"])
        if (child := os.fork()) == 0:
            call("bare"); os._exit(7)
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 7
"""


@pytest.mark.parametrize(
    ("agent", "set_up"),
    [("newest", ""), ("oldest", OWN_EXPORTER)],
    ids=["alone", "beside an exporter"],
    indirect=["agent"],
)
def test_each_forked_worker_sends_its_own_spans_once(agent, set_up):
    spans = agent.sent(set_up + WORKERS, **NEVER)
    assert sorted(span.name for span in spans) == ["bare", "executor", "parent", "pool", "process"]
    assert len({span.resource["process.pid"] for span in spans}) == 5


KILL = "import subprocess; subprocess.run(['sh', '-c', 'kill $PPID'])"
TERMINATE = f"call(); {KILL}; time.sleep(0.3)"
HANDLERS = {
    "none": ("loopwatch.instrument()", -signal.SIGTERM),
    "ignored": ("signal.signal(15, signal.SIG_IGN); loopwatch.instrument()", 0),
    "set before": ("signal.signal(15, lambda *_: sys.exit(3)); loopwatch.instrument()", 3),
    "set while a span waits, if there is none": (
        "loopwatch.instrument(); call(); "
        "signal.getsignal(15) is signal.SIG_DFL and signal.signal(15, lambda *_: os._exit(4)); "
        "trace.get_tracer_provider().force_flush()",
        4,
    ),
    "calls the one before it, or else dies": (
        "loopwatch.instrument(); call(); before = signal.signal(15, lambda *given: before(*given) if callable(before) "
        "else (signal.signal(15, signal.SIG_DFL), signal.raise_signal(15)))",
        -signal.SIGTERM,
    ),
    "set and taken away, as by asyncio": (
        "loopwatch.instrument(); call(); signal.signal(15, print); signal.signal(15, signal.SIG_DFL)",
        -signal.SIGTERM,
    ),
    "none, off the main thread": (
        "import threading; (thread := threading.Thread(target=loopwatch.instrument)).start(); thread.join()",
        -signal.SIGTERM,
    ),
}


@on_one_sdk
@pytest.mark.parametrize(("set_up", "status"), HANDLERS.values(), ids=HANDLERS)
def test_sigterm_delivers_and_changes_nothing(agent, set_up, status):
    assert len(agent.sent(f"    {set_up}; {TERMINATE}", status, **NEVER)) == 1 + set_up.count("call()")


def test_sigterm_delivers_what_waits_in_the_applications_queue(agent):
    script = f"""
        class Wrapper(SpanExporter):
            def __init__(self):
                self.inner = OTLPSpanExporter()
            def export(self, spans):
                return self.inner.export(spans)
        loopwatch.instrument().add_span_processor(BatchSpanProcessor(Wrapper()))
        {TERMINATE}
    """
    assert len(agent.sent(script, -signal.SIGTERM, **NEVER)) == 1


@on_one_sdk
def test_no_thread_of_ours_can_be_handed_sigterm(agent):
    """One that has only just started would swallow it. The main thread blocks signals while it starts a process."""
    script = """
        from loopwatch.sdk import native
        import queue
        masks = queue.Queue()
        native.start_thread(lambda: masks.put(signal.pthread_sigmask(signal.SIG_BLOCK, ())))
        assert signal.SIGTERM in masks.get() and signal.SIGTERM not in signal.pthread_sigmask(signal.SIG_BLOCK, ())
    """
    agent.run(script)


@on_one_sdk
def test_sigterm_is_the_exit_status_of_a_process_that_ends_while_the_server_hangs(agent, receiver):
    receiver.gate.clear()
    done = agent.run(f"    loopwatch.instrument(); {TERMINATE}", -signal.SIGTERM)
    assert "Loopwatch did not take the last 1 spans" in done.stderr


ENDLESS = {
    "that holds the GIL": "time.sleep(0.5); soon(); sum(itertools.repeat(0))",
    "while a span waits": "soon(); sqlite3.connect(':memory:').execute("
    "'with recursive c(x) as (select 1 union all select x from c) select count(*) from c')",
}


@on_one_sdk
@pytest.mark.parametrize(("endless", "variables"), [*zip(ENDLESS.values(), [{}, NEVER], strict=True)], ids=ENDLESS)
def test_sigterm_ends_a_c_call(agent, endless, variables):
    script = f"""
        import itertools, sqlite3, subprocess
        soon = lambda: subprocess.Popen(["sh", "-c", "sleep 0.1; kill $PPID"])
        signal.alarm(20); provider = loopwatch.instrument(); call()
        {"" if variables else "provider.force_flush()"}
        {endless}
    """
    assert len(agent.sent(script, -signal.SIGTERM, **variables)) == 1


@on_one_sdk
def test_sigterm_to_a_new_child_spares_its_parent(agent):
    script = """
        loopwatch.instrument(); call()
        for _ in range(10):
            if (child := os.fork()) == 0:
                time.sleep(20)
            os.kill(child, 15)
            assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -15
    """
    assert len(agent.sent(script, **NEVER)) == 1


def test_https_still_works_when_gevent_patches_afterwards(interpreters, receiver):
    script = (
        "import loopwatch; loopwatch.instrument(); from gevent.monkey import patch_all; patch_all(); "
        "import urllib3; urllib3.util.create_urllib3_context()"
    )
    done = run(interpreters("newest"), "-c", script, PYTHONPATH=PATHS, LOOPWATCH_ENDPOINT=receiver.address)
    assert done.returncode == 0, done.stderr


@on_one_sdk
@pytest.mark.parametrize("order", ["patch(); instrument()", "instrument(); patch()", "instrument(); fork(); patch()"])
def test_under_gevent_spans_arrive_though_no_greenlet_yields(agent, order):
    script = f"""
        from gevent.monkey import patch_all
        patch, instrument = lambda: patch_all(ssl=False), loopwatch.instrument
        def fork():
            if child := os.fork():
                sys.exit(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) != -15 or 15)
        {order}
        signal.alarm(20); call(); assert trace.get_tracer_provider().force_flush()
        call(); os.system("kill $PPID")
        while True:
            pass
    """
    assert len(agent.sent(script, 15 if "fork" in order else -signal.SIGTERM, **NEVER)) == 2
