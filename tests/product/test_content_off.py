"""With content off, no text reaches Loopwatch, and no hash gives a short value away."""

import re
import sys

import msgspec
import pytest

from loopwatch_collector.extract.no_content import without_content
from loopwatch_collector.extract.span_facts import read_facts
from loopwatch_collector.identity.hashing import Hasher, name_digest, without_fields
from loopwatch_collector.identity.sealing import Seal
from loopwatch_collector.model.facts import ContentFacts, ModelCall, ToolCall
from loopwatch_collector.model.span import Span
from loopwatch_collector.otlp import from_protobuf
from tests.support.interpreters import Agent, on_one_sdk
from tests.support.receivers import Receiver
from tests.support.servers import eventually
from tests.support.story import Story, report, spans_of

PLAIN = Hasher().arguments({"q": "private"}, whole=True)
FILTER = """
        class Filter(SpanExporter):
            def __init__(self, inner):
                self.export = lambda spans: inner.export(spans)
        trace.set_tracer_provider(provider := TracerProvider())
        add, off = provider.add_span_processor, lambda: loopwatch.instrument(content=False)
"""
WAYS = {
    "wrapped": "add(BatchSpanProcessor(Filter(OTLPSpanExporter()))); off()",
    "added later": "off(); add(SimpleSpanProcessor(OTLPSpanExporter()))",
    "a subclass": "add(SimpleSpanProcessor(type('Own', (OTLPSpanExporter,), {})())); off()",
    "elsewhere": "off(); (other := TracerProvider()).add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))"
    "; other.get_tracer('app').start_span('call', attributes=TOOL).end()",
}


@pytest.mark.parametrize("way", WAYS.values(), ids=WAYS)
def test_no_exporter_sends_loopwatch_text_or_a_plain_hash(agent, receiver, way):
    spans = agent.sent(f"{FILTER}        {way}; call('what is my private balance')")
    assert len(spans) == (1 if way == WAYS["added later"] else 2)  # the others can't be told from a second sender
    for secret in ("private", PLAIN.hash[3:], *PLAIN.fields.values()):
        assert not any(secret.encode() in request.body for request in receiver.requests)
    assert len({facts.tool.arguments.hash for facts in read_facts(Hasher(), spans)}) == 1


def test_a_filter_before_the_applications_exporter_is_not_bypassed(agent):
    script = """
        class Drop(SpanExporter):
            def __init__(self, inner):
                self.inner = inner
            def export(self, spans):
                return self.inner.export([span for span in spans if span.name != "secret"])
        trace.set_tracer_provider(provider := TracerProvider())
        provider.add_span_processor(BatchSpanProcessor(Drop(OTLPSpanExporter(headers={"x-gate": "open"}))))
        loopwatch.instrument(); call("secret"); call()
    """
    assert [span.name for span in agent.sent(script)] == ["call"]
    assert agent.receiver.requests[0].headers["x-gate"] == "open"


@on_one_sdk
def test_another_backend_keeps_its_content_and_gets_no_plain_hash(agent):
    with Receiver() as other:
        agent.run(f"{FILTER}        add(SimpleSpanProcessor(OTLPSpanExporter({other.url!r}))); off(); call()")
    assert b"private" in other.requests[0].body and PLAIN.hash.encode() not in other.requests[0].body


def test_a_log_exporter_sends_facts(agent, receiver):
    script = """
        loopwatch.instrument(content=False)
        from opentelemetry.exporter.otlp.proto.http._log_exporter import OTLPLogExporter
        from opentelemetry.sdk._logs import LoggerProvider
        from opentelemetry.sdk._logs.export import BatchLogRecordProcessor
        from opentelemetry.sdk.resources import Resource
        logs = LoggerProvider(Resource({"process.command_line": "ask private"}))
        logs.add_log_record_processor(BatchLogRecordProcessor(OTLPLogExporter()))
        with trace.get_tracer("app").start_as_current_span("chat"):
            logs.get_logger("app").emit(event_name="gen_ai.user.message", body={"content": "private"})
            logs.get_logger("app").emit(body="private too")
    """
    agent.run(script, LOOPWATCH_INGEST_TOKEN="t0ken")
    assert not any(b"private" in request.body for request in receiver.requests)
    [body] = [request.body for request in receiver.requests if b"gen_ai.user.message" in request.body]
    [facts] = read_facts(Hasher(), from_protobuf.read_logs(body).spans)
    assert facts.model.prompt.users[0].hash == Seal("t0ken").hash(Hasher().hash(b"private"))


def test_a_grpc_exporter_to_the_same_server_sends_facts(agent, server):
    script = f"""
        from opentelemetry.exporter.otlp.proto.grpc.trace_exporter import OTLPSpanExporter as OverGrpc
        loopwatch.instrument(content=False, endpoint={server.url!r})
        exporter = OverGrpc("http://127.0.0.1:{server.grpc_port}")
        (other := TracerProvider()).add_span_processor(SimpleSpanProcessor(exporter))
        (span := other.get_tracer("app").start_span("call", attributes=TOOL)).end()
        print(f"{{span.context.trace_id:032x}}")
    """
    stored = server.http.get(f"/api/traces/{agent.run(script).stdout.strip()}/otlp").raise_for_status().text
    assert "loopwatch.facts" in stored and "private" not in stored


