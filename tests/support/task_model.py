"""A local model that follows the script which a request's task names, and keeps every request.

Unlike `scripted_model`, it goes by the messages, so many runs can share one client. A task is "SCRIPT anything".
"""

import json
import re
import threading
from collections import defaultdict
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from tests.support import scripted_model as scripted

NOTICE = "Notice from Loopwatch"


def lookup(who):
    return {"name": "lookup_orders", "arguments": json.dumps({"customer": who, "limit": 3})}


# Each gives the calls of a turn, from its number and whether its request holds a notice.
SCRIPTS = {
    "healthy": lambda turn, is_told: [lookup(f"customer {turn}")] * (turn < 4),
    "parallel": lambda turn, is_told: [lookup(who) for who in "abc"] * (turn < 2),
    "endless": lambda turn, is_told: [lookup(f"customer {turn}")] * (turn < 60),
    "loop": lambda turn, is_told: [lookup("ada")] * (turn < 60),
    "heeds": lambda turn, is_told: [lookup("ada")] * (not is_told),
    "cycle": lambda turn, is_told: [lookup("ab"[turn % 2])] * (turn < 60),
    "five": lambda turn, is_told: [lookup("ada")] * (turn < 5),
    "text": lambda turn, is_told: [],
}
_TASK = re.compile(rf"\b({'|'.join(SCRIPTS)}) task \w+")


class TaskModel:
    def __init__(self, counts_ids=False):
        self.requests, self.failures = defaultdict(list), 0  # by task
        self._counts_ids, self._stored, self._lock = counts_ids, {}, threading.Lock()
        model = self

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
                with model._lock:
                    status, reply = model._answer(self.path.partition("?")[0].rpartition("/")[2], request)
                self.send_response(status)
                self.send_header("Content-Type", "text/event-stream" if isinstance(reply, str) else "application/json")
                self.end_headers()
                self.wfile.write((reply if isinstance(reply, str) else json.dumps(reply)).encode())

            def log_message(self, *args):
                pass

        self._server = type("Server", (ThreadingHTTPServer,), {"request_queue_size": 128})(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self._server.server_port}"
        threading.Thread(target=self._server.serve_forever, args=[0.01], daemon=True).start()

    def told(self, task):
        """The numbers of its requests that held a notice."""
        return [at for at, request in enumerate(self.requests[task], 1) if NOTICE in json.dumps(request)]

    def _answer(self, api, request):
        if self.failures:
            self.failures -= 1
            return 500, {"error": {"message": "try again"}}
        stored = request.get("previous_response_id") or request.get("thread", {}).get("previous_message_id")
        if stored and stored not in self._stored:
            return 400, {"error": {"message": "no such response"}}
        text = json.dumps(request.get("messages") or request["input"])
        task = next((found[0] for found in reversed(list(_TASK.finditer(text)))), None) or self._stored[stored]
        number = len(self.requests[task])
        self.requests[task].append(request)
        calls = SCRIPTS[task.split()[0]](number, NOTICE in text)
        ids = (f"call_{at}" if self._counts_ids else f"call_{scripted.digest(task, number, at)}" for at in range(9))
        turn = {"id": scripted.digest(task, number), "calls_in_text": False, "cached_tokens": 0}
        turn["calls"] = [call | {"id": call_id} for call, call_id in zip(calls, ids, strict=False)]
        turn["usage_served"] = (request.get("stream_options") or {}).get("include_usage")
        self._stored[f"resp_{turn['id']}"] = self._stored[f"msg_{turn['id']}"] = task
        if api == "completions":
            chunks = "".join(f"data: {json.dumps(chunk | {'created': 1})}\n\n" for chunk in scripted.chat_chunks(turn))
            return 200, f"{chunks}data: [DONE]\n\n" if request.get("stream") else scripted.chat_completion(turn) | {
                "created": 1
            }
        if api == "messages":
            events = scripted.anthropic_events(body := scripted.anthropic_message(turn, request["model"]))
        else:
            events = _response_events(body := scripted.response(turn) | {"created_at": 1})
        stream = "".join(f"event: {event['type']}\ndata: {json.dumps(event)}\n\n" for event in events)
        return 200, stream if request.get("stream") else body

    def __enter__(self):
        return self

    def __exit__(self, *details):
        self._server.shutdown()
        self._server.server_close()


def _response_events(body):
    yield {"type": "response.created", "response": body | {"output": [], "usage": None}, "sequence_number": 0}
    for at, item in enumerate(body["output"]):
        for stage in "added", "done":
            yield {"type": f"response.output_item.{stage}", "output_index": at, "item": item, "sequence_number": 0}
    yield {"type": "response.completed", "response": body, "sequence_number": 0}
