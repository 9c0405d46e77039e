"""Enough of ClickHouse's HTTP interface, over chDB, for the real HTTP client: python clickhouse_front.py DIR PORT

GRANT statements may follow. chDB enforces them itself, except on system tables. DIR/server.xml configures it.
"""

import base64
import email
import os
import re
import socket
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qsl, urlsplit

import httpx

from loopwatch_collector.store.database import EMBEDDED_SETTINGS

USER, PASSWORD = "loopwatch", "p4ss/w0rd"
# A folder that holds the chDB of the oldest ClickHouse that Loopwatch runs on. `make test-lts` sets it.
LTS_ENGINE = os.environ.get("LOOPWATCH_TEST_LTS_ENGINE")
TRANSPORT = {"query", "database", "query_id", "wait_end_of_query", "client_protocol_version", "enable_http_compression"}
TRANSPORT |= {"send_progress_in_http_headers", "http_headers_progress_interval_ms", "buffer_size", "session_id"}
# Of the system tables that ClickHouse's ContextAccess.cpp opens to every user, those that a client may want.
OPEN_TO_ALL = {"one", "databases", "tables", "columns", "settings", "functions", "time_zones"}
CONFIG = """<clickhouse>
    <users_config>{users}</users_config>
    <max_partition_size_to_drop>1</max_partition_size_to_drop>
</clickhouse>"""
USERS = """<clickhouse><profiles><default/></profiles><users><default>
    <password/><networks><ip>::/0</ip></networks><profile>default</profile><grants>{grants}</grants>
</default></users></clickhouse>"""


class Front(BaseHTTPRequestHandler):
    """Answers ClickHouse's HTTP requests from chDB."""

    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    sessions = {}  # by their settings
    lock = threading.Lock()
    connection_string, grants = "", ()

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
        for table in re.findall(r"\bsystem\.(\w+)", statement[:10_000].decode(errors="replace")) if self.grants else ():
            if table not in OPEN_TO_ALL and f"GRANT SELECT ON system.{table}" not in self.grants:
                raise RuntimeError(
                    f"Code: 497. DB::Exception: Not enough privileges on system.{table}. (ACCESS_DENIED)"
                )
        with self.lock, tempfile.NamedTemporaryFile() as data:
            if (session := self.sessions.get(str(settings))) is None:
                session = self.sessions[str(settings)] = chdb.connect(self.connection_string)
                given = EMBEDDED_SETTINGS | dict(settings)
                session.query("SET " + ", ".join(f"{name} = '{value}'" for name, value in given.items()))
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


class Relay(Front):
    """A proxy that lets a test delay, fail or rewrite queries."""

    def do_POST(self):
        body = self.read_body()
        fields = dict(parse_qsl(urlsplit(self.path).query))
        text = fields.get("query", "") + body[:10_000].decode(errors="replace")
        if not (answer := self.server.intercept(text, fields)):
            headers = {name: self.headers[name] for name in ("Authorization", "Content-Type") if name in self.headers}
            response = self.server.onward.post(self.path, content=body, headers=headers)
            answer = self.server.rewrite(text, fields, (response.status_code, response.content))
        self.reply(*answer)


@contextmanager
def relaying(url):
    """A proxy in front of the server at `url`.

    Set its `intercept(text, settings)` to delay a query or answer it with (status, body). Set `rewrite(text, settings,
    answer)` to change the server's answer.
    """
    parts = urlsplit(url)
    login, _, address = parts.netloc.rpartition("@")
    with (
        ThreadingHTTPServer(("127.0.0.1", 0), Relay) as relay,
        httpx.Client(base_url=f"{parts.scheme}://{address}", timeout=60) as relay.onward,
    ):
        relay.url = f"http://{login}@127.0.0.1:{relay.server_port}{parts.path}"
        relay.intercept = lambda text, settings: None
        relay.rewrite = lambda text, settings, answer: answer
        relay.handle_error = lambda *args: None  # clients hang up on purpose
        threading.Thread(target=relay.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield relay
        finally:
            relay.shutdown()


@contextmanager
def running_front(folder, port=None, grants=()):
    """Yields the value for LOOPWATCH_CLICKHOUSE_URL. With `grants`, every partition is also too large to drop."""
    if port is None:
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
    variables = os.environ | ({"PYTHONPATH": LTS_ENGINE} if LTS_ENGINE else {})
    process = subprocess.Popen([sys.executable, __file__, str(folder), str(port), *grants], env=variables)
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

    Front.connection_string, Front.grants = sys.argv[1], sys.argv[3:]
    users, config = Path(sys.argv[1], "users.xml"), Path(sys.argv[1], "server.xml")
    if Front.grants:
        grants = [*Front.grants, "GRANT FILE ON *.*"]  # for the front's own way to insert
        users.write_text(USERS.format(grants="".join(f"<query>{grant}</query>" for grant in grants)))
        config.write_text(CONFIG.format(users=users))
    if config.exists():
        Front.connection_string += f"?config-file={config}"
    with chdb.connect(Front.connection_string):
        ThreadingHTTPServer(("127.0.0.1", int(sys.argv[2])), Front).serve_forever()
