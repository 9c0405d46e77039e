import grpc
import pytest

from loopwatch_collector.otlp.grpc_server import SERVICES, grpc_server
from tests.support.servers import free_port
from tests.support.story import loop

TOKENS = {"ingest_token": "write-only", "admin_token": "read-all"}
INGEST, ADMIN = ({"Authorization": f"Bearer {token}"} for token in TOKENS.values())
SILENCE = {"service": "shop", "duration": "1h", "reason": "known"}


def test_the_ingest_token_only_writes_and_the_admin_token_only_reads(start):
    http = start(**TOKENS).http
    for path in ("/v1/traces", "/v1/logs"):
        assert [http.post(path, json=loop().otlp(), headers=who).status_code for who in ({}, ADMIN, INGEST)] == [
            401,
            401,
            200,
        ]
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
