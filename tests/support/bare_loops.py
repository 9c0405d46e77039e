"""An agent with no framework, in each way that the OpenAI, Anthropic and LiteLLM clients can be called."""

import inspect
import json

MODEL = "gpt-4o-mini"
WAYS = {
    "chat": ("create", "stream", "helper", "parse", "raw", "lazy"),
    "responses": ("create", "stream", "helper", "parse", "stored"),
    "messages": ("create", "stream", "helper", "raw", "beta", "thread", "thread helper"),
}


async def done(value):
    return await value if inspect.isawaitable(value) else value


async def each_of(stream):
    return [event async for event in stream] if hasattr(stream, "__aiter__") else list(stream)


async def within(manager, read):
    if hasattr(manager, "__aenter__"):
        async with manager as opened:
            return await done(read(opened))
    with manager as opened:
        return read(opened)


def no_orders(customer, limit):
    return f"no orders for {customer}"


class BareLoop:
    """It is written as a coroutine, but with `is_async=False` it calls the plain client."""

    def __init__(self, url, api="chat", way="create", is_async=False, tool=no_orders, litellm=False, **options):
        self.api, self.way, self.tool, self.options = api, way, tool, {"model": MODEL} | options
        self.history, self.replies = [], []
        self._litellm, self._is_async = litellm, is_async
        if litellm:
            self.options |= {"api_base": f"{url}/v1", "api_key": "unused"}
        elif api == "messages":
            self.client = _client("anthropic", "Anthropic", is_async, url)
            self.options["max_tokens"] = 100
            if "thread" in way:
                self.options["thread"] = {"type": "create"}
        else:
            self.client = _client("openai", "OpenAI", is_async, f"{url}/v1")

    async def run(self, task, turns=400):
        """Returns the model's last words, or None after `turns`. Call it again for the user's next message."""
        self.history += [{"role": "user", "content": task}] if task else []
        for _ in range(turns):
            self.replies.append(reply := await self._ask())
            text, calls = self._keep(reply)
            if not calls:
                return text
            self._add_results([(call_id, await done(self.tool(**given))) for call_id, given in calls])
        return None

    async def _ask(self):
        given = self.options | {"input" if self.api == "responses" else "messages": list(self.history)}
        if self._litellm:
            return await self._ask_litellm(given)
        client = self.client.beta if self.way == "beta" or "thread" in self.way else self.client
        resource = client.chat.completions if self.api == "chat" else getattr(client, self.api)
        final = {"chat": "get_final_completion", "responses": "get_final_response", "messages": "get_final_message"}
        match self.way:
            case "parse":
                return await done(resource.parse(**given))
            case "raw":
                return await done((await done(resource.with_raw_response.create(**given))).parse())
            case "lazy":
                return await within(resource.with_streaming_response.create(**given), lambda reply: reply.parse())
            case "helper" | "thread helper":
                return await within(resource.stream(**given), lambda stream: getattr(stream, final[self.api])())
            case "stream":
                return self._assembled(await each_of(await done(resource.create(**given, stream=True))))
        return await done(resource.create(**given))

    async def _ask_litellm(self, given):
        import litellm

        ask = getattr(litellm, "a" * self._is_async + ("completion" if self.api == "chat" else "responses"))
        if self.way == "create":
            return await done(ask(**given))
        stream = await done(ask(**given, stream=True))
        events = await each_of(stream) if self._is_async else list(stream)
        return litellm.stream_chunk_builder(events) if self.api == "chat" else events[-1].response

    def _assembled(self, events):
        if self.api == "responses":
            return events[-1].response
        if self.api == "chat":
            from openai.lib.streaming.chat import ChatCompletionStreamState

            state = ChatCompletionStreamState()
            for chunk in events:
                state.handle_chunk(chunk)
            return state.get_final_completion()
        message = events[0].message
        message.content = [event.content_block for event in events if event.type == "content_block_start"]
        for event in (event for event in events if event.type == "content_block_delta"):
            if event.delta.type == "text_delta":
                message.content[event.index].text += event.delta.text
            else:
                message.content[event.index].input = json.loads(event.delta.partial_json)
        return message

    def _keep(self, reply):
        """As the clients' own guides do, it puts their objects back into the history."""
        if self.api == "chat":
            self.history.append(said := reply.choices[0].message)
            return said.content, [(call.id, json.loads(call.function.arguments)) for call in said.tool_calls or ()]
        if self.api == "messages":
            if "thread" in self.way:
                self.history, self.options["thread"] = [], {"type": "continue", "previous_message_id": reply.id}
            else:
                self.history.append({"role": "assistant", "content": reply.content})
            text = "".join(block.text for block in reply.content if block.type == "text")
            return text, [(block.id, block.input) for block in reply.content if block.type == "tool_use"]
        if self.way == "stored":
            self.history, self.options["previous_response_id"] = [], reply.id
        else:
            self.history += reply.output
        calls = [(item.call_id, json.loads(item.arguments)) for item in reply.output if item.type == "function_call"]
        return reply.output_text, calls

    def _add_results(self, results):
        if self.api == "chat":
            self.history += [{"role": "tool", "tool_call_id": key, "content": text} for key, text in results]
        elif self.api == "responses":
            self.history += [{"type": "function_call_output", "call_id": key, "output": text} for key, text in results]
        else:
            blocks = [{"type": "tool_result", "tool_use_id": key, "content": text} for key, text in results]
            self.history.append({"role": "user", "content": blocks})


def _client(library, name, is_async, url):
    """With no certificates to load, which would take longer than a whole run."""
    module, prefix = __import__(library), "Async" * is_async
    http = getattr(module, f"Default{prefix}HttpxClient")(verify=False)
    return getattr(module, prefix + name)(base_url=url, api_key="unused", max_retries=0, http_client=http)
