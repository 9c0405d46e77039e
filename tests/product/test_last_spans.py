"""However a process ends, its last spans arrive, and it ends as it would have."""

import signal

import pytest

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


@pytest.mark.parametrize("set_up", ["", OWN_EXPORTER], ids=["alone", "beside an exporter"])
def test_each_forked_worker_sends_its_own_spans_once(agent, set_up):
    spans = agent.sent(set_up + WORKERS, **NEVER)
    assert sorted(span.name for span in spans) == ["bare", "executor", "parent", "pool", "process"]
    assert len({span.resource["process.pid"] for span in spans}) == 5


TERMINATE = "call(); import subprocess; subprocess.run(['sh', '-c', 'kill $PPID']); time.sleep(0.3); print('went on')"
HANDLERS = {
    "none": ("loopwatch.instrument()", -signal.SIGTERM, ""),
    "ignored": ("signal.signal(15, signal.SIG_IGN); loopwatch.instrument()", 0, "went on\n"),
    "set before": ("signal.signal(15, lambda *_: sys.exit(3)); loopwatch.instrument()", 3, ""),
    "set after": ("loopwatch.instrument(); signal.signal(15, lambda *_: os._exit(4))", 4, ""),
    "calls the one before it": (
        "loopwatch.instrument(); before = signal.signal(15, lambda *given: callable(before) and before(*given))",
        0,
        "went on\n",
    ),
    "sends it again": (
        "signal.signal(15, lambda *_: (signal.signal(15, signal.SIG_DFL), signal.raise_signal(15))); "
        "loopwatch.instrument()",
        -signal.SIGTERM,
        "",
    ),
}


@pytest.mark.parametrize(("set_up", "status", "printed"), HANDLERS.values(), ids=HANDLERS)
def test_sigterm_delivers_and_changes_nothing(agent, receiver, set_up, status, printed):
    assert agent.run(f"    {set_up}; {TERMINATE}", status, **NEVER).stdout == printed
    assert len(receiver.requests) == 1


def test_sigterm_still_ends_the_process_while_the_server_hangs(agent, receiver):
    receiver.gate.clear()
    done = agent.run(f"    loopwatch.instrument(); {TERMINATE}", -signal.SIGTERM)
    assert (done.stdout, done.stderr) == ("", "Loopwatch did not take the last 1 spans\n")
