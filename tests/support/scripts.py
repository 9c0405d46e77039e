"""In-process models for each framework, which follow a script.

A script is a list of turns, and a turn is a list of `(tool, arguments)`. The model takes the turn after those that
it has had since the user last spoke, and then answers with the results. With `cached`, every user gets the same call
ids, as from a model cache.
"""

import asyncio
import hashlib
import json
import uuid
from itertools import takewhile

import agents
from autogen_core import FunctionCall
from autogen_core import models as autogen
from autogen_ext.models.replay import ReplayChatCompletionClient
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, HumanMessage, ToolMessage
from langchain_core.outputs import ChatGeneration, ChatResult
from openai.types import responses
from pydantic_ai import messages as pydantic
from pydantic_ai.models.function import DeltaToolCall, FunctionModel


class Script:
    """The tool calls of each turn. The model answers in text after the last."""

    def __init__(self, *turns, cached=False):
        self.turns, self.cached = turns, cached

    def calls(self, turn, history):
        """The turn's calls, each as `(id, tool, arguments)`."""
        calls = self.turns[turn] if turn < len(self.turns) else []
        seed = f"{turn} {len(history)}" if self.cached else uuid.uuid4()
        return [
            (f"call_{hashlib.sha256(f'{seed} {n}'.encode()).hexdigest()[:24]}", *call) for n, call in enumerate(calls)
        ]


def _since_last_user(history, is_user):
    return list(takewhile(lambda message: not is_user(message), reversed(history)))[::-1]


class LangChainModel(BaseChatModel):
    script: Script
    _llm_type = "scripted"

    def bind_tools(self, *args, **kwargs):
        return self

    def _generate(self, messages, *args, **kwargs):
        recent = _since_last_user(messages, lambda message: isinstance(message, HumanMessage))
        calls = self.script.calls(sum(isinstance(message, AIMessage) for message in recent), messages)
        text = "" if calls else str([message.content for message in recent if isinstance(message, ToolMessage)])
        message = AIMessage(
            text,
            tool_calls=[{"id": id, "name": name, "args": args} for id, name, args in calls],
            usage_metadata={"input_tokens": 100, "output_tokens": 0, "total_tokens": 100},
        )
        return ChatResult(generations=[ChatGeneration(message=message)])


class AutoGenModel(ReplayChatCompletionClient):
    def __init__(self, script):
        features = {"vision": False, "json_output": True, "structured_output": True, "function_calling": True}
        super().__init__([], model_info={"family": "unknown", **features})
        self.script = script

    async def create(self, messages, **options):
        await asyncio.sleep(0)
        recent = _since_last_user(messages, lambda message: isinstance(message, autogen.UserMessage))
        calls = self.script.calls(sum(isinstance(message, autogen.AssistantMessage) for message in recent), messages)
        results = [message.content for message in recent if isinstance(message, autogen.FunctionExecutionResultMessage)]
        text = json.dumps({"results": [result.content for turn in results for result in turn]})
        content = [FunctionCall(id, json.dumps(args), name) for id, name, args in calls] or text
        return autogen.CreateResult(
            finish_reason="stop", content=content, usage=autogen.RequestUsage(9, 1), cached=False
        )

    async def create_stream(self, messages, **options):
        yield "thinking"
        yield await self.create(messages, **options)


def pydantic_model(script):
    async def respond(messages, info):
        await asyncio.sleep(0)
        recent = _since_last_user(messages, lambda message: isinstance(message.parts[0], pydantic.UserPromptPart))
        calls = script.calls(sum(message.kind == "response" for message in recent), messages)
        results = [str(part.content) for message in recent for part in message.parts if part.part_kind == "tool-return"]
        parts = [pydantic.ToolCallPart(name, dict(args), id) for id, name, args in calls]
        return pydantic.ModelResponse(parts or [pydantic.TextPart(json.dumps({"results": results}))])

    async def stream(messages, info):
        for n, part in enumerate((await respond(messages, info)).parts):
            if part.part_kind == "text":
                yield part.content
            else:
                yield {n: DeltaToolCall(part.tool_name, part.args_as_json_str(), tool_call_id=part.tool_call_id)}

    return FunctionModel(respond, stream_function=stream)


class OpenAIModel(agents.Model):
    def __init__(self, script):
        self.script = script

    async def get_response(self, system_instructions, input, *args, **kwargs):
        await asyncio.sleep(0)
        recent = _since_last_user(input, lambda message: message.get("role") == "user")
        results = [message["output"] for message in recent if message.get("type") == "function_call_output"]
        ends = [sum(map(len, self.script.turns[:turn])) for turn in range(len(self.script.turns) + 1)]
        output = [
            responses.ResponseFunctionToolCall(type="function_call", call_id=id, name=name, arguments=json.dumps(args))
            for id, name, args in self.script.calls(sum(end <= len(results) for end in ends) - 1, input)
        ]
        text = responses.ResponseOutputText(type="output_text", text=json.dumps({"results": results}), annotations=[])
        answer = responses.ResponseOutputMessage(
            id="answer", type="message", role="assistant", status="completed", content=[text]
        )
        return agents.ModelResponse(output or [answer], agents.Usage(requests=1, input_tokens=1000), None)

    async def stream_response(self, *args, **kwargs):
        output = (await self.get_response(*args, **kwargs)).output
        response = responses.Response.model_construct(id="response", output=output, usage=None, status="completed")
        yield responses.ResponseCompletedEvent(type="response.completed", response=response, sequence_number=0)
