"""Codex's transcripts, which it calls rollouts, in ~/.codex/sessions.

A reply's items and its usage are on separate lines, in an order that differs between versions. `token_count` repeats
the last usage whenever a rate limit is reported. A fork begins with a copy of its parent's lines, under new times.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field

from loopwatch_collector.extract.calls import is_call_type, is_result_type, read_result, read_typed_call
from loopwatch_collector.extract.dialects.codex import CHUNK_AND_TIME
from loopwatch_collector.extract.values import dict_of, list_of, text_of
from loopwatch_collector.model.span import Span
from loopwatch_collector.otlp.exports.reader import Object, Reader, attributes_of, unix_ns
from loopwatch_collector.otlp.exports.transcript import Work

MAX_PAUSE_IN_COPY = 10**9  # nanoseconds; the copy is written at once
_ORDERED_ID = re.compile(r"[0-9a-f]{8}-[0-9a-f]{4}-7")  # a UUID that begins with its time


@dataclass
class _Reply:
    start: int
    end: int
    items: list[Object] = field(default_factory=list)
    usage: Object | None = None
    response_id: str = ""
    is_complete: bool = False


class Rollout(Reader):
    def __init__(self) -> None:
        self._thread: Object = {}
        self._model = ""
        self._work: Work | None = None
        self._reply: _Reply | None = None
        self._replies = self._time = self._waiting_since = 0
        self._total: object = None  # of the thread's tokens
        self._is_in_copy = self._has_usage_records = self._has_turn_ids = False

    def knows(self, record: Object) -> bool:
        return (
            "payload" in record and "timestamp" in record and bool(self._thread or record.get("type") == "session_meta")
        )

    def read(self, record: Object) -> Iterator[Span]:
        kind, payload, time = record["type"], dict_of(record["payload"]), unix_ns(record["timestamp"])
        kind = payload.get("type") if kind == "event_msg" else kind
        if self._is_in_copy and self._ends_copy(text_of(payload.get("turn_id")), time):
            self._is_in_copy = False
        self._time = time
        if kind == "session_meta":
            yield from self._read_thread(payload)
        elif kind == "turn_context":
            self._model = text_of(payload.get("model"))
        elif kind == "token_count" and (info := dict_of(payload.get("info"))):
            is_new, self._total = info["total_token_usage"] != self._total, info["total_token_usage"]
            if is_new and not (self._is_in_copy or self._has_usage_records):
                yield from self._read_usage(dict_of(info.get("last_token_usage")))
        elif not self._is_in_copy:
            yield from self._read_own(kind, payload)

    def finish(self) -> Iterator[Span]:
        yield from self._end_reply()
        yield from self._work.finish() if self._work else ()
        self._work = None

    def _read_thread(self, thread: Object) -> Iterator[Span]:
        if self._is_in_copy or thread["id"] == self._thread.get("id"):
            return
        if thread["id"] == self._thread.get("forked_from_id"):
            self._is_in_copy = True
        else:
            yield from self.finish()
            self._thread, self._total, self._replies = thread, None, 0
            self._has_usage_records = self._has_turn_ids = False

    def _ends_copy(self, turn_id: str, time: int) -> bool:
        if _ORDERED_ID.match(turn_id):
            return turn_id > str(self._thread["id"])
        return time - self._time > MAX_PAUSE_IN_COPY

    def _read_own(self, kind: object, payload: Object) -> Iterator[Span]:
        item = dict_of(payload.get("item"))
        if kind == "task_started":
            yield from self.finish()
            self._has_turn_ids = True
            self._begin(text_of(payload.get("turn_id")), text_of(payload.get("root_turn_id")))
        elif kind == "user_message" or item.get("type") == "UserMessage":
            yield from self._end_reply() if self._has_turn_ids else self.finish()
            parts = (text_of(dict_of(part).get("text")) for part in list_of(item.get("content")))
            (self._work or self._begin()).heard = text_of(payload.get("message")) or "\n".join(parts)
            self._waiting_since = self._time
        elif kind == "token_usage_record":
            self._has_usage_records = True
            self._model = text_of(payload.get("model")) or self._model
            yield from self._read_usage(dict_of(payload.get("usage")), text_of(payload.get("response_id")))
        elif kind == "response_item":
            yield from self._read_item(payload)
        elif kind in ("task_complete", "turn_aborted"):
            yield from self._end_reply()

    def _read_item(self, item: Object) -> Iterator[Span]:
        kind, work = text_of(item.get("type")), self._work or self._begin()
        if is_result_type(kind):
            self._waiting_since = self._time
            if self._reply:
                self._reply.is_complete = True
            output = read_result(item).value
            result = CHUNK_AND_TIME.sub("", output) if isinstance(output, str) else output
            yield from work.end_tool(text_of(item.get("call_id")), result, self._time)
        elif is_call_type(kind) or kind == "reasoning" or item.get("role") == "assistant":
            if self._reply and self._reply.is_complete:
                yield from self._end_reply()
            item = {key: value for key, value in item.items() if not key.startswith(("internal_", "encrypted_"))}
            if (namespace := text_of(item.get("namespace"))) not in ("", "functions"):
                item["name"] = f"{namespace.rstrip('_')}__{item['name']}"
            self._reply = self._reply or _Reply(self._waiting_since, self._time)
            self._reply.items.append(item)
            self._reply.end = self._time
            if is_call_type(kind) and not (call := read_typed_call(item, kind)[0]).ran:
                work.start_tool(call.call_id, call.name, call.arguments, self._time)

    def _read_usage(self, usage: Object, response_id: str = "") -> Iterator[Span]:
        if not usage.get("input_tokens"):
            return  # an estimate of how full the context is
        if self._reply and self._reply.usage:
            yield from self._end_reply()
        reply = self._reply = self._reply or _Reply(self._waiting_since, self._time)
        reply.usage, reply.response_id, reply.is_complete = usage, response_id, bool(reply.items or response_id)

    def _end_reply(self) -> Iterator[Span]:
        if not (reply := self._reply):
            return
        self._reply, self._replies, usage = None, self._replies + 1, reply.usage or {}
        self._waiting_since = max(self._waiting_since, reply.end)
        response: Object = {"id": reply.response_id, "model": self._model, "output": reply.items}
        response["usage"] = {
            "input_tokens": usage.get("input_tokens"),
            "output_tokens": usage.get("output_tokens"),
            "cache_read_tokens": usage.get("cached_input_tokens"),
            "cache_write_tokens": usage.get("cache_write_input_tokens"),
            "reasoning_tokens": usage.get("reasoning_output_tokens"),
        }
        key, provider = f"{self._thread['id']} {self._replies}", text_of(self._thread.get("model_provider"))
        yield (self._work or self._begin()).model_call(key, reply.start, reply.end, provider, response)

    def _begin(self, turn_id: str = "", root_turn_id: str = "") -> Work:
        thread = self._thread
        spawn = dict_of(dict_of(dict_of(thread.get("source")).get("subagent")).get("thread_spawn"))
        session = text_of(thread.get("session_id") or spawn.get("parent_thread_id") or thread["id"])
        own_id = turn_id if _ORDERED_ID.match(turn_id) else f"{thread['id']} {self._time}"
        name = text_of(spawn.get("agent_role") or "sub-agent") if spawn else "codex"
        origin = {"service.name": thread.get("originator") or "codex", "service.version": thread.get("cli_version")}
        self._work = Work(root_turn_id or own_id, session, name, attributes_of(origin), self._time)
        if root_turn_id not in ("", turn_id):
            self._work.sub_agent_id = own_id
        self._waiting_since = self._time
        return self._work
