import gzip
import json
import zlib

import pytest
from google.rpc.status_pb2 import Status
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace
from opentelemetry.exporter.otlp.proto.common.trace_encoder import encode_spans
from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceRequest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import (
    ExportTraceServiceRequest,
    ExportTraceServiceResponse,
)

from loopwatch_collector.ingest import receiver
from loopwatch_collector.ingest.readers import RequestReader
from loopwatch_collector.otlp import from_json, from_protobuf
from loopwatch_collector.otlp.batch import MalformedRequest
from loopwatch_collector.otlp.to_json import write_document
from tests.support.recordings import load, replay
from tests.support.story import Story, loop, report

JSON, PROTOBUF = {"Content-Type": "application/json"}, {"Content-Type": "application/x-protobuf"}
ODD = "half \ud83d an emoji, a \0, a \\N, a\ttab, a\nline and '; DROP TABLE span_facts; {x:String} --"
anything = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(st.characters(), max_size=6) | st.just(ODD),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(st.sampled_from(["type", "role", "parts", "content", "id", "values"]), inner, max_size=3)
    ),
    max_leaves=6,
)
SAMPLES = [
    "recordings/autogen-openinference/parallel",
    "recordings/autogen-openinference-agentchat/parallel",
    "recordings/autogen-openinference-anthropic/parallel",
    "recordings/langgraph-openinference/parallel",
    "recordings/openai-agents-openinference/parallel",
    "recordings/autogen-otel-v2-events/parallel",
    "recordings/pydantic-ai/parallel",
    "recorded/strands/parallel",
    "recorded/smolagents/parallel",
    "recorded/vercel-ai-6/parallel",
    "recorded/google-adk-legacy/parallel",
]


def protobuf(story):
    return encode_spans(replay(story.spans)).SerializeToString()


@pytest.mark.parametrize("encoding", ["identity", "gzip", "deflate"])
@pytest.mark.parametrize("headers", [JSON, PROTOBUF], ids=["json", "protobuf"])
def test_every_encoding_is_stored_and_answered_in_kind(start, headers, encoding):
    server, story = start(), loop()
    body = json.dumps(story.otlp()).encode() if headers is JSON else protobuf(story)
    packed = {
        "identity": body,
        "gzip": gzip.compress(body[:99]) + gzip.compress(body[99:]),
        "deflate": zlib.compress(body),
    }
    for _ in range(2):
        response = server.http.post(
            "/v1/traces", content=packed[encoding], headers=headers | {"Content-Encoding": encoding}
        )
        assert (response.status_code, response.headers["content-type"]) == (200, headers["Content-Type"])
        assert response.content == (b"{}" if headers is JSON else b"")
    assert server.get("/api/stats") == {"spans": len(story.spans)}
    assert [alert["count"] for alert in server.wait(1).alerts] == [3]


