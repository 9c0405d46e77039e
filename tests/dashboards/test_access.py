import grpc
import pytest
from fastapi.testclient import TestClient
from google.protobuf.json_format import ParseDict
from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceRequest
from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import ExportMetricsServiceRequest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from loopwatch_collector.ingest import http as otlp
from loopwatch_collector.ingest.grpc_server import SERVICES, grpc_server
from loopwatch_dashboards.app import build_app
from tests.support.servers import free_port
from tests.support.story import loop
from tests.support.timeline import BASE_URL

TOKENS = {"ingest_token": "write-only", "admin_token": "read-all"}
INGEST, ADMIN = ({"Authorization": f"Bearer {token}"} for token in TOKENS.values())
SILENCE = {"service": "shop", "duration": "1h", "reason": "known"}


def test_the_ingest_token_only_writes_and_the_admin_token_only_reads(start):
    http = start(**TOKENS).http
    for path, document in ("/v1/traces", loop().otlp()), ("/v1/logs", {"resourceLogs": []}):
        answers = [http.post(path, json=document, headers=who) for who in ({}, ADMIN, INGEST)]
        assert [answer.status_code for answer in answers] == [401, 401, 200]
    paths = http.get("/openapi.json", headers=ADMIN).json()["paths"]
    for path, methods in paths.items():
        for method in methods if not path.startswith(("/v1/", "/healthz")) else ():
            assert [http.request(method, path, headers=who).status_code for who in ({}, INGEST)] == [401, 401], path
    assert http.get("/api/stats", headers=ADMIN).json() == {"spans": 8}
    assert http.get("/healthz").json() == {"status": "ok", "problems": []}


def test_grpc_wants_the_ingest_token_and_names_bad_data(start):
    address = f"127.0.0.1:{free_port()}"
    server = grpc_server(start(**TOKENS).service.receiver, address)
    server.start()

    def export(body, token):
        try:
            channel.unary_unary(f"/{SERVICES['traces']}/Export")(body, metadata=[("authorization", f"Bearer {token}")])
        except grpc.RpcError as error:
            return error.code().name
        return "OK"

    with grpc.insecure_channel(address) as channel:
        answers = [export(b"", "read-all"), export(b"", "write-only"), export(b"\xff", "write-only")]
    server.stop(None)
    assert answers == ["UNAUTHENTICATED", "OK", "INVALID_ARGUMENT"]


def test_a_login_opens_the_pages_and_leads_back(start):
    server = start(**TOKENS)
    assert server.http.get("/traces?sort=cost").headers["location"] == "/login?next=%2Ftraces%3Fsort%3Dcost"
    assert server.http.post("/login", data={"token": "write-only"}).status_code == 401
    response = server.http.post("/login", data={"token": "read-all", "next": "/traces?sort=cost"})
    cookie = response.headers["set-cookie"]
    assert response.headers["location"] == "/traces?sort=cost"
    assert "HttpOnly" in cookie and "SameSite=lax" in cookie and "read-all" not in cookie
    assert "Log out" in server.page("/traces")
    assert server.http.post("/silences", data=SILENCE, headers={"Origin": "http://example.com"}).status_code == 403

    server.restart(**TOKENS | {"admin_token": "a new one"})
    assert server.http.get("/traces", headers={"Cookie": cookie.partition(";")[0]}).status_code == 303


def log_in(server):
    cookie = server.http.post("/login", data={"token": "read-all"}).headers["set-cookie"].partition(";")[0]
    server.http.cookies.clear()
    return {"Cookie": cookie}


def test_logging_out_ends_that_session_on_every_server_and_no_other(start):
    server, second = start(**TOKENS, retention={"content_days": 1, "facts_days": 1}), start(**TOKENS)
    mine, theirs = log_in(server), log_in(server)
    assert second.http.get("/api/alerts", headers=mine).status_code == 200
    assert server.http.post("/logout", headers=mine).headers["location"] == "/login"
    server.http.post("/logout", headers=log_in(server))
    server.wait(90 * 86_400).alerting.expire()
    server.restart(**TOKENS)

    respelled = {"Cookie": mine["Cookie"] + "="}  # the same signature to a base64 decoder
    for http in (server.http, second.http):
        for ended in (mine, respelled):
            assert http.get("/api/alerts", headers=ended).status_code == 401
            assert http.get("/", headers=ended).headers["location"].startswith("/login")
            refused = http.post("/silences", data=SILENCE, headers=ended)
            assert refused.status_code == 401 and "Log in" in refused.text
        assert http.get("/api/silences", headers=theirs).json() == {"silences": []}
    assert server.http.get("/api/alerts", headers=log_in(server)).status_code == 200


WRONG_PATHS = [
    "/",
    "/v1",
    "/v1/traces/",
    "//v1/traces",
    "/v1/metrics",
    "/v1/traces/v1/traces",
    "/V1/TRACES",
    "/otlp/v1/traces",
    "/login",
    "/logout",
    "/login/",
    "/healthz",
    "/metrics",
    "/alerts/",
    "/silences",
    "/static/v1/traces",
    "/api",
    "/api/v1/traces",
    "/api/silences/",
]


