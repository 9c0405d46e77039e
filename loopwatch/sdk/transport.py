"""Sends one OTLP request, over HTTP or gRPC.

The SDK's exporters take only live spans, and report every failure alike. The backlog holds encoded spans, and must tell
a server that is down from one that will never accept them.
"""

import gzip
import json
import os
import re
import time
import zlib
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from email.utils import mktime_tz, parsedate_tz
from enum import Enum, auto
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

from google.protobuf.message import DecodeError
from google.rpc.error_details_pb2 import RetryInfo
from google.rpc.status_pb2 import Status
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceResponse
from opentelemetry.util.re import parse_env_headers

from loopwatch.terminal import escape_controls
from loopwatch_collector.extract.subjects import BUDGETS_HEADER
from loopwatch_collector.model.orders import ORDERS_PATH
from loopwatch_collector.model.span import GRPC_PORT_HEADER

if TYPE_CHECKING:
    import requests

LOCAL_HTTP, LOCAL_GRPC = "http://localhost:4318", "http://localhost:4317"
EXPORT = "/opentelemetry.proto.collector.trace.v1.TraceService/Export"
CONNECT_TIMEOUT = 3
SEND_TIMEOUT = 30  # seconds; the server gives up on an insert before that
MAX_REASON_LENGTH = 200
COMPRESSORS: dict[str, Callable[[bytes, int], bytes]] = {"gzip": gzip.compress, "deflate": zlib.compress}
# gRPC has one code for "too large" and "slow down". These are the words of its libraries, and of Loopwatch.
_TOO_LARGE = re.compile(r"larger than max|exceeds (?:the )?max|too large|at most", re.IGNORECASE)


class SendResult(Enum):
    """What became of a request, which decides whether it is sent again."""

    TAKEN = auto()
    UNAVAILABLE = auto()  # also a wrong token or address, which someone may yet put right on the server
    REFUSED = auto()  # too large or malformed
    CRASHED = auto()  # the server failed on it, and might not on others


@dataclass(frozen=True)
class SendResponse:
    """The server's answer to one request."""

    result: SendResult
    cause: str = ""  # for a log line
    retry_after: float = 0.0  # seconds
    rejected: int = 0  # spans of a request that was taken in part
    is_from_loopwatch: bool = False


@dataclass(frozen=True)
class Destination:
    """The address and credentials that spans are sent with."""

    url: str
    is_grpc: bool = False
    headers: dict[str, str] = field(default_factory=dict, hash=False, repr=False)
    credentials: Any = field(default=None, compare=False)  # a `requests` session, or gRPC's
    is_loopwatch: bool = field(default=False, compare=False)  # OTEL_EXPORTER_OTLP_* may name any vendor

    @property
    def server(self) -> str:
        return server_at(self.url)


def server_at(endpoint: str) -> str:
    """Normalises an address for comparison: no scheme, default port or signal path, and one spelling of loopback."""
    address = re.sub(r"^https?://(?:[^/]*@)?|/+v1/(?:traces|logs)/?$|/$|:(?:80|443)(?=/|$)", "", endpoint.lower())
    return re.sub(r"^(?:127\.0\.0\.1|\[::1\]|0\.0\.0\.0)(?=[:/]|$)", "localhost", address)


def setting(name: str) -> str:
    return os.environ.get(f"OTEL_EXPORTER_OTLP_TRACES_{name}") or os.environ.get(f"OTEL_EXPORTER_OTLP_{name}", "")


def ingest_token() -> str:
    return os.environ.get("LOOPWATCH_INGEST_TOKEN", "").strip()


def destination(endpoint: str | None) -> Destination:
    """The given endpoint, or else the one in the standard OTEL_EXPORTER_OTLP_* variables."""
    headers = dict(parse_env_headers(setting("HEADERS"), liberal=True))
    if endpoint and setting("ENDPOINT") and server_at(setting("ENDPOINT")) != server_at(endpoint):
        headers = {}  # they are another backend's keys
    if (token := ingest_token()) and (endpoint or "authorization" not in headers):
        headers["authorization"] = f"Bearer {token}"
    is_loopwatch = bool(endpoint) or not setting("ENDPOINT")
    if not endpoint and setting("PROTOCOL") == "grpc":
        import grpc

        url = setting("ENDPOINT") or LOCAL_GRPC
        is_plain = url.startswith("http://") or (setting("INSECURE").lower() == "true" and "://" not in url)
        files = map(setting, ("CERTIFICATE", "CLIENT_KEY", "CLIENT_CERTIFICATE"))
        keys = (Path(file).read_bytes() if file else None for file in files)
        return Destination(url, True, headers, None if is_plain else grpc.ssl_channel_credentials(*keys), is_loopwatch)
    if not endpoint and (whole := os.environ.get("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT")):
        return Destination(whole, False, headers)
    base = (endpoint or setting("ENDPOINT") or LOCAL_HTTP).strip().rstrip("/").removesuffix("/v1/traces")
    return Destination(f"{'' if '://' in base else 'http://'}{base}/v1/traces", False, headers, None, is_loopwatch)


