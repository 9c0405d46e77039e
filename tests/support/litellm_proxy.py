"""A real LiteLLM proxy in front of a model whose replies depend only on the request."""

import json
import subprocess
import threading
from contextlib import contextmanager
from http.server import ThreadingHTTPServer
from pathlib import Path

import httpx

from tests.support import scripted_model
from tests.support.servers import ROOT, environment, eventually, free_port

CALLBACK = "loopwatch.litellm.proxy_handler"
MODELS = {"fast": "openai/gpt-4o-mini", "smart": "anthropic/claude-sonnet-4-5"}


class Model(scripted_model.Handler):
    """The first user message is a plan in JSON: `calls` to make, how many of them are the `same`, and so on."""

    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        plan, number = self.place_of(request)
        self.server.requests.setdefault(plan["name"], []).append(request)
        if plan.get("fails"):
            return self.reply({"error": {"type": "invalid_request_error", "message": "no such parcel"}}, status=400)
        unique = scripted_model.digest(plan, number)
        call = {"name": "track", "arguments": json.dumps({"parcel": 0 if number < plan.get("same", 0) else number})}
        call["id"] = "call_0" if plan.get("plain_ids") else f"call_{unique}"
        turn = {"id": unique, "calls": [call] * (number < plan["calls"]), "cached_tokens": scripted_model.CACHED_TOKENS}
        turn |= {"calls_in_text": False, "usage_served": True}
        self.server.stored[f"resp_{unique}"] = plan, number + 1
        if self.path.endswith("/messages"):
            body = scripted_model.anthropic_message(turn, request["model"])
            events = scripted_model.anthropic_events(body)
        elif self.path.endswith("/responses"):
            body = scripted_model.response(turn)
            events = response_events(body)
        else:
            body, events = scripted_model.chat_completion(turn), scripted_model.chat_chunks(turn)
        if not request.get("stream"):
            return self.reply(body)
        stream = "".join(map(as_frame, events))
        return self.reply((stream + "data: [DONE]\n\n" * ("choices" in body)).encode(), "text/event-stream")

    def place_of(self, request):
        if previous := request.get("previous_response_id"):
            return self.server.stored[previous]
        items = request.get("messages") or request["input"]
        said = next(item for item in items if item.get("role") == "user")["content"]
        number = sum(item.get("role") == "assistant" or item.get("type") == "function_call" for item in items)
        return json.loads(said if isinstance(said, str) else said[0]["text"]), number


def as_frame(event):
    name = f"event: {event['type']}\n" if "type" in event else ""
    return f"{name}data: {json.dumps(event)}\n\n"


def response_events(body):
    yield {"type": "response.created", "response": body | {"status": "in_progress", "output": [], "usage": None}}
    for index, item in enumerate(body["output"]):
        yield {"type": "response.output_item.added", "output_index": index, "item": item}
        place = {"item_id": item["id"], "output_index": index}
        for part in item.get("content", ()):
            yield {"type": "response.output_text.delta", **place, "content_index": 0, "delta": part["text"]}
        yield {"type": "response.output_item.done", "output_index": index, "item": item}
    yield {"type": "response.completed", "response": body}


@contextmanager
def running_model():
    """Its `requests` are by the name in their plan."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Model) as server:
        server.requests, server.stored = {}, {}
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


class Proxy:
    """Entering only starts the process, so that several can load side by side."""

    def __init__(self, python, folder, model, callbacks=(CALLBACK,), **variables):
        self.folder, self.port, self._python = Path(folder), free_port(), Path(python)
        self._variables = environment(PYTHONPATH=ROOT, SPEND_FILE=self.folder / "spend", **variables)
        self._variables.pop("PYTHONDONTWRITEBYTECODE", None)
        self.http = httpx.Client(base_url=f"http://127.0.0.1:{self.port}", timeout=60, trust_env=False)
        to = {"api_base": f"http://127.0.0.1:{model.server_port}", "api_key": "provider-key"}
        settings = {
            "model_list": [
                {"model_name": name, "litellm_params": {"model": real, **to}} for name, real in MODELS.items()
            ],
            "general_settings": {
                "master_key": "sk-" + "m" * 40,
                "custom_auth": "tests.support.proxy_hooks.authenticate",
            },
            "litellm_settings": {
                "callbacks": [*callbacks, "tests.support.proxy_hooks.spend_record"],
                "cache": True,
                "cache_params": {"type": "local", "mode": "default_off"},
            },
        }
        (self.folder / "proxy.yaml").write_text(json.dumps(settings))
        (self.folder / "spend").touch()

    def __enter__(self):
        options = ["--config", "proxy.yaml", "--host", "127.0.0.1", "--port", str(self.port)]
        with (self.folder / "log").open("w") as log:
            command = [self._python.with_name("litellm"), *options]
            self.process = subprocess.Popen(command, cwd=self.folder, env=self._variables, stdout=log, stderr=log)
        return self

    def __exit__(self, *details):
        self.process.kill()
        self.process.wait()

    def wait_until_up(self):
        def is_up():
            assert self.process.poll() is None, self.log
            try:
                return self.http.get("/health/liveliness").is_success
            except httpx.TransportError:
                return False

        eventually(is_up, 180)

    @property
    def log(self):
        return (self.folder / "log").read_text()

    def spend_of(self, alias):
        """What LiteLLM booked for each call."""
        return [usd for key, usd in map(json.loads, (self.folder / "spend").read_text().splitlines()) if key == alias]
