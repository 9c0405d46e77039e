"""Claude Code's transcripts, in ~/.claude/projects.

Each block of a reply has a line, which repeats the reply's usage. A fork copies lines with their `uuid` and changes
their `sessionId` and `promptId`, so ids are made of neither, and a copy gives the same spans as its original.
"""

from collections.abc import Iterator
from dataclasses import dataclass

from loopwatch_collector.extract.calls import unwrap_text_blocks
from loopwatch_collector.extract.token_counts import count
from loopwatch_collector.extract.values import dict_of, text_of
from loopwatch_collector.model.span import Span
from loopwatch_collector.otlp.exports.reader import Object, Reader, attributes_of, unix_ns
from loopwatch_collector.otlp.exports.transcript import Work

SIGNS = ("sessionId", "leafUuid", "messageId")  # lines of bookkeeping have only one of these
NO_MODEL = "<synthetic>"  # of a message that Claude Code wrote itself


@dataclass
class _Agent:
    work: Work
    waiting_since: int  # when it last got something to answer
    reply: Object | None = None  # as far as its lines have come
    asked_at: int = 0
    replied_at: int = 0

    def end_reply(self) -> Iterator[Span]:
        if reply := self.reply:
            self.reply = None
            yield self.work.model_call(reply["id"], self.asked_at, self.replied_at, "anthropic", reply)

    def finish(self) -> Iterator[Span]:
        yield from self.end_reply()
        yield from self.work.finish()


class Session(Reader):
    def __init__(self) -> None:
        self._agents: dict[str, _Agent] = {}  # the main one under ""
        self._has_begun = False

    def knows(self, record: Object) -> bool:
        self._has_begun |= "type" in record and any(sign in record for sign in SIGNS)
        return self._has_begun and "type" in record

    def read(self, record: Object) -> Iterator[Span]:
        if record["type"] not in ("user", "assistant"):
            return
        message, time = record["message"], unix_ns(record.get("timestamp"))
        content = message["content"]
        blocks = [{"type": "text", "text": content}] if isinstance(content, str) else list(map(dict_of, content))
        results = [block for block in blocks if block.get("type") == "tool_result"]
        is_aside = record.get("isMeta") or record.get("isCompactSummary")
        is_prompt = record["type"] == "user" and not (results or is_aside)
        key = text_of(record.get("agentId") or "sidechain") if record.get("isSidechain") else ""
        if is_prompt or key not in self._agents:
            earlier, self._agents[key] = self._agents.get(key), _Agent(_work(record, key, time), time)
            yield from earlier.finish() if earlier else ()
        agent = self._agents[key]
        if record["type"] == "assistant":
            agent.work.agent = text_of(key and record.get("attributionAgent")) or agent.work.agent
            yield from _read_reply(agent, message, blocks, time) if message.get("model") != NO_MODEL else ()
            return
        agent.waiting_since = time
        if is_prompt:
            agent.work.heard = "\n".join(text_of(block.get("text")) for block in blocks)
        for block in results:
            result = unwrap_text_blocks(block.get("content") or "")
            yield from agent.work.end_tool(block["tool_use_id"], result, time, block.get("is_error") is True)

    def finish(self) -> Iterator[Span]:
        for agent in self._agents.values():
            yield from agent.finish()


def _work(line: Object, sub_agent: str, time: int) -> Work:
    prompt_id = text_of(line.get("promptId" if sub_agent else "turnPromptId")) or str(line["uuid"])
    resource = attributes_of({"service.name": "claude-code", "service.version": line.get("version")})
    name, own_id = ("sub-agent", line["uuid"]) if sub_agent else ("claude_code", "")
    return Work(prompt_id, text_of(line.get("sessionId")), name, resource, time, own_id)


def _read_reply(agent: _Agent, message: Object, blocks: list[Object], time: int) -> Iterator[Span]:
    """A tool may answer while the reply still streams, so only another reply ends it."""
    reply_id, usage = str(message["id"]), dict_of(message.get("usage"))
    if not agent.reply or agent.reply["id"] != reply_id:
        yield from agent.end_reply()
        agent.reply = {"id": reply_id, "model": message.get("model"), "content": [], "usage": usage}
        agent.asked_at = max(agent.waiting_since, agent.replied_at)
    agent.reply["content"] += blocks
    agent.replied_at = time
    if count(usage.get("output_tokens")) >= count(agent.reply["usage"].get("output_tokens")):
        agent.reply["usage"] = usage  # an early line may have the count from the stream's start
    for block in blocks:
        if block.get("type") == "tool_use":
            arguments = block.get("input")
            if block["name"] == "Bash" and "command" in dict_of(arguments):
                arguments = {"command": block["input"]["command"]}  # the model describes a command anew each time
            agent.work.start_tool(block["id"], block["name"], arguments, time)