@cache
def session_class() -> "type[requests.Session]":
    """Imported late: if gevent patches `ssl` afterwards, every HTTPS request of the application fails."""
    import requests

    return requests.Session


class HttpTransport:
    """An HTTP connection to the server. A forked child must make its own, or the two would share a socket."""

    def __init__(self, to: Destination) -> None:
        self._url, self._session = to.url, session_class()()
        self._orders_url = to.url.removesuffix("/v1/traces") + ORDERS_PATH
        session, certificate, key = self._session, setting("CLIENT_CERTIFICATE"), setting("CLIENT_KEY")
        session.verify = setting("CERTIFICATE") or True
        session.cert = (certificate, key) if certificate and key else certificate or None
        for name in ("verify", "cert", "auth", "proxies") if to.credentials else ():
            setattr(session, name, getattr(to.credentials, name))
        session.headers.update((to.credentials.headers if to.credentials else {}), **to.headers)
        if "authorization" in session.headers and not session.auth and not urlsplit(to.url).username:
            session.auth = lambda request: request  # with none, `requests` puts a login from .netrc in its place
        self._encoding = str(session.headers.pop("content-encoding", setting("COMPRESSION"))).strip().lower()
        # Read once: `requests` would search the environment for proxies on each request. Passing `verify` keeps
        # REQUESTS_CA_BUNDLE from overriding the session's certificate.
        self._settings = session.merge_environment_settings(to.url, {}, None, session.verify, None)

    def send(self, body: bytes) -> SendResponse:
        try:
            answer = self._post(body, SEND_TIMEOUT)
        except OSError as error:  # its text may quote a password in the address
            return SendResponse(SendResult.UNAVAILABLE, f"no answer: {type(error).__name__}")
        status = answer.status_code
        if status < 300:
            return _taken(answer.content, GRPC_PORT_HEADER in answer.headers)
        if status in (400, 413):
            return SendResponse(SendResult.REFUSED, _cause(f"HTTP {status}", _reason_in(answer)))
        result = SendResult.CRASHED if status == 500 else SendResult.UNAVAILABLE
        hint = "; check LOOPWATCH_INGEST_TOKEN" if status in (401, 403) else ""
        return SendResponse(result, f"HTTP {status}{hint}", _seconds_until(answer.headers.get("retry-after", "")))

    def grpc_port(self) -> int | None:
        """The server's gRPC port, or None if it doesn't say."""
        try:
            return int(self._post(b"", 2).headers[GRPC_PORT_HEADER])
        except (OSError, KeyError, ValueError):
            return None

    def is_loopwatch(self) -> bool | None:
        """Whether the server answers an empty request as Loopwatch does. None while it is down."""
        try:
            answer = self._post(b"", 2)
        except OSError:
            return None
        return GRPC_PORT_HEADER in answer.headers or (None if answer.status_code >= 500 else False)

    def orders(self, service: str, known: str, wait: int) -> "requests.Response":
        query = {"service": service, "known": known, "wait": str(wait), "changes": "1"}
        return self._request("GET", self._orders_url, params=query, timeout=(CONNECT_TIMEOUT, wait + 10))

    def orders_of_many(self, known: Mapping[str, str]) -> "requests.Response":
        return self._request("POST", self._orders_url, json=known, timeout=(CONNECT_TIMEOUT, 10))

    def budgeted_attributes(self) -> tuple[str, ...] | None:
        """The attributes that the server's budgets group by. None while it is down."""
        try:
            answer = self._post(b"", 1)
            return tuple(map(str, json.loads(answer.headers.get(BUDGETS_HEADER, "[]")))) if answer.ok else None
        except (OSError, ValueError, TypeError):
            return None

    def _post(self, body: bytes, timeout: float) -> "requests.Response":
        headers = {"content-type": "application/x-protobuf"}
        # A plain body names no encoding: the OpenTelemetry Collector refuses "identity".
        if compress := COMPRESSORS.get(self._encoding):
            body, headers["content-encoding"] = compress(body, 1), self._encoding
        return self._request("POST", self._url, data=body, headers=headers, timeout=timeout)

    def _request(
        self, method: str, url: str, timeout: float | tuple[float, float], **options: Any
    ) -> "requests.Response":
        import requests

        request = self._session.prepare_request(requests.Request(method, url, **options))
        return self._session.send(request, timeout=timeout, allow_redirects=False, **self._settings)


