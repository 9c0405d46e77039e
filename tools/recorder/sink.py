"""An OTLP/HTTP receiver. The one in the scripted model accepts neither logs nor Node's chunked bodies."""

import threading
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


@dataclass(frozen=True)
class Export:
    is_json: bool
    body: bytes


class Sink(ThreadingHTTPServer):
    def __init__(self) -> None:
        super().__init__(("127.0.0.1", 0), ExportHandler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.exports_by_signal: defaultdict[str, list[Export]] = defaultdict(list)


class ExportHandler(BaseHTTPRequestHandler):
    server: Sink

    def do_POST(self) -> None:
        content_type = self.headers["Content-Type"]
        export = Export("json" in content_type, self.read_body())
        self.server.exports_by_signal[self.path.removeprefix("/v1/")].append(export)
        self.send_response(200)
        self.send_header("Content-Type", content_type)
        self.end_headers()
        self.wfile.write(b"{}" if export.is_json else b"")

    def read_body(self) -> bytes:
        if "Content-Length" in self.headers:
            return self.rfile.read(int(self.headers["Content-Length"]))
        body = b""
        while size := int(self.rfile.readline(), 16):
            body += self.rfile.read(size)
            self.rfile.readline()
        self.rfile.readline()
        return body

    def log_message(self, format: str, *args: object) -> None:
        pass


@contextmanager
def running_sink() -> Iterator[Sink]:
    with Sink() as sink:
        threading.Thread(target=sink.serve_forever, daemon=True).start()
        try:
            yield sink
        finally:
            sink.shutdown()
