"""A local stand-in for Slack or a webhook, which records what it is sent."""

import json
import threading
import time
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


@dataclass
class Received:
    """One request, and the status that it was answered with."""

    at: float
    headers: dict
    body: bytes
    status: int

    @property
    def json(self):
        return json.loads(self.body)


class Receiver:
    """An HTTP server that records every POST. Tests set its attributes to make it fail or hang."""

    def __init__(self, tls=None):
        self.requests = []
        self.replies = []  # (status, headers, body) for the next requests; then `status`
        self.status = 200
        self.largest = float("inf")  # bytes; a larger request gets a 413
        self.gate = threading.Event()  # while it is cleared, every request hangs
        self.gate.set()
        receiver = self

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                body = self.rfile.read(int(self.headers["Content-Length"]))
                receiver.gate.wait()
                status, headers, reply = receiver.replies.pop(0) if receiver.replies else (receiver.status, {}, b"")
                status = 413 if len(body) > receiver.largest else status
                sent = {name.lower(): value for name, value in self.headers.items()}
                receiver.requests.append(Received(time.time(), sent, body, status))
                self.send_response(status)
                for name, value in {**headers, "Content-Length": str(len(reply))}.items():
                    self.send_header(name, value)
                self.end_headers()
                self.wfile.write(reply)

            def log_message(self, *args):
                pass

        self._server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        if tls:
            self._server.socket = tls.wrap_socket(self._server.socket, server_side=True)
        self.address = f"{'https' if tls else 'http'}://127.0.0.1:{self._server.server_port}"
        self.url = f"{self.address}/services/T000/s3cr3tPath"
        threading.Thread(target=self._server.serve_forever, args=[0.01], daemon=True).start()

    @property
    def messages(self):
        return [request.json for request in self.requests if request.status == 200]

    @property
    def alerts(self):
        return [alert for message in self.messages for alert in message["alerts"]]

    def __enter__(self):
        return self

    def __exit__(self, *details):
        self.gate.set()
        self._server.shutdown()
        self._server.server_close()
