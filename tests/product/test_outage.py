"""What an agent does with its spans while the server won't take them."""

import re
import sys
import threading

import pytest
from hypothesis import given
from hypothesis import strategies as st
from opentelemetry.sdk.trace import TracerProvider

from loopwatch.sdk import sender
from loopwatch.sdk.backlog import Backlog
from loopwatch.sdk.encoding import EncodedSpan, encode
from loopwatch.sdk.transport import Destination
from loopwatch_collector.extract.span_facts import content_facts_of, sent_facts
from loopwatch_collector.identity.hashing import Hasher
from tests.support.interpreters import Agent, spans_at
from tests.support.receivers import Receiver
from tests.support.servers import eventually
from tests.support.story import report

TOOL = {"gen_ai.tool.name": "get", "gen_ai.tool.call.arguments": "{}"}
LOOPS = """
        provider = loopwatch.instrument("shop")
        for _ in range({loops}):
            with trace.get_tracer("app").start_as_current_span("run"):
                for _ in range(3):
                    call(text="x" * {size})
        provider.force_flush(1)
        open({made!r}, "w").close()
        while not provider.force_flush():
            pass
"""


def through_an_outage(tmp_path, loops, size, **variables):
    made = tmp_path / "made"
    with Receiver() as server:
        server.replies, server.status = [(status, {}, b"") for status in (401, 500, 307, 429)], 503

        def come_back():
            eventually(lambda: made.exists() and not server.replies)
            server.status = 200

        threading.Thread(target=come_back, daemon=True).start()
        done = Agent(sys.executable, server).run(LOOPS.format(loops=loops, size=size, made=str(made)), **variables)
    assert done.stderr.count("can't send") == 1
    spans = spans_at(server)
    return spans, report(spans), {spot.kind: spot.problem for spot in report(spans).blind_spots}


@pytest.mark.slow
def test_an_outage_costs_no_span_and_no_alert(tmp_path):
    spans, found, unseen = through_an_outage(tmp_path, 2500, 10)
    assert (len(spans), len(found.alerts)) == (10_000, 2500)
    assert unseen.keys() == {"no_model_spans"}


@pytest.mark.slow
def test_past_the_bound_content_goes_first_and_is_counted(tmp_path):
    spans, found, unseen = through_an_outage(tmp_path, 40, 2_000_000)
    whole = sum("text" in span.attributes for span in spans)
    assert len(found.alerts) == 40
    assert 15 <= whole <= 64 * 2**20 / 2_000_000
    assert 120 - whole <= int(re.search(r"content of (\d+) spans", unseen["content_dropped"])[1]) <= 160 - whole
    assert "spans_dropped" not in unseen


@pytest.mark.slow
def test_when_the_facts_are_too_many_the_dropped_spans_are_counted(tmp_path):
    spans, _, unseen = through_an_outage(tmp_path, 500, 10, LOOPWATCH_BUFFER_MB=0.1)
    arrived = sum(span.name in ("run", "call") for span in spans)
    assert 0 < arrived < 2000
    assert f"{2000 - arrived:,} spans" in unseen["spans_dropped"]


def test_a_proxy_that_takes_little_gets_smaller_requests_and_the_facts_of_a_huge_span(receiver):
    receiver.largest = 100_000
    script = "    loopwatch.instrument(); [call(text='x' * size) for size in [30_000] * 20 + [200_000]]"
    spans = Agent(sys.executable, receiver).sent(script)
    assert sorted(len(span.attributes.get("text", "")) for span in spans if span.name == "call") == [0] + [30_000] * 20
    assert "content_dropped" in {spot.kind for spot in report(spans).blind_spots}


@pytest.mark.parametrize("text", ["x" * 400_000, "😀" * 100_000, ["x" * 200_000] * 2], ids=["ASCII", "wide", "a list"])
def test_spans_that_outrun_the_encoder_keep_their_facts_and_are_counted(receiver, monkeypatch, text):
    monkeypatch.setattr(sender, "MAX_BACKPRESSURE_WAIT", 0.001)
    go_on, chunks = threading.Event(), []

    def stuck(spans):
        go_on.wait()
        chunks.append(sum("t" in span.attributes for span in spans))
        return encode(spans, has_content=True)

    way = sender.Sender(Destination(receiver.url), lambda span: [], 8 * 2**20, 600, lambda: None)
    for _ in range(40):
        (
            span := TracerProvider(shutdown_on_exit=False)
            .get_tracer("app")
            .start_span("big", attributes=TOOL | {"t": text})
        ).end()
        way.add(span, stuck)
    go_on.set()
    assert way.flush(30)
    calls = [span for span in spans_at(receiver) if span.name == "big"]
    whole = sum("t" in span.attributes for span in calls)
    lost = [sent_facts(span.attributes).dropped.content for span in spans_at(receiver) if span.name != "big"]
    assert len(calls) == 40 and all(content_facts_of(Hasher(), span).tool.arguments for span in calls)
    assert 10 <= whole <= 13 and whole + sum(lost) == 40 and max(chunks) == 2


@given(st.lists(st.integers(1, 3000) | st.sampled_from(["sent", "failed", "refused", "told"]), max_size=60))
def test_the_backlog_keeps_its_bound_and_accounts_for_every_span(steps):
    backlog = Backlog(4000, lambda span: [EncodedSpan(span.origin, span.body[:200], False)])
    arrived = []

    def tell():
        backlog.report_losses(lambda origin, lost: EncodedSpan(origin, b"", False, lost))

    for step in steps:
        if isinstance(step, int):
            backlog.add([EncodedSpan(b"shop", bytes(step), True)])
            assert backlog.size <= 4000
        elif step == "told":
            tell()
        elif taken := backlog.take(2000, 1 if step == "refused" else 5):
            arrived += taken * (step == "sent")
            {"sent": backlog.settle, "failed": backlog.put_back, "refused": lambda one: backlog.reduce(*one, "")}[step](
                taken
            )
    tell()
    backlog.settle(rest := backlog.take(10**9, 10**9))
    assert sum(span.notice.spans if span.notice else 1 for span in arrived + rest) == backlog.added == backlog.settled
    assert (backlog.size, backlog.has_losses) == (0, False)
