"""An agent that knows nothing of Loopwatch. It uses the providers' own clients, which parse each reply strictly."""

import json
from functools import cache

import anthropic
import openai

SCHEMA = {"type": "object", "properties": {"parcel": {"type": "integer"}}}


@cache  # they are slow to make
def client_of(kind, address):
    return kind(base_url=address, api_key="none", max_retries=0)


def track(arguments):
    return f"{arguments} is at the depot"


class ProxiedAgent:
    """`api` is "chat", "responses", "messages", or "stored" for responses that the provider keeps."""

    def __init__(self, proxy, api, stream=False, *, key, user="ines", model=None, headers=None, body=None, **plan):
        self.api, self.stream, self.name = api, stream, plan["name"]
        self.history = [{"role": "user", "content": json.dumps({"calls": 2} | plan)}]
        self.tool = track
        self.replies, self.answer, self._previous = [], None, {}
        client = client_of(anthropic.Anthropic if api == "messages" else openai.OpenAI, str(proxy.http.base_url))
        self._client = client.with_options(api_key=f"sk-{key}")
        whose = {"metadata": {"user_id": user}} if api == "messages" else {"user": user}
        model = model or ("smart" if api == "messages" else "fast")
        self._options = {"model": model, "extra_headers": headers, "extra_body": body, **whose}

    def run(self):
        while self.step():
            pass
        return self.answer

    def step(self):
        """One model call and its tools. Returns whether there is more to do."""
        ask = {"chat": self._chat, "messages": self._messages}.get(self.api, self._responses)
        reply, text, results = ask()
        self.replies.append(reply.model_dump(warnings=False))
        self.history += results
        self.answer = None if results else text
        return bool(results)

    def _chat(self):
        tools = [{"type": "function", "function": {"name": "track", "parameters": SCHEMA}}]
        options = {"messages": self.history, "tools": tools, **self._options}
        if self.stream:
            chunks = openai.lib.streaming.chat.ChatCompletionStreamState()
            for chunk in self._client.chat.completions.create(stream=True, **options):
                chunks.handle_chunk(chunk)
            reply = chunks.get_final_completion()
        else:
            reply = self._client.chat.completions.create(**options)
        message = reply.choices[0].message
        calls = [
            {"id": c.id, "type": "function", "function": {"name": c.function.name, "arguments": c.function.arguments}}
            for c in message.tool_calls or ()
        ]
        self.history.append({"role": "assistant", "content": message.content, "tool_calls": calls or None})
        results = [{"role": "tool", "tool_call_id": c["id"], "content": self.tool(c["function"])} for c in calls]
        return reply, message.content, results

    def _responses(self):
        tools = [{"type": "function", "name": "track", "parameters": SCHEMA}]
        options = {"input": self.history, "tools": tools, **self._options, **self._previous}
        if self.stream:
            with self._client.responses.stream(**options) as events:
                reply = events.get_final_response()
        else:
            reply = self._client.responses.create(**options)
        calls = [item for item in reply.output if item.type == "function_call"]
        if self.api == "stored":
            self.history, self._previous = [], {"previous_response_id": reply.id}
        else:
            self.history += [call.model_dump(include={"type", "call_id", "name", "arguments"}) for call in calls]
        results = [
            {"type": "function_call_output", "call_id": c.call_id, "output": self.tool(c.arguments)} for c in calls
        ]
        return reply, reply.output_text, results

    def _messages(self):
        tools = [{"name": "track", "input_schema": SCHEMA}]
        options = {"messages": self.history, "tools": tools, "max_tokens": 100, "system": "Be brief.", **self._options}
        if self.stream:
            with self._client.messages.stream(**options) as events:
                reply = events.get_final_message()
        else:
            reply = self._client.messages.create(**options)
        blocks = [block.model_dump(include={"type", "id", "name", "input", "text"}) for block in reply.content]
        self.history.append({"role": "assistant", "content": blocks})
        calls = [block for block in reply.content if block.type == "tool_use"]
        results = [{"type": "tool_result", "tool_use_id": call.id, "content": self.tool(call.input)} for call in calls]
        text = "".join(block.get("text", "") for block in blocks)
        return reply, text, [{"role": "user", "content": results}] * bool(results)