@pytest.mark.parametrize(
    ("body", "headers", "status", "cause"),
    [
        (b"{", JSON, 400, "not JSON"),
        (b"[]", JSON, 400, "must be a JSON object"),
        (b'{"resourceSpans": 5}', JSON, 400, "resourceSpans must be a JSON array"),
        (b"[" * 100_000, JSON, 400, "nested too deeply"),
        (b"\xff\xff\xff", PROTOBUF, 400, "not a protobuf"),
        (b"plain", PROTOBUF | {"Content-Encoding": "gzip"}, 400, "not valid gzip"),
        (gzip.compress(b"{}")[:-6], JSON | {"Content-Encoding": "gzip"}, 400, "ends early"),
        (b"{}", JSON | {"Content-Encoding": "br"}, 415, "gzip or deflate"),
        (b"{}", {"Content-Type": "text/plain"}, 415, "Content-Type"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_malformed_request_is_told_the_cause(start, body, headers, status, cause):
    response = start().http.post("/v1/traces", content=body, headers=headers)
    is_protobuf = headers["Content-Type"] == PROTOBUF["Content-Type"]
    assert response.status_code == status
    assert cause in (Status.FromString(response.content).message if is_protobuf else response.json()["message"])


def test_one_bad_span_does_not_cost_the_others(start):
    server, story = start(), loop()
    document = story.otlp()
    deep = {"stringValue": "x"}
    for _ in range(40):
        deep = {"arrayValue": {"values": [deep]}}
    spans = document["resourceSpans"][0]["scopeSpans"][0]["spans"]
    spans += [spans[0] | {"traceId": "xyz"}, 7, spans[0] | {"attributes": [{"key": "deep", "value": deep}]}]
    partial = server.http.post("/v1/traces", json=document).json()["partialSuccess"]
    assert (partial["rejectedSpans"], partial["errorMessage"][:7]) == ("3", "traceId")

    request = ExportTraceServiceRequest.FromString(protobuf(loop()))
    request.resource_spans[0].scope_spans[0].spans.add(name="no ids")
    answer = server.http.post("/v1/traces", content=request.SerializeToString(), headers=PROTOBUF).content
    assert ExportTraceServiceResponse.FromString(answer).partial_success.rejected_spans == 1
    assert server.get("/api/stats") == {"spans": 2 * len(story.spans)}


def test_json_may_spell_numbers_ids_and_enums_in_every_allowed_way():
    span = {"traceId": "AB" * 16, "spanId": "CD" * 8, "startTimeUnixNano": 5, "endTimeUnixNano": "6", "new": []}
    span |= {
        "parentSpanId": "0" * 16,
        "status": {"code": "STATUS_CODE_ERROR"},
        "attributes": [{"key": "n", "value": {"intValue": 7}}],
    }
    [read] = from_json.traces_in({"resourceSpans": [{"scopeSpans": [{"spans": [span]}]}]}).spans
    assert (read.trace_id, read.parent_id, read.start, read.end, read.status, read.attributes) == (
        "ab" * 16,
        "",
        5,
        6,
        2,
        {"n": 7},
    )


def test_only_genai_log_records_are_kept():
    request = ExportLogsServiceRequest()
    records = request.resource_logs.add().scope_logs.add().log_records
    for name in ("gen_ai.user.message", "user.logged_in"):
        records.add(trace_id=b"t" * 16, span_id=b"s" * 8, event_name=name).body.string_value = '{"content": "Hi"}'
    assert [log.name for log in from_protobuf.read_logs(request.SerializeToString()).spans] == ["gen_ai.user.message"]


def test_odd_text_and_times_cost_no_batch_and_stall_nothing(start):
    server = start()
    story = (
        Story(ODD, conversation=ODD, model=ODD, agent=ODD).user(ODD).call(ODD, {ODD: ODD}, error=ODD, times=3).finish()
    )
    timeless = [replace(span, start=0, end=2**63 - 1, parent_id=span.span_id) for span in Story().call().finish().spans]
    document = json.dumps(write_document([*story.spans, *timeless]))
    assert server.http.post("/v1/traces", content=document, headers=JSON).json() == {}
    [alert] = server.wait(1).alerts
    assert len(server.hook.alerts) == len(server.slack.messages) == 1
    assert server.get("/api/alerts", service=alert["service"], tool=alert["tool"])["alerts"] == [alert]
    for path in (
        "/",
        "/tools",
        "/cost",
        "/traces",
        f"/alerts/{alert['id']}",
        f"/traces/{story.trace_id}",
        f"/traces/{timeless[0].trace_id}?all=1",
    ):
        assert "Loopwatch" in server.page(path)


def test_a_trace_past_the_limit_is_refused_and_others_are_not(start, monkeypatch):
    monkeypatch.setattr(receiver, "MAX_SPANS_IN_TRACE", 8)
    server, story, other = start(), Story().call(times=4), loop()
    server.post(story)
    server.post(loop())  # the writer has counted the first request by the time that it answers the second
    answer = server.http.post("/v1/traces", json=write_document([*story.finish().spans[-2:], *other.spans])).json()
    assert answer["partialSuccess"] == {
        "rejectedSpans": "2",
        "errorMessage": "a trace may hold at most 100,000 spans and log records",
    }
    assert server.get(f"/api/traces/{other.trace_id}")["llm_calls"] == 4


def test_overload_answers_503_and_then_recovers(start):
    server = start()
    with server.service.receiver.holding() as claim:
        claim(receiver.MAX_BYTES_AT_ONCE)
        response = server.http.post("/v1/traces", json=loop().otlp())
    assert (response.status_code, response.headers["retry-after"]) == (503, "1")
    assert server.send(loop()).hook.alerts


def mutate(data, value):
    """Puts anything at all at some place in a JSON value, also inside JSON text."""
    if isinstance(value, str) and value.startswith(("{", "[")) and data.draw(st.integers(0, 9)):
        try:
            return json.dumps(mutate(data, json.loads(value)))
        except ValueError:
            pass
    if isinstance(value, dict | list) and value and data.draw(st.integers(0, 9)):
        place = data.draw(st.sampled_from(list(value) if isinstance(value, dict) else range(len(value))))
        changed = value.copy()
        changed[place] = mutate(data, value[place])
        return changed
    return data.draw(anything)


@settings(max_examples=300)
@given(st.data())
def test_damaged_json_is_refused_or_read(data):
    document = mutate(data, write_document(load("recorded/strands/parallel")[:3]))
    try:
        reading = RequestReader().read("traces", json.dumps(document).encode(), True, ())
    except MalformedRequest as problem:
        assert str(problem)
    else:
        assert reading.rows.count == reading.spans_by_trace.total() <= 3


@settings(max_examples=200)
@given(st.data())
def test_damaged_protobuf_is_refused_or_read(data):
    body = bytearray(SMALL_REQUEST)
    body[data.draw(st.integers(0, len(body) - 1))] = data.draw(st.integers(0, 255))
    try:
        assert RequestReader().read("traces", bytes(body), False, ()).rows.count <= 4
    except MalformedRequest as problem:
        assert str(problem)


SMALL_REQUEST = protobuf(Story().call().finish())


@settings(max_examples=250)
@given(st.sampled_from(SAMPLES), st.data())
def test_no_attribute_breaks_a_dialect_or_a_rule(name, data):
    spans = list(load(name))
    for _ in range(3):
        at = data.draw(st.integers(0, len(spans) - 1))
        changed = mutate(data, spans[at].attributes)
        events = tuple(
            replace(e, attributes=m) for e in spans[at].events if isinstance(m := mutate(data, e.attributes), dict)
        )
        body = mutate(data, spans[at].body) if spans[at].is_log else None
        spans[at] = replace(
            spans[at], attributes=changed if isinstance(changed, dict) else {}, events=events, body=body
        )
    document = json.loads(json.dumps(write_document(spans)))
    read = [*from_json.traces_in(document).spans, *from_json.logs_in(document).spans]
    assert json.dumps(report(read).as_json(), ensure_ascii=False, allow_nan=False).encode()
    assert RequestReader(keep_content=False).read("traces", json.dumps(document).encode(), True, ()).rejected == 0
