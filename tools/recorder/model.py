"""Runs the scripted model and reads its ledger."""

import json
import socket
import subprocess
import sys
import time
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

SCRIPTED_MODEL = Path(__file__).resolve().parents[2] / "tests" / "support" / "scripted_model.py"
START_TIMEOUT = 10


@contextmanager
def running_model() -> Iterator[str]:
    """Yield the model's address."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with subprocess.Popen([sys.executable, SCRIPTED_MODEL, str(port)]) as process:
        try:
            wait_until_listening(port)
            yield f"http://127.0.0.1:{port}"
        finally:
            process.terminate()


def wait_until_listening(port: int) -> None:
    deadline = time.monotonic() + START_TIMEOUT
    while True:
        try:
            socket.create_connection(("127.0.0.1", port)).close()
            return
        except ConnectionRefusedError:
            if time.monotonic() > deadline:
                raise
            time.sleep(0.05)


def served_to(model_url: str, run: str) -> dict[str, Any]:
    """Sum up what the model sent to one run."""
    without_proxy = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with without_proxy.open(f"{model_url}/ledger/{run}") as response:
        turns = json.load(response)
    with_usage = [turn for turn in turns if turn["usage_served"]]
    return {
        "requested_tool_calls": [
            {"name": call["name"], "call_id": call["id"], "arguments": call["arguments"]}
            for turn in turns
            for call in turn["calls"]
        ],
        "models": sorted({turn["model"] for turn in turns}),
        "llm_calls": len(turns),
        "llm_calls_without_usage": len(turns) - len(with_usage),
        **{kind: sum(turn[kind] for turn in with_usage) for kind in ("input_tokens", "output_tokens", "cached_tokens")},
    }
