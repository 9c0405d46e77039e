"""`instrument(guard=True)` at LiteLLM's functions, in an environment of its own."""

import json

import pytest

from tests.product.test_client_guard import KEPT_CALLING
from tests.support.scripted_model import FINAL_TEXT
from tests.support.servers import run

PROGRAM = """
import asyncio, itertools, json, litellm, loopwatch
from litellm import completion
from loopwatch_collector import internal_errors
from tests.support.bare_loops import BareLoop
from tests.support.task_model import TaskModel

internal_errors.raise_errors, litellm.telemetry = True, False
WAYS = [*itertools.product(["chat", "responses"], ["create", "stream"], [False, True], ["openai/gpt-4o-mini"])]
WAYS += [("chat", way, True, "anthropic/claude-sonnet-4-5") for way in ("create", "stream")]


async def seen(task, guard):
    loopwatch.instrument("shop", guard=guard)
    found = []
    for api, way, is_async, model in WAYS:
        with TaskModel() as llm:
            loop = BareLoop(llm.url, api, way, is_async, litellm=True, model=model)
            loop.options["api_base"] = llm.url if model.startswith("anthropic") else loop.options["api_base"]
            answer = await loop.run(task)
            tokens = [reply.usage.total_tokens for reply in loop.replies]
            found.append({"answer": answer, "requests": llm.requests[task], "told": llm.told(task), "tokens": tokens})
    return found


async def main():
    found = {"unguarded": await seen("healthy task 1", False), "healthy": await seen("healthy task 1", True)}
    found["loop"] = await seen("loop task 1", True)
    found["budget"] = await seen("endless task 1", loopwatch.Guard(max_model_calls=9, max_tokens=2000))
    litellm.cache = litellm.Cache()
    with TaskModel() as llm:
        loop = BareLoop(llm.url, way="stream", litellm=True)
        loopwatch.instrument(guard=loopwatch.Guard(max_model_calls=1))
        stopped, again = await loop.run("healthy task 1"), loop.options | {"messages": loop.history[:-1]}
        found["imported_before"] = completion is litellm.completion
        loopwatch.instrument(guard=False)
        await asyncio.sleep(0.2)  # its cache is written in the background
        reply = litellm.stream_chunk_builder(list(completion(**again, stream=True)))
        found["cache"] = [stopped, reply.choices[0].finish_reason]
    print(json.dumps(found))


asyncio.run(main())
"""


@pytest.fixture(scope="module")
def found(litellm_python, server):
    variables = {"LITELLM_LOCAL_MODEL_COST_MAP": "True", "LOOPWATCH_ENDPOINT": server.url}
    done = run(litellm_python, "-c", PROGRAM, timeout=400, **variables)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1])


def test_a_looping_model_is_told_once_and_then_answered_for(found):
    assert {(each["answer"], len(each["requests"]), *each["told"]) for each in found["loop"]} == {(KEPT_CALLING, 4, 4)}


def test_a_healthy_run_is_unchanged(found):
    assert found["healthy"] == found["unguarded"] and {each["answer"] for each in found["healthy"]} == {FINAL_TEXT}


def test_tokens_count_wherever_the_reply_has_them(found):
    assert [len(each["requests"]) for each in found["budget"]] == [2, 2, 9, 9, 2, 2, 2, 2, 2, 9]


def test_a_final_answer_is_not_cached_for_the_next_run(found):
    stopped, next_reply = found["cache"]
    assert "budget" in stopped and next_reply == "tool_calls"


def test_a_function_that_was_imported_earlier_is_guarded(found):
    assert found["imported_before"]
