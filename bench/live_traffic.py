"""Agents that send one turn at a time. Their protobuf is written by hand, since they share cores with the server."""

import json
import random
import struct
import sysconfig
from collections.abc import Iterable, Mapping
from functools import cache
from pathlib import Path

from bench.load import protobuf_field

MAX_TURNS = 120
SHORT_TEXT = 300  # characters
SHORT_PROMPT = 2  # messages
TOOLS = ("read_file", "grep", "list_dir", "run_tests", "fetch_page")
Attributes = Mapping[str, str | bytes]
_MODEL: dict[str, str | bytes] = {
    "gen_ai.operation.name": "chat",
    "gen_ai.request.model": "gpt-4o-mini",
    "gen_ai.usage.input_tokens": "1000",
    "gen_ai.usage.output_tokens": "50",
}


@cache
def _source_code() -> str:
    return "".join(path.read_text() for path in sorted(Path(sysconfig.get_path("stdlib")).glob("*.py")))


def _attribute(number: int, key: str, value: str | bytes) -> bytes:
    text = protobuf_field(1, value if isinstance(value, bytes) else value.encode())
    return protobuf_field(number, protobuf_field(1, key.encode()) + protobuf_field(2, text))


def _message(role: str, **part: object) -> bytes:
    return json.dumps({"role": role, "parts": [part]}).encode()


def request(spans: Iterable[bytes], service: str) -> bytes:
    resource = protobuf_field(1, _attribute(1, "service.name", service))
    return protobuf_field(1, resource + protobuf_field(2, b"".join(spans)))


class LongRun:
    """One trace that never ends. Each turn is a model span and a tool span, and none repeats another."""

    description = "live runs"

    def __init__(self, chance: random.Random, max_prompt_bytes: int = 0) -> None:
        """With `max_prompt_bytes`, a prompt holds the whole history, and has about that size after MAX_TURNS."""
        self._chance, self._keeps_history = chance, max_prompt_bytes > 0
        self._result_size = max_prompt_bytes // MAX_TURNS or SHORT_TEXT
        self._history = [_message("user", type="text", content=self._text(SHORT_TEXT))]
        self._common: Attributes = {}
        self.service = "fleet"
        self._start_trace()

    def turn(self, at: float, short_prompt: bool = False) -> list[bytes]:
        tool, path = self._chance.choice(TOOLS), self._chance.randbytes(6).hex()
        return self.call(at, tool, path, self._text(self._result_size), short_prompt)

    def call(self, at: float, tool: str, path: str, result: str, short_prompt: bool = False) -> list[bytes]:
        call_id = f"call_{self._chance.randbytes(12).hex()}"
        reply = _message("assistant", type="tool_call", id=call_id, name=tool, arguments={"path": path})
        prompt = self._history if self._keeps_history and not short_prompt else self._history[-SHORT_PROMPT:]
        model: Attributes = _MODEL | {
            "gen_ai.input.messages": b"[%b]" % b",".join(prompt),
            "gen_ai.output.messages": b"[%b]" % reply,
        }
        execution = {
            "gen_ai.operation.name": "execute_tool",
            "gen_ai.tool.name": tool,
            "gen_ai.tool.call.id": call_id,
            "gen_ai.tool.call.result": result,
        }
        self._history += [reply, _message("tool", type="tool_call_response", id=call_id, response=result)]
        return [self.span("chat", at, model), self.span(f"execute_tool {tool}", at + 0.02, execution)]

    def _start_trace(self) -> None:
        self.trace_id, self._root_id = self._chance.randbytes(16), self._chance.randbytes(8)

    def _text(self, size: int) -> str:
        start = self._chance.randrange(len(_source_code()) - size)
        return _source_code()[start : start + size]

    def span(self, name: str, at: float, attributes: Attributes, is_root: bool = False) -> bytes:
        span_id, parent_id = (self._root_id, b"") if is_root else (self._chance.randbytes(8), self._root_id)
        start, duration = int(at * 1e9), (50 if is_root else 10) * 10**6
        fields = [
            *map(protobuf_field, (1, 2, 4, 5), (self.trace_id, span_id, parent_id, name.encode())),
            struct.pack("<BQBQ", 7 << 3 | 1, start, 8 << 3 | 1, start + duration),
            *(_attribute(9, key, value) for key, value in {**attributes, **self._common}.items()),
        ]
        return protobuf_field(2, b"".join(fields))


class Chat(LongRun):
    """Each turn is a trace of its own, with a new question and a root span. A conversation id joins them."""

    description = "live chats"

    def __init__(self, chance: random.Random, max_prompt_bytes: int = 0) -> None:
        super().__init__(chance, max_prompt_bytes)
        self._common = {"gen_ai.conversation.id": f"chat-{chance.randbytes(8).hex()}"}

    def turn(self, at: float, short_prompt: bool = False) -> list[bytes]:
        self._start_trace()
        self._history.append(_message("user", type="text", content=self._text(SHORT_TEXT)))
        return [*super().turn(at, short_prompt), self.span("answer", at - 0.01, {}, is_root=True)]


def finished_runs(chance: random.Random, at: float, service: str, count: int) -> bytes:
    """The request with so many runs that each answer in one model call."""
    answer = b"[%b]" % _message("assistant", type="text", content="Done.")
    model: Attributes = _MODEL | {"gen_ai.output.messages": answer}
    return request([LongRun(chance).span("chat", at, model, is_root=True) for _ in range(count)], service)


def tool_loop(chance: random.Random, at: float) -> tuple[str, bytes]:
    """The trace id and the request of a run of another service, which makes the same call four times."""
    run = LongRun(chance, max_prompt_bytes=1)
    spans = [span for turn in range(4) for span in run.call(at - 1 + turn / 4, "search", "orders", "Nothing found.")]
    return run.trace_id.hex(), request(spans, f"canary-{run.trace_id.hex()[:8]}")