class GrpcTransport:
    """A gRPC connection to the server."""

    def __init__(self, to: Destination) -> None:
        import grpc

        target = urlsplit(to.url).netloc or to.url
        options = [("grpc.max_reconnect_backoff_ms", 5000)]  # its own would reach two minutes
        compression = grpc.Compression.Gzip if setting("COMPRESSION").strip().lower() == "gzip" else None
        channel = (
            grpc.secure_channel(target, to.credentials, options, compression)
            if to.credentials
            else grpc.insecure_channel(target, options, compression)
        )
        self._export: Any = channel.unary_unary(EXPORT)
        self._metadata = tuple((name.lower(), value) for name, value in to.headers.items())

    def send(self, body: bytes) -> SendResponse:
        import grpc

        try:
            answer, call = self._export.with_call(body, timeout=SEND_TIMEOUT, metadata=self._metadata)
        except grpc.RpcError as error:
            trailers: Any = error.trailing_metadata()
            return _grpc_failure(error.code().name, error.details() or "", dict(trailers or ()))
        return _taken(answer, GRPC_PORT_HEADER.lower() in dict(call.trailing_metadata() or ()))


def _taken(body: bytes, is_from_loopwatch: bool) -> SendResponse:
    try:
        partial = ExportTraceServiceResponse.FromString(body).partial_success
    except DecodeError:  # some receivers answer "OK" or "{}"
        return SendResponse(SendResult.TAKEN)
    reason = escape_controls(partial.error_message[:MAX_REASON_LENGTH])
    return SendResponse(SendResult.TAKEN, reason, rejected=partial.rejected_spans, is_from_loopwatch=is_from_loopwatch)


def _cause(status: str, reason: str) -> str:
    return f"{status}: {escape_controls(reason[:MAX_REASON_LENGTH])}" if reason else status


def _reason_in(answer: "requests.Response") -> str:
    if "protobuf" in answer.headers.get("content-type", ""):
        with suppress(DecodeError):
            return str(Status.FromString(answer.content).message)
    return " ".join(re.sub(r"<[^>]*>", " ", answer.text[:2000]).split())  # a proxy answers with a page


def _seconds_until(retry_after: str) -> float:
    """The header holds a number of seconds or a date."""
    if re.fullmatch(r"[0-9]+(?:\.[0-9]+)?", retry_after):
        return float(retry_after)
    return mktime_tz(date) - time.time() if (date := parsedate_tz(retry_after)) else 0.0


def _grpc_failure(code: str, reason: str, trailers: Mapping[str, Any]) -> SendResponse:
    delay = _retry_delay(trailers)
    if code == "INVALID_ARGUMENT" or (code == "RESOURCE_EXHAUSTED" and delay is None and _TOO_LARGE.search(reason)):
        return SendResponse(SendResult.REFUSED, _cause(code, reason))
    return SendResponse(
        SendResult.CRASHED if code in ("UNKNOWN", "INTERNAL") else SendResult.UNAVAILABLE, code, delay or 0.0
    )


def _retry_delay(trailers: Mapping[str, Any]) -> float | None:
    """OTLP has it among the details of the status. The Python exporter looks for a trailer of its own."""
    with suppress(DecodeError):
        details = Status.FromString(trailers.get("grpc-status-details-bin", b"")).details
        among_details = next((detail.value for detail in details if detail.Is(RetryInfo.DESCRIPTOR)), None)
        if (found := trailers.get("google.rpc.retryinfo-bin", among_details)) is not None:
            return float(RetryInfo.FromString(found).retry_delay.ToNanoseconds() / 1e9)
    return None
