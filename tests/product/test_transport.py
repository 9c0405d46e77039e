"""Our transport beside the official exporter: what each sends, and what each makes of a receiver's answers."""

import gzip
import logging
import ssl
import time
import zlib
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from email.utils import formatdate
from itertools import pairwise

import grpc
import pytest
import trustme
from google.protobuf.any_pb2 import Any
from google.rpc.error_details_pb2 import RetryInfo
from google.rpc.status_pb2 import Status
from opentelemetry.exporter.otlp.proto.grpc.trace_exporter import OTLPSpanExporter as OfficialOverGrpc
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceResponse
from opentelemetry.sdk.trace import TracerProvider

from loopwatch.sdk.encoding import encode
from loopwatch.sdk.export import _strip
from loopwatch.sdk.sender import Sender
from loopwatch.sdk.transport import EXPORT, HttpTransport, SendResult, destination
from loopwatch_collector.extract.span_facts import sent_facts
from loopwatch_collector.otlp.from_protobuf import read_traces
from tests.support.interpreters import spans_at
from tests.support.receivers import Receiver
from tests.support.story import report

DECOMPRESS = {None: bytes, "gzip": gzip.decompress, "deflate": zlib.decompress}


def spans(count=5, **attributes):
    tracer = TracerProvider(shutdown_on_exit=False).get_tracer("app")
    made = [tracer.start_span("call", attributes={"gen_ai.tool.name": "get"} | attributes) for _ in range(count)]
    for span in made:
        span.end()
    return made


def queued(made):
    sender = Sender(destination(None), _strip, 2**24, 600, lambda: None)
    for span in made:
        sender.add(span, encode_whole)
    return sender


def encode_whole(made):
    return encode(made, has_content=True)


def send_as_loopwatch(made):
    sender, deadline = queued(made), time.monotonic() + 30
    while not sender.flush(30):  # an application that flushes again and again gets no earlier retry
        assert time.monotonic() < deadline
    return sender


def send_officially(made):
    is_grpc = destination(None).is_grpc
    (OfficialOverGrpc() if is_grpc else OTLPSpanExporter()).export(made)


both = pytest.mark.parametrize("send", [send_officially, send_as_loopwatch])


@pytest.fixture
def variables(monkeypatch):
    return lambda **given: [monkeypatch.setenv(f"OTEL_EXPORTER_OTLP_{name}", str(each)) for name, each in given.items()]


@pytest.fixture
def receiver(receiver, variables):
    variables(ENDPOINT=receiver.address)
    return receiver


def warnings(caplog):
    return [
        each.getMessage() for each in caplog.records if each.name == "loopwatch" and each.levelno >= logging.WARNING
    ]


@pytest.mark.parametrize(
    "given",
    [
        {},
        {"COMPRESSION": "none"},
        {"COMPRESSION": "gzip"},
        {"COMPRESSION": "gzip", "TRACES_COMPRESSION": "deflate"},
        {"HEADERS": "Authorization=Bearer%20t0ken,x-team=a%2Cb"},
        {"HEADERS": "x-team=all", "TRACES_HEADERS": "x-team=traces"},
    ],
    ids=str,
)
def test_the_request_is_that_of_the_official_exporter(receiver, variables, given):
    variables(**given)
    made = spans()
    send_officially(made)
    send_as_loopwatch(made)
    official, ours = (
        (
            {name: value for name, value in each.headers.items() if name not in ("user-agent", "content-length")},
            read_traces(DECOMPRESS[each.headers.get("content-encoding")](each.body)).spans,
        )
        for each in receiver.requests
    )
    assert ours == official and len(ours[1]) == 5


@pytest.fixture
def behind_tls(tmp_path, variables):
    """It has a certificate authority of its own, and wants a client certificate."""
    authority, context = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    authority.configure_trust(context)
    context.verify_mode, client = ssl.CERT_REQUIRED, authority.issue_cert("agent")
    files = {
        "CERTIFICATE": authority.cert_pem,
        "CLIENT_CERTIFICATE": client.cert_chain_pems[0],
        "CLIENT_KEY": client.private_key_pem,
    }
    for name, pem in files.items():
        pem.write_to_path(tmp_path / name)
    with Receiver(context) as server:
        variables(ENDPOINT=server.address, **{name: tmp_path / name for name in files})
        yield server


@both
def test_certificates_are_used(behind_tls, monkeypatch, send):
    for name in ("REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE"):  # the official exporter lets these win
        monkeypatch.delenv(name, raising=False)
    send(spans())
    assert len(spans_at(behind_tls)) == 5


def test_the_chosen_authority_wins_over_the_bundle_of_requests(behind_tls, tmp_path, monkeypatch):
    trustme.CA().cert_pem.write_to_path(tmp_path / "other")
    monkeypatch.setenv("REQUESTS_CA_BUNDLE", str(tmp_path / "other"))
    assert HttpTransport(destination(None)).send(b"").result is SendResult.TAKEN
    monkeypatch.delenv("OTEL_EXPORTER_OTLP_CERTIFICATE")
    assert HttpTransport(destination(None)).send(b"").cause == "no answer: SSLError"


def test_a_login_in_netrc_does_not_replace_the_token(receiver, tmp_path, monkeypatch):
    (tmp_path / "netrc").write_text("default login ana password hunter2\n")
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    monkeypatch.setenv("LOOPWATCH_INGEST_TOKEN", "t0ken")
    send_as_loopwatch(spans())
    assert receiver.requests[0].headers["authorization"] == "Bearer t0ken"


@both
@pytest.mark.parametrize("status", [429, 502, 503, 504])
def test_a_passing_failure_is_retried(receiver, send, status):
    receiver.replies = [(status, {"Retry-After": "0"}, b"")]
    send(spans())
    assert [each.status for each in receiver.requests] == [status, 200] and len(spans_at(receiver)) == 5