@pytest.mark.parametrize("tokens", [{}, TOKENS], ids=["open", "tokens"])
def test_a_post_to_a_wrong_path_is_refused_with_the_right_one(start, tokens):
    server = start(**tokens)
    bodies = [
        {"json": loop().otlp()},
        {"content": b"", "headers": {"Content-Type": otlp.PROTOBUF}},
        {"content": b"x" * 2**21, "headers": {"Content-Type": otlp.PROTOBUF}},
    ]
    for path in WRONG_PATHS:
        for body in bodies:
            for who in ({}, INGEST, ADMIN):
                answer = server.http.post(BASE_URL + path, **body | {"headers": body.get("headers", {}) | who})
                assert answer.status_code == 404 and b"/v1/traces" in answer.content, path


SPAN = {"traceId": "A" * 21 + "Q==", "spanId": "A" * 10 + "E=", "startTimeUnixNano": "1"}
SIGNALS = {
    "traces": (ExportTraceServiceRequest, {"resourceSpans": [{"scopeSpans": [{"spans": [SPAN]}]}]}),
    "logs": (ExportLogsServiceRequest, {"resourceLogs": [{"scopeLogs": [{"logRecords": [{"timeUnixNano": "1"}]}]}]}),
    "metrics": (
        ExportMetricsServiceRequest,
        {"resourceMetrics": [{"scopeMetrics": [{"metrics": [{"name": "calls", "gauge": {}}]}]}]},
    ),
}


def test_data_at_the_path_of_another_signal_is_refused(start):
    http = start().http
    for signal, (kind, document) in SIGNALS.items():
        protobuf = {
            "content": ParseDict(document, kind()).SerializeToString(),
            "headers": {"Content-Type": otlp.PROTOBUF},
        }
        for path in otlp.PATHS:
            for body in ({"json": document}, protobuf):
                answer = http.post(path, **body)
                expected = (200, False) if path.endswith(signal) else (400, True)
                assert (answer.status_code, b"send spans to /v1/traces" in answer.content) == expected, (signal, path)


def test_every_answer_to_spans_names_the_grpc_port(start):
    server, empty = start(**TOKENS), {"Content-Type": otlp.PROTOBUF}
    site = server.http.app.state.site
    http = TestClient(
        build_app(site, otlp.router(server.service.receiver, 14317), server.service.receiver.admits), BASE_URL
    )
    answers = [
        http.post("/v1/traces", headers=empty | INGEST),
        http.post("/v1/traces", headers=empty | INGEST, content=b"\xff"),
        http.post("/v1/traces", headers=empty),
        http.get("/v1/traces"),
        http.post("/v1/traces", headers=INGEST, content=b"text"),
    ]
    assert [answer.status_code for answer in answers] == [200, 400, 401, 405, 415]
    assert {answer.headers["Loopwatch-Grpc-Port"] for answer in answers} == {"14317"}
    foreign = start(grpc_port=0).http.post("/v1/traces", headers=empty | {"Host": "example.com"})
    assert (foreign.status_code, foreign.headers["Loopwatch-Grpc-Port"]) == (403, "0")


@pytest.mark.parametrize("elsewhere", ["//example.com", "https://example.com", "/\\example.com", "/\t/example.com"])
def test_a_login_leads_to_no_other_site(start, elsewhere):
    assert start(**TOKENS).http.post("/login", data={"token": "read-all", "next": elsewhere}).headers["location"] == "/"


def test_without_tokens_only_loopback_names_are_answered(start):
    http = start().http
    for host in ("example.com", "127.0.0.1.example.com:4318", "localhost.example.com"):
        assert http.get("/api/alerts", headers={"Host": host}).status_code == 403
        assert http.post("/v1/traces", json={}, headers={"Host": host}).status_code == 403
    for host in ("localhost", "127.0.0.1:4318", "[::1]:4318", "[::1]"):
        assert http.get("/api/alerts", headers={"Host": host}).status_code == 200


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Origin": "http://example.com"}, 403),
        ({"Origin": "http://localhost:9999"}, 403),
        ({"Origin": "null"}, 403),
        ({"Sec-Fetch-Site": "same-site"}, 403),
        ({"Origin": "http://localhost:4318"}, 303),
        ({}, 303),
    ],
)
def test_a_post_from_another_site_is_refused(start, headers, status):
    assert start().http.post("/silences", data=SILENCE, headers=headers).status_code == status


def test_pages_have_a_strict_content_security_policy_and_bodies_a_limit(start):
    http = start().http
    policy = http.get("/").headers["content-security-policy"]
    assert "default-src 'none'" in policy and "unsafe" not in policy
    assert http.post("/login", content=b"x" * (2**20 + 1)).status_code == 413
    for path, kind in ("/login", "application/x-www-form-urlencoded"), ("/api/silences", "application/json"):
        assert http.post(path, content=iter([b"x" * 2**19] * 3), headers={"Content-Type": kind}).status_code == 413
