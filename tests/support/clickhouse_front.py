"""Enough of ClickHouse's HTTP interface, over chDB, for the real HTTP client: python clickhouse_front.py DIR PORT"""

import base64
import email
import re
import socket
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlsplit

USER, PASSWORD = "loopwatch", "p4ss/w0rd"
TRANSPORT = {"query", "database", "query_id", "wait_end_of_query", "client_protocol_version", "enable_http_compression"}
TRANSPORT |= {"send_progress_in_http_headers", "http_headers_progress_interval_ms", "buffer_size", "session_id"}


class Front(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    sessions = {}  # by their settings
    lock = threading.Lock()

    def do_POST(self):
        fields, body = dict(parse_qsl(urlsplit(self.path).query)), self.read_body()
        if self.headers.get_content_maintype() == "multipart":
            form = email.message_from_bytes(f"Content-Type: {self.headers['Content-Type']}\r\n\r\n".encode() + body)
            parts = form.get_payload()
            fields |= {
                p.get_param("name", header="content-disposition"): p.get_payload(decode=True).decode() for p in parts
            }
            body = b""
        if self.headers.get("Authorization") != "Basic " + base64.b64encode(f"{USER}:{PASSWORD}".encode()).decode():
            return self.reply(403, b"Code: 516. DB::Exception: Authentication failed. (AUTHENTICATION_FAILED)")
        try:
            return self.reply(200, self.execute(fields, body))
        except RuntimeError as error:
            return self.reply(500, str(error).encode())

    def read_body(self):
        if self.headers.get("Transfer-Encoding") != "chunked":
            return self.rfile.read(int(self.headers.get("Content-Length", 0)))
        chunks = []
        while size := int(self.rfile.readline(), 16):
            chunks.append(self.rfile.read(size + 2)[:-2])
        self.rfile.readline()
        return b"".join(chunks)

    def execute(self, fields, body):
        import chdb

        parameters = {name[6:]: value for name, value in fields.items() if name.startswith("param_")}
        settings = sorted(
            pair for pair in fields.items() if pair[0] not in TRANSPORT and not pair[0].startswith("param_")
        )
        statement = fields.get("query", "").encode() + b"\n" * bool(body and "query" in fields) + body
        with self.lock, tempfile.NamedTemporaryFile() as data:
            if (session := self.sessions.get(str(settings))) is None:
                session = self.sessions[str(settings)] = chdb.connect(sys.argv[1])
                if settings:
                    session.query("SET " + ", ".join(f"{name} = '{value}'" for name, value in settings))
            if insert := re.match(rb"(INSERT INTO \S+)\s+FORMAT (\w+)\n", statement):
                data.write(statement[insert.end() :])
                data.flush()
                statement = b"%s FROM INFILE '%s' FORMAT %s" % (insert[1], data.name.encode(), insert[2])
            form = re.search(rb"\bFORMAT (\w+)\s*$", statement)
            return session.query(
                statement.decode(), form[1].decode() if form else "TabSeparated", params=parameters
            ).bytes()

    def reply(self, status, body):
        self.send_response(status)
        if code := re.match(rb"Code: (\d+)", body if status != 200 else b""):
            self.send_header("X-ClickHouse-Exception-Code", code[1].decode())
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *args):
        pass


@contextmanager
def running_front(folder, port=None):
    """Yields the value for LOOPWATCH_CLICKHOUSE_URL."""
    if port is None:
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
    process = subprocess.Popen([sys.executable, __file__, str(folder), str(port)])
    try:
        while process.poll() is None:
            with socket.socket() as probe:
                if probe.connect_ex(("127.0.0.1", port)) == 0:
                    break
            time.sleep(0.05)
        yield f"http://{USER}:{PASSWORD.replace('/', '%2F')}@127.0.0.1:{port}/default"
    finally:
        process.kill()
        process.wait()


if __name__ == "__main__":
    import chdb

    with chdb.connect(sys.argv[1]):
        ThreadingHTTPServer(("127.0.0.1", int(sys.argv[2])), Front).serve_forever()
