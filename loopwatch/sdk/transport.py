"""One OTLP request, over HTTP or gRPC.

The SDK's exporters take only live spans and answer only "failed". A backlog holds encoded ones, and must know a
server that is down from one that will never take them.
"""

import gzip
import json
import os
import re
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

from opentelemetry.util.re import parse_env_headers

from loopwatch_collector.extract.subjects import BUDGETS_HEADER
from loopwatch_collector.model.orders import ORDERS_PATH

if TYPE_CHECKING:
    import requests

LOCAL_HTTP, LOCAL_GRPC = "http://localhost:4318", "http://localhost:4317"
EXPORT = "/opentelemetry.proto.collector.trace.v1.TraceService/Export"
GRPC_PORT_HEADER = "Loopwatch-Grpc-Port"
CONNECT_TIMEOUT = 3
TIMEOUT = 30  # seconds; the server gives up on an insert before that


class Verdict(Enum):
    TAKEN = auto()
    UNAVAILABLE = auto()  # also a wrong token or address, which someone may yet put right on the server
    REFUSED = auto()  # too large or malformed
    CRASHED = auto()  # the server failed on it, and might not on others


@dataclass(frozen=True)
class Destination:
    url: str
    is_grpc: bool = False
    headers: dict[str, str] = field(default_factory=dict, hash=False, repr=False)
    credentials: Any = field(default=None, compare=False)  # a `requests` session, or gRPC's
    is_loopwatch: bool = field(default=False, compare=False)  # OTEL_EXPORTER_OTLP_* may name any vendor

    @property
    def server(self) -> str:
        return server_at(self.url)


def server_at(endpoint: str) -> str:
    """Without the scheme, the usual port and the signal's path, and with one spelling for loopback."""
    address = re.sub(r"^https?://(?:[^/]*@)?|/+v1/(?:traces|logs)/?$|/$|:(?:80|443)(?=/|$)", "", endpoint.lower())
    return re.sub(r"^(?:127\.0\.0\.1|\[::1\]|0\.0\.0\.0)(?=[:/]|$)", "localhost", address)


def setting(name: str) -> str:
    return os.environ.get(f"OTEL_EXPORTER_OTLP_TRACES_{name}") or os.environ.get(f"OTEL_EXPORTER_OTLP_{name}", "")


def ingest_token() -> str:
    return os.environ.get("LOOPWATCH_INGEST_TOKEN", "").strip()


def destination(endpoint: str | None) -> Destination:
    """As the standard OTEL_EXPORTER_OTLP_* variables say, unless an endpoint is given."""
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


class OverHttp:
    """For one process: a forked child makes its own, or the two would share a socket."""

    def __init__(self, to: Destination) -> None:
        self._url, self._session = to.url, session_class()()
        self._gzips = setting("COMPRESSION").strip().lower() in ("gzip", "deflate")
        certificate, key = setting("CLIENT_CERTIFICATE"), setting("CLIENT_KEY")
        self._session.verify = setting("CERTIFICATE") or True
        self._session.cert = (certificate, key) if certificate and key else certificate or None
        for name in ("verify", "cert", "auth", "proxies") if to.credentials else ():
            setattr(self._session, name, getattr(to.credentials, name))
        self._session.headers.update((to.credentials.headers if to.credentials else {}), **to.headers)
        self._session.headers["content-type"] = "application/x-protobuf"
        self._session.headers["content-encoding"] = "gzip" if self._gzips else "identity"

    def send(self, body: bytes) -> tuple[Verdict, str]:
        try:
            status = self._post(body, TIMEOUT).status_code
        except OSError as error:  # its text may quote a password in the address
            return Verdict.UNAVAILABLE, f"no answer: {type(error).__name__}"
        verdicts = {400: Verdict.REFUSED, 413: Verdict.REFUSED, 500: Verdict.CRASHED}
        hint = "; check LOOPWATCH_INGEST_TOKEN" if status in (401, 403) else ""
        return Verdict.TAKEN if status < 300 else verdicts.get(status, Verdict.UNAVAILABLE), f"HTTP {status}{hint}"

    def grpc_port(self) -> int | None:
        """Where the same server takes gRPC. None while it doesn't say."""
        try:
            return int(self._post(b"", 2).headers[GRPC_PORT_HEADER])
        except (OSError, KeyError, ValueError):
            return None

    def is_loopwatch(self) -> bool | None:
        """By its answer to an empty request. None while it is down."""
        try:
            answer = self._post(b"", 2)
        except OSError:
            return None
        return GRPC_PORT_HEADER in answer.headers or (None if answer.status_code >= 500 else False)

    def orders(self, service: str, known: str, wait: int) -> "requests.Response":
        url = self._url.removesuffix("/v1/traces") + ORDERS_PATH
        query = {"service": service, "known": known, "wait": str(wait)}
        return self._session.get(url, params=query, timeout=(CONNECT_TIMEOUT, wait + 10), allow_redirects=False)

    def budgeted_attributes(self) -> tuple[str, ...] | None:
        """Those that the server's budgets go by. None while it is down."""
        try:
            answer = self._post(b"", 1)
            return tuple(map(str, json.loads(answer.headers.get(BUDGETS_HEADER, "[]")))) if answer.ok else None
        except (OSError, ValueError, TypeError):
            return None

    def _post(self, body: bytes, timeout: float) -> "requests.Response":
        body = gzip.compress(body, 1) if self._gzips else body
        return self._session.post(self._url, body, timeout=timeout, allow_redirects=False)


class OverGrpc:
    def __init__(self, to: Destination) -> None:
        import grpc

        target = urlsplit(to.url).netloc or to.url
        options = [("grpc.max_reconnect_backoff_ms", 5000)]  # its own would reach two minutes
        channel = (
            grpc.secure_channel(target, to.credentials, options)
            if to.credentials
            else grpc.insecure_channel(target, options)
        )
        self._export: Any = channel.unary_unary(EXPORT)
        self._metadata = tuple((name.lower(), value) for name, value in to.headers.items())

    def send(self, body: bytes) -> tuple[Verdict, str]:
        import grpc

        try:
            self._export(body, timeout=TIMEOUT, metadata=self._metadata)
        except grpc.RpcError as error:
            code = error.code().name
            verdicts = {"INVALID_ARGUMENT": Verdict.REFUSED, "RESOURCE_EXHAUSTED": Verdict.REFUSED}
            return (verdicts | {"UNKNOWN": Verdict.CRASHED}).get(code, Verdict.UNAVAILABLE), code
        return Verdict.TAKEN, ""
