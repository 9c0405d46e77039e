"""Runs real `loopwatch` commands and servers as subprocesses."""

import os
import socket
import subprocess
import sys
import time
from pathlib import Path

import httpx

ROOT = Path(__file__).parents[2]
TELEMETRY_OFF = {
    "LANGSMITH_TRACING": "false",
    "DO_NOT_TRACK": "1",
    "LITELLM_TELEMETRY_DISABLED": "true",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "True",
}
WITH_QUICK_LEASE = """
from loopwatch.__main__ import main
from loopwatch_alerts.engine.runtime import lease
lease.RENEW_EVERY, lease.LEASE_DURATION, lease.STALE_CLAIM_TIMEOUT = 1, 5, 6
main()
"""


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def environment(**variables):
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(("LOOPWATCH_", "OTEL_"))}
    local = {"no_proxy": "127.0.0.1,localhost", "NO_PROXY": "127.0.0.1,localhost"}
    return inherited | local | TELEMETRY_OFF | {name: str(value) for name, value in variables.items()}


def run(*command, cwd=ROOT, timeout=120, **variables):
    arguments = [str(part) for part in command]
    return subprocess.run(
        arguments, cwd=cwd, env=environment(**variables), capture_output=True, text=True, timeout=timeout
    )


def loopwatch(*arguments, **options):
    return run(sys.executable, "-m", "loopwatch", *arguments, **options)


def python(*arguments, **options):
    done = run(sys.executable, *arguments, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done


def eventually(probe, seconds=40):
    """Polls `probe` until it returns a true value. The timeout only keeps a broken test from hanging."""
    began = time.monotonic()
    while not (found := probe()):
        waited = time.monotonic() - began
        assert waited < seconds, "it never happened"
        time.sleep(min(0.05 + waited / 20, 0.5))  # a probe's queries take CPU from what it waits for
    return found


class Server:
    """A `loopwatch serve` process on a free port, with its data and log in `folder`."""

    def __init__(self, folder, *arguments, grpc_port=0, quick_lease=False, **variables):
        self.program = ["-c", WITH_QUICK_LEASE] if quick_lease else ["-m", "loopwatch"]
        self.folder, self.port, self.grpc_port = Path(folder), free_port(), grpc_port
        self.folder.mkdir(exist_ok=True)
        self.data, self.url = self.folder / "data", f"http://127.0.0.1:{self.port}"
        self.arguments, self.variables = arguments, {"LOOPWATCH_MIN_FREE_MB": 16} | variables
        token = variables.get("LOOPWATCH_ADMIN_TOKEN")
        headers = {"Authorization": f"Bearer {token}"} if token else {}
        self.http = httpx.Client(base_url=self.url, headers=headers, timeout=120, trust_env=False)

    def start(self):
        options = ["--data", self.data, "--port", self.port, "--grpc-port", self.grpc_port, *self.arguments]
        with (self.folder / "log").open("a") as log:
            self.process = subprocess.Popen(
                [sys.executable, *self.program, "serve", *map(str, options)],
                cwd=self.folder,
                env=environment(**self.variables),
                stdout=log,
                stderr=log,
            )
        try:
            eventually(self._is_up, 90)
        except BaseException:
            self.kill()
            raise
        return self

    def _is_up(self):
        assert self.process.poll() is None, self.log
        try:
            return self.http.get("/healthz")
        except httpx.TransportError:
            return None

    @property
    def log(self):
        return (self.folder / "log").read_text()

    def get(self, path, **query):
        return self.http.get(path, params=query).raise_for_status().json()

    def send(self, story):
        return self.http.post("/v1/traces", json=story.otlp())

    def alerts(self, **query):
        return self.get("/api/alerts", limit=10_000, **query)["alerts"]

    def kill(self):
        self.process.kill()
        self.process.wait()

    def stop(self):
        self.process.terminate()
        try:
            return self.process.wait(60)
        finally:
            self.kill()

    def __enter__(self):
        return self.start()

    def __exit__(self, *details):
        self.kill()