def test_content_that_comes_round_through_a_collector_is_dropped_on_arrival(receiver, server):
    with Receiver() as collector:
        exporter = f"SimpleSpanProcessor(OTLPSpanExporter({collector.url!r}))"
        [span] = Agent(sys.executable, receiver).sent(f"{FILTER}        add({exporter}); off(); call()")
    protobuf = {"content-type": "application/x-protobuf"}
    server.http.post("/v1/traces", content=collector.requests[0].body, headers=protobuf).raise_for_status()
    stored = eventually(lambda: server.http.get(f"/api/traces/{span.trace_id}/otlp").text)
    assert "private" not in stored and span.attributes["loopwatch.tool.args_hash"] in stored


@pytest.mark.slow
@pytest.mark.parametrize("token", ["", "t0ken"])
def test_workers_share_their_hashes_and_a_stranger_does_not(receiver, tmp_path, token):
    def work(host, token):
        script = "    loopwatch.instrument('shop', content=False); call(**{'gen_ai.conversation.id': 'c'})"
        return Agent(sys.executable, receiver).sent(
            script, XDG_STATE_HOME=tmp_path / host, LOOPWATCH_INGEST_TOKEN=token
        )

    for host in ("a", "b", "c") if token else ("a", "a", "a"):
        spans = work(host, token)
    assert [alert.rule for alert in report(spans).alerts] == ["tool_loop"]
    assert len({span.attributes["loopwatch.tool.args_hash"] for span in work("stranger", "")}) == 2
    assert (tmp_path / "stranger/loopwatch/hash-secret").stat().st_mode & 0o777 == 0o600


def troubled():
    story = Story()
    for _ in range(3):
        story.call("try_pin", {"pin": "4815"}, "Wrong at 12:00:01.")
    return story.finish()


def digests(facts):
    return set(re.findall(r':"(?:v1:)?([0-9a-f]{12}|[0-9a-f]{32})"', msgspec.json.encode(facts).decode()))


def plain_digests(story):
    return digests([(each.model, each.tool) for each in read_facts(Hasher(), spans_of(story))])


def test_a_seal_leaves_no_digest_of_a_value_as_it_was():
    story = troubled()
    sealed = [Seal("secret").facts(each) for each in read_facts(Hasher(), spans_of(story))]
    assert len(plain_digests(story)) >= 4
    assert not any(digest in str(sealed) for digest in plain_digests(story))


def test_a_server_that_stores_no_content_stores_no_plain_hash(start):
    server = start(store_content=False).send(story := troubled())
    [alert] = server.alerts
    stored = str([server.stores.database.rows(f"SELECT * FROM {t['table']}") for t in server.stores.upkeep.sizes()])
    assert alert["rule"] == "tool_loop" and "v1s-" in stored
    assert not any(digest in stored for digest in plain_digests(story))


@pytest.mark.parametrize("hasher", [Hasher(), Hasher("key")], ids=["plain", "keyed"])
@pytest.mark.parametrize("key", ["alice@secret.com", "4111111111111111", "Alice Secretson", "user_4815", "私"])
def test_a_key_that_is_data_cannot_be_guessed_and_a_parameter_can_be_ignored(hasher, key):
    def sealed(arguments):
        facts = Seal("secret").facts(ContentFacts(tool=ToolCall("send", "", hasher.arguments(arguments, whole=True))))
        assert Seal("another").facts(facts) == facts
        return facts.tool.arguments

    one, again, other = (sealed({key: text, "sha256": n}) for n, text in enumerate("aab"))
    assert name_digest(key) not in str(one)
    assert without_fields(one, ["sha256"]) == without_fields(again, ["sha256"]) != without_fields(other, ["sha256"])
    assert len({without_fields(hasher.arguments({key: n}, whole=True), [key]) for n in (1, 2)}) == 1


def sent_name(name, secret="secret", key=None, **facts):
    return without_content(Span("t", "s", name=name), ContentFacts(**facts), Seal(secret), Hasher(key)).name


def test_a_spans_name_is_built_from_what_it_is_known_to_be():
    assert sent_name("get Alice", tool=ToolCall("get")) == "execute_tool get"
    assert sent_name("ask Alice", model=ModelCall("gpt-4o")) == "model call gpt-4o"
    assert sent_name("shop Alice", agent="shop") == "invoke_agent shop"


def test_other_names_are_told_apart_and_hold_no_text():
    names = [sent_name("Alice"), sent_name("My HIV results"), sent_name("Alice", "other"), sent_name("Alice", key="k")]
    assert len(set(names)) == 4 and all(re.fullmatch("span [0-9a-f]{8}", name) for name in names)
    assert sent_name("Alice") == names[0] == sent_name(names[0], "the server's")
