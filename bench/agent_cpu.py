"""The CPU that `instrument()` adds to a turn with a 400 KB prompt, in all threads and with the instrumentor's work.

python -m bench.agent_cpu [PYTHON ...] also measures the Loopwatch of other environments, in the same run.
"""

import json
import operator
import os
import secrets
import statistics
import subprocess
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

from bench import frameworks
from bench.measure import show
from tests.support.scripted_model import chat_completion

TURNS = 20  # of a chat. The first has the whole history to read, and each later one 3 KB more.
CHATS = 15


class _Backend(BaseHTTPRequestHandler):
    """The model, which asks for one file after another, and a receiver that drops its spans."""

    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_POST(self) -> None:
        body = self.rfile.read(int(self.headers["content-length"]))
        reply = b"" if self.path == "/v1/traces" else json.dumps(_next_turn(json.loads(body))).encode()
        self.send_response(200)
        self.send_header("content-type", "application/json" if reply else "application/x-protobuf")
        self.send_header("content-length", str(len(reply)))
        self.end_headers()
        self.wfile.write(reply)

    def log_message(self, *details: Any) -> None:
        pass


def _next_turn(request: dict[str, Any]) -> dict[str, Any]:
    results = sum(message["role"] == "tool" for message in request["messages"])
    arguments = json.dumps({"path": f"{secrets.token_hex(4)}.py"})
    call = {"id": f"call_{secrets.token_hex(12)}", "name": "read_file", "arguments": arguments}
    calls = [call] if results < TURNS - 1 else []
    return chat_completion({"id": secrets.token_hex(12), "calls": calls, "calls_in_text": False, "cached_tokens": 0})


@contextmanager
def _backend() -> Iterator[str]:
    with ThreadingHTTPServer(("127.0.0.1", 0), _Backend) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def _start_worker(python: str, *arguments: str) -> "subprocess.Popen[str]":
    return subprocess.Popen(
        [python, "-P", frameworks.__file__, *arguments],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        env=os.environ | {"LANGSMITH_TRACING": "false"},
    )


def _milliseconds_a_turn(worker: "subprocess.Popen[str]", seed: int) -> float:
    assert worker.stdin and worker.stdout
    print(seed, file=worker.stdin, flush=True)
    return float(worker.stdout.readline()) / TURNS * 1000


def measure(framework: str, other_pythons: Sequence[str]) -> None:
    """The workers take turns at the same chats, so that a busy moment slows them alike. The first chat warms up."""
    with _backend() as url, ExitStack() as running:
        workers = [running.enter_context(_start_worker(sys.executable, framework, url))]
        for python in (sys.executable, *other_pythons):
            workers.append(running.enter_context(_start_worker(python, framework, url, url)))
        rounds = [[_milliseconds_a_turn(worker, seed) for worker in workers] for seed in range(1 + CHATS)][1:]
    plain, *instrumented = zip(*rounds, strict=True)
    show(f"{framework}, a turn at 400 KB", f"{statistics.median(plain):.1f} ms of CPU")
    for name, totals in zip(("instrument() adds", *other_pythons), instrumented, strict=True):
        show(f"  {name}", f"{statistics.median(map(operator.sub, totals, plain)):.1f} ms")


def run(other_pythons: Sequence[str] = ()) -> None:
    for framework in frameworks.FRAMEWORKS:
        measure(framework, other_pythons)


if __name__ == "__main__":
    run(sys.argv[1:])