@both
@pytest.mark.parametrize("form", ["seconds", "date"])
def test_no_retry_comes_before_retry_after(receiver, send, form):
    due = int(time.time()) + 2
    receiver.replies = [(429, {"Retry-After": "1" if form == "seconds" else formatdate(due, usegmt=True)}, b"")]
    send(spans())
    refused, taken = receiver.requests
    assert taken.at >= (refused.at + 1 if form == "seconds" else due) - 0.01


def test_the_last_try_at_exit_does_not_wait_out_a_long_retry_after(receiver):
    receiver.replies = [(429, {"Retry-After": "3600"}, b"")]
    sender = queued(spans())
    assert not sender.flush(0.5) and len(receiver.requests) == 1
    assert sender.flush(10, is_final=True) and len(spans_at(receiver)) == 5


def rejecting(count, reason):
    answer = ExportTraceServiceResponse()
    answer.partial_success.rejected_spans, answer.partial_success.error_message = count, reason
    return answer.SerializeToString()


@both
def test_what_was_taken_in_part_is_not_sent_again(receiver, send):
    receiver.replies = [(200, {}, rejecting(2, "over quota"))]
    send(spans())
    assert sum(span.name == "call" for span in spans_at(receiver)) == 5


def test_rejected_spans_are_logged_and_counted(receiver, caplog):
    receiver.replies = [(200, {}, rejecting(2, "over quota\x1b[2J")), (200, {}, rejecting(1, "over quota"))]
    send_as_loopwatch(spans()).flush(5, is_final=True)
    [line] = warnings(caplog)
    assert line.startswith("Loopwatch lost 2 spans") and line.endswith(r"(over quota\x1b[2J)")
    assert "2 spans" in next(spot.problem for spot in report(spans_at(receiver)).blind_spots if "dropped" in spot.kind)
    assert len(receiver.requests) == 2  # a notice that is rejected brings no notice


def test_what_loopwatch_itself_rejects_is_logged_and_left_for_it_to_count(receiver, caplog):
    receiver.replies = [(200, {"Loopwatch-Grpc-Port": "0"}, rejecting(2, "erased"))]
    send_as_loopwatch(spans()).flush(5, is_final=True)
    assert len(warnings(caplog)) == len(receiver.requests) == 1


def test_a_span_that_is_refused_is_logged_with_the_receivers_words(receiver, caplog):
    receiver.largest = 5000
    send_as_loopwatch(spans(4) + spans(1, text="x" * 9000)).flush(5, is_final=True)
    assert sum(span.name == "call" for span in spans_at(receiver)) == 5
    [line] = warnings(caplog)
    assert "the content of 1 spans" in line and "HTTP 413" in line


def test_spans_wait_whole_for_a_receiver_that_refuses_everything(receiver, caplog):
    receiver.replies = [(400, {}, b"<html><h1>The plain HTTP request was sent to HTTPS port</h1></html>")] * 4
    send_as_loopwatch(spans(text="kept"))
    assert [span.attributes.get("text") for span in spans_at(receiver)] == ["kept"] * 5
    assert "HTTP 400: The plain HTTP request was sent to HTTPS port" in warnings(caplog)[0]


@contextmanager
def over_grpc(variables, answer, **options):
    """Yields the times of all requests, and the spans that were taken. `answer` gets the number of the request."""
    times, taken = [], []

    def export(body, context):
        times.append(time.monotonic())
        reply = answer(len(times), context)
        taken.extend(read_traces(body).spans)
        return reply or b""

    service, _, method = EXPORT[1:].partition("/")
    handler = grpc.method_handlers_generic_handler(service, {method: grpc.unary_unary_rpc_method_handler(export)})
    server = grpc.server(ThreadPoolExecutor(1), [handler], options=list(options.items()))
    variables(PROTOCOL="grpc", ENDPOINT=f"http://127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}")
    server.start()
    try:
        yield times, taken
    finally:
        server.stop(None)


def half_a_second(trailer):
    delay, detail = RetryInfo(retry_delay={"nanos": 500_000_000}), Any()
    detail.Pack(delay)
    value = Status(code=8, details=[detail]) if trailer == "grpc-status-details-bin" else delay
    return [(trailer, value.SerializeToString())] if trailer else []


@pytest.mark.parametrize(
    ("send", "trailer"),
    [
        (send_officially, "google.rpc.retryinfo-bin"),
        (send_as_loopwatch, "google.rpc.retryinfo-bin"),
        (send_as_loopwatch, "grpc-status-details-bin"),
        (send_as_loopwatch, ""),
    ],
)
def test_a_grpc_receiver_that_throttles_costs_no_span(variables, send, trailer):
    def throttle(nth, context):
        if nth <= 2:
            context.set_trailing_metadata(half_a_second(trailer))
            context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, "rate limit exceeded")

    with over_grpc(variables, throttle) as (times, taken):
        send(spans(text="kept"))
    assert [span.attributes.get("text") for span in taken] == ["kept"] * 5
    assert not trailer or all(later - earlier >= 0.49 for earlier, later in pairwise(times))


def test_a_message_that_is_too_large_for_grpc_is_split_and_a_partial_success_is_counted(variables, caplog):
    limit = {"grpc.max_receive_message_length": 25_000}
    with over_grpc(variables, lambda nth, _: rejecting(1, "over quota") if nth == 2 else None, **limit) as (_, taken):
        send_as_loopwatch(spans(text="x" * 9000)).flush(5, is_final=True)
    assert sum("text" in span.attributes for span in taken) == 5
    assert [sent_facts(span.attributes).dropped.spans for span in taken if span.name != "call"] == [1]
    assert "over quota" in warnings(caplog)[0]
